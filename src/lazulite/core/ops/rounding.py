"""How the CPU's quantized products round their activations to integers."""

from collections.abc import Callable
from operator import index
from types import SimpleNamespace
from typing import NamedTuple, Self

from lazulite import _native
from lazulite._native import array, float32
from lazulite.core.ops.elementwise import abs, isfinite, rint, where
from lazulite.core.transforms.assumptions import assume

_CPU = _native.Device(_native.DeviceType.cpu)

_choice = SimpleNamespace(bits=None)


def set_quantized_activation_bits(bits: int | None) -> int | None:
    """Round activations to 8 or 16 bits in every quantized product that is made from now on.

    By default, or with None, the layers of a model from `lazulite.load` take 8 bits, and all other
    layers and ops 16. Weights of 8 bits never take 8. It returns the former choice.
    """
    if bits is not None and (bits := index(bits)) not in (8, 16):
        raise ValueError(f"[set_quantized_activation_bits] Expected None, 8 or 16, not {bits}.")
    former: int | None = _choice.bits
    _choice.bits = bits
    return former


def activation_bits() -> int | None:
    """What `set_quantized_activation_bits` last chose. A compiled function follows a change."""
    assume(_choice, ("bits",))
    bits: int | None = _choice.bits
    return bits


class Rounding(NamedTuple):
    """With `refine`, a second product makes up for rounding float32 activations to 16 bits."""

    bits: int
    refine: bool

    @classmethod
    def of_op(cls) -> Self:
        """That of an op that a user calls."""
        return cls(activation_bits() or 16, refine=True)

    @classmethod
    def of_layer(cls, default_bits: int) -> Self:
        """Beside the rounding of a layer's weights, that of its activations matters little."""
        return cls(activation_bits() or default_bits, refine=False)

    def product(
        self, multiply: Callable[[array], array], x: array, span: int | None, weight_bits: float
    ) -> array:
        """`multiply(x)`, also for a vector. It gives a scale to each `span` values, if any."""
        if x.ndim == 1:
            return _native.squeeze(self.product(multiply, x[None], span, weight_bits), [-2])
        product = multiply(x)  # It checks the shapes.
        takes_bytes = self.bits == 8 and weight_bits < 8
        if not self.refine or takes_bytes or span is None or x.dtype is not float32:
            return product
        if _native.default_device() != _CPU:
            return product
        error = _rounding_error(x, span)
        return multiply(x - error) + multiply(error)


def _rounding_error(x: array, span: int) -> array:
    """What the kernels lose when they round `x` to 16-bit integers."""
    groups = _native.unflatten(_native.stop_gradient(x), -1, (-1 if x.shape[-1] else 0, span))
    step = _native.reduce("max", abs(groups), -1, True) / 32767
    error = groups - rint(groups / step) * step
    return _native.flatten(where(isfinite(error), error, 0), -2, -1)
