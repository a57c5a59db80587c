"""Attention for sequences of different lengths: packed end to end, or in a cache of pages.

Packed arrays are (tokens, heads, features), and sequence i is `offsets[i] : offsets[i + 1]`.
A cache is (pages, page size, ...), and a sequence's row in a page table lists its pages in order.
"""

import itertools
from typing import Unpack

import lazulite.core as mx
from lazulite.core.kit.arguments import as_dtype, new_handle
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.ops._attention import Options, attend
from lazulite.ops._common import (
    at_least,
    evaluated,
    from_zero,
    integers,
    require_rank,
    require_shape,
    within,
)

__all__ = ["paged_attention", "varlen_attention", "write_pages"]


class _Packing:
    """Moves packed sequences into a batch that is padded to the longest, and back."""

    def __init__(self, name: str, x: mx.array, offsets: mx.array, longest: int | None) -> None:
        require_rank(name, "packed sequences", x, 3)
        offsets, self.tokens = integers(name, "offsets", offsets), x.shape[0]
        if offsets.ndim != 1 or offsets.size < 2:
            raise ValueError(f"[{name}] Expected two or more offsets, not {offsets.shape}.")
        if longest is None:
            known = evaluated(name, offsets, "Give the greatest length of a sequence.")
            lengths = [end - start for start, end in itertools.pairwise(known)]
            if (known[0], known[-1]) != (0, self.tokens) or min(lengths) < 0:
                raise ValueError(f"[{name}] Offsets must rise from 0 to {self.tokens}: {known}.")
            longest = max(lengths)
        self.longest = at_least(name, "a greatest length", longest, 0)
        self.starts, self.ends = offsets[:-1], offsets[1:]
        self.lengths = within(self.ends - self.starts, self.longest)

    def padded(self, x: mx.array, *, at_front: bool) -> mx.array:
        """(batch, heads, longest, features), with zeros as padding."""
        first = self.ends - self.longest if at_front else self.starts
        rows = first[:, None] + mx.arange(self.longest)
        is_real = (rows >= self.starts[:, None]) & (rows < (self.starts + self.lengths)[:, None])
        return mx.where(is_real[..., None, None], x[rows * is_real], 0).swapaxes(1, 2)

    def packed(self, batch: mx.array) -> mx.array:
        """The inverse of padding at the front."""
        tokens = mx.arange(self.tokens)
        sequences = mx.searchsorted(self.ends, tokens, "right")
        return batch[sequences, :, self.longest - (self.ends[sequences] - tokens)]


@op
def varlen_attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    query_offsets: mx.array,
    key_offsets: mx.array,
    max_queries: int | None = None,
    max_keys: int | None = None,
    *,
    stream: StreamOrDevice = None,
    **options: Unpack[Options],
) -> mx.array:
    """`attention` within each of the sequences that are packed as (tokens, heads, features).

    Sequence i is `offsets[i] : offsets[i + 1]`. The offsets are evaluated, unless `max_queries`
    and `max_keys` bound the lengths; then a longer sequence raises when the result is evaluated.
    """
    name = "varlen_attention"
    queries = _Packing(name, q, query_offsets, max_queries)
    keys = _Packing(name, k, key_offsets, max_keys)
    require_shape(name, "values", v, (*k.shape[:2], *v.shape[-1:]))
    k, v = (keys.padded(x, at_front=False) for x in (k, v))
    # Queries are padded at the front, so that the last one lines up with the last key.
    result = attend(name, queries.padded(q, at_front=True), k, v, None, keys.lengths, options)
    return queries.packed(result)


@op
def paged_attention(
    q: mx.array,
    key_cache: mx.array,
    value_cache: mx.array,
    page_table: mx.array,
    lengths: mx.array,
    *,
    query_offsets: mx.array | None = None,
    max_queries: int | None = None,
    stream: StreamOrDevice = None,
    **options: Unpack[Options],
) -> mx.array:
    """`attention` of `q` (B, H, Tq, D) to caches of shape (pages, page size, Hkv, features).

    Sequence i has `lengths[i]` keys, in the pages that row i of `page_table` lists; the rest of
    the row is ignored. With `query_offsets`, `q` and the result are packed, as `varlen_attention`
    has them. The pages in the table are copied for each call.
    """
    name = "paged_attention"
    table, lengths = integers(name, "pages", page_table), integers(name, "lengths", lengths)
    require_rank(name, "a key cache", key_cache, 4)
    require_shape(name, "a value cache", value_cache, key_cache.shape[:3] + value_cache.shape[-1:])
    require_rank(name, "a page table", table, 2)
    require_shape(name, "lengths", lengths, table.shape[:1])
    pages, page_size = key_cache.shape[:2]
    in_use = page_size * mx.arange(table.shape[1]) < lengths[:, None]
    table = from_zero(mx.where(in_use, table, 0), pages)
    k, v = (cache[table].flatten(1, 2).swapaxes(1, 2) for cache in (key_cache, value_cache))
    if query_offsets is None:
        return attend(name, q, k, v, None, lengths, options)
    queries = _Packing(name, q, query_offsets, max_queries)
    result = attend(name, queries.padded(q, at_front=True), k, v, None, lengths, options)
    return queries.packed(result)


@op
def write_pages(
    cache: mx.array, values: mx.array, slots: mx.array, *, stream: StreamOrDevice = None
) -> mx.array:
    """`cache` (pages, page size, ...) with each of `values` (tokens, ...) in its slot.

    A slot is `page * page size + offset`, and a negative one marks a token to leave out. As with
    any update, the cache is not copied if nothing else holds the old one.
    """
    slots, values = integers("write_pages", "slots", slots), as_dtype(values, cache.dtype)
    require_rank("write_pages", "slots", slots, 1)
    if cache.ndim < 2 or not all(cache.shape[:2]):
        raise ValueError(f"[write_pages] Expected (pages, page size, ...), not {cache.shape}.")
    require_shape("write_pages", "values", values, (slots.size, *cache.shape[2:]))
    result = new_handle(cache)
    if not slots.size:
        return result
    # A token that is left out repeats the last real write, or failing that rewrites slot 0.
    tokens = mx.arange(slots.size)
    sources = mx.where(slots < 0, mx.where(slots < 0, 0, tokens).max(), tokens)
    values = mx.where(mx.any(slots >= 0), values[sources], cache[0, 0])
    result[tuple(mx.divmod(mx.maximum(slots[sources], 0), cache.shape[1]))] = values
    return result
