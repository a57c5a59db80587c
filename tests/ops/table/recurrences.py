"""The recurrences of `fast`."""

import numpy as np

from ops.dtypes import HALVES
from ops.inputs import Mask, X, between
from ops.rows import Row, case


def gated_delta_update(q, k, v, gamma, beta, initial_state=None, mask=None):
    q, k = (np.repeat(a, v.shape[2] // a.shape[2], 2) for a in (q, k))
    state = _first_state(initial_state, (len(v), *v.shape[2:], k.shape[-1]))
    y = np.zeros_like(v)
    for b, t, h in np.ndindex(v.shape[:3]):
        if mask is None or mask[b, t]:
            state[b, h] *= gamma[b, t, h]
            state[b, h] += beta[b, t, h] * np.outer(
                v[b, t, h] - state[b, h] @ k[b, t, h], k[b, t, h]
            )
            y[b, t, h] = state[b, h] @ q[b, t, h]
    return y, state


def selective_scan(x, dt, a, b, c, d=None, initial_state=None, mask=None):
    b, c = (np.repeat(each, x.shape[2] // each.shape[2], 2) for each in (b, c))
    state = _first_state(initial_state, (len(x), *x.shape[2:], b.shape[-1]))
    y = np.zeros_like(x)
    for at in np.ndindex(x.shape[:3]):
        row, t, h = at
        if mask is None or mask[row, t]:
            state[row, h] = np.exp(dt[at] * a[h]) * state[row, h] + dt[at] * np.outer(x[at], b[at])
            y[at] = state[row, h] @ c[at] + (0 if d is None else d[h] * x[at])
    return y, state


def causal_conv1d(x, weight, bias=None, initial_state=None):
    (batch, length, channels), width = x.shape, weight.shape[1]
    seen = np.concatenate([_first_state(initial_state, (batch, width - 1, channels)), x], 1)
    y = np.zeros_like(x)
    for t in range(length):
        y[:, t] = np.einsum("bwc,cw->bc", seen[:, t : t + width], weight)
    return y + (0 if bias is None else bias), seen[:, length:]


def _first_state(given, shape):
    return np.zeros(shape) + (0 if given is None else given)


_CARRIED = {
    "dtypes": ("float32", "float64", *HALVES),
    "refuses": ("complex64",),
    "out": (lambda dtype: dtype, lambda dtype: "float64" if dtype == "float64" else "float32"),
    "fill": between(-1, 1),
    "ulps": 16,
    "scale": "largest",
}

ROWS = [
    Row(
        "fast.gated_delta_update",
        gated_delta_update,
        [
            case(X(1, 3, 2, 4), X(1, 3, 2, 4), X(1, 3, 2, 3), X(1, 3, 2), X(1, 3, 2)),
            case(
                *(X(2, 2, 2, 3), X(2, 2, 2, 3), X(2, 2, 4, 2), X(2, 2, 4, 3), X(2, 2, 4)),
                initial_state=X(2, 4, 2, 3),
                mask=Mask(2, 2),
            ),
            case(
                X(1, 0, 1, 2), X(1, 0, 1, 2), X(1, 0, 1, 3), X(1, 0, 1), X(1, 0, 1), X(1, 1, 3, 2)
            ),
            case(X(1, 1, 2, 2), X(1, 1, 2, 2), X(1, 1, 3, 2), X(1, 1, 3), X(1, 1, 3)).raises(),
            case(X(1, 1, 1, 2), X(1, 1, 1, 2), X(1, 1, 1, 2), X(1, 1, 1, 3), X(1, 1, 1)).raises(),
        ],
        **_CARRIED,
    ),
    Row(
        "fast.selective_scan",
        selective_scan,
        [
            case(X(1, 3, 2, 3), X(1, 3, 2), X(2), X(1, 3, 1, 4), X(1, 3, 1, 4)),
            case(
                *(X(2, 2, 4, 1), X(2, 2, 4), X(4, 3), X(2, 2, 2, 3), X(2, 2, 2, 3), X(4)),
                initial_state=X(2, 4, 1, 3),
                mask=Mask(2, 2),
            ),
            case(X(1, 1, 3, 2), X(1, 1, 3), X(3), X(1, 1, 2, 4), X(1, 1, 2, 4)).raises(),
            case(X(1, 1, 2, 2), X(1, 1, 2), X(2, 3), X(1, 1, 1, 4), X(1, 1, 1, 4)).raises(),
        ],
        **_CARRIED,
    ),
    Row(
        "fast.causal_conv1d",
        causal_conv1d,
        [
            case(X(2, 5, 3), X(3, 3)),
            case(X(2, 2, 19), X(19, 4), X(19), X(2, 3, 19)),
            case(X(1, 2, 3), X(3, 1)),
            case(X(1, 0, 2), X(2, 2), None, X(1, 1, 2)),
            case(X(1, 2, 3), X(2, 3)).raises(),
            case(X(1, 2, 3), X(3, 0)).raises(),
            case(X(1, 2, 3), X(3, 2), None, X(1, 2, 3)).raises(),
        ],
        **_CARRIED,
    ),
]
