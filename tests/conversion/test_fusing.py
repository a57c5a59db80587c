"""An adapter's update survives fusing, or the conversion is refused."""

import json
import os

import numpy as np
import pytest
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite.convert import convert, inspect
from lazulite.formats.adapters import Adapter, LowRank, write_adapter
from lazulite.models.loading import model_tensors

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
LAYER = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """One model, whose weights are about 0.2, in several types."""
    folder = tmp_path_factory.mktemp("bases")
    source = tiny.write_model(folder / "float32", **SIZES, num_hidden_layers=1)
    half = convert(source, folder / "bfloat16", dtype="bfloat16").path
    convert(source, folder / "float16", dtype="float16")
    convert(half, folder / "q4", quantize="q4")
    return folder


def write_update(folder, size, layer=LAYER, shape=(256, 512)):
    """An adapter whose update has elements of about this size, and that update."""
    a, b = mx.random.normal((shape[0], 4)), mx.random.normal((4, shape[1]))
    write_adapter(folder, Adapter(folder, {layer: LowRank(a, b, size / 2)}), "base", [])
    return size / 2 * np.array(a @ b, np.float64).T


def matrix(path):
    """As the model computes with it, whatever else the file holds."""
    weight = model_tensors(lazulite.load(path)[0])[f"{LAYER}.weight"]
    values = weight.astype(mx.float32) if isinstance(weight, mx.array) else weight.dense()
    return np.array(values, np.float64)


@pytest.mark.parametrize("base", ["bfloat16", "float16", "q4"])
@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_by_default_an_update_of_any_size_is_kept(base, name, bases, tmp_path):
    before = matrix(bases / base)
    for size in (1e-5, 1e-3, 3e-2):
        update = write_update(tmp_path, size)
        path = convert(bases / base, tmp_path / name, adapter_path=tmp_path, force=True).path
        assert np.linalg.norm(matrix(path) - before - update) <= 0.1 * np.linalg.norm(update)


@pytest.mark.parametrize(
    ("base", "size", "stored", "dtype"),
    [
        ("bfloat16", 3e-2, "bfloat16", "bfloat16"),
        ("bfloat16", 1e-3, "float32", "float32"),
        ("q4", 3e-2, "q8/32", "bfloat16"),
        ("q4", 1e-3, "float32", "float32"),
        ("q4", 0.0, "q4/32", "bfloat16"),
    ],
)
def test_weights_are_widened_no_further_than_need_be(base, size, stored, dtype, bases, tmp_path):
    write_update(tmp_path, size or 1)
    if not size:
        untrained = LowRank(mx.ones((256, 4)), mx.zeros((4, 512)), 1.0)
        write_adapter(tmp_path, Adapter(tmp_path, {LAYER: untrained}), "base", [])
    path = convert(bases / base, tmp_path / "out", adapter_path=tmp_path).path
    types = {t.name: t.type for t in inspect(path).tensors}
    unfused = {t.name: t.type for t in inspect(bases / base).tensors}
    assert types[f"{LAYER}.weight"] == (stored if size else unfused[f"{LAYER}.weight"])
    assert json.loads((path / "config.json").read_text())["dtype"] == dtype
    assert types["lm_head.weight"] == (unfused["lm_head.weight"] if base == "q4" else dtype)


@pytest.mark.parametrize(
    ("base", "options", "size"),
    [
        ("bfloat16", {"dtype": "bfloat16"}, 3e-5),
        ("float16", {"dtype": "float16"}, 3e-6),
        ("bfloat16", {"quantize": "q8"}, 1e-4),
        ("bfloat16", {"quantize": "q4"}, 2e-3),
        ("q4", {"quantize": "q4"}, 5e-4),
        ("q4", {"dtype": "bfloat16"}, 1e-4),
    ],
    ids=str,
)
def test_a_chosen_type_keeps_an_update_far_below_its_step(base, options, size, bases, tmp_path):
    update = write_update(tmp_path, size)
    first, again = (
        matrix(convert(bases / base, tmp_path / name, adapter_path=tmp_path, **options).path)
        for name in "ab"
    )
    assert np.array_equal(first, again)
    change = first - matrix(bases / base)
    assert (change * update).sum() / (update * update).sum() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("base", "name", "options", "size", "message"),
    [
        ("bfloat16", "out", {"dtype": "bfloat16"}, 1e-9, "too small to survive bfloat16"),
        ("bfloat16", "out.npz", {"quantize": "q4"}, 1e-6, "survive this quantization"),
        ("bfloat16", "out", {"calibrate": True}, 1e-6, "survive this quantization"),
    ],
)
def test_a_type_that_would_lose_it_is_refused(base, name, options, size, message, bases, tmp_path):
    write_update(tmp_path, size)
    if "calibrate" in options:
        options = {"calibrate": tmp_path / "text.txt"}
        options["calibrate"].write_text(" ".join(tiny.CORPUS * 3))
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(ValueError, match=message):
        convert(bases / base, tmp_path / name, adapter_path=tmp_path, **options)
    assert sorted(os.listdir(tmp_path)) == before
    if "calibrate" not in options:
        convert(bases / base, tmp_path / name, adapter_path=tmp_path, **options, max_damage=1)


@pytest.mark.parametrize("base", ["bfloat16", "q4"])
def test_an_adapter_that_is_not_fused_is_not_rounded_away_either(base, bases, tmp_path):
    update, x = write_update(tmp_path, 5e-5), mx.random.normal((500, 256)).astype(mx.bfloat16)
    layer = lazulite.load(bases / base, adapter_path=tmp_path)[0].model.layers[0].mlp.up_proj
    assert layer(x).dtype == mx.bfloat16
    found, x = (np.array(y.astype(mx.float32), np.float64) for y in (layer(x), x))
    change, expected = found - x @ matrix(bases / base).T, x @ update.T
    assert (change * expected).sum() / (expected * expected).sum() == pytest.approx(1, abs=0.1)
