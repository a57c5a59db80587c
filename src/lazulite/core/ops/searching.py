"""Ops that find elements: by truth, by order and by equality."""

from operator import index
from typing import Literal, SupportsIndex, overload

from lazulite import _native
from lazulite._native import array, as_array, bool_, int32, uint32, uint64
from lazulite.core.kit.arguments import as_arrays, as_dtype, flatten_all
from lazulite.core.kit.op import ScalarOrArray, StreamOrDevice, op
from lazulite.core.kit.sizes import index_dtype
from lazulite.core.ops.creation import full, ones, zeros, zeros_like
from lazulite.core.ops.elementwise import isnan, minimum

__all__ = ["nonzero", "searchsorted", "unique", "where"]

_where = _native.elementwise_ops["where"]


def _pick(a: array, indices: array) -> array:
    return _native.gather(a, [indices], (0,), 0)


def flat_nonzero(name: str, a: array) -> array:
    """The places of the nonzero elements in the flattened `a`, which is evaluated."""
    mask = flatten_all(_native.cast(a, bool_))
    dtype = index_dtype(mask.size)
    try:
        _native.eval(mask)
    except _native.OutOfRangeError:
        raise
    except ValueError as error:
        if not _native.is_traced(mask):
            raise
        raise ValueError(
            f"[{name}] The shape of the result depends on values, which are not known under "
            "compile or vmap. Use where(condition, x, y) to keep the shape fixed."
        ) from error
    ranks = _native.scan("cumsum", _native.cast(mask, dtype), 0, False, False)
    count = int(ranks[-1] + mask[-1]) if mask.size else 0
    # Of the elements that share a rank, the last is the nonzero one; trailing zeros get a spare.
    places = _native.arange(0, 1, mask.size, dtype)
    return _native.scatter("scatter_max", zeros(count + 1, dtype), places, [ranks], (0,), 0)[:count]


def nonzero_indices(name: str, a: array) -> tuple[array, ...]:
    """`nonzero`, with errors that name the op `name`."""
    if a.ndim == 0:
        raise ValueError(f"[{name}] Expected one axis or more; use atleast_1d on a scalar.")
    places = flat_nonzero(name, a)
    indices = []
    for size in a.shape[:0:-1]:
        indices.append(places % max(size, 1))
        places = places // max(size, 1)
    return (places, *reversed(indices))


@op
def nonzero(a: array, /, *, stream: StreamOrDevice = None) -> tuple[array, ...]:
    """The indices of the nonzero elements in row-major order, as one vector for each axis.

    They are int32, or int64 if `a` has 2^31 elements or more.
    It evaluates `a`, and so is not available under `compile` and `vmap`.
    """
    return nonzero_indices("nonzero", as_array(a))


@overload
def where(condition: array, /, *, stream: StreamOrDevice = None) -> tuple[array, ...]: ...
@overload
def where(
    condition: ScalarOrArray,
    x: ScalarOrArray,
    y: ScalarOrArray,
    /,
    *,
    stream: StreamOrDevice = None,
) -> array: ...
@op
def where(
    condition: ScalarOrArray,
    x: ScalarOrArray | None = None,
    y: ScalarOrArray | None = None,
    /,
    *,
    stream: StreamOrDevice = None,
) -> array | tuple[array, ...]:
    """`x` where `condition` is nonzero and `y` elsewhere; without those, `nonzero(condition)`."""
    if x is not None and y is not None:
        return _where(condition, x, y)
    if x is not None or y is not None:
        raise TypeError("[where] Expected both x and y, or neither.")
    return nonzero_indices("where", as_array(condition))


def _sorts_before(a: array, b: array) -> array:
    return (a < b) | (isnan(b) & ~isnan(a))


@op
def searchsorted(
    sorted_sequence: array,
    values: ScalarOrArray,
    /,
    side: Literal["left", "right"] = "left",
    *,
    stream: StreamOrDevice = None,
) -> array:
    """The first ("left") or last ("right") uint32 place where each value keeps a vector sorted."""
    sequence, targets = as_arrays(sorted_sequence, values)
    if sequence.ndim != 1:
        raise ValueError(f"[searchsorted] Expected a vector, but received {sequence.shape}.")
    if side not in ("left", "right"):
        raise ValueError(f"[searchsorted] Expected side 'left' or 'right', but received {side!r}.")
    places = zeros_like(targets, uint32 if sequence.size < 2**32 else uint64)
    # Bisection: each answer is one of the `candidates` places that start at `places`.
    candidates = sequence.shape[0] + 1
    while candidates > 1:
        half = candidates // 2
        probe = _pick(sequence, places + (half - 1))
        passed = _sorts_before(probe, targets) if side == "left" else ~_sorts_before(targets, probe)
        places = _where(passed, places + half, places)
        candidates -= half
    return places


def _unique_parts(flat: array, size: int, fill: array | None) -> tuple[array, array, array, array]:
    """The values, first indices, inverse and counts of a vector that is not empty."""
    order = _native.sort("argsort", flat, 0)
    ordered = _pick(flat, order)
    opens_group = _native.concatenate([zeros(1, bool_), ordered[1:] != ordered[:-1]], 0)
    groups = _native.scan("cumsum", _native.cast(opens_group, uint32), 0, False, True)
    slots = [minimum(groups, size)]  # groups that do not fit share a spare slot
    tally = zeros(size + 1, index_dtype(flat.size))
    counts = _native.scatter("scatter_add", tally, ones((), tally.dtype), slots, (0,), 0)
    unset = full(size + 1, flat.size, uint32)
    firsts = _native.scatter("scatter_min", unset, order, slots, (0,), 0)
    present = counts[:size] > 0
    firsts = _where(present, firsts[:size], order[0])
    values = _pick(flat, firsts)
    if fill is not None:
        values = _where(present, values, fill)
    clamped = minimum(groups, max(size - 1, 0))
    inverse = _native.scatter("scatter", zeros_like(order), clamped, [order], (0,), 0)
    return values, firsts, inverse, counts[:size]


@op
def unique(
    a: array,
    /,
    size: SupportsIndex,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    fill_value: ScalarOrArray | None = None,
    *,
    stream: StreamOrDevice = None,
) -> array | tuple[array, ...]:
    """The distinct elements of `a` in ascending order, cut or padded to `size`.

    The padding is `fill_value`, by default the smallest element, and has a count of zero. On
    request follow: where each first occurs in the flattened `a`, which of them each element of `a`
    is, and how often each occurs.
    """
    a, size = as_array(a), index(size)
    if size < 0:
        raise ValueError(f"[unique] The size cannot be negative, but is {size}.")
    fill = None if fill_value is None else as_dtype(fill_value, a.dtype)
    if fill is not None:
        if fill.size != 1:
            raise ValueError(f"[unique] Expected one fill value, but received {fill.shape}.")
        fill = fill.reshape(())
    if a.size:
        values, firsts, inverse, counts = _unique_parts(flatten_all(a), size, fill)
    elif size and fill is None:
        raise ValueError("[unique] An empty array has nothing to pad with; give a fill_value.")
    else:
        values = full(size, 0 if fill is None else fill, a.dtype)
        firsts, inverse, counts = zeros(size, uint32), zeros(0, uint32), zeros(size, int32)
    extras = [
        (firsts, return_index),
        (inverse.reshape(a.shape), return_inverse),
        (counts, return_counts),
    ]
    wanted = [extra for extra, is_wanted in extras if is_wanted]
    return (values, *wanted) if wanted else values
