"""Random numbers, as pure functions of a key. A seed gives the numbers that it gives in MLX.

A function that is given no key splits one off the calling thread's state, which `seed` sets.
"""

import math
import operator
import os
import threading
from collections.abc import Iterator, Sequence

from lazulite import _native
from lazulite._native import (
    Dtype,
    array,
    as_array,
    bfloat16,
    complex64,
    float16,
    float32,
    float64,
    int32,
    int64,
    uint32,
    uint64,
)
from lazulite.core.kit.arguments import as_dtype, normalize_axis
from lazulite.core.kit.op import ScalarOrArray, StreamOrDevice, op
from lazulite.core.linalg._spectral import SquareRoot
from lazulite.core.ops.elementwise import (
    abs,
    erf,
    erfinv,
    exp,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    sign,
    where,
)
from lazulite.core.ops.searching import searchsorted
from lazulite.core.ops.shapes import broadcast_shapes

__all__ = [
    "bernoulli",
    "categorical",
    "gumbel",
    "key",
    "laplace",
    "multivariate_normal",
    "normal",
    "permutation",
    "randint",
    "seed",
    "split",
    "state",
    "truncated_normal",
    "uniform",
]

_Shape = Sequence[int]

_BELOW_ONE = {float16: 1 - 2**-11, bfloat16: 1 - 2**-8, float32: 1 - 2**-24}
_FLOAT32_INTEGERS = 2**24
_MAX_PENDING_SPLITS = 64


def key(seed: int) -> array:
    """The key for a seed from 0 to 2**64 - 1: two uint32 words."""
    seed = operator.index(seed)
    if not 0 <= seed < 2**64:
        raise TypeError(f"[key] The seed must be an unsigned 64-bit integer, got {seed}.")
    return array([seed >> 32, seed & 0xFFFFFFFF], uint32)


class _RandomState(threading.local):
    """A sequence of one array: the calling thread's key. Each thread starts from fresh entropy.

    Put it among the `inputs` and `outputs` of `compile`, to draw new numbers on each call.
    """

    def __init__(self) -> None:
        self._keys = [key(int.from_bytes(os.urandom(8)))]
        self._pending_splits = 0

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> array:
        return self._keys[index]

    def __setitem__(self, index: int, value: array) -> None:
        self._keys[index] = _native.identity(_checked_key("random.state", value))

    def __iter__(self) -> Iterator[array]:
        return iter(self._keys)

    def __reduce__(self) -> str:
        """There is one state, so copies and pickles refer to it by name."""
        return "state"

    def tree(self) -> list[array]:
        """The list that holds this thread's key, for transforms to read and refill."""
        return self._keys

    def _next_key(self) -> array:
        pair = _native.random_bits(self._keys[0], (2, 2), 4)
        self._keys[0] = pair[0]
        # Draws that nobody evaluates would otherwise leave an ever longer chain of splits.
        self._pending_splits += 1
        if self._pending_splits >= _MAX_PENDING_SPLITS and not _native.is_traced(pair):
            self._pending_splits = 0
            _native.eval(pair)
        return pair[1]


state = _RandomState()


def seed(seed: int) -> None:
    """Seed the calling thread's random state."""
    state.tree()[0] = key(seed)


def _checked_key(caller: str, key: object) -> array:
    if not isinstance(key, array):
        raise TypeError(f"[{caller}] Expected a key from random.key, got {type(key).__name__}.")
    if key.dtype is not uint32 or key.shape != (2,):
        raise ValueError(
            f"[{caller}] A key is uint32 of shape (2,), got {key.dtype.name} of shape {key.shape}."
        )
    return key


def _checked_shape(caller: str, shape: _Shape, *parameters: array) -> tuple[int, ...]:
    """`shape` as a tuple, if each parameter broadcasts to it."""
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(
            f"[{caller}] The shape must be a sequence of ints, got {shape!r}."
        ) from None
    if sizes and min(sizes) < 0:
        raise ValueError(f"[{caller}] Sizes cannot be negative, got the shape {sizes}.")
    for parameter in parameters:
        _check_broadcast(caller, parameter.shape, sizes)
    return sizes


def _check_broadcast(caller: str, given: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if given and (
        len(given) > len(shape)
        or any(n not in (1, size) for n, size in zip(given[::-1], shape[::-1], strict=False))
    ):
        raise ValueError(
            f"[{caller}] Parameters of shape {given} do not broadcast to the requested {shape}."
        )


def _real_dtype(caller: str, dtype: Dtype | None) -> Dtype:
    if dtype is None:
        return float32
    if not isinstance(dtype, Dtype):
        raise TypeError(f"[{caller}] Expected a dtype, got {dtype!r}.")
    if dtype.kind != "f":
        raise ValueError(f"[{caller}] Expected a real floating dtype, got {dtype.name}.")
    return dtype


def _key_or_next(caller: str, key: array | None) -> array:
    return state._next_key() if key is None else _checked_key(caller, key)


def _unit(key: array, shape: _Shape, dtype: Dtype = float32) -> array:
    """Uniform in [0, 1)."""
    bits = _native.random_bits(key, shape, 4)
    if dtype is float64:
        # The leading bits are float32's, so a key gives the same numbers in every precision.
        trailing = _native.random_bits(~key, shape, 4) >> 11
        return bits.astype(float64) * 2**-32 + trailing.astype(float64) * 2**-53
    return minimum(bits.astype(float32) * 2**-32, _BELOW_ONE[dtype]).astype(dtype)


def _signed_unit(key: array, shape: _Shape) -> array:
    """Uniform in (-1, 1), as float32."""
    return _unit(key, shape) * 2 - _BELOW_ONE[float32]


@op
def split(key: array, num: int = 2, stream: StreamOrDevice = None) -> array:
    """`num` independent keys made from `key`, as an array of shape (num, 2)."""
    return _native.random_bits(_checked_key("split", key), _checked_shape("split", (num, 2)), 4)


@op
def uniform(
    low: ScalarOrArray = 0,
    high: ScalarOrArray = 1,
    shape: _Shape = (),
    dtype: Dtype | None = float32,
    key: array | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """Uniform numbers: `low + (high - low) * u` with u in [0, 1). Bounds broadcast to `shape`."""
    dtype = _real_dtype("uniform", dtype)
    low, high = as_dtype(low, dtype), as_dtype(high, dtype)
    shape = _checked_shape("uniform", shape, low, high)
    return (high - low) * _unit(_key_or_next("uniform", key), shape, dtype) + low


@op
def normal(
    shape: _Shape = (),
    dtype: Dtype | None = float32,
    loc: ScalarOrArray | None = None,
    scale: ScalarOrArray | None = None,
    key: array | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """Normal numbers with mean `loc` (0) and standard deviation `scale` (1).

    For complex64, the real and the imaginary part each carry half of the variance.
    """
    if dtype is not complex64:
        dtype = _real_dtype("normal", dtype)
    loc = None if loc is None else as_dtype(loc, dtype)
    scale = None if scale is None else as_dtype(scale, dtype)
    shape = _checked_shape("normal", shape, *(p for p in (loc, scale) if p is not None))
    key = _key_or_next("normal", key)
    if dtype is complex64:
        samples = _native.view(erfinv(_signed_unit(key, (*shape, 2))), complex64).reshape(shape)
        if scale is not None:
            samples = samples * scale
    else:
        samples = erfinv(_signed_unit(key, shape)).astype(dtype)
        samples = samples * (math.sqrt(2) if scale is None else math.sqrt(2) * scale)
    return samples if loc is None else samples + loc


@op
def truncated_normal(
    lower: ScalarOrArray,
    upper: ScalarOrArray,
    shape: _Shape | None = None,
    dtype: Dtype | None = float32,
    key: array | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """Standard normal numbers between `lower` and `upper`. `shape` defaults to the bounds'."""
    dtype = _real_dtype("truncated_normal", dtype)
    lower, upper = as_dtype(lower, dtype), as_dtype(upper, dtype)
    low, high = erf(lower / math.sqrt(2)), erf(upper / math.sqrt(2))
    width = high - low
    shape = _checked_shape("truncated_normal", width.shape if shape is None else shape, width)
    inside = width * _unit(_key_or_next("truncated_normal", key), shape, dtype) + low
    # Rounding can carry `inside` past 1, where erfinv has no value.
    samples = math.sqrt(2) * erfinv(minimum(inside, 1))
    return maximum(minimum(samples, upper), lower)


@op
def multivariate_normal(
    mean: array,
    cov: array,
    shape: _Shape = (),
    dtype: Dtype | None = float32,
    key: array | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """Jointly normal vectors with `mean` (..., n) and the semidefinite `cov` (..., n, n).

    The batch shapes broadcast with `shape`, and the result has n as its last axis.
    """
    dtype = _real_dtype("multivariate_normal", dtype)
    if dtype.size < 4:
        raise ValueError(f"[multivariate_normal] Expected float32 or float64, got {dtype.name}.")
    mean, cov = as_dtype(mean, dtype), as_dtype(cov, dtype)
    if not mean.ndim or cov.shape[-2:] != mean.shape[-1:] * 2:
        raise ValueError(
            "[multivariate_normal] Expected a mean of shape (..., n) and a covariance of shape "
            f"(..., n, n), got {mean.shape} and {cov.shape}."
        )
    shape = _checked_shape("multivariate_normal", shape)
    batch = broadcast_shapes(shape, mean.shape[:-1], cov.shape[:-2])
    noise = normal((*batch, 1, mean.shape[-1]), dtype, key=key)
    return mean + (noise @ SquareRoot().apply(cov)[0])[..., 0, :]


@op
def randint(
    low: ScalarOrArray,
    high: ScalarOrArray,
    shape: _Shape = (),
    dtype: Dtype | None = int32,
    key: array | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """Integers from `low` up to but excluding `high`; `low` itself where that range is empty.

    They are rounded down from float32 uniforms, so beyond 2**24 not every integer can occur.
    """
    dtype = int32 if dtype is None else dtype
    if dtype.kind not in "biu":
        raise ValueError(f"[randint] Expected an integer dtype or bool, got {dtype.name}.")
    wide = uint64 if dtype is uint64 else int64
    if isinstance(low, int) and isinstance(high, int):
        high = max(high, low + 1)
        _check_integer_range(low, high, dtype)
        if high - low <= _FLOAT32_INTEGERS < max(-low, high):
            # float32 cannot tell such bounds apart, but it can hold their difference.
            return randint(0, high - low, shape, dtype, key) + array(low, dtype)
        bounds = array(float(low), float32), array(float(high), float32)
        first, last = array(low, wide), array(high - 1, wide)
    else:
        bounds = as_dtype(low, float32), as_dtype(high, float32)
        first, last = as_dtype(low, wide), as_dtype(high, wide)
        last = maximum(last, first + 1) - 1
    shape = _checked_shape("randint", shape, *bounds)
    samples = floor(uniform(*bounds, shape, key=_key_or_next("randint", key))).astype(wide)
    return maximum(minimum(samples, last), first).astype(dtype)


def _check_integer_range(low: int, high: int, dtype: Dtype) -> None:
    count = 256**dtype.size
    least = -count // 2 if dtype.kind == "i" else 0
    if dtype.kind != "b" and not (least <= low and high <= least + count):
        raise ValueError(
            f"[randint] The range from {low} to {high} does not fit {dtype.name}. "
            "Pass a wider dtype."
        )


@op
def bernoulli(
    p: ScalarOrArray = 0.5,
    shape: _Shape | None = None,
    key: array | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """Booleans that are true with probability `p`. `shape` defaults to p's."""
    p = as_array(p)
    if p.dtype.kind != "f":
        raise ValueError(f"[bernoulli] The probability must be a float, got {p.dtype.name}.")
    shape = _checked_shape("bernoulli", p.shape if shape is None else shape, p)
    return _unit(_key_or_next("bernoulli", key), shape) < p


@op
def gumbel(
    shape: _Shape = (),
    dtype: Dtype | None = float32,
    key: array | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """Standard Gumbel numbers, whose distribution function is `exp(-exp(-x))`."""
    dtype, shape = _real_dtype("gumbel", dtype), _checked_shape("gumbel", shape)
    smallest = 2**-24 if dtype is float16 else 2**-64
    return -log(-log(maximum(_unit(_key_or_next("gumbel", key), shape, dtype), smallest)))


@op
def laplace(
    shape: _Shape = (),
    dtype: Dtype | None = float32,
    loc: float = 0.0,
    scale: float = 1.0,
    key: array | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """Laplace numbers, whose density falls as `exp(-abs(x - loc) / scale)`."""
    dtype = _real_dtype("laplace", dtype)
    center, spread = as_dtype(loc, dtype), as_dtype(scale, dtype)
    shape = _checked_shape("laplace", shape, center, spread)
    unit = _signed_unit(_key_or_next("laplace", key), shape)
    return (sign(unit) * log1p(-abs(unit))).astype(dtype) * spread + center


@op
def categorical(
    logits: array,
    axis: int = -1,
    shape: _Shape | None = None,
    num_samples: int | None = None,
    key: array | None = None,
    stream: StreamOrDevice = None,
) -> array:
    """Indices along `axis`, as uint32, drawn with the probabilities `softmax(logits, axis)`.

    The result has the shape of the other axes. Either broadcast that to `shape`, or ask for
    `num_samples` from each distribution, which adds a last axis.
    """
    if not isinstance(logits, array):
        raise TypeError(f"[categorical] Expected an array of logits, got {type(logits).__name__}.")
    if shape is not None and num_samples is not None:
        raise ValueError("[categorical] Pass shape or num_samples, not both.")
    axis, sizes = normalize_axis("categorical", axis, logits.ndim), logits.shape
    classes, batch = sizes[axis], sizes[:axis] + sizes[axis + 1 :]
    if not classes:
        raise ValueError(f"[categorical] Axis {axis} of shape {logits.shape} has nothing to draw.")
    if num_samples is not None:
        logits, shape, batch = logits[..., None], (*batch, num_samples), (*batch, 1)
    shape = batch if shape is None else _checked_shape("categorical", shape)
    _check_broadcast("categorical", batch, shape)
    key = _key_or_next("categorical", key)
    logits = _native.stop_gradient(logits)

    if shape and logits.size == classes:
        return _invert_distribution(logits.reshape(classes), _unit(key, shape))
    axis += len(shape) - len(batch)
    noise = gumbel((*shape[:axis], classes, *shape[axis:]), key=key)
    return _native.arg_reduce("argmax", logits + noise, axis, False)


def _invert_distribution(logits: array, quantiles: array) -> array:
    """Samples of one distribution cost a search each, and no noise for every class."""
    logits = logits.astype(_native.promote_types(logits.dtype, float32))
    peak = _native.reduce("max", logits, None, False)
    weights = where(logits == peak, 1, exp(logits - peak))  # An infinite peak takes all.
    totals = _native.scan("cumsum", weights, 0, False, True)
    targets = quantiles * totals[-1]
    if targets.size == 1:
        passed = _native.reduce("sum", totals <= targets[..., None], -1, False)
    else:
        passed = searchsorted(totals, targets, side="right")
    return minimum(passed, logits.size - 1).astype(uint32)


@op
def permutation(
    x: int | array, axis: int = 0, key: array | None = None, stream: StreamOrDevice = None
) -> array:
    """An array shuffled along `axis`; or, for an int, `range(x)` shuffled, as uint32."""
    if not isinstance(x, array):
        shape = _checked_shape("permutation", (operator.index(x),))
        bits = _native.random_bits(_key_or_next("permutation", key), shape, 4)
        return _native.sort("argsort", bits, 0)
    axis = normalize_axis("permutation", axis, x.ndim)
    return _native.gather(x, [permutation(x.shape[axis], key=key)], [axis], axis)
