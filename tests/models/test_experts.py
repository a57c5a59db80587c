"""What the conformance test does not reach of Mixtral, Qwen 3 with experts and gpt-oss."""

import numpy as np
import pytest
from conversion import packers
from generation import tiny
from models import families, peers
from models.families import TOKENS, VARIANTS, assert_close, error, load, logits

import lazulite.core as mx
from lazulite.convert import convert, inspect
from lazulite.formats.folder import WEIGHTS
from lazulite.models.loading import model_tensors
from lazulite.train import train_llama

PUBLISHED_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
GPT_OSS = VARIANTS["gpt_oss"] | {
    "max_position_embeddings": 131_072,
    "rope_scaling": PUBLISHED_YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    "rope_theta": 150_000,
}


@pytest.fixture(autouse=True)
def exact_activations(choose_bits):
    choose_bits(16)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """A folder in the published MXFP4, and one with the same values as floats."""
    root = tmp_path_factory.mktemp("gpt_oss")
    packed, plain = (families.write_model(root / name, GPT_OSS) for name in ("packed", "plain"))
    values = {name: np.array(w) for name, w in mx.load(plain / "model.safetensors").items()}
    stored = dict(values)
    for name in [name for name in values if name.endswith("_proj")]:
        blocks, scales, rounded = packers.mxfp4(stored.pop(name).swapaxes(1, 2))
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = rounded.swapaxes(1, 2)
    packers.save(packed, stored)
    packers.save(plain, values)
    tiny.edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    return packed, plain


def expert_modes(model):
    layers = (layer for path, layer in model.named_modules() if ".experts." in path)
    return {getattr(layer, "mode", None) for layer in layers}


def test_mxfp4_experts_keep_their_bits_through_every_format(gpt_oss, tmp_path):
    source, expected = gpt_oss[0], logits(load(gpt_oss[1])[0])
    for name, mode in [("model.gguf", "MXFP4"), ("folder", "mxfp4"), ("model.npz", "mxfp4")]:
        convert(source, tmp_path / name)
        source = tmp_path / name
        model, _ = load(source)
        assert expert_modes(model) == {mode}
        assert_close(logits(model), expected)
    convert(source, tmp_path / "dense", dequantize=True)
    dense = mx.load(tmp_path / "dense/model.safetensors")
    for name, values in mx.load(gpt_oss[1] / "model.safetensors").items():
        np.testing.assert_array_equal(dense[name], values)


def test_a_published_gguf_has_no_key_for_its_uncut_yarn(gpt_oss, tmp_path):
    convert(gpt_oss[1], tmp_path / "model.gguf")
    tensors, metadata = mx.load(tmp_path / "model.gguf", return_metadata=True)
    del metadata["gpt-oss.rope.scaling.yarn_truncate"]
    mx.save_gguf(tmp_path / "early.gguf", tensors, metadata)
    assert_close(logits(load(tmp_path / "early.gguf")[0]), logits(load(gpt_oss[1])[0]), 1e-4)


def test_a_preset_leaves_mxfp4_alone_and_given_bits_do_not(gpt_oss, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(tiny.CORPUS * 7))
    convert(gpt_oss[0], tmp_path / "calibrated", calibrate=tmp_path / "text.txt")
    for model, _ in (load(gpt_oss[0], quantize="q8"), load(tmp_path / "calibrated")):
        assert (expert_modes(model), model.lm_head.mode) == ({"mxfp4"}, "affine")
    convert(gpt_oss[0], tmp_path / "three", q_bits=3)
    assert expert_modes(load(tmp_path / "three")[0]) == {"affine"}


def test_transformers_and_llama_cpp_s_converter_read_mxfp4_alike(gpt_oss, reference, tmp_path):
    transformers, (packed, _) = reference("transformers"), gpt_oss
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        packed, dtype="float32", quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    expected = peers.their_logits(reference, theirs.float())
    file = peers.convert_with_llama_cpp(reference, packed, tmp_path / "theirs.gguf")
    for source, mode in [(packed, "mxfp4"), (file, "MXFP4")]:
        model, _ = load(source, tokenizer=packed)
        assert expert_modes(model) == {mode}
        assert_close(logits(model), expected)

    convert(packed, tmp_path / "ours.gguf")
    ours, theirs = (mx.load_blocks(path)[0] for path in (tmp_path / "ours.gguf", file))
    assert ours.keys() == theirs.keys()
    assert all(mx.array_equal(ours[name], theirs[name]) for name in ours)


def test_mlx_lm_and_we_read_each_other_s_mxfp4(gpt_oss, reference, tmp_path):
    mlx, utils = reference("mlx.core"), reference("mlx_lm.utils")
    # mlx-lm always cuts YaRN's ramp.
    cut = {"rope_scaling": PUBLISHED_YARN}
    convert(gpt_oss[0], tmp_path / "ours", quantize="q8")
    tiny.edit_json(tmp_path / "ours/config.json", **cut)
    theirs, _ = utils.load_model(tmp_path / "ours")
    assert_close(logits(load(tmp_path / "ours")[0]), np.array(theirs(mlx.array([TOKENS]))[0]))

    theirs, config = utils.load_model(gpt_oss[0], model_config=cut)
    theirs, config = utils.quantize_model(theirs, config, 32, 8)
    utils.save_model(families.write_settings(tmp_path / "theirs", config), theirs)
    model, _ = load(tmp_path / "theirs")
    assert (expert_modes(model), model.lm_head.mode) == ({"mxfp4"}, "affine")
    assert_close(logits(model), np.array(theirs(mlx.array([TOKENS]))[0]))


def test_mlx_lm_s_nvfp4_has_a_scale_for_each_expert(reference, tmp_path):
    utils = reference("mlx_lm.utils")
    # Without their global scales, nvfp4's own could not hold weights as small as these.
    folder = families.write_model(tmp_path / "model", VARIANTS["qwen3_moe"])
    name, arrays = "model.layers.0.mlp.switch_mlp.up_proj.weight", mx.load(folder / WEIGHTS)
    sizes = {key: 1e-3 / 3 ** int(key.split(".")[5]) for key in arrays if ".experts." in key}
    packers.save(folder, {key: np.array(w * sizes.get(key, 1)) for key, w in arrays.items()})
    expected = np.array(model_tensors(load(folder)[0])[name])
    theirs, config = utils.quantize_model(
        *utils.load_model(folder), 16, 4, mode="nvfp4", global_scale=True
    )
    utils.save_model(families.write_settings(tmp_path / "theirs", config), theirs)
    # MLX multiplies by such experts only on a GPU, so it cannot give the logits.
    found = np.array(model_tensors(load(tmp_path / "theirs")[0])[name].dense())
    assert all(error(*pair) < 0.11 for pair in zip(found, expected, strict=True))


def test_an_early_gguf_has_a_tensor_for_each_expert(tmp_path):
    folder = families.write_model(tmp_path / "model", VARIANTS["mixtral"])
    convert(folder, tmp_path / "model.gguf")
    tensors, metadata = mx.load(tmp_path / "model.gguf", return_metadata=True)
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{n}"): w for n, w in enumerate(tensors.pop(name))}
    mx.save_gguf(tmp_path / "early.gguf", tensors, metadata)
    assert inspect(tmp_path / "early.gguf").architecture == "llama"
    assert_close(logits(load(tmp_path / "early.gguf")[0]), logits(load(folder)[0]), 1e-4)


@pytest.mark.parametrize("in_fp8", [False, True])
def test_qwen3_vl_s_experts_have_their_inputs_first(tmp_path, in_fp8):
    settings = VARIANTS["qwen3_moe"] | {"moe_intermediate_size": 96}
    usual = families.write_model(tmp_path / "usual", settings)
    arrays = {name: np.array(w) for name, w in mx.load(usual / "model.safetensors").items()}
    for experts in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
        gate, up, down = (
            np.stack([arrays.pop(f"{experts}.{n}.{role}_proj.weight").T for n in range(5)])
            for role in ("gate", "up", "down")
        )
        arrays |= {f"{experts}.gate_up_proj": np.dstack([gate, up]), f"{experts}.down_proj": down}
    turned = families.write_settings(tmp_path / "turned", settings)
    packers.save(turned, arrays)
    if in_fp8:
        entry = {"quant_method": "fp8", "weight_block_size": [48, 40]}
        turned, usual = packers.write_pair(
            turned, tmp_path, packers.fp8((48, 40)), entry, stacks=True
        )
    np.testing.assert_array_equal(logits(load(turned)[0]), logits(load(usual)[0]))


def test_peft_s_adapter_for_each_expert_loads_and_fuses(tmp_path):
    folder = families.write_model(tmp_path / "model", VARIANTS["mixtral"])
    merged, factors = mx.load(folder / WEIGHTS), {}
    for name in [name for name in merged if name.endswith(("w2.weight", "w3.weight"))]:
        a, b = (0.1 * mx.random.normal((2, size)) for size in reversed(merged[name].shape))
        layer = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b.T}
        merged[name] = merged[name] + 3 * b.T @ a
    packers.save(families.write_settings(tmp_path / "merged", VARIANTS["mixtral"]), merged)
    (adapter := tmp_path / "adapter").mkdir()
    tiny.write_json(adapter / "adapter_config.json", {"peft_type": "LORA", "lora_alpha": 6})
    mx.save_safetensors(adapter / "adapter_model.safetensors", factors)

    expected = logits(load(tmp_path / "merged")[0])
    assert error(logits(load(folder)[0]), expected) > 0.1
    assert_close(logits(load(folder, adapter_path=adapter)[0]), expected)
    convert(folder, tmp_path / "fused", adapter_path=adapter)
    assert_close(logits(load(tmp_path / "fused")[0]), expected)
    tiny.edit_json(adapter / "adapter_config.json", target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(ValueError, match="sets target_parameters"):
        load(folder, adapter_path=adapter)


@pytest.mark.parametrize("setting", [{"output_router_logits": True}, {"router_jitter_noise": 0.1}])
def test_training_refuses_what_only_transformers_would_add(tmp_path, setting):
    folder = families.write_model(tmp_path / "model", VARIANTS["mixtral"] | setting)
    (tmp_path / "text.txt").write_text("\n".join(tiny.CORPUS))
    load(folder)
    with pytest.raises(ValueError, match=f"sets {next(iter(setting))} to"):
        train_llama(tmp_path / "text.txt", tmp_path / "out", model=folder, steps=1, context=16)
