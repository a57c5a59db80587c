"""Quick checks of the commonest kernels against plain Python."""

import math
import random
import struct
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import lazulite.core as mx
from lazulite.formats import Settings
from lazulite.models import default_settings, new_model

_Rows: TypeAlias = list[list[float]]


def basic_checks() -> dict[str, Callable[[], None]]:
    """Each raises if the default device gives a wrong result."""
    return {
        "matmul float32": partial(_check_matmul, mx.float32, 1e-5),
        "matmul float16": partial(_check_matmul, mx.float16, 2e-3),
        "matmul bfloat16": partial(_check_matmul, mx.bfloat16, 1e-2),
        "matmul Q4_0": _check_block_matmul,
        "rms_norm": _check_rms_norm,
        "rope": _check_rope,
        "attention": _check_attention,
        "random bits": _check_random_bits,
        "cached decoding": _check_cached_decoding,
    }


def _sample(rows: int, columns: int, seed: int, dtype: mx.Dtype = mx.float32) -> mx.array:
    generator = random.Random(seed)
    values = [[generator.uniform(-1, 1) for _ in range(columns)] for _ in range(rows)]
    return mx.array(values).astype(dtype)


def _dot(a: list[float], b: list[float]) -> float:
    return sum(x * y for x, y in zip(a, b, strict=True))


def _compare(result: mx.array, expected: _Rows, tolerance: float = 1e-5) -> None:
    wanted = [value for row in expected for value in row]
    allowed = tolerance * max(map(abs, wanted))
    for got, value in zip(result.reshape(-1).tolist(), wanted, strict=True):
        if not abs(got - value) <= allowed:
            raise ArithmeticError(f"got {got} where {value} is right")


def _check_matmul(dtype: mx.Dtype, tolerance: float) -> None:
    x, weight = _sample(19, 131, 0, dtype), _sample(70, 131, 1, dtype)
    outputs = weight.tolist()
    expected = [[_dot(row, output) for output in outputs] for row in x.tolist()]
    # One row and many take different kernels.
    _compare(x[:1] @ weight.T, expected[:1], tolerance)
    _compare(x @ weight.T, expected, tolerance)


def _check_block_matmul() -> None:
    generator, x = random.Random(7), _sample(19, 96, 8)
    stored, outputs = bytearray(), [[0.0] * 96 for _ in range(37)]
    for output in outputs:
        for start in (0, 32, 64):
            scale, codes = generator.randint(-99, 99) / 1024, generator.randbytes(16)
            stored += struct.pack("<e", scale) + codes
            halves = [byte >> shift & 15 for shift in (0, 4) for byte in codes]
            output[start : start + 32] = [scale * (code - 8) for code in halves]
    blocks = mx.array(list(stored), mx.uint8).reshape(37, -1)
    expected = [[_dot(row, output) for output in outputs] for row in x.tolist()]
    # The tolerance allows for activations of 8 bits, if they were chosen.
    for count in (1, 19):
        _compare(mx.quantized_matmul(x[:count], blocks, mode="Q4_0"), expected[:count], 2e-2)


def _check_rms_norm() -> None:
    x = _sample(3, 67, 2)
    expected = [[v / math.sqrt(_dot(row, row) / 67 + 1e-5) for v in row] for row in x.tolist()]
    _compare(mx.fast.rms_norm(x, None, 1e-5), expected)


def _check_rope() -> None:
    x = _sample(5, 32, 3)
    expected = []
    for position, row in enumerate(x.tolist(), start=7):
        angles = [position * 10_000 ** (-pair / 16) for pair in range(16)]
        turned = [
            complex(row[pair], row[pair + 16]) * complex(math.cos(angle), math.sin(angle))
            for pair, angle in enumerate(angles)
        ]
        expected.append([z.real for z in turned] + [z.imag for z in turned])
    result = mx.fast.rope(x[None], 32, traditional=False, base=10_000.0, scale=1.0, offset=7)
    _compare(result, expected)


def _check_attention() -> None:
    queries, keys, values = (_sample(21, 32, seed) for seed in (4, 5, 6))
    expected = []
    for count, query in enumerate(queries.tolist(), start=1):
        weights = [math.exp(_dot(query, key) / 4) for key in keys[:count].tolist()]
        expected.append([_dot(weights, v) / sum(weights) for v in values[:count].T.tolist()])
    result = mx.fast.scaled_dot_product_attention(
        queries[None, None], keys[None, None], values[None, None], scale=1 / 4, mask="causal"
    )
    _compare(result, expected)


def _check_random_bits() -> None:
    # Splitting the zero key encrypts the counters 0 to 3 with Threefry-2x32.
    keys = mx.random.split(mx.random.key(0)).tolist()
    if keys != [[4146024105, 967050713], [2718843009, 1272950319]]:
        raise ArithmeticError(f"the zero key split into {keys}")


def _check_cached_decoding() -> None:
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = new_model(Settings("doctor", default_settings(**sizes, **heads)))
    tokens = mx.array([[3, 14, 15, 9, 26, 5]])
    cache = model.make_cache()
    steps = [model(tokens[:, index : index + 1], cache) for index in range(tokens.size)]
    _compare(mx.concatenate(steps, axis=1), model(tokens)[0].tolist(), 1e-4)
