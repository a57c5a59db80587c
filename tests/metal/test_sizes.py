"""The tiled kernels at seeded sizes around their tiles' edges, forward and backward."""

import random
from functools import partial

import numpy as np
import pytest

import lazulite.core as mx
from metal.evidence import wholly_on_gpu

EDGES = [1, 2, 7, 8, 9, 31, 32, 33, 63, 64, 65, 130]
SEEDS = range(12)


def check(function, *shapes, tolerance=2e-5):
    """The result and each input's cotangent, against the CPU's."""
    inputs = [mx.random.normal(shape) for shape in shapes]
    cotangent = mx.random.normal(function(*inputs).shape)
    mx.eval(inputs, cotangent)
    with wholly_on_gpu():
        got = mx.vjp(function, inputs, [cotangent])
        mx.eval(got)
    wanted = mx.vjp(function, inputs, [cotangent])
    for ours, theirs in zip(got[0] + got[1], wanted[0] + wanted[1], strict=True):
        ours, theirs = np.array(ours), np.array(theirs)
        np.testing.assert_allclose(ours, theirs, 0, tolerance * np.abs(theirs).max(initial=1))


@pytest.fixture(params=SEEDS)
def draw(request, order):
    return random.Random(request.param)


def test_products(draw):
    rows, inner, columns = draw.choices(EDGES, k=3)
    batch = draw.choice([(), (3,), (2, 1)])
    check(mx.matmul, (*batch, rows, inner), (inner, columns))
    check(lambda a, b: a.T[::-1] @ b.swapaxes(-1, -2), (inner, rows), (*batch, columns, inner))


def test_quantized_products(draw):
    bits, group = draw.choice([2, 3, 4, 5, 6, 8]), draw.choice([32, 64, 128])
    rows, outputs, inner = draw.choice(EDGES[:9]), draw.choice(EDGES), group * draw.randint(1, 3)
    packed = mx.quantize(mx.random.normal((outputs, inner)), group, bits)
    mx.eval(packed)
    for transpose, size in ((True, inner), (False, outputs)):
        options = {"transpose": transpose, "group_size": group, "bits": bits}
        # The CPU rounds its activations to 16 bits.
        check(
            lambda x, o=options: mx.quantized_matmul(x, *packed, **o), (rows, size), tolerance=1e-4
        )


def test_attention(draw):
    queries, keys = sorted(draw.choices(EDGES[:11], k=2))
    width, value_width = draw.choices([4, 24, 64, 80, 128], k=2)
    shared, repeats = draw.choice([(1, 1), (2, 1), (1, 3)])
    allowed = mx.random.bernoulli(0.7, (queries, keys))
    mask = draw.choice([None, "causal", allowed, mx.random.normal((1, 1, 1, keys))])
    mx.eval(mask if isinstance(mask, mx.array) else [])
    check(
        partial(mx.fast.scaled_dot_product_attention, scale=width**-0.5, mask=mask),
        (1, shared * repeats, queries, width),
        (1, shared, keys, width),
        (1, shared, keys, value_width),
    )


def test_capped_attention(order):
    attend = partial(mx.fast.scaled_dot_product_attention, scale=0.3, mask="causal", softcap=0.8)
    check(attend, (1, 2, 33, 24), (1, 1, 37, 24), (1, 1, 37, 8))


def test_convolutions(draw):
    groups = draw.choice([1, 1, 2, 4])
    inputs, outputs = draw.choices([1, 3, 9], k=2)
    options = {"stride": draw.randint(1, 2), "padding": draw.randint(0, 2), "groups": groups}
    check(
        partial(mx.conv2d, dilation=draw.randint(1, 2), **options),
        (2, draw.randint(5, 9), draw.randint(5, 9), inputs * groups),
        (outputs * groups, draw.randint(1, 3), draw.randint(1, 3), inputs),
    )


def test_rows(draw):
    rows, width = draw.choice(EDGES[:7]), draw.choice([*EDGES[2:], 255, 1025, 4099])
    classes = mx.random.randint(0, width, (rows,))
    mx.eval(classes)
    check(partial(mx.fast.rms_norm, eps=1e-5), (rows, width), (width,))
    check(partial(mx.fast.layer_norm, eps=1e-5), (rows, width), (width,), (width,))
    check(partial(mx.softmax, axis=-1), (rows, width))
    check(lambda x: mx.fast.cross_entropy(x, classes), (rows, width))
    check(partial(mx.cumsum, axis=-1), (rows, width))


def test_sorting_and_scattering(draw):
    count = draw.choice([*EDGES, 1023, 1025, 2049, 5000])
    places = mx.random.randint(0, 40, (count,))
    mx.eval(places)
    check(mx.sort, (2, count))
    check(lambda table: table[places], (40, 3))
    with wholly_on_gpu():
        order = np.array(mx.argsort(places))
    np.testing.assert_array_equal(order, np.argsort(np.array(places), kind="stable"))
