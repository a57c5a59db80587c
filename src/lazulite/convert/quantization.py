"""The presets `q4` and `q8` outside GGUF: one of MLX's affine layouts for each matrix."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from lazulite.convert.grids import Scheme
from lazulite.core.ops.packing import GROUP_SIZES, read_layout

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

PRESETS = {"q4": 4, "q8": 8}
_ALLOWANCE = 1.1  # the size of `q4` over that of Q4_0
# Layers by the usual last part of their paths: the nearer the front, the more their errors cost.
_VALUES, _DOWN = "v_proj", "down_proj"
_BY_SENSITIVITY = (_VALUES, _DOWN, "k_proj", "up_proj", "gate_proj", "o_proj", "q_proj")

_log = logging.getLogger(__name__)


def choose_schemes(
    shapes: Shapes,
    preset: str,
    *,
    embedding: str | None = None,
    output: str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
) -> dict[str, Scheme]:
    """A scheme for each matrix of `shapes`, in the model's order. One left out stays dense.

    `embedding` and `output` name the matrices at the model's two ends, which may be the same one.
    With `bits` or `group_size`, all matrices get the same.
    """
    if preset not in PRESETS:
        raise ValueError(f"The preset must be q4 or q8, not {preset!r}.")
    is_overridden = bits is not None or group_size is not None
    group_size, bits = read_layout(
        "quantize", group_size, PRESETS[preset] if bits is None else bits, "affine"
    )

    schemes = _fitted(shapes, Scheme(bits, group_size))
    _report_misfits(shapes, schemes, group_size)
    if output is not None and output in schemes and not is_overridden:
        schemes[output] = schemes[output]._replace(bits=8)
    if bits == 4 and not is_overridden:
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
