"""For each GPU kernel, a computation that reaches it. The sizes are odd, to leave partial tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import lazulite.core as mx
from lazulite import _native

_FLOATS = (mx.float32, mx.float16, mx.bfloat16)
_ORDERED = (*_FLOATS, mx.int8, mx.int64)


@dataclass(frozen=True)
class Case:
    """A function of arrays of these shapes, to be run in each of the dtypes."""

    function: Callable[..., mx.array]
    shapes: Sequence[tuple[int, ...]]
    dtypes: tuple[mx.Dtype, ...] = _FLOATS


def sample(shape: tuple[int, ...], dtype: mx.Dtype, seed: int) -> mx.array:
    """Reals from -1 to 1, or integers from -9 to 9."""
    values = mx.random.uniform(-1, 1, shape, key=mx.random.key(seed))
    return (values if dtype in _FLOATS else 10 * values).astype(dtype)


def _classes(count: int) -> mx.array:
    return mx.array([(7 * i * i + 3) % 29 for i in range(count)])


def _cotangents(function: Callable[..., mx.array], *inputs: mx.array) -> mx.array:
    """Those of all inputs but the last, which is the result's."""
    _, cotangents = mx.vjp(function, inputs[:-1], inputs[-1:])
    return mx.concatenate([each.flatten() for each in cotangents])


def _attend(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.3, mask="causal")


def _attend_to_pages(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    pages = mx.array([[4, 0, 2], [1, 3, -1]])
    rows, positions = mx.array([0, 1, 1]), mx.array([21, 9, 10])
    return mx.fast.paged_attention(q, k, v, pages, rows, positions, scale=0.3, page_size=8)


def _delta_rule(q: mx.array, v: mx.array, rate: mx.array) -> mx.array:
    return mx.fast.gated_delta_update(q / 4, q[..., ::-1] / 4, v, 1 - rate * rate, rate)[0]


def _random_blocks(rows: int, columns: int) -> list[tuple[mx.array, int]]:
    """Weights and their GGUF type, in a K type and in one with a grid."""
    found = []
    for name, kind, values, size in _native.block_formats():
        if name in ("Q4_K", "IQ2_XXS"):
            with mx.stream(mx.cpu):
                shape = (rows, columns // values * size)
                drawn = mx.random.randint(0, 256, shape, key=mx.random.key(kind))
                # Without the highest bit of its exponent, a float16 scale is below 2.
                found.append(((drawn & 0xBF).astype(mx.uint8), kind))
    return found


def _at_unit_peak(results: list[mx.array]) -> mx.array:
    """So that one tolerance suits them all."""
    return mx.stack([each / each.abs().max() for each in results])


def _expansions(_: mx.array) -> mx.array:
    return _at_unit_peak([_native.expand_blocks(*each) for each in _random_blocks(37, 512)])


def _quantized_products(x: mx.array, weight: mx.array, transpose: bool = True) -> mx.array:
    """Each format and dtype is compiled apart, so the half types take one format."""

    def product(mode: str, bits: int) -> mx.array:
        words, scales, *others = mx.quantize(weight, 32, bits, mode=mode, stream=mx.cpu)
        biases = others[0] if others else None
        return mx.quantized_matmul(x, words, scales, biases, transpose, 32, bits, mode)

    if x.dtype != mx.float32:
        return product("affine", 4)
    products = [product("affine", bits) for bits in (2, 3, 4, 5, 6, 8)] + [product("mxfp8", 8)]
    for blocks, kind in _random_blocks(*weight.shape):
        products.append(_native.block_matmul(x, blocks, kind, transpose, 16))
    return _at_unit_peak(products)


def _gathered(x: mx.array, stack: mx.array) -> mx.array:
    """Both with enough rows to be sorted into tiles, and with two."""
    chosen = _classes(len(x)) % len(stack)
    products = (mx.gather_mm(x[:n], stack, None, chosen[:n]) for n in (len(x), 2))
    return mx.concatenate(list(products))


def _gathered_quantized(x: mx.array, stack: mx.array) -> mx.array:
    words, scales, biases = mx.quantize(stack, 32, 4, stream=mx.cpu)
    chosen = _classes(len(x)) % len(stack)
    products = (
        mx.gather_qmm(x[:n], words, scales, biases, None, chosen[:n], group_size=32)
        for n in (len(x), 2)
    )
    return _at_unit_peak([mx.concatenate(list(products))])


def _repacked(x: mx.array) -> mx.array:
    # Whole levels, so that a last bit's difference in a scale moves no code.
    levels = mx.round(3.49 * x + 3.5)
    words, scales, biases = mx.quantize(levels, 32, 3)
    return mx.dequantize(words, scales, biases, group_size=32, bits=3)


def _losses(logits: mx.array) -> mx.array:
    return mx.fast.cross_entropy(logits, _classes(5))


def _layer_norm(x: mx.array, weight: mx.array, bias: mx.array) -> mx.array:
    return mx.fast.layer_norm(x, weight, bias, 1e-5)


_HEADS = [(1, 4, 37, 24), (1, 2, 70, 24), (1, 2, 70, 72)]
_ATTENTION_GRADIENTS = Case(partial(_cotangents, _attend), [*_HEADS, (1, 4, 37, 72)])
_STEPS = [(2, 7, 1, 35), (2, 7, 2, 37), (2, 7, 2)]
_GATHER = Case(lambda x: x[:, _classes(40)], [(3, 29, 5)], _ORDERED)
_LONG_SORT = Case(mx.argsort, [(2, 2500)], _ORDERED)
_REPACKING = Case(_repacked, [(5, 64)], (mx.float32,))

KERNEL_CASES = {
    "run_program": Case(lambda a, b: mx.where(a > b, a * b, a.T - 1), [(33, 33), (33,)], _ORDERED),
    "copy_strided": Case(lambda x: mx.contiguous(x[::-1, ::3]), [(40, 50)], _ORDERED),
    "copy_transposed": Case(lambda x: mx.contiguous(x.swapaxes(1, 2)), [(2, 45, 70)], _ORDERED),
    "copy_block": Case(
        lambda x, new: mx.slice_update(x, new, mx.array([4]), (1,)), [(3, 9, 7), (3, 2, 7)]
    ),
    "add_offsets": _GATHER,
    "gather_picks": _GATHER,
    "scatter_runs": Case(lambda x, new: x.at[_classes(40)].add(new), [(29, 5), (40, 5)], _ORDERED),
    "reduce_rows": Case(lambda x: x.sum(-1) + x.argmax(-1), [(3, 9000)], _ORDERED),
    "reduce_columns": Case(lambda x: x.sum(0) + x.max(0), [(300, 37)], _ORDERED),
    "scan_rows": Case(partial(mx.cumsum, axis=1), [(3, 700)], _ORDERED),
    "scan_columns": Case(partial(mx.cummax, axis=0, reverse=True), [(30, 37)], _ORDERED),
    "sort_blocks": _LONG_SORT,
    "merge_runs": _LONG_SORT,
    "take_in_order": Case(partial(mx.sort, axis=0), [(70, 3)], _ORDERED),
    "fill_progression": Case(lambda x: mx.arange(-9, 600, 7, dtype=x.dtype), [()]),
    "random_words": Case(lambda _: mx.random.split(mx.random.key(5), 333), [()], (mx.float32,)),
    "softmax_rows": Case(partial(mx.softmax, axis=-1), [(5, 1300)]),
    "logsumexp_rows": Case(partial(mx.logsumexp, axis=-1), [(5, 1300)]),
    "cross_entropy_rows": Case(_losses, [(5, 700)]),
    "cross_entropy_gradients": Case(mx.grad(lambda x: _losses(x).sum()), [(5, 700)]),
    "normalize_rows": Case(_layer_norm, [(5, 300), (300,), (300,)]),
    "norm_gradients": Case(partial(_cotangents, _layer_norm), [(5, 300), (300,), (300,), (5, 300)]),
    "rotate_pairs": Case(
        lambda x: mx.fast.rope(x, 16, traditional=False, base=1e4, scale=1.0, offset=100_000),
        [(2, 3, 5, 20)],
    ),
    "multiply_tiles": Case(lambda a, b: a @ b.T, [(2, 37, 45), (70, 45)]),
    "multiply_row_along": Case(lambda a, b: a @ b.T, [(1, 131), (70, 131)]),
    "multiply_row_across": Case(mx.matmul, [(1, 131), (131, 70)]),
    "multiply_sorted_tiles": Case(_gathered, [(37, 1, 45), (3, 45, 70)]),
    "pool_outer_products": Case(
        partial(_cotangents, _gathered), [(37, 1, 45), (3, 45, 70), (39, 1, 70)]
    ),
    "pack_codes": _REPACKING,
    "unpack_codes": _REPACKING,
    "expand_packed": Case(_expansions, [()], (mx.float32,)),
    "multiply_packed_row_along": Case(_quantized_products, [(1, 768), (37, 768)]),
    "multiply_packed_row_across": Case(
        partial(_quantized_products, transpose=False), [(1, 37), (37, 256)]
    ),
    "multiply_packed_tiles": Case(_quantized_products, [(9, 256), (70, 256)]),
    "multiply_packed_sorted_tiles": Case(_gathered_quantized, [(37, 1, 64), (3, 70, 64)]),
    "convolve_tiles": Case(partial(mx.conv2d, padding=1), [(2, 6, 7, 5), (9, 3, 3, 5)]),
    "convolve_directly": Case(partial(mx.conv1d, stride=2, groups=6), [(2, 30, 6), (6, 4, 1)]),
    "attend_tiles": Case(_attend, _HEADS),
    "attend_row": Case(_attend, [(1, 4, 1, 24), *_HEADS[1:]]),
    "attend_pages": Case(_attend_to_pages, [(3, 4, 24), (2, 40, 24), (2, 40, 36)]),
    "query_gradients": _ATTENTION_GRADIENTS,
    "key_gradients": _ATTENTION_GRADIENTS,
    "advance_states": Case(_delta_rule, _STEPS, (mx.float32,)),
    "pull_back_states": Case(
        partial(_cotangents, _delta_rule), [*_STEPS, _STEPS[1]], (mx.float32,)
    ),
    "convolve_causally": Case(
        lambda x, weight: mx.concatenate(mx.fast.causal_conv1d(x, weight), axis=1),
        [(2, 5, 37), (37, 4)],
        (mx.float32,),
    ),
}


def _elementwise_dtypes(arity: int, typing: str) -> tuple[mx.Dtype, ...]:
    if typing in ("Bits", "Integer"):
        return (mx.int32,)
    if arity == 1 or typing in ("Inexact", "Floating"):
        return (mx.float32,)
    return (mx.float32, mx.int64)


def elementwise_cases() -> dict[str, Case]:
    """The functions that the programs call, of which Metal's library supplies many."""
    one = [(300,)]
    cases = {
        name: Case(_native.elementwise_ops[name], one * arity, _elementwise_dtypes(arity, typing))
        for name, (arity, typing) in _native.elementwise_table().items()
    }
    cases["arccosh"] = Case(lambda x: mx.arccosh(x + 2), one, (mx.float32,))
    cases["astype"] = Case(lambda x: (x * 64).astype(mx.int16).astype(mx.bfloat16), one)
    return cases
