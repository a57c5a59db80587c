"""Gathered products give each row the bits of its own product, however the rows are grouped."""

import numpy as np
import pytest
from quantization.random_blocks import MODES, random_blocks

import lazulite.core as mx

EXPERTS, OUTPUTS, INPUTS = 9, 70, 768


def stack_in(mode):
    if mode in MODES:
        return [mx.array(random_blocks(mode, EXPERTS, OUTPUTS, INPUTS))], {"mode": mode}
    layout = {"bits": mode} if isinstance(mode, int) else {"mode": mode}
    return mx.quantize(mx.random.normal((EXPERTS, OUTPUTS, INPUTS)), **layout), layout


def uneven_choices(random):
    """Groups of one row, of a few, of low and of high tiles, of more than a block, and of none."""
    return random.permutation(np.repeat(np.arange(EXPERTS), [1, 2, 3, 4, 0, 7, 12, 31, 270]))


@pytest.mark.parametrize("mode", [*MODES, 2, 3, 4, 5, 6, 8, "mxfp4", "nvfp4", "mxfp8"])
@pytest.mark.parametrize("bits", [8, 16])
def test_each_row_is_its_own_product(mode, bits, choose_bits):
    choose_bits(bits)
    random, (parts, layout) = np.random.default_rng(0), stack_in(mode)
    for chosen in (uneven_choices(random).reshape(-1, 2), np.array([[8, 0], [8, 3], [-1, 0]])):
        x = mx.random.normal((len(chosen), INPUTS)).astype(mx.bfloat16)
        found = mx.gather_qmm(x[:, None, None], *parts, rhs_indices=mx.array(chosen), **layout)
        every = mx.quantized_matmul(x, *parts, **layout)
        wanted = every[mx.array(chosen), mx.arange(len(chosen))[:, None]]
        assert mx.array_equal(found.squeeze(2), wanted)


@pytest.mark.parametrize("tokens", [1, 165])
def test_siblings_in_a_plan_keep_their_own_weights_and_indices(tokens):
    stacks = [stack_in(mode) for mode in ("Q4_K", "Q6_K", 4, "Q4_K")]
    x, chosen = mx.random.normal((tokens, 1, 1, INPUTS)), mx.random.randint(0, 9, (2, tokens, 2))

    def products(x, first, second):
        x = x.astype(mx.float16)
        return [
            mx.gather_qmm(x, *parts, rhs_indices=index, **layout)
            for (parts, layout), index in zip(stacks, [first, first, first, second], strict=True)
        ]

    for found, wanted in zip(mx.compile(products)(x, *chosen), products(x, *chosen), strict=True):
        assert mx.array_equal(found, wanted)


@pytest.mark.parametrize("index", [EXPERTS, -EXPERTS - 1])
def test_an_index_out_of_range_is_refused(index):
    (parts, layout), x = stack_in("Q4_0"), mx.ones((2, 1, INPUTS))
    chosen = mx.array([0, index])
    for product in (
        mx.gather_qmm(x, *parts, rhs_indices=chosen, **layout),
        mx.gather_mm(x, mx.ones((EXPERTS, INPUTS, 3)), rhs_indices=chosen),
    ):
        with pytest.raises(ValueError, match=f"Index {index} is out of range"):
            mx.eval(product)


def test_gradients_of_dense_matrices_pool_the_rows_that_chose_them():
    random = np.random.default_rng(1)
    chosen = uneven_choices(random)
    x, g = (random.standard_normal((len(chosen), 1, n), np.float32) for n in (40, 24))
    stack = mx.random.normal((EXPERTS, 24, 40))

    def product(stack):
        return mx.gather_mm(mx.array(x), stack.mT, rhs_indices=mx.array(chosen))

    wanted = np.zeros(stack.shape)
    np.add.at(wanted, chosen, g.mT @ x)
    np.testing.assert_allclose(mx.vjp(product, [stack], [mx.array(g)])[1][0], wanted, atol=1e-4)
