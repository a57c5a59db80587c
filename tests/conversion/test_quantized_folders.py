"""Folders that other programs quantized hold the very values that those programs meant."""

import json
from functools import cache

import numpy as np
import pytest
from conversion import packers
from conversion.packers import awq, compressed, fp8, gptq, packed_integers, write_pair
from generation import tiny
from models import families
from models.families import FIRSTS, TOKENS, VARIANTS, assert_close, error, load, logits

import lazulite
import lazulite.core as mx
from lazulite import nn
from lazulite.convert import convert, inspect, save_model
from lazulite.formats import Packed, expanded, read_checkpoint
from lazulite.models.loading import model_tensors
from lazulite.train import train_llama

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FLOAT8 = compressed("float-quantized", {"type": "float", "num_bits": 8})
WIDE_FP8 = "fp8 in blocks of 128"
STAYS, GROWS = True, False
# By name: the packer, its entry in config.json, and whether its matrices stay quantized.
METHODS = {
    "gptq": (*gptq(), STAYS),
    "gptq, symmetric": (*gptq(4, 64, sym=True), STAYS),
    "gptq, 2 bits, whole rows": (*gptq(2, -1), STAYS),
    "gptq, 3 bits, act-order": (*gptq(3, desc_act=True), STAYS),
    "gptq, 8 bits, a short last group": (*gptq(8, 64, desc_act=True), STAYS),
    "gptq v2": (*gptq(checkpoint_format="gptq_v2"), STAYS),
    "gptq, groups of 16": (*gptq(4, 16, desc_act=True), GROWS),
    "gptq, groups of 24": (*gptq(4, 24), GROWS),
    "awq": (*awq(), STAYS),
    "packed": (*packed_integers(), STAYS),
    "packed, 8 bits, act-order": (*packed_integers(8, symmetric=True, actorder=True), STAYS),
    "fp8 in blocks": (fp8((48, 40)), FP8 | {"weight_block_size": [48, 40]}, GROWS),
    WIDE_FP8: (fp8((128, 128)), FP8 | {"weight_block_size": [128, 128]}, STAYS),
    "fp8 with powers": (fp8((32, 32), powers=True), FP8 | {"weight_block_size": [32, 32]}, STAYS),
    "fp8 by matrix": (fp8((0, 0), "_scale", scale_axes=0), FP8, STAYS),
    "fp8 by row": (fp8((1, 0), "_scale"), FLOAT8, STAYS),
    "fbgemm": (fp8((1, 0), "_scale", scale_axes=1), {"quant_method": "fbgemm_fp8"}, STAYS),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    wide = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
    variants = VARIANTS | {"wide mixtral": VARIANTS["mixtral"] | wide}
    return cache(lambda name: families.write_model(tmp_path_factory.mktemp("m"), variants[name]))


def mixtral_for(method):
    return "wide mixtral" if method == WIDE_FP8 else "mixtral"


@pytest.fixture(autouse=True)
def exact_activations(choose_bits):
    choose_bits(16)


def assert_same_weights(model, plain):
    ours, expected = model_tensors(model), model_tensors(plain)
    assert ours.keys() == expected.keys()
    for name, tensor in ours.items():
        np.testing.assert_array_equal(expanded(tensor), expected[name], name)


def packed_names(model):
    return [name for name, tensor in model_tensors(model).items() if isinstance(tensor, Packed)]


@pytest.mark.parametrize("method", METHODS)
def test_each_method_gives_its_values(source, tmp_path, method, caplog):
    packer, entry, stays = METHODS[method]
    packed, plain = write_pair(source(mixtral_for(method)), tmp_path, packer, entry)
    model, expected = load(packed)[0], load(plain)[0]
    assert_same_weights(model, expected)
    assert_close(logits(model), logits(expected))
    assert len(packed_names(model)) == (14 if stays else 0)
    assert ("were expanded" in caplog.text) != stays

    stored = sum(array.nbytes for array in mx.load(packed / "model.safetensors").values())
    assert (inspect(packed).parameters, inspect(packed).bytes) == (
        inspect(plain).parameters,
        stored,
    )
    convert(packed, tmp_path / "dense", dequantize=True)
    assert_same_weights(load(tmp_path / "dense")[0], expected)


@pytest.mark.parametrize(
    ("family", "method"),
    [(family, "gptq, 3 bits, act-order") for family in FIRSTS]
    + [(family, "fp8 by row") for family in FIRSTS if "expert" in str(VARIANTS[family])],
)
def test_every_family_loads_them(source, tmp_path, family, method):
    packer, entry, _ = METHODS[method]
    # Only FP8 is published for whole stacks.
    packed, plain = write_pair(source(family), tmp_path, packer, entry, stacks="fp8" in method)
    model, expected = load(packed)[0], load(plain)[0]
    assert packed_names(model)
    assert_same_weights(model, expected)
    assert_close(logits(model), logits(expected), 3e-3)


@pytest.mark.parametrize(
    ("method", "name", "notice"),
    [
        ("gptq", "folder", None),
        ("gptq, symmetric", "model.gguf", None),
        ("fp8 with powers", "model.npz", None),
        ("gptq", "model.gguf", "no GGUF type holds them exactly"),
        ("gptq, 3 bits, act-order", "folder", "no layout for act-order"),
        ("fp8 in blocks", "folder", "no layout for fp8"),
        ("fp8 by row", "folder", "no scales for whole rows"),
    ],
)
def test_conversion_is_exact_or_says_why_not(source, tmp_path, method, name, notice, caplog):
    packed, plain = write_pair(source("llama"), tmp_path, *METHODS[method][:2])
    convert(packed, tmp_path / name)
    model, expected = load(tmp_path / name)[0], load(plain)[0]
    assert len(packed_names(model)) == 14
    if notice is None:
        assert "quantized again" not in caplog.text
        assert_same_weights(model, expected)
    else:
        assert notice in caplog.text
        assert 0 < error(logits(model), logits(expected)) < 0.03


@pytest.mark.parametrize("method", ["gptq, 3 bits, act-order", "fp8 by row", WIDE_FP8])
def test_adjusted_layers_generate_train_and_are_saved(source, tmp_path, method):
    packed, plain = write_pair(source(mixtral_for(method)), tmp_path, *METHODS[method][:2])
    prompts, options = [TOKENS[:9], TOKENS[20:22]], {"max_tokens": 5, "ignore_eos": True}
    replies = [lazulite.batch_generate(*load(f), prompts, **options) for f in (packed, plain)]
    assert replies[0] == replies[1]

    (tmp_path / "text.txt").write_text("\n".join(tiny.CORPUS))
    given = {"context": 16, "steps": 3, "learning_rate": 0.01, "validation_fraction": 0}
    adapter, targets = tmp_path / "adapter", ["o_proj", "down_proj"]
    train_llama(tmp_path / "text.txt", adapter, model=packed, lora_targets=targets, **given)
    adapted = logits(load(plain, adapter_path=adapter)[0])
    assert error(adapted, logits(load(plain)[0])) > 0.1
    assert_close(logits(load(packed, adapter_path=adapter)[0]), adapted, 3e-3)
    convert(packed, tmp_path / "fused", adapter_path=adapter, dequantize=True)
    assert_close(logits(load(tmp_path / "fused")[0]), adapted)

    save_model(tmp_path / "saved", load(packed)[0], read_checkpoint(packed))
    saved = model_tensors(load(tmp_path / "saved")[0])
    for name, expected in model_tensors(load(plain)[0]).items():
        np.testing.assert_allclose(expanded(saved[name]), expected, atol=3e-3)


@pytest.mark.parametrize("mode", ["mxfp4", "mxfp8", "nvfp4"])
def test_mlx_s_modes_are_saved_loaded_and_exported(source, tmp_path, mode):
    folder = source("qwen3_moe")
    model, _ = load(folder)
    # Some layers have settings of their own, as in mlx-lm's gpt-oss.
    affine = {"group_size": 32, "bits": 8}
    nn.quantize(
        model,
        mode=mode,
        class_predicate=lambda path, layer: (
            hasattr(layer, "to_quantized") and (affine if "o_proj" in path else True)
        ),
    )
    save_model(tmp_path / "saved", model, read_checkpoint(folder))
    entry = json.loads((tmp_path / "saved/config.json").read_text())["quantization"]
    assert (entry["mode"], entry["model.layers.1.self_attn.o_proj"]["mode"]) == (mode, "affine")
    loaded, _ = load(tmp_path / "saved")
    assert loaded.blocks[0].mlp.switch_mlp.up_proj.mode == loaded.lm_head.mode == mode
    assert_close(logits(loaded), logits(model))

    if mode != "mxfp8":
        convert(tmp_path / "saved", tmp_path / "model.gguf")
        convert(tmp_path / "model.gguf", tmp_path / "back")
        for path, kind in [("model.gguf", mode.upper()), ("back", mode)]:
            matrix = read_checkpoint(tmp_path / path).tensors["lm_head.weight"]
            assert matrix.type_name == kind
            assert mx.array_equal(matrix.dense(), model_tensors(model)["lm_head.weight"].dense())


def test_early_gptq_has_its_own_file_and_idle_biases(source, tmp_path):
    packed, plain = write_pair(source("llama"), tmp_path, *gptq(), key="notes")
    tiny.write_json(packed / "quantize_config.json", {"bits": 4, "group_size": 32})
    arrays = {k: np.array(v) for k, v in mx.load(packed / "model.safetensors").items()}
    arrays = {name: array for name, array in arrays.items() if not name.endswith("g_idx")}
    bias = "model.layers.0.mlp.down_proj.bias"
    packers.save(packed, arrays | {bias: np.zeros(64, np.float16)})
    assert_same_weights(load(packed)[0], load(plain)[0])
    packers.save(packed, arrays | {bias: np.ones(64, np.float16)})
    with pytest.raises(ValueError, match=f"no place for {bias}"):
        load(packed)


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        ("gptq", "quant_method", "bitsandbytes"),
        ("gptq", "checkpoint_format", "marlin"),
        ("gptq", "bits", 5),
        ("gptq", "pack_dtype", "int16"),
        ("gptq", "rotation", "hadamard"),
        ("awq", "version", "gemv"),
        ("awq", "bits", 3),
        ("fp8 in blocks", "fmt", "e5m2"),
        ("fp8 in blocks", "weight_block_size", [128]),
        ("packed", "format", "marlin-24"),
        ("packed", "transform_config", {"config_groups": {"u": {"type": "hadamard"}}}),
        ("packed", "sparsity_config", {"format": "sparse-24-bitmask"}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(source, tmp_path, method, name, value):
    packer, entry, _ = METHODS[method]
    packed, _ = write_pair(source("llama"), tmp_path, packer, entry | {name: value})
    with pytest.raises(ValueError, match=f"sets {name} to"):
        load(packed)
    assert inspect(packed).architecture == "llama"


@pytest.mark.parametrize("method", ["gptq, 3 bits, act-order", "awq", "packed", "fp8 in blocks"])
def test_a_damaged_part_is_blamed(source, tmp_path, method):
    packed, _ = write_pair(source("llama"), tmp_path, *METHODS[method][:2])
    arrays = {k: np.array(v) for k, v in mx.load(packed / "model.safetensors").items()}
    layer = "model.layers.1.mlp.down_proj"
    for name in [name for name in arrays if name.startswith(layer)]:
        whole = arrays[name]
        rest = {other: array for other, array in arrays.items() if other != name}
        damaged = [whole[:0], whole.astype(np.uint16), np.tile(whole, 7)]
        damaged += [] if name.endswith("shape") else [whole[None, None]]
        damaged += [whole + 9] if name.endswith("g_idx") else []
        # Zeros are optional in this method.
        lacking = [] if name.endswith("zero_point") else [rest]
        for tensors in [*lacking, *(rest | {name: array} for array in damaged)]:
            packers.save(packed, tensors)
            with pytest.raises(ValueError, match=layer):
                load(packed)
