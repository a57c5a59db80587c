"""The presets `q4` and `q8`: a layout for each matrix, and its rounding without calibration."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import lazulite.core as mx
from lazulite.convert.grids import Scheme as Scheme
from lazulite.convert.grids import fit_grid
from lazulite.core.ops.packing import GROUP_SIZES, pack_bits, read_layout

Packed: TypeAlias = tuple[mx.array, mx.array, mx.array]
"""Words, scales and biases, as `mx.quantize` returns them."""

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

PRESETS = {"q4": 4, "q8": 8}
_ALLOWANCE = 1.1  # the size of `q4` over that of Q4_0
# Layers by the usual last part of their paths: the nearer the front, the more their errors cost.
_VALUES, _DOWN = "v_proj", "down_proj"
_BY_SENSITIVITY = (_VALUES, _DOWN, "k_proj", "up_proj", "gate_proj", "o_proj", "q_proj")
_BLOCK = 2**18  # values whose search stays in the cache

_log = logging.getLogger(__name__)


def choose_schemes(
    shapes: Shapes,
    preset: str,
    *,
    embedding: str | None = None,
    output: str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    symmetric: bool = False,
) -> dict[str, Scheme]:
    """A scheme for each matrix of `shapes`, in the model's order. One left out stays dense.

    `embedding` and `output` name the matrices at the model's two ends, which may be the same one.
    With `bits` or `group_size`, all matrices get the same. `symmetric` asks for GGUF's Q4_0 or
    Q8_0, where the output matrix has 8 bits either way.
    """
    if preset not in PRESETS:
        raise ValueError(f"The preset must be q4 or q8, not {preset!r}.")
    is_overridden = bits is not None or group_size is not None
    if symmetric and group_size is None:
        group_size = 32
    group_size, bits = read_layout(
        "quantize", group_size, PRESETS[preset] if bits is None else bits, "affine"
    )
    if symmetric and (bits not in (4, 8) or group_size != 32):
        raise ValueError(
            f"A GGUF file is written with 4 or 8 bits in groups of 32, not {bits} bits in groups "
            f"of {group_size}. Write a folder instead."
        )

    schemes = _fitted(shapes, Scheme(bits, group_size, symmetric))
    _report_misfits(shapes, schemes, group_size)
    if output is not None and output in schemes and (symmetric or not is_overridden):
        schemes[output] = schemes[output]._replace(bits=8)
    if bits == 4 and not (symmetric or is_overridden):
        inner = {name: shape for name, shape in shapes.items() if name not in (embedding, output)}
        schemes = _spend_allowance(shapes, schemes, output, _upgrades(inner))
    return schemes


def _fitted(shapes: Shapes, scheme: Scheme) -> dict[str, Scheme]:
    """`scheme` for each matrix, with its group shrunk until it divides the matrix's width."""
    return {
        name: scheme._replace(group_size=size)
        for name, shape in shapes.items()
        if (size := math.gcd(shape[-1], scheme.group_size)) in GROUP_SIZES
    }


def _report_misfits(shapes: Shapes, schemes: dict[str, Scheme], group_size: int) -> None:
    outcomes = {
        "got smaller groups": [n for n, s in schemes.items() if s.group_size != group_size],
        "stayed dense": [name for name in shapes if name not in schemes],
    }
    notes = [
        f"{names[0]}{f' and {len(names) - 1} more' if names[1:] else ''} {outcome}"
        for outcome, names in outcomes.items()
        if names
    ]
    if notes:
        _log.warning("Groups of %d do not divide every width: %s.", group_size, "; ".join(notes))


def _spend_allowance(
    shapes: Shapes,
    schemes: dict[str, Scheme],
    output: str | None,
    upgrades: Iterable[dict[str, Scheme]],
) -> dict[str, Scheme]:
    """Take each upgrade that keeps the model within the allowance."""
    sizes = {name: math.prod(shapes[name]) for name in schemes}
    allowed = _ALLOWANCE * sum(n * (8.5 if name == output else 4.5) for name, n in sizes.items())
    for upgrade in upgrades:
        trial = dict(schemes)
        for name in upgrade.keys() & schemes.keys():
            if schemes[name].bits == 4:
                trial[name] = upgrade[name]
        # A group has a scale and a bias, of 16 bits each.
        if sum(sizes[name] * (s.bits + 32 / s.group_size) for name, s in trial.items()) <= allowed:
            schemes = trial
    return schemes


def _upgrades(shapes: Shapes) -> Iterator[dict[str, Scheme]]:
    """Better schemes for some matrices, those that gain most for their bytes first.

    They have 4 or 8 bits, since products with 5 or 6 take more than twice as long as either.
    Layers with names of their own come last, the smallest first.
    """
    kinds: dict[str, dict[str, tuple[int, ...]]] = {kind: {} for kind in _BY_SENSITIVITY}
    for name, shape in shapes.items():
        kinds.setdefault(name.removesuffix(".weight").rpartition(".")[2], {})[name] = shape
    others = [of_a_kind for kind, of_a_kind in kinds.items() if kind not in _BY_SENSITIVITY]
    others.sort(key=lambda of_a_kind: sum(map(math.prod, of_a_kind.values())))

    yield _fitted(kinds[_VALUES], Scheme(8, 64))
    for name in list(reversed(kinds[_DOWN]))[: len(kinds[_DOWN]) // 10]:
        yield _fitted({name: shapes[name]}, Scheme(8, 64))
    for of_a_kind in (*(kinds[kind] for kind in _BY_SENSITIVITY), *others):
        yield _fitted(of_a_kind, Scheme(4, 32))


def quantize_matrix(w: mx.array, scheme: Scheme) -> Packed:
    """Round `w`, one matrix or a stack, to the nearest points of the grids that fit it best."""
    every_row = w.flatten(0, -2)
    step = max(_BLOCK // w.shape[-1], 1)
    blocks = []
    for start in range(0, len(every_row), step):
        rows = every_row[start : start + step]
        groups = mx.contiguous(rows.reshape(-1, scheme.group_size).T.astype(mx.float32))
        grid = fit_grid(groups, mx.ones((scheme.group_size, 1)), scheme, w.dtype)
        parts = (grid.codes(groups).T, grid.scales, grid.biases)
        codes, scales, biases = (part.reshape(len(rows), -1) for part in parts)
        blocks.append(pack(codes, scales, biases, scheme.bits))
        mx.eval(blocks[-1])
    words, scales, biases = (
        mx.concatenate(parts).reshape(*w.shape[:-1], -1) for parts in zip(*blocks, strict=True)
    )
    return words, scales, biases


def pack(codes: mx.array, scales: mx.array, biases: mx.array, bits: int) -> Packed:
    """A matrix of codes in words, with its scales and biases laid out as the kernels read them."""
    words = pack_bits(codes.astype(mx.uint8), bits)
    return words, mx.contiguous(scales), mx.contiguous(biases)
