"""The four kinds of state that a layer keeps about a sequence.

A block names its kind in `make_cache`, and then only calls `attend` or `scan` on what it is given.
These classes hold one rectangular batch. The engine passes its own subclasses, over ragged batches.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import lazulite.core as mx
from lazulite.core.ops.filled import filled_to

_BLOCK = 256


class KVCache:
    """Keys and values of shape (batch, heads, capacity, head_dim), written in place.

    The first `offset` positions count. Lowering `offset` forgets the later ones. It may be an
    array, of shape () or (batch,), as a compiled step needs; only `reserve` then makes room.
    """

    window = 0

    def __init__(self, state: tuple[mx.array, ...] = (), offset: int | mx.array = 0) -> None:
        self.offset = offset
        self.state = state
        self._reserved = 0

    @property
    def nbytes(self) -> int:
        """The bytes that it holds."""
        return sum(buffer.nbytes for buffer in self.state)

    @property
    def capacity(self) -> int:
        """How many positions there is room for."""
        return self.state[0].shape[2] if self.state else 0

    def reserve(self, length: int) -> None:
        """Make room for `length` positions, so that no `append` up to there needs to."""
        if not self.state:
            self._reserved = length
        elif length > self.capacity:
            # Growing in proportion keeps the cost of moving constant for each position.
            capacity = max(length, self.capacity + self.capacity // 4)
            self.state = tuple(_resized(buffer, capacity) for buffer in self.state)

    def attend(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        *,
        scale: float,
        window: int = 0,
        sinks: mx.array | None = None,
        softcap: float | None = None,
    ) -> mx.array:
        """Store the next positions, and give each query's causal attention over the sequence.

        All are (batch, heads, length, head_dim). A query sees the last `window` positions: by
        default, all that this kind of cache keeps. `sinks` and `softcap` are those of
        `mx.fast.scaled_dot_product_attention`.
        """
        reach = self._reach(window)
        # The result is as wide as the keys were, however they are kept.
        queries = queries.astype(mx.result_type(queries, keys, values))
        keys, values = self._extended(keys, values)
        return self._attention(
            queries, keys, values, scale=scale, window_size=reach, sinks=sinks, softcap=softcap
        )

    def attend_latent(
        self, queries: mx.array, rotary: mx.array, latent: mx.array, *, scale: float
    ) -> mx.array:
        """`attend`, where a key is `rotary` and then `latent`, and a value is `latent` again.

        Each position's `latent` is stored once. A cache serves either this call or the others.
        """
        queries = queries.astype(mx.result_type(queries, rotary, latent))
        rotary, latent = (self._narrowed(x.astype(queries.dtype)) for x in (rotary, latent))
        self._store(mx.concatenate([rotary, latent], axis=-1))
        (keys,) = self._kept()
        values = keys[..., rotary.shape[-1] :]
        return self._attention(queries, keys, values, scale=scale, window_size=self._reach(0))

    def attend_among(
        self, chosen: mx.array, queries: mx.array, keys: mx.array, values: mx.array, *, scale: float
    ) -> mx.array:
        """`attend`, where each query sees only its `chosen` positions (batch, length, n).

        They must rise, from one that is not after the query's own. Those after it are ignored.
        """
        own = self._positions(queries.shape[2])[..., None]
        queries = queries.astype(mx.result_type(queries, keys, values))
        keys, values = self._extended(keys, values)
        is_seen = chosen <= own
        chosen = mx.where(is_seen, chosen, chosen[..., :1])
        return self._attention_among(chosen, is_seen, queries, keys, values, scale=scale)

    def search(
        self, choose: Callable[..., mx.array], queries: mx.array, keys: mx.array, *, stride: int
    ) -> mx.array:
        """Store `keys` (batch, 1, length, dims), and give `choose(queries, kept, positions)`.

        `kept` (batch, n, dims) is the last key of every `stride` positions, and may go on past the
        sequence's end. `positions` (batch, length) are those of the `queries`, which are (batch,
        heads, length, dims). The result is (batch, length, ...). A cache serves only this call.
        """
        batch, _, length, _ = keys.shape
        positions = mx.broadcast_to(self._positions(length), (batch, length))
        self._store(self._narrowed(keys))
        return self._searched(choose, queries, positions, stride)

    def append(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        """Store the next positions, and return the keys and values that any of them sees.

        If `offset` is an array, their shape cannot follow it, so they keep their unused ends.
        `mx.fast.scaled_dot_product_attention` skips those if it is given the keys unchanged, or
        else `length=cache.offset`.
        """
        self._store(keys, values)
        keys, values = self._kept()
        return keys, values

    # What subclasses change.

    def _narrowed(self, heads: mx.array) -> mx.array:
        """Keys or values in the form in which they are stored."""
        return heads

    def _store(self, *new: mx.array) -> None:
        """Write the next positions of each buffer."""
        start, end = self.offset, self.offset + new[0].shape[2]
        if not isinstance(end, mx.array):
            if not self.state and not start and not self._reserved:
                # Most caches never get a second call, as in training, so this one copies nothing.
                self.state, self.offset = tuple(heads[...] for heads in new), end
                return
            self.state = self.state or tuple(heads[:, :, :0] for heads in new)
            self.reserve(max(end, self._reserved))
        pairs = zip(self.state, new, strict=True)
        self.state = tuple(_written(buffer, heads, start) for buffer, heads in pairs)
        self.offset = end

    def _kept(self) -> tuple[mx.array, ...]:
        """What `_attention` reads for the positions that were stored last."""
        if isinstance(self.offset, mx.array):
            return filled_to(self.state[0], self.offset), *self.state[1:]
        return tuple(buffer[:, :, : self.offset] for buffer in self.state)

    def _extended(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        """`_kept`, once these are among them."""
        return self.append(keys, values)

    def _attention(self, *operands: mx.array, **options: Any) -> mx.array:
        queries, keys, values = operands
        return mx.fast.scaled_dot_product_attention(queries, keys, values, mask="causal", **options)

    def _attention_among(
        self, chosen: mx.array, is_seen: mx.array, *operands: mx.array, scale: float
    ) -> mx.array:
        queries, keys, values = operands
        nothing = mx.zeros((*chosen.shape[:2], keys.shape[2]), mx.bool_)
        mask = mx.put_along_axis(nothing, chosen, mx.array(True), axis=-1)[:, None]
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)

    def _searched(
        self, choose: Callable[..., mx.array], queries: mx.array, positions: mx.array, stride: int
    ) -> mx.array:
        return choose(queries, self._kept()[0][:, 0, stride - 1 :: stride], positions)

    def _positions(self, length: int) -> mx.array:
        """Those of the next tokens, (batch, length) or (1, length)."""
        return mx.array(self.offset).reshape(-1, 1) + mx.arange(length)

    def _reach(self, window: int) -> int:
        """The `window_size` of the attention ops."""
        if 0 < self.window < window:
            raise ValueError(
                f"A ring of {self.window} positions cannot serve a window of {window}."
            )
        return window or self.window or -1


class RingCache(KVCache):
    """The keys and values that a sliding window of `window` positions can still see."""

    def __init__(self, window: int) -> None:
        if window < 1:
            raise ValueError(f"A sliding window must hold 1 position or more, not {window}.")
        super().__init__()
        self.window = window
        self._first = 0
        # `state` is a view of its end.
        self._seen: tuple[mx.array, ...] = ()

    def reserve(self, length: int) -> None:
        """A ring needs no room ahead."""

    def _store(self, *new: mx.array) -> None:
        start, length = int(self.offset), new[0].shape[2]
        first = max(start + 1 - self.window, 0)
        if start and first < self._first:
            raise ValueError(f"A sliding window's cache cannot go back to position {start}.")
        if start:
            seen = slice(first - self._first, start - self._first)
            pairs = zip(self.state, new, strict=True)
            new = tuple(mx.concatenate([old[:, :, seen], heads], axis=2) for old, heads in pairs)
        self._seen, self.state = new, tuple(heads[:, :, -self.window :] for heads in new)
        self.offset = start + length
        self._first = self.offset - self.capacity

    def _kept(self) -> tuple[mx.array, ...]:
        return self._seen


class SharedCache(KVCache):
    """For a layer that attends to the keys and values of an earlier one, whose cache is `source`.

    It stores nothing: `attend` must be given the keys and values that `source` has just stored.
    """

    def __init__(self, source: KVCache) -> None:
        super().__init__((), source.offset)
        self.source, self.window = source, source.window

    def reserve(self, length: int) -> None:
        """Only the source needs room."""

    def _store(self, *new: mx.array) -> None:
        raise TypeError("A SharedCache stores nothing. Call its attend.")

    def _extended(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        self.offset = self.source.offset
        return self.source._kept()

    def _attention(self, *operands: mx.array, **options: Any) -> mx.array:
        return self.source._attention(*operands, **options)


class RecurrentState:
    """One array of a fixed `shape` for each sequence, which starts as zeros."""

    def __init__(self, shape: Sequence[int], dtype: mx.Dtype = mx.float32) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self.state: mx.array | None = None

    @property
    def nbytes(self) -> int:
        """The bytes that it holds."""
        return 0 if self.state is None else self.state.nbytes

    def scan(self, step: Callable[..., tuple[mx.array, mx.array]], *inputs: mx.array) -> mx.array:
        """Call `step(state, *inputs)`, keep the new state that it returns, and give its output.

        `step` returns `(output, state)`. The inputs and the output are (batch, length, ...), and
        the state is (batch, *shape). Only inside `step` may one position depend on another.
        """
        state = self.state
        if state is None:
            state = mx.zeros((inputs[0].shape[0], *self.shape), self.dtype)
        output, state = step(state, *inputs)
        self.state = state.astype(self.dtype)
        return output


class FixedCache:
    """The keys and values of cross-attention, made once from an encoder's output.

    `project` takes that output (batch, length, dims) to keys and values, each of shape
    (batch, heads, length, head_dim).
    """

    def __init__(self, project: Callable[[mx.array], tuple[mx.array, mx.array]]) -> None:
        self.project = project
        self.state: tuple[mx.array, ...] = ()

    @property
    def nbytes(self) -> int:
        """The bytes that it holds."""
        return sum(buffer.nbytes for buffer in self.state)

    def fill(self, encoded: mx.array) -> None:
        """Keep the keys and values of `encoded`."""
        self.state = self.project(encoded)

    def attend(self, queries: mx.array, *, scale: float) -> mx.array:
        """The attention of queries (batch, heads, length, head_dim) over all that was kept."""
        if not self.state:
            raise ValueError("Cross-attention needs an encoder's output. Give it to `fill` first.")
        return mx.fast.scaled_dot_product_attention(queries, *self.state, scale=scale)


State: TypeAlias = KVCache | RecurrentState | FixedCache
# What one block keeps.
BlockState: TypeAlias = State | tuple[State, ...]


def _resized(buffer: mx.array, capacity: int) -> mx.array:
    batch, heads, length, head_dim = buffer.shape
    resized = mx.zeros((batch, heads, capacity + -capacity % _BLOCK, head_dim), buffer.dtype)
    if length:
        resized[:, :, :length] = buffer
    return resized


def _written(buffer: mx.array, new: mx.array, start: int | mx.array) -> mx.array:
    batch, _, length, _ = new.shape
    if not isinstance(start, mx.array):
        buffer[:, :, start : start + length] = new
    elif start.ndim == 0:
        return mx.slice_update(buffer, new, start[None], (2,))
    else:
        places = start[:, None] + mx.arange(length)
        buffer[mx.arange(batch)[:, None], :, places] = new.swapaxes(1, 2)
    return buffer
