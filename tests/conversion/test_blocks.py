"""GGUF's quantized types, against the gguf package."""

import gguf
import numpy as np
import pytest
from conversion import samples

import lazulite.core as mx
from lazulite.core.io import blocks
from lazulite.core.io.gguf import GGUFFile

# Where each type keeps its float16 numbers, and its bits.
TYPES = {
    "Q4_0": ([0], 4),
    "Q4_1": ([0, 2], 4),
    "Q5_0": ([0], 5),
    "Q5_1": ([0, 2], 5),
    "Q8_0": ([0], 8),
    "Q2_K": ([80, 82], 2),
    "Q3_K": ([108], 3),
    "Q4_K": ([0, 2], 4),
    "Q5_K": ([0, 2], 5),
    "Q6_K": ([208], 6),
}


def write_random_blocks(path, name, halves=()):
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    data = random.integers(0, 256, (6 * 512 // values, size), np.uint8)
    for offset in halves:
        scales = random.normal(0, 0.01, (len(data), 1)).astype(np.float16)
        data[:, offset : offset + 2] = scales.view(np.uint8)
    data = data.reshape(6, -1)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("layer.weight", data, raw_dtype=kind)
    samples.finish(writer)
    return data, kind


@pytest.mark.parametrize("name", TYPES)
def test_each_type_maps_onto_the_affine_layout(name, tmp_path):
    halves, bits = TYPES[name]
    data, kind = write_random_blocks(tmp_path / "a.gguf", name, halves)
    expected = gguf.dequantize(data, kind)
    matrix = GGUFFile.open(tmp_path / "a.gguf").tensors["layer.weight"].quantized()
    assert (matrix.bits, matrix.shape) == (bits, (6, 512))
    # The two sides round a sum in float32 at different points.
    rounding = np.abs(expected).max() * 2**-22
    np.testing.assert_allclose(matrix.dense(), expected, rtol=0, atol=rounding)

    loaded = mx.load(tmp_path / "a.gguf")
    if name in ("Q2_K", "Q3_K", "Q6_K"):
        (values,) = loaded.values()
    else:
        weight, scales, biases = (loaded[f"layer.{x}"] for x in ("weight", "scales", "biases"))
        values = mx.dequantize(
            weight, scales.astype(mx.float32), biases.astype(mx.float32), 32, bits
        )
    np.testing.assert_allclose(values, expected, rtol=0, atol=rounding)

    if name in ("Q4_0", "Q4_1", "Q8_0"):
        code, encoded = blocks.encode(matrix)
        assert (code, bytes(encoded)) == (kind, data.tobytes())
    else:
        assert blocks.exact_type(matrix) is None


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q8_0"])
def test_mlx_loads_the_same_arrays(name, tmp_path, reference):
    write_random_blocks(tmp_path / "a.gguf", name, TYPES[name][0])
    theirs, ours = (core.load(str(tmp_path / "a.gguf")) for core in (reference("mlx.core"), mx))
    assert {k: v.tolist() for k, v in ours.items()} == {k: v.tolist() for k, v in theirs.items()}


def test_other_types_are_refused_by_name(tmp_path):
    write_random_blocks(tmp_path / "a.gguf", "IQ4_NL")
    with pytest.raises(ValueError, match=r"'layer\.weight' as IQ4_NL, which is not supported"):
        mx.load(tmp_path / "a.gguf")
