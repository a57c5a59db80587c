"""Layers against their formulas, in float64."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit, softmax

import lazulite.core as mx
from lazulite import nn
from lazulite.utils import tree_map


@pytest.fixture
def rng():
    mx.random.seed(0)
    return np.random.default_rng(0)


def array(a):
    return mx.array(a, mx.float64)


def randomize(layer, rng):
    """Gives the layer random weights, and returns them as NumPy arrays."""
    weights = tree_map(lambda a: rng.normal(0, 0.5, a.shape), layer.trainable_parameters())
    layer.update(tree_map(array, weights))
    return weights


def check(found, expected, tolerance=1e-10):
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(np.array(found), expected, rtol=tolerance, atol=tolerance)


def standardize(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def test_linear_maps(rng):
    x, z = rng.normal(size=(2, 5, 3)), rng.normal(size=(2, 5, 4))
    w = randomize(layer := nn.Linear(3, 6), rng)
    check(layer(array(x)), x @ w["weight"].T + w["bias"])
    w = randomize(layer := nn.Bilinear(3, 4, 6), rng)
    check(layer(array(x), array(z)), np.einsum("btj,oji,bti->bto", z, w["weight"], x) + w["bias"])
    w = randomize(layer := nn.Embedding(7, 3), rng)
    check(layer(mx.array([[6, 0]])), w["weight"][np.array([[6, 0]])])
    check(layer.as_linear(array(x)), x @ w["weight"].T)


def test_norms(rng):
    x = rng.normal(3, 2, (2, 3, 5, 6))
    runs, strided = x.reshape(2, 15, 2, 3), x.reshape(2, 15, 3, 2)
    for layer, expected in [
        (nn.RMSNorm(6), x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)),
        (nn.LayerNorm(6), standardize(x, -1)),
        (nn.InstanceNorm(6, affine=True), standardize(x, (1, 2))),
        (nn.BatchNorm(6), standardize(x, (0, 1, 2))),
        (nn.GroupNorm(2, 6), standardize(strided, (1, 2))),
        (nn.GroupNorm(2, 6, pytorch_compatible=True), standardize(runs, (1, 3))),
    ]:
        w = randomize(layer, rng)
        check(layer(array(x)), expected.reshape(x.shape) * w["weight"] + w.get("bias", 0))


def test_norms_of_large_float16_values(rng):
    x = rng.normal(0, 3000, (4, 50, 2)).astype(np.float16)
    for layer, axes in [
        (nn.InstanceNorm(2), 1),
        (nn.GroupNorm(1, 2), (1, 2)),
        (nn.BatchNorm(2), (0, 1)),
    ]:
        layer.set_dtype(mx.float16)
        y = layer(mx.array(x))
        assert y.dtype == mx.float16
        check(y, standardize(x.astype(float), axes), 1e-3)


def test_batch_norm_tracks_statistics_for_evaluation(rng):
    x = rng.normal(3, 2, (5, 2))
    layer = nn.BatchNorm(2, momentum=0.25)
    layer(array(x))
    mean, variance = x.mean(0) / 4, 0.75 + x.var(0, ddof=1) / 4
    check(layer.eval()(array(x)), (x - mean) / np.sqrt(variance + 1e-5))
    check(layer.running_var, variance)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_convolutions_and_their_transposes(rng, axes):
    x, space = rng.normal(size=(2, *(8,) * axes, 3)), tuple(range(1, axes + 1))
    w = randomize(layer := getattr(nn, f"Conv{axes}d")(3, 4, 2, 2, 1, 2), rng)
    padded = np.pad(x, [(0, 0), *[(1, 1)] * axes, (0, 0)])
    every_other = (slice(None), *(slice(None, None, 2),) * axes)
    windows = sliding_window_view(padded, (3,) * axes, space)[every_other + every_other]
    y = np.tensordot(windows, np.moveaxis(w["weight"], (0, -1), (-1, 0)), axes + 1)
    check(layer(array(x)), y + w["bias"])

    # The transpose is the adjoint: <conv(x), z> = <x, transposed(z)>.
    transposed = getattr(nn, f"ConvTranspose{axes}d")(4, 3, 2, 2, 1, 2, 1, bias=False)
    transposed.weight = array(w["weight"].swapaxes(0, -1))
    z = rng.normal(size=y.shape)
    check(mx.sum(array(x) * transposed(array(z))), (y * z).sum())


def test_random_pooling(rng):
    for _ in range(40):
        axes = int(rng.integers(1, 4))
        kernel, stride = rng.integers(1, 4, (2, axes))
        stride, padding = (kernel if rng.random() < 0.4 else stride), rng.integers(kernel) // 2
        x = rng.normal(size=(2, *rng.integers(3, 8, axes), 3))
        for kind, fill, reduce in [("Max", -np.inf, np.max), ("Avg", 0, np.mean)]:
            padded = np.pad(x, [(0, 0), *((p, p) for p in padding), (0, 0)], constant_values=fill)
            windows = sliding_window_view(padded, kernel, tuple(range(1, axes + 1)))
            windows = windows[:, *(slice(None, None, step) for step in stride)]
            layer = getattr(nn, f"{kind}Pool{axes}d")(kernel, stride, padding)
            reversed_view = array(x[..., ::-1].copy())[..., ::-1]
            check(layer(reversed_view), reduce(windows, tuple(range(-axes, 0))))


def test_ties_in_a_window_share_the_gradient():
    x = mx.array([1.0, 1.0, 0.0, 1.0]).reshape(1, 2, 2, 1)
    for layer in (nn.MaxPool2d(2), nn.MaxPool2d(2, 1)):
        gradient = mx.grad(lambda x, layer=layer: 3 * layer(x).sum())(x)
        assert gradient.flatten().tolist() == pytest.approx([1, 1, 0, 1])


def test_padding_never_wins_a_pool_of_integers():
    pooled = nn.MaxPool1d(2, 1, 1)(mx.array([[[-100], [-7]]], mx.int8))
    assert (pooled.dtype, pooled.tolist()) == (mx.int8, [[[-100], [-7], [-7]]])


def test_upsampling(rng):
    x = rng.normal(size=6)
    signal, steps = array(x[None, :, None]), np.arange(6)
    halves = (np.arange(12) - 0.5) / 2
    for layer, expected in [
        (nn.Upsample(2), x.repeat(2)),
        (nn.Upsample(0.5), x[::2]),
        (nn.Upsample(1.4), x[[0, 1, 1, 2, 3, 4, 4, 5]]),
        (nn.Upsample(2, "linear"), np.interp(halves, steps, x)),
        (nn.Upsample(2, "linear", True), np.interp(np.linspace(0, 5, 12), steps, x)),
        (nn.Upsample(1, "cubic"), x),
        (
            nn.Upsample(0.5, "linear", antialias=True),
            np.convolve(x, [1, 3, 3, 1])[2:-2:2] / [7, 8, 7],
        ),
    ]:
        check(layer(signal)[0, :, 0], expected)
    # With a = -0.5, the cubic kernel follows a parabola exactly.
    parabola = nn.Upsample(2, "cubic", antialias=True)(array(steps[None, :, None] ** 2.0))
    check(parabola[0, 3:-3, 0], halves[3:-3] ** 2)
    assert nn.Upsample(2, "cubic")(signal.astype(mx.float16)).dtype == mx.float16


def test_upsampling_matches_pytorch(reference, rng):
    torch = reference("torch")
    x = rng.normal(size=(2, 6, 8, 3))
    for mode in ("linear", "cubic"):
        for scale in (2, 0.5):
            for flags in ({}, {"align_corners": True}, {"antialias": True}):
                expected = torch.nn.functional.interpolate(
                    torch.tensor(x).movedim(-1, 1), None, scale, f"bi{mode}", **flags
                )
                check(nn.Upsample(scale, mode, **flags)(array(x)), expected.movedim(1, -1).numpy())


def test_recurrent_layers(rng):
    x, start = rng.normal(size=(2, 5, 3)), rng.normal(size=(2, 4))

    def elman(w, x, h, c):
        return np.tanh(x @ w["Wxh"].T + h @ w["Whh"].T + w["bias"]), c

    def gru(w, x, h, c):
        xs, hs = np.split(x @ w["Wx"].T + w["b"], 3, -1), np.split(h @ w["Wh"].T, 3, -1)
        reset, update = expit(xs[0] + hs[0]), expit(xs[1] + hs[1])
        return update * h + (1 - update) * np.tanh(xs[2] + reset * (hs[2] + w["bhn"])), c

    def lstm(w, x, h, c):
        i, f, g, o = np.split(x @ w["Wx"].T + h @ w["Wh"].T + w["bias"], 4, -1)
        c = expit(f) * c + expit(i) * np.tanh(g)
        return expit(o) * np.tanh(c), c

    for layer, advance in [(nn.RNN(3, 4), elman), (nn.GRU(3, 4), gru), (nn.LSTM(3, 4), lstm)]:
        w = randomize(layer, rng)
        for given in ([], [array(start)]):
            states = [(start * len(given), 0 * start)]
            for step in x.swapaxes(0, 1):
                states.append(advance(w, step, *states[-1]))
            hidden, cells = np.stack(states[1:], axis=2)
            found = layer(array(x), *given)
            if advance is lstm:
                check(mx.stack(list(found)), [hidden, cells])
            else:
                check(found, hidden)


def test_rope_turns_pairs(rng):
    x = rng.normal(size=(2, 3, 5, 8))
    angles = np.arange(2, 7)[:, None] * 0.5 / 100 ** (np.arange(4) / 4)
    apart, neighbours = x[..., :4] + 1j * x[..., 4:], x[..., ::2] + 1j * x[..., 1::2]
    for fraction, turned in [(None, 1), (0.5, [1, 1, 0, 0])]:
        turn = np.exp(1j * angles * turned)
        for traditional, expected in [
            (False, np.concatenate([(apart * turn).real, (apart * turn).imag], -1)),
            (True, (neighbours * turn).view(float)),
        ]:
            layer = nn.RoPE(8, traditional, 100, 0.5, partial_rotary_factor=fraction)
            check(layer(array(x), offset=2), expected, 1e-6)
            assert layer.parameters() == {}


def test_additive_position_encodings():
    angles = np.arange(3)[:, None] * [1, 0.1, 0.01]
    encoded = nn.SinusoidalPositionalEncoding(6, 0.01)(mx.arange(3))
    check(encoded, np.hstack([np.sin(angles), np.cos(angles)]) / np.sqrt(3), 1e-6)
    slopes = 2.0 ** -np.array([2, 4, 6, 8, 1, 3])[:, None, None]
    check(nn.ALiBi()(mx.ones((1, 6, 2, 3)), offset=1), [1 - slopes * [[1, 0, 1], [2, 1, 0]]])


def attend(w, x, memory, mask=0):
    q, k, v = (
        (source @ w[f"{name}_proj"]["weight"].T).reshape(2, -1, 2, 3)
        for name, source in [("query", x), ("key", memory), ("value", memory)]
    )
    scores = softmax(np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(3) + mask, -1)
    return np.einsum("bhqk,bkhd->bqhd", scores, v).reshape(x.shape) @ w["out_proj"]["weight"].T


@pytest.mark.parametrize("norm_first", [True, False])
def test_transformer(rng, norm_first):
    source, target = rng.normal(size=(2, 5, 6)), rng.normal(size=(2, 4, 6))
    model = nn.Transformer(6, 2, 1, 1, norm_first=norm_first)
    w = randomize(model, rng)
    mask = np.triu(np.full((4, 4), -np.inf), 1)

    def norm(w, x):
        return standardize(x, -1) * w["weight"] + w["bias"]

    def mlp(w, x):
        hidden = (x @ w["linear1"]["weight"].T + w["linear1"]["bias"]).clip(0)
        return hidden @ w["linear2"]["weight"].T + w["linear2"]["bias"]

    def stack(w, x, *branches):
        (layer,) = w["layers"]
        for number, branch in enumerate([*branches, mlp], start=1):
            ln = layer[f"ln{number}"]
            x = x + branch(layer, norm(ln, x)) if norm_first else norm(ln, x + branch(layer, x))
        return norm(w["ln"], x)

    memory = stack(w["encoder"], source, lambda w, x: attend(w["attention"], x, x))
    expected = stack(
        w["decoder"],
        target,
        lambda w, x: attend(w["self_attention"], x, x, mask),
        lambda w, x: attend(w["cross_attention"], x, memory),
    )
    additive = nn.MultiHeadAttention.create_additive_causal_mask(4)
    for causal in (additive, additive == 0, "causal"):
        check(model(array(source), array(target), None, causal, None), expected)


def test_dropout(rng):
    x = mx.ones((40, 2, 3, 4, 50), mx.float16)
    for layer, given, shared in [
        (nn.Dropout(0.75), x, ()),
        (nn.Dropout2d(0.75), x[:, 0], (1, 2)),
        (nn.Dropout3d(0.75), x, (1, 2, 3)),
    ]:
        y = np.array(layer(given))
        assert layer.eval()(given) is given
        assert y.dtype == np.float16
        assert set(np.unique(y)) == {0, 4}
        assert (y == 0).mean() == pytest.approx(0.75, abs=0.03)
        assert tuple(axis for axis in range(y.ndim) if not np.ptp(y, axis).any()) == shared


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Linear(0, 2), r"\[Linear\] 'input_dims' must be positive"),
        (lambda: nn.Dropout2d(1), r"\[Dropout2d\] The probability"),
        (lambda: nn.Dropout3d()(mx.ones((2, 2, 2))), "4 or 5 dimensions"),
        (lambda: nn.GELU("quick"), "'quick'"),
        (lambda: nn.LayerNorm(2, eps=0), "'eps' must be positive"),
        (lambda: nn.GroupNorm(3, 4), "do not divide"),
        (lambda: nn.GroupNorm(2, 4)(mx.ones((2, 3))), r"shape \(2, 3\)"),
        (lambda: nn.InstanceNorm(2)(mx.ones((3, 2))), "at least 3 dimensions"),
        (lambda: nn.BatchNorm(2)(mx.ones((1, 2))), "more than one value"),
        (lambda: nn.BatchNorm(2)(mx.ones((4, 2, 1))), "the last of size 2"),
        (lambda: nn.Conv1d(3, 4, 1, groups=2), "divisible"),
        (lambda: nn.Conv2d(1, 1, (1, 2, 3)), "'kernel_size' must be an integer or a tuple of 2"),
        (lambda: nn.Conv2d(1, 1, 3, padding="same"), "'padding' must be an integer"),
        (lambda: nn.ConvTranspose1d(1, 1, 3, stride=0), "'stride' must be positive"),
        (lambda: nn.MaxPool1d(2, padding=-1), "'padding' must be zero or more"),
        (lambda: nn.MaxPool1d(4)(mx.ones((1, 3, 1))), "larger than the padded input"),
        (lambda: nn.AvgPool2d(1)(mx.ones((1, 3, 1))), "must have 4 dimensions"),
        (lambda: nn.Upsample(2, "bilinear"), "'bilinear'"),
        (lambda: nn.Upsample(0), "must be positive"),
        (lambda: nn.Upsample(2, antialias=True), "antialias"),
        (lambda: nn.Upsample((2, 2))(mx.ones((1, 3, 1))), "needs 1"),
        (lambda: nn.Upsample(2)(mx.ones((1, 3))), "at least 3 dimensions"),
        (lambda: nn.RNN(1, 1, nonlinearity="relu"), "callable"),
        (lambda: nn.LSTM(1, 1)(mx.ones((2, 0, 1))), "at least one step"),
        (lambda: nn.RoPE(4, freqs=mx.ones(4)), r"shape \(2,\)"),
        (lambda: nn.RoPE(4, freqs=mx.ones(2), partial_rotary_factor=1), "not both"),
        (lambda: nn.RoPE(4, partial_rotary_factor=0), r"in \(0, 1\]"),
        (lambda: nn.SinusoidalPositionalEncoding(3), "even"),
        (lambda: nn.MultiHeadAttention(4, 3), "not divisible by 3 heads"),
        (lambda: nn.MultiHeadAttention(2, 1)(*[mx.ones((3, 2))] * 3), "3 dimensions"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
