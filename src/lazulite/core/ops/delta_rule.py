"""The recurrence of gated delta networks."""

from lazulite import _native
from lazulite._native import array, as_array, bool_, float32
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.kit.precision import accumulation_dtype
from lazulite.core.ops.elementwise import where


def _require_shape(role: str, a: array | None, *shapes: tuple[int, ...]) -> None:
    if a is not None and a.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"[gated_delta_update] {role} must have shape {wanted}, not {a.shape}.")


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
    neighbouring value heads. The outputs have the shape of `v` and the dtype of `q`.

    Args:
        gamma: The decay, (B, T, Hv) or (B, T, Hv, Dk).
        beta: The rate of the update, (B, T, Hv).
        initial_state: (B, Hv, Dv, Dk), and zeros by default. The state is float32 or wider.
        mask: (B, T). A step that is false leaves the state alone, and its output is zero.
    """
    q, k, v, gamma, beta = map(as_array, (q, k, v, gamma, beta))
    if q.ndim != 4 or v.ndim != 4 or not q.shape[2] or v.shape[2] % q.shape[2]:
        raise ValueError(
            "[gated_delta_update] Expected q (B, T, Hk, Dk) and v (B, T, Hv, Dv), where Hk divides "
            f"Hv, but received {q.shape} and {v.shape}."
        )
    (batch, length, key_heads, key_size), (heads, value_size) = q.shape, v.shape[2:]
    steps, state_shape = (batch, length, heads), (batch, heads, value_size, key_size)
    _require_shape("k", k, q.shape)
    _require_shape("v", v, (*steps, value_size))
    _require_shape("gamma", gamma, steps, (*steps, key_size))
    _require_shape("beta", beta, steps)
    _require_shape("initial_state", initial_state, state_shape)
    _require_shape("mask", mask, (batch, length))

    dtype = q.dtype if q.dtype.kind == "f" else float32
    wide = accumulation_dtype(dtype)
    q, k, v, gamma, beta = (_native.cast(a, wide) for a in (q, k, v, gamma, beta))
    if heads != key_heads:
        shared = _native.arange(0, 1, heads, _native.int32) // (heads // key_heads)
        q, k = q[:, :, shared], k[:, :, shared]
    gamma = gamma[..., None, None] if gamma.ndim == 3 else gamma[..., None, :]
    if initial_state is None:
        initial_state = _native.broadcast(array(0, wide), state_shape)
    state, outputs = _native.cast(initial_state, wide), []
    for t in range(length):
        key, decayed = k[:, t, :, None], state * gamma[:, t]  # (B, Hv, 1, Dk), (B, Hv, Dv, Dk)
        error = v[:, t, :, None] - key @ decayed.swapaxes(-1, -2)  # (B, Hv, 1, Dv)
        updated = decayed + (error * beta[:, t, :, None, None]).swapaxes(-1, -2) * key
        output = q[:, t, :, None] @ updated.swapaxes(-1, -2)
        if mask is not None:
            counts = _native.cast(mask[:, t, None, None, None], bool_)
            updated, output = where(counts, updated, state), where(counts, output, 0)
        state = updated
        outputs.append(output)
    y = _native.concatenate(outputs, 2).swapaxes(1, 2) if outputs else v
    return [_native.cast(y, dtype), state]
