"""Activations, gated ones, and forms of the softmax."""

import numpy as np

import lazulite.core as mx
from lazulite import nn, ops
from ops.inputs import X, off_corners
from ops.pytorch import KEY, F, entry, exact, normwise, torch
from ops.rows import case
from ops.table.reductions import LINES
from ops.table.unary import points


def halved(activation):
    def gated(x, axis=-1, **options):
        gate, value = x.chunk(2, axis)
        return activation(gate, **options) * value

    return gated


def gelu(x, approximate=False):
    return F.gelu(x, approximate="tanh" if approximate else "none")


def masked_lines(rng, shape, dtype):
    values = np.where(rng.random(shape) < 0.3, -np.inf, rng.normal(size=shape))
    values[0] = values[:, 0] = -np.inf
    return values


def slopes_of(x, lower, upper):
    """What `rrelu` draws from the key."""
    return torch.from_numpy(np.array(mx.random.uniform(lower, upper, tuple(x.shape), key=KEY)))


HALVED = [case(X(5, 34)), case(X(3, 4, 5), 1), case(X(0, 2)), case(X(4, 3)).raises()]
PRODUCTS = [case(X(5, 33), X(5, 33))]


ROWS = [
    exact("relu relu_", nn.relu, F.relu, points()),
    exact("relu6", nn.relu6, F.relu6, points()),
    exact(
        "prelu",
        nn.prelu,
        lambda x, slopes: F.prelu(x.movedim(-1, 1), slopes).movedim(1, -1),
        [*points(X(1)), case(X(4, 5, 9, fill=off_corners), X(9))],
    ),
    entry(
        "rrelu_with_noise_backward",
        lambda x, lower, upper, training: ops.rrelu(x, lower, upper, training, key=KEY),
        lambda x, lower, upper, training: (
            x.where(x > 0, x * slopes_of(x, lower, upper)) if training else F.rrelu(x, lower, upper)
        ),
        [*points(0.1, 0.4, False), *points(0.1, 0.4, True), case(X(3), 0.4, 0.1, True).raises()],
    ),
    exact("threshold threshold_backward", ops.threshold, F.threshold, points(0.3, -20.0)),
    exact("softshrink softshrink_out", nn.softshrink, F.softshrink, points(0.5) + points(2.0)),
    entry("elu elu_ elu_backward", nn.elu, F.elu, points() + points(0.3)),
    # The derivative of `F.celu` rounds 1 / alpha to float32.
    entry(
        "celu celu_", nn.celu, lambda x, alpha=1: alpha * F.elu(x / alpha), points() + points(0.3)
    ),
    entry("selu selu_", nn.selu, F.selu, points()),
    entry("log_sigmoid", nn.log_sigmoid, F.logsigmoid, points()),
    entry("silu silu_ silu_backward", nn.silu, F.silu, points()),
    entry("hardsigmoid", ops.hardsigmoid, lambda x: F.relu6(x + 3) / 6, points()),
    entry("hardswish_", nn.hardswish, F.hardswish, points()),
    entry(
        "softplus",
        lambda x, beta: nn.softplus(beta * x) / beta,
        lambda x, beta: F.softplus(x, beta, threshold=50),
        points(1) + points(2),
    ),
    # In the negative tail, 1 + erf(x) cancels in PyTorch too.
    normwise("gelu gelu_ gelu_backward", nn.gelu, gelu, points()),
    normwise("gelu_tanh", nn.gelu_approx, lambda x: gelu(x, True), points(), listed=False),
    entry("glu glu_backward", nn.glu, F.glu, HALVED),
    entry("swiglu_forward swiglu_backward", ops.swiglu, halved(F.silu), HALVED),
    exact("reglu dreglu", ops.reglu, halved(F.relu), HALVED),
    normwise("geglu dgeglu", ops.geglu, halved(gelu), [*HALVED, case(X(5, 34), approximate=True)]),
    entry("silu_and_mul", lambda x, y: nn.silu(x) * y, lambda x, y: F.silu(x) * y, PRODUCTS),
    normwise("gelu_and_mul", lambda x, y: nn.gelu(x) * y, lambda x, y: gelu(x) * y, PRODUCTS),
    normwise("log_softmax log_softmax_backward", nn.log_softmax, torch.log_softmax, LINES),
    normwise(
        "scaled_softmax_forward scaled_softmax_backward",
        lambda x, scale: mx.softmax(scale * x, -1),
        lambda x, scale: torch.softmax(scale * x, -1),
        [case(X(2, 2, 5, 33), scale) for scale in (0.1, 0.125)],
    ),
    entry(
        "_safe_softmax",
        ops.safe_softmax,
        torch.ops.aten._safe_softmax,
        [*LINES, *(case(X(6, 9, fill=masked_lines), axis) for axis in (0, 1))],
    ),
]
