"""GGUF's quantized types, against the gguf package."""

import io

import gguf
import numpy as np
import pytest
from conversion import samples
from quantization.random_blocks import IN_PACKAGE, random_blocks, values_of

import lazulite.core as mx
from lazulite.core.io import blocks
from lazulite.core.io.gguf import GGUFFile

# The bits of each type that is affine.
TYPES = {"Q4_0": 4, "Q4_1": 4, "Q5_0": 5, "Q5_1": 5, "Q8_0": 8}
TYPES |= {"Q2_K": 2, "Q3_K": 3, "Q4_K": 4, "Q5_K": 5, "Q6_K": 6}


def write_blocks(path, name, data=None):
    kind = gguf.GGMLQuantizationType[name]
    data = random_blocks(name, 6, 512) if data is None else data
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("layer.weight", data, raw_dtype=kind)
    samples.finish(writer)
    return data, kind


@pytest.mark.parametrize("name", TYPES)
def test_each_type_maps_onto_the_affine_layout(name, tmp_path):
    bits = TYPES[name]
    data, kind = write_blocks(tmp_path / "a.gguf", name)
    expected = gguf.dequantize(data, kind)
    matrix = blocks.to_affine(GGUFFile.open(tmp_path / "a.gguf").tensors["layer.weight"].blocks())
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
        encoded = blocks.from_affine(matrix)
        assert (encoded.layout.code, bytes(encoded.data)) == (kind, data.tobytes())
    else:
        assert blocks.exact_type(matrix) is None


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q8_0"])
def test_mlx_loads_the_same_arrays(name, tmp_path, reference):
    write_blocks(tmp_path / "a.gguf", name)
    theirs, ours = (core.load(str(tmp_path / "a.gguf")) for core in (reference("mlx.core"), mx))
    assert {k: v.tolist() for k, v in ours.items()} == {k: v.tolist() for k, v in theirs.items()}


@pytest.mark.parametrize("name", IN_PACKAGE)
def test_each_type_loads_as_it_is_stored(name, tmp_path):
    data, _ = write_blocks(path := tmp_path / "a.gguf", name)
    for file in (path, io.BytesIO(path.read_bytes())):
        arrays, modes = mx.load_blocks(file)
        assert modes == {"layer.weight": name}
        np.testing.assert_array_equal(arrays["layer.weight"], data, strict=True)
    if name not in TYPES:
        (values,) = mx.load(path).values()
        np.testing.assert_array_equal(values, values_of(data, name), strict=True)


def test_dense_tensors_have_no_mode(tmp_path):
    mx.save_gguf(tmp_path / "a.gguf", {"a": mx.ones(3, mx.float16)})
    arrays, modes = mx.load_blocks(tmp_path / "a.gguf")
    assert (arrays["a"].dtype, arrays["a"].tolist(), modes) == (mx.float16, [1, 1, 1], {})


@pytest.mark.parametrize("load", [mx.load, mx.load_blocks])
def test_other_types_are_refused_by_name(load, tmp_path):
    write_blocks(tmp_path / "a.gguf", "Q8_K", np.zeros((2, 292), np.uint8))
    with pytest.raises(ValueError, match=r"'layer\.weight' as Q8_K, which is not supported"):
        load(tmp_path / "a.gguf")
