"""Quantization. tests/quantization/ goes through every layout of the packed weights."""

import numpy as np

from ops.dtypes import EXACT, HALVES
from ops.inputs import Input, X, between
from ops.rows import Row, case

NARROW = ("float32", *HALVES)


def quantize(w, group_size=64, bits=4):
    groups = w.astype(np.float32).reshape(*w.shape[:-1], w.shape[-1] // group_size, group_size)
    low, high, top = groups.min(-1), groups.max(-1), 2**bits - 1
    biases, end = np.where(-low > high, [low, high], [high, low])
    step = np.where(end == biases, np.float32(-1e-7), (end - biases) / top)
    scales = biases / np.rint(biases / step)
    codes = np.rint((groups - biases[..., None]) / scales[..., None]).clip(0, top).astype(int)
    planes = (codes[..., None] >> np.arange(bits) & 1).reshape(*w.shape[:-1], w.shape[-1] * bits)
    words = np.ascontiguousarray(np.packbits(planes, -1, bitorder="little")).view("<u4")
    return words, scales, biases


def dequantize(w, scales, biases, group_size=64, bits=4):
    planes = np.unpackbits(np.array(w, "<u4", order="C").view(np.uint8), -1, bitorder="little")
    codes = planes.reshape(*w.shape[:-1], -1, bits) @ 2 ** np.arange(bits)
    return codes * scales.repeat(group_size, -1) + biases.repeat(group_size, -1)


def quantized_matmul(x, w, scales, biases, transpose=True, group_size=64, bits=4):
    dense = dequantize(w, scales, biases, group_size, bits)
    return x @ (dense.mT if transpose else dense)


def packed(*shape, group_size=64, bits=4):
    *rows, width = shape
    words = Input((*rows, width * bits // 32), "uint32", between(0, 2**32 - 1), operand=False)
    scales = X(*rows, width // group_size, fill=between(-(2.0**-bits), 2.0**-bits))
    return words, scales, X(*rows, width // group_size)


ROWS = [
    Row(
        "quantize",
        quantize,
        [
            case(X(3, 128)),
            case(X(2, 2, 96), 32, 3),
            case(X(1, 128), group_size=128, bits=8),
            case(X(0, 64)),
            case(X(64)).raises(),
            case(X(2, 48)).raises(),
            case(X(2, 64), 16).raises(),
            case(X(2, 64), bits=7).raises(),
        ],
        dtypes=NARROW,
        refuses=(*EXACT, "complex64"),
        out=("uint32", lambda dtype: dtype, lambda dtype: dtype),
        differentiable=False,
    ),
    Row(
        "dequantize",
        dequantize,
        [
            case(*packed(3, 128)),
            case(*packed(2, 2, 96, group_size=32, bits=5), 32, 5),
            case(*packed(3, 128), bits=8).raises(),
        ],
        dtypes=NARROW,
        ulps=2,
        scale="terms",
    ),
    Row(
        "quantized_matmul",
        quantized_matmul,
        [
            case(X(17, 64), *packed(3, 64)),
            case(X(17, 3), *packed(3, 64, group_size=32, bits=6), False, 32, 6),
            case(X(2, 3), *packed(3, 128), transpose=False).on(HALVES),
            case(X(2, 1, 64), *packed(2, 5, 64, bits=8), bits=8).on(HALVES),
            case(X(64), *packed(5, 64)).on(HALVES),
            case(X(2, 32), *packed(3, 64)).raises(),
        ],
        dtypes=NARROW,
        ulps=256,  # activations are rounded to 16-bit integers
        scale="terms",
    ),
]
