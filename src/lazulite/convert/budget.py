"""`--bits-per-weight`: the schemes that each matrix may have, and the bits there are for all."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import lazulite.core as mx
from lazulite.convert.block_types import WRITABLE
from lazulite.convert.gguf_layout import GGUFLayout
from lazulite.convert.grids import AnyScheme, Scheme, bits_of
from lazulite.convert.quantization import Shapes
from lazulite.convert.sensitivity import Option, allocate, measure
from lazulite.convert.streaming import StreamedModel
from lazulite.core.ops.block_types import BLOCK_TYPES
from lazulite.core.ops.packing import GROUP_SIZES
from lazulite.formats import Tensor

_AFFINE = [Scheme(bits, group) for bits in (2, 3, 4, 5, 6, 8) for group in GROUP_SIZES]


class Budget(NamedTuple):
    """At most `bits_per_weight` over all tensors. Sensitivities are measured on `tokens`."""

    bits_per_weight: float
    tokens: Sequence[int]

    def spend(
        self,
        streamed: StreamedModel,
        tensors: Mapping[str, Tensor],
        matrices: Shapes,
        dtype: mx.Dtype,
        gguf: GGUFLayout | None,
        *,
        is_informed: bool,
    ) -> dict[str, AnyScheme]:
        """The `matrices`' schemes. `tensors` has all the others as they will be stored."""
        every: Sequence[AnyScheme] = [BLOCK_TYPES[name] for name in WRITABLE] if gguf else _AFFINE
        sizes = {
            name: {
                scheme: bits_of(scheme, dtype)
                * math.prod(shape)
                * (gguf.copies(name) if gguf else 1)
                for scheme in every
                if shape[-1] % scheme.group_size == 0
            }
            for name, shape in matrices.items()
        }
        sizes = {name: own for name, own in sizes.items() if own}
        others = {name: tensor for name, tensor in tensors.items() if name not in sizes}
        fixed = 8 * (gguf.total_bytes(others) if gguf else sum(t.nbytes for t in others.values()))
        count = sum(tensor.size for tensor in tensors.values())
        # The figure is reported with three decimals, and must not be rounded up past the bound.
        allowed = math.floor(round(self.bits_per_weight * 1000, 6)) / 1000 * count - fixed
        if (least := sum(min(own.values()) for own in sizes.values())) > allowed:
            fewest = math.ceil((least + fixed) / count * 100) / 100
            raise ValueError(
                f"This model takes at least {fewest} bits a weight in "
                f"{'GGUF' if gguf else 'this format'}, which is more than "
                f"{self.bits_per_weight}.{' A folder may hold it in fewer.' if gguf else ''}"
            )
        options = {
            name: [
                Option(scheme, bits, found.damage(scheme, dtype, is_informed=is_informed))
                for scheme, bits in sizes[name].items()
            ]
            for name, found in measure(streamed, self.tokens, sizes).items()
        }
        return allocate(options, allowed)
