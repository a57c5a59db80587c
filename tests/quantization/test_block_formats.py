"""mxfp4, mxfp8 and nvfp4, and the affine mode's single bit."""

import numpy as np
import pytest

import lazulite.core as mx
from lazulite import nn

MODES = ("mxfp4", "mxfp8", "nvfp4")


def values(a):
    return np.array(a.astype(mx.float32))


def varied_rows():
    """Rows over many magnitudes, a third of them on a coarse grid that makes ties."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 128))
    rows[::3] = np.round(rows[::3] * 8) / 4
    rows[7, :64] = 0
    return (rows * 2.0 ** rng.integers(-12, 11, (300, 1))).astype(np.float32)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "options", [*({"mode": mode} for mode in MODES), {"bits": 1}, {"mode": "nvfp4", "scaled": 1}]
)
def test_the_bits_are_those_of_mlx(reference, options, dtype):
    def round_trip(mx, scaled=False, **options):
        w = mx.array(varied_rows()).astype(getattr(mx, dtype))
        if scaled:
            options["global_scale"] = mx.abs(w).max().astype(mx.float32)
        parts = mx.quantize(w, **options)
        back = mx.dequantize(*parts, **options, dtype=mx.float32)
        return [np.array(a.astype(mx.float32) if a.dtype == w.dtype else a) for a in (*parts, back)]

    ours, theirs = round_trip(mx, **options), round_trip(reference("mlx.core"), **options)
    for our, their in zip(ours[:-1], theirs[:-1], strict=True):
        np.testing.assert_array_equal(our, their, strict=True)
    if "mode" in options:
        np.testing.assert_array_equal(ours[-1], theirs[-1])


@pytest.mark.parametrize("mode", MODES)
def test_values_on_the_grid_survive(mode):
    grid = mx.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    w = mx.tile(mx.concatenate([grid, -grid]), (3, 2)) * mx.array([[1], [8], [2**-5]])
    assert mx.dequantize(*mx.quantize(w, mode=mode), mode=mode).tolist() == w.tolist()


@pytest.mark.parametrize("mode", MODES)
def test_a_nan_spoils_its_group_alone(mode):
    w = mx.ones((1, 64)).at[0, 3].add(float("nan"))
    back = mx.dequantize(*mx.quantize(w, mode=mode), mode=mode)[0]
    assert mx.isnan(back[3]) and not mx.isnan(back[32:]).any()


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_products_and_their_transforms_are_those_of_the_expanded_weights(mode, transpose):
    parts = mx.quantize(mx.random.normal((3, 64, 64)), mode=mode)
    dense = mx.dequantize(*parts, mode=mode, dtype=mx.float32)
    dense = dense.mT if transpose else dense
    x, chosen = mx.random.normal((3, 5, 64)), mx.array([2, 0, 2])
    options = {"transpose": transpose, "mode": mode}
    for packed, plain in [
        (lambda x: mx.quantized_matmul(x, *parts, **options), lambda x: x @ dense),
        (
            lambda x: mx.gather_qmm(x, *parts, rhs_indices=chosen, **options),
            lambda x: x @ dense[chosen],
        ),
    ]:
        for transform in (
            lambda f: f(x),
            lambda f: mx.compile(f)(x),
            lambda f: mx.vjp(f, [x], [x])[1][0],
            lambda f: mx.jvp(f, [x], [-x])[1][0],
            lambda f: mx.vmap(f)(mx.stack([x, 2 * x])),
        ):
            np.testing.assert_allclose(transform(packed), transform(plain), atol=2e-3)
        assert packed(x.astype(mx.bfloat16)).dtype == mx.bfloat16


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4"])
def test_the_kernels_read_every_code_and_scale(instruction_set, mode):
    rng, group = np.random.default_rng(0), 32 if mode == "mxfp4" else 16
    for groups in (1, 3, 37):
        words = mx.array(rng.integers(0, 2**32, (256, groups * group // 8), np.uint32))
        scales = np.arange(256)[:, None] ^ rng.integers(0, 4, (256, groups))
        if mode == "mxfp4":  # Sums would overflow at the top, which is NaN.
            scales[228:] = 255
        parts = words, mx.array(scales, mx.uint8)
        dense = np.array(mx.dequantize(*parts, mode=mode, dtype=mx.float32), np.float64)
        unit = np.abs(dense).max(1) + 2.0**-110
        for rows in (1, 3, 7):
            x = mx.array(rng.normal(size=(rows, dense.shape[1])), mx.float32)
            found = np.array(mx.quantized_matmul(x, *parts, mode=mode))
            assert (np.isnan(found) == np.isnan(unit)).all()
            np.testing.assert_allclose(found / unit, np.array(x) @ dense.T / unit, atol=1e-4)
        rows = mx.quantized_matmul(
            mx.ones((256, 1, 1)), *(a[:, None] for a in parts), transpose=False, mode=mode
        )
        np.testing.assert_array_equal(rows[:, 0], dense)


@pytest.mark.parametrize("mode", ["affine", *MODES])
def test_float32_products_have_float32_accuracy(mode):
    x, w = (mx.random.normal((n, 1024), key=mx.random.key(n)) for n in (9, 64))
    parts = mx.quantize(w, mode=mode)
    dense = np.array(mx.dequantize(*parts, mode=mode, dtype=mx.float32), np.float64)

    def product(x, transpose=True):
        return mx.quantized_matmul(x, *parts, transpose=transpose, mode=mode)

    for rows in (x, x[:1]):  # Activations of 16 bits would be off by 2e-3.
        np.testing.assert_allclose(product(rows), np.array(rows) @ dense.T, atol=1e-4)
    assert mx.array_equal(mx.jvp(product, [-x], [x])[1][0], product(x))
    back = mx.vjp(lambda y: product(y, False), [product(x)], [x])[1][0]
    assert mx.array_equal(back, product(x))


def test_a_profile_counts_the_products_of_a_host_node_once():
    x, w = mx.ones((128, 256)), mx.ones((256, 256))
    mx.eval(x, w)
    with mx.profile() as profile:
        mx.eval(mx.segmented_mm(x, w, mx.array([[0, 100], [100, 256]])))
    assert profile.costs["matmul"].calls == 2 and profile.costs["host"].bytes == 0
    assert sum(cost.seconds for cost in profile.costs.values()) <= profile.seconds


def test_global_scales_belong_to_their_matrices():
    w = mx.random.normal((2, 4, 32)) * mx.array([1e-4, 1e4])[:, None, None]
    x, chosen, tops = mx.random.normal((3, 1, 32)), mx.array([1, 0, 1]), mx.abs(w).max((1, 2))

    def through(a, top):
        parts = mx.quantize(a, mode="nvfp4", global_scale=top)
        return *parts, mx.dequantize(*parts, mode="nvfp4", global_scale=top, dtype=mx.float32)

    words, scales, dense = map(mx.stack, zip(*map(through, w, tops), strict=True))
    found = mx.gather_qmm(x, words, scales, rhs_indices=chosen, mode="nvfp4", global_scale=tops)
    unit = tops[chosen][:, None, None]
    np.testing.assert_allclose(found / unit, x @ dense[chosen].mT / unit, atol=1e-3)
    wanted = through(x, mx.abs(x).max())[2] @ dense[chosen].mT
    for weights in [(words, scales), (w,)]:
        found = mx.gather_qqmm(
            x, *weights, rhs_indices=chosen, global_scale_x=mx.abs(x).max(), global_scale_w=tops
        )
        np.testing.assert_allclose(found / unit, wanted / unit, atol=1e-3)


@pytest.mark.parametrize("mode", MODES)
def test_qqmm_is_that_of_mlx(reference, mode):
    def product(mx):
        x, w = (mx.random.normal((n, 64), key=mx.random.key(n)) for n in (3, 8))
        return mx.qqmm(x, *mx.quantize(w, mode=mode), mode=mode)

    np.testing.assert_allclose(product(mx), product(reference("mlx.core")), atol=1e-3)


def test_qqlinear_trains_dense_and_runs_packed():
    layer = nn.Linear(64, 4, bias=False).to_quantized(mode="mxfp8", quantize_input=True)
    x = mx.random.normal((3, 64))
    y, gradients = nn.value_and_grad(layer, lambda: layer(x).sum())()
    rounded = mx.dequantize(*mx.quantize(x, mode="mxfp8"), mode="mxfp8", dtype=mx.float32)
    np.testing.assert_allclose(gradients["weight"], mx.ones((4, 3)) @ rounded, atol=1e-6)
    text = repr(layer)
    assert layer.eval().weight.dtype == mx.uint32 and repr(layer) == text
    np.testing.assert_allclose(layer(x).sum(), y, atol=1e-5)
    assert list(layer.train().parameters()) == ["weight"] and layer.weight.shape == (4, 64)


@pytest.mark.parametrize("mode", MODES)
def test_layers_use_their_mode(mode):
    model = nn.Sequential(nn.Embedding(10, 64), nn.Linear(64, 3))
    nn.quantize(model, mode=mode)
    table, linear = (mx.dequantize(m.weight, m.scales, mode=mode) for m in model.layers)
    tokens = mx.array([1, 7])
    assert model.layers[0](tokens).tolist() == table[tokens].tolist()
    wanted = values(table[tokens]) @ values(linear).T + values(model.layers[1].bias)
    np.testing.assert_allclose(values(model(tokens)), wanted, atol=4e-3)
    assert model.layers[1].biases is None
    assert list(model.layers[1].unfreeze().trainable_parameters()) == ["bias"]


@pytest.mark.parametrize("mode", [None, "affine", *MODES])
def test_a_gathered_product_copies_no_unused_matrix(mode):
    w = mx.random.normal((128, 64, 64)).astype(mx.bfloat16)
    parts, x = mx.quantize(w, mode=mode) if mode else [w.mT], mx.ones((4, 1, 1, 64))
    mx.eval(parts, x)
    mx.reset_peak_memory()
    before, chosen = mx.get_active_memory(), mx.array([[3, 90]] * 4)
    if mode:
        mx.eval(mx.gather_qmm(x, *parts, rhs_indices=chosen, mode=mode))
    else:
        mx.eval(mx.gather_mm(x, *parts, rhs_indices=chosen))
    assert mx.get_peak_memory() - before < parts[0].nbytes / 6
