"""Recurrences over a sequence, which take a state and give back the next one."""

from lazulite import _native
from lazulite._native import Dtype, array, as_array, bool_, float32
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.kit.precision import accumulation_dtype
from lazulite.core.ops.elementwise import exp, where


def _require_shape(name: str, role: str, a: array | None, *shapes: tuple[int, ...]) -> None:
    if a is not None and a.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"[{name}] {role} must have shape {wanted}, not {a.shape}.")


def _result_dtype(name: str, first: array, *others: array | None) -> Dtype:
    if any(a is not None and a.dtype.kind == "c" for a in (first, *others)):
        raise ValueError(f"[{name}] Expected real arrays, but received a complex one.")
    return first.dtype if first.dtype.kind == "f" else float32


def _state(initial: array | None, shape: tuple[int, ...], dtype: Dtype) -> array:
    if initial is None:
        return _native.broadcast(array(0, dtype), shape)
    return _native.cast(initial, dtype)


def _masked(mask: array, a: array, neutral: float) -> array:
    """`a` (B, T, ...), with `neutral` at the steps that do not count."""
    return where(_native.expand_dims(_native.cast(mask, bool_), range(2, a.ndim)), a, neutral)


def _scan(
    q: array,
    k: array,
    v: array,
    decay: array,
    rate: array | None,
    initial_state: array | None,
    mask: array | None,
) -> list[array]:
    """The recurrence that the delta rule, which has a `rate`, shares with Mamba, which has none."""
    state = _state(initial_state, (v.shape[0], *v.shape[2:], q.shape[3]), q.dtype)
    if mask is not None:
        q, k, v = (_masked(mask, a, 0) for a in (q, k, v))
        decay, rate = _masked(mask, decay, 1), None if rate is None else _masked(mask, rate, 0)
    decay = decay if decay.ndim == 4 else decay[..., None]
    # The kernels keep the state transposed. Callers get a view, so the next call copies nothing.
    y, state = _native.recurrence(q, k, v, decay, state.swapaxes(2, 3), rate)
    return [y, state.swapaxes(2, 3)]


@op
def gated_delta_update(
    q: array,
    k: array,
    v: array,
    gamma: array,
    beta: array,
    initial_state: array | None = None,
    mask: array | None = None,
    stream: StreamOrDevice = None,
) -> list[array]:
    """Runs the gated delta rule over T steps, and returns its outputs and its last state.

    A step is `S *= gamma; S += outer(beta * (v - S @ k), k)`, and its output is `S @ q`. `q` and
    `k` are (B, T, Hk, Dk) and `v` is (B, T, Hv, Dv), where each of the Hk heads serves Hv / Hk
    neighbouring value heads. The outputs have the shape of `v` and the dtype of `q`. Their bits
    do not depend on where a sequence is cut into calls.

    Args:
        gamma: The decay, (B, T, Hv) or (B, T, Hv, Dk).
        beta: The rate of the update, (B, T, Hv).
        initial_state: (B, Hv, Dv, Dk), and zeros by default. The state is float32 or wider.
        mask: (B, T). A step that is false leaves the state alone, and its output is zero.
    """
    name = "gated_delta_update"
    q, k, v, gamma, beta = map(as_array, (q, k, v, gamma, beta))
    if q.ndim != 4 or v.ndim != 4 or not q.shape[2] or v.shape[2] % q.shape[2]:
        raise ValueError(
            f"[{name}] Expected q (B, T, Hk, Dk) and v (B, T, Hv, Dv), where Hk divides "
            f"Hv, but received {q.shape} and {v.shape}."
        )
    (batch, length, _, key_size), (heads, value_size) = q.shape, v.shape[2:]
    steps = (batch, length, heads)
    _require_shape(name, "k", k, q.shape)
    _require_shape(name, "v", v, (*steps, value_size))
    _require_shape(name, "gamma", gamma, steps, (*steps, key_size))
    _require_shape(name, "beta", beta, steps)
    _require_shape(name, "initial_state", initial_state, (batch, heads, value_size, key_size))
    _require_shape(name, "mask", mask, (batch, length))

    dtype = _result_dtype(name, q, k, v, gamma, beta, initial_state)
    q, k, v, gamma, beta = (
        _native.cast(a, accumulation_dtype(dtype)) for a in (q, k, v, gamma, beta)
    )
    y, state = _scan(q, k, v, gamma, beta, initial_state, mask)
    return [_native.cast(y, dtype), state]


@op
def selective_scan(
    x: array,
    dt: array,
    a: array,
    b: array,
    c: array,
    d: array | None = None,
    initial_state: array | None = None,
    mask: array | None = None,
    *,
    stream: StreamOrDevice = None,
) -> list[array]:
    """Runs Mamba's scan over T steps, and returns its outputs and its last state.

    A step is `S = exp(dt * a) * S + outer(dt * x, b)`, and its output is `S @ c + d * x`. `x` is
    (B, T, H, P), and `b` and `c` are (B, T, G, N), where each of the G groups serves H / G
    neighbouring heads. The outputs have the shape and the dtype of `x`. Their bits do not depend
    on where a sequence is cut into calls.

    Args:
        dt: The step sizes, (B, T, H), after any softplus.
        a: The negative rates of decay: (H,) for Mamba-2, or (H, N) for Mamba-1, whose P is 1.
        d: The weight of the skip connection, (H,).
        initial_state: (B, H, P, N), and zeros by default. The state is float32 or wider.
        mask: (B, T). A step that is false leaves the state alone, and its output is zero.
    """
    name = "selective_scan"
    x, dt, a, b, c = map(as_array, (x, dt, a, b, c))
    if x.ndim != 4 or b.ndim != 4 or not b.shape[2] or x.shape[2] % b.shape[2]:
        raise ValueError(
            f"[{name}] Expected x (B, T, H, P) and b (B, T, G, N), where G divides H, but "
            f"received {x.shape} and {b.shape}."
        )
    (batch, length, heads, head_size), (groups, features) = x.shape, b.shape[2:]
    _require_shape(name, "dt", dt, (batch, length, heads))
    _require_shape(name, "a", a, (heads,), (heads, features))
    _require_shape(name, "b", b, (batch, length, groups, features))
    _require_shape(name, "c", c, b.shape)
    _require_shape(name, "d", d, (heads,))
    _require_shape(name, "initial_state", initial_state, (batch, heads, head_size, features))
    _require_shape(name, "mask", mask, (batch, length))

    dtype = _result_dtype(name, x, dt, a, b, c, d, initial_state)
    x, dt, a, b, c = (_native.cast(each, accumulation_dtype(dtype)) for each in (x, dt, a, b, c))
    if mask is not None:  # What a masked step holds, even NaN, reaches no output and no gradient.
        x, dt = _masked(mask, x, 0), _masked(mask, dt, 0)
    dt = dt[..., None]
    decay = exp(dt * (a if a.ndim == 2 else a[:, None]))
    y, state = _scan(c, b, dt * x, decay, None, initial_state, mask)
    if d is not None:
        y = y + _native.cast(d, x.dtype)[:, None] * x
    return [_native.cast(y, dtype), state]


@op
def causal_conv1d(
    x: array,
    weight: array,
    bias: array | None = None,
    initial_state: array | None = None,
    *,
    stream: StreamOrDevice = None,
) -> list[array]:
    """Convolves each channel with its own past, and returns the outputs and the last state.

    `x` is (B, T, C) and `weight` is (C, W), whose last tap weighs the present step. The outputs
    have the shape and the dtype of `x`. Their bits do not depend on where a sequence is cut into
    calls.

    Args:
        bias: (C,).
        initial_state: The W - 1 inputs before the first, (B, W - 1, C), and zeros by default. The
            state is float32 or wider.
    """
    name = "causal_conv1d"
    x, weight = as_array(x), as_array(weight)
    if x.ndim != 3 or weight.ndim != 2 or weight.shape[0] != x.shape[2] or not weight.shape[1]:
        raise ValueError(
            f"[{name}] Expected x (B, T, C) and weight (C, W), with at least one tap, but "
            f"received {x.shape} and {weight.shape}."
        )
    state_shape = (x.shape[0], weight.shape[1] - 1, x.shape[2])
    _require_shape(name, "bias", bias, x.shape[2:])
    _require_shape(name, "initial_state", initial_state, state_shape)

    dtype = _result_dtype(name, x, weight, bias, initial_state)
    wide = accumulation_dtype(dtype)
    # A compiled function arranges constant weights once.
    taps = _native.contiguous(_native.cast(weight, wide).T)
    past = _state(initial_state, state_shape, wide)
    y, state = _native.causal_convolution(_native.cast(x, wide), taps, past)
    if bias is not None:
        y = y + _native.cast(bias, wide)
    return [_native.cast(y, dtype), state]
