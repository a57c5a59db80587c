"""Adding an adapter's updates into a model's weights, one matrix at a time."""

import zlib
from dataclasses import replace

import lazulite.core as mx
from lazulite.core.ops.packing import pack_bits, unpack_bits
from lazulite.formats import Quantized, Tensor, expanded
from lazulite.formats.adapters import Adapter

# The share of an update that storing may change.
_TOLERATED = 0.1


class Fuser:
    """Fuses in float32, and measures how much of the update the stored result keeps."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        # Sums of squares, over the matrices stored so far.
        self._updates = self._undone = 0.0

    def __contains__(self, name: str) -> bool:
        """Whether the adapter changes the tensor of this name."""
        if not name.endswith(".weight") or _layer(name) not in self._adapter.updates:
            return False
        return all(factor.any() for factor in self._adapter.factors(_layer(name)))

    def exact(self, name: str, weight: Tensor) -> mx.array:
        """The tensor `name` with its update, in float32."""
        return expanded(weight) + self._update(name)

    def is_held(self, name: str, exact: mx.array, stored: Tensor) -> bool:
        """Whether `stored` differs from `exact` by only a small share of the update."""
        return _squares(expanded(stored) - exact) <= _TOLERATED**2 * _squares(self._update(name))

    def is_below_step(self, name: str, matrix: Quantized) -> bool:
        """Whether the nearest codes would mostly be the old ones."""
        half_steps = matrix.scales.astype(mx.float32) / 2
        return bool(mx.square(self._update(name)).mean() < mx.square(half_steps).mean())

    def rounded(self, name: str, exact: mx.array, dtype: mx.Dtype) -> mx.array:
        """`exact` as `dtype`, rounded at random if the nearest values do not hold the update.

        The nearest value is mostly the old weight. Instead each moves with the probability that
        makes it right on average, which a product over a whole row brings out.
        """
        nearest = exact.astype(dtype)
        if self.is_held(name, exact, nearest):
            return nearest
        # The bits of a float count its steps from zero.
        bits, near = mx.view(nearest, mx.uint16), nearest.astype(mx.float32)
        other = mx.view(mx.where(mx.abs(exact) > mx.abs(near), bits + 1, bits - 1), dtype)
        share = (exact - near) / (other.astype(mx.float32) - near)
        return mx.where(_draws(name, exact.shape) < share, other, nearest)

    def under_same_scales(self, name: str, matrix: Quantized) -> Quantized:
        """The quantized tensor `name` with its update, its codes rounded at random likewise."""
        update, steps = self._update(name), matrix.scales.astype(mx.float32)[..., None]
        moves = mx.where(steps == 0, 0, update.reshape(*steps.shape[:-1], -1) / steps)
        codes = unpack_bits(matrix.weight, matrix.bits)
        moved = codes + mx.floor(moves + _draws(name, moves.shape)).reshape(codes.shape)
        # llama.cpp mishandles the lowest code of 8 bits.
        lowest = mx.minimum(codes, 1) if matrix.bits == 8 else 0
        moved = mx.clip(moved, lowest, 2**matrix.bits - 1).astype(codes.dtype)
        return replace(matrix, weight=pack_bits(moved, matrix.bits))

    def note_stored(self, name: str, weight: Tensor, stored: Tensor) -> None:
        """Count what the tensor `name`, once fused and `stored`, has lost."""
        update = self._update(name)
        errors, size = expanded(stored) - (expanded(weight) + update), _squares(update)
        self._updates += size
        # Errors across the update are the usual price of the type. Those along it undo it.
        self._undone += float((errors * update).sum()) ** 2 / (size or 1)

    @property
    def is_kept(self) -> bool:
        """Whether the tensors that were noted hold the update, if only on average."""
        return self._undone <= _TOLERATED**2 * self._updates

    def require_kept(self, storage: str) -> None:
        """Raise if the tensors that were noted, stored as `storage`, have lost the adapter."""
        if not self.is_kept:
            raise ValueError(
                f"The update in {self._adapter.path} is too small to survive {storage}. Leave out "
                "--dtype and the flags that quantize. For a small model, keep the adapter apart, "
                "and give --adapter-path as you run it."
            )

    def _update(self, name: str) -> mx.array:
        left, right = self._adapter.factors(_layer(name))
        return left @ right


def _layer(name: str) -> str:
    return name.removesuffix(".weight")


def _squares(x: mx.array) -> float:
    return float(mx.square(x).sum())


def _draws(name: str, shape: tuple[int, ...]) -> mx.array:
    """Uniform numbers that depend on `name` alone, so that a conversion can be repeated."""
    return mx.random.uniform(shape=shape, key=mx.random.key(zlib.crc32(name.encode())))
