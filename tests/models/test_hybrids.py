"""What the conformance test cannot see in the families with recurrent layers."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
from engine.test_engine import crowd, staggered
from engine.toys import finish, recorded, text, whole_logits
from generation import tiny
from models import families, peers
from models.families import TOKENS, VARIANTS, assert_close, error, load, logits
from models.variants import FULL, SLIDING
from quantization.random_blocks import write_quantized

import lazulite.core as mx
from lazulite.convert import convert
from lazulite.engine import Engine
from lazulite.files import source
from lazulite.models.lora import adapter_of, add_lora, apply_adapter, lora_updates
from lazulite.utils import tree_map

LONG = np.random.default_rng(1).integers(3, 370, 150).tolist()


def their_model(reference, folder, settings):
    return peers.random_model(reference, families.write_settings(folder, settings))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen4", "granite_hybrid, dense"])
def test_a_state_that_decays_slowly(name, reference, tmp_path):
    """transformers starts the rates so high that most heads forget all but the last position."""
    theirs = their_model(reference, tmp_path, VARIANTS[name])
    for path, tensor in theirs.state_dict().items():
        if path.endswith("A_log"):
            tensor -= 6
    theirs.save_pretrained(tmp_path)
    model, _ = load(tmp_path)
    cache, pieces = model.make_cache(), [LONG[:5], LONG[5:140], *([t] for t in LONG[140:])]
    found = np.concatenate([logits(model, piece, cache) for piece in pieces])
    assert_close(found, peers.their_logits(reference, theirs, LONG))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen4", "lfm2", "lfm3"])
def test_the_text_part_of_a_multimodal_model(name, reference, tmp_path):
    transformers = reference("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    if name.startswith("qwen"):
        whole = {"model_type": name, "vision_config": sizes | {"depth": 1, "num_heads": 2}}
    else:
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        vision = sizes | heads | {"num_hidden_layers": 1}
        whole = {"model_type": f"{name}_vl", "vision_config": vision, "projector_hidden_size": 8}
    families.write_settings(tmp_path, whole | {"text_config": VARIANTS[name]})
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    theirs = transformers.AutoModelForImageTextToText.from_config(config).eval()
    theirs.save_pretrained(tmp_path)
    assert_close(logits(load(tmp_path)[0]), peers.their_logits(reference, theirs))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_we_read_the_qwen_of_mlx_lm(name, reference, tmp_path, choose_bits):
    choose_bits(16)
    mlx, utils = reference("mlx.core"), reference("mlx_lm.utils")
    folder = families.write_model(tmp_path / "model", VARIANTS[name])
    tiny.write_json(folder / "config.json", {"model_type": name, "text_config": VARIANTS[name]})

    def assert_we_read(label, theirs, config):
        saved = families.write_settings(tmp_path / label, config)
        utils.save_model(saved, theirs)
        assert_close(logits(load(saved)[0]), np.array(theirs(mlx.array([TOKENS]))[0]), 3e-3)

    theirs, config = utils.load_model(folder)
    assert_we_read("dense", theirs, config)
    assert_we_read("quantized", *utils.quantize_model(theirs, config, 32, 4))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_mlx_lm_reads_our_quantized_qwen(name, reference, tmp_path, choose_bits):
    choose_bits(16)
    folder = families.write_model(tmp_path / "model", VARIANTS[name])
    quantized = convert(folder, tmp_path / "q4", quantize="q4").path
    theirs, _ = reference("mlx_lm.utils").load_model(quantized)
    expected = np.array(theirs(reference("mlx.core").array([TOKENS]))[0])
    assert_close(logits(load(quantized)[0]), expected, 3e-3)
    dense = convert(quantized, tmp_path / "dense", dequantize=True).path
    assert_close(peers.their_logits(reference, peers.reloaded(reference, dense)), expected, 3e-3)


def test_mlx_lm_is_not_offered_a_qwen_that_it_would_run_otherwise(tmp_path):
    folder = families.write_model(tmp_path / "a", VARIANTS["qwen3_5, attention first, with YaRN"])
    quantized = convert(folder, tmp_path / "q4", quantize="q4").path
    assert json.loads((quantized / "config.json").read_text())["model_type"] == "qwen3_5_text"


def test_a_gguf_file_s_joined_matrices_and_prediction_layer(tmp_path):
    convert(families.write_model(tmp_path / "model", VARIANTS["qwen3_5_moe"]), tmp_path / "a.gguf")
    arrays, metadata = mx.load(tmp_path / "a.gguf", return_metadata=True)
    for block, whole, parts in [
        (0, "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
        (0, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        (0, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
        (1, "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
    ]:
        matrices = [arrays.pop(f"blk.{block}.{part}.weight") for part in parts]
        arrays[f"blk.{block}.{whole}.weight"] = mx.concatenate(matrices, axis=-2)
    arrays["blk.2.nextn.enorm.weight"] = arrays["blk.2.attn_norm.weight"] = mx.ones(64)
    for key, count in [("block_count", 3), ("nextn_predict_layers", 1)]:
        metadata[f"qwen35moe.{key}"] = mx.array(count, mx.uint32)
    mx.save_gguf(tmp_path / "b.gguf", arrays, metadata)
    assert_close(logits(load(tmp_path / "b.gguf")[0]), logits(load(tmp_path / "model")[0]), 1e-4)


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    """A Qwen 3.5 whose blocks of 256 columns span four value heads, and its twin in float32."""
    root = tmp_path_factory.mktemp("tiled")
    heads = {"linear_num_value_heads": 8, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    sizes = heads | {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    convert(families.write_model(root / "model", VARIANTS["qwen3_5"] | sizes), root / "dense.gguf")
    return [
        write_quantized(root / "dense.gguf", root / f"{wide}.gguf", ["Q4_K", "Q5_K"], expanded=wide)
        for wide in (False, True)
    ]


def test_tiled_heads_stay_mapped_and_reach_a_folder(tiled, tmp_path, monkeypatch, choose_bits):
    choose_bits(16)
    file, twin = tiled
    expected = logits(load(twin)[0])
    monkeypatch.setattr(source, "LARGE_FILE", 0)
    before = mx.get_active_memory()
    model, _ = load(file)
    # The smallest matrix with heads of values has 74 KB.
    assert mx.get_active_memory() - before < 20_000
    assert_close(logits(model), expected, 3e-3)
    for name in ("folder", "again.gguf"):
        convert(file, tmp_path / name)
        assert_close(logits(load(tmp_path / name)[0]), expected, 3e-3)
    assert "tiled" not in (tmp_path / "folder/config.json").read_text()


@pytest.mark.parametrize("step", [1, -1])
def test_an_adapter_fits_both_orders_of_heads(step, tiled, tmp_path, choose_bits):
    choose_bits(16)
    trained, other = (load(file)[0] for file in tiled[::step])
    add_lora(trained, rank=8, scale=20.0)
    mx.random.seed(0)
    noise = tree_map(lambda w: 0.05 * mx.random.normal(w.shape), trained.trainable_parameters())
    expected = logits(trained.update(noise))
    assert error(logits(other), expected) > 0.1
    apply_adapter(other, adapter_of(trained, tmp_path, 0.0))
    assert_close(logits(other), expected, 3e-3)


def test_a_high_rank_leaves_out_the_gates_of_a_delta_net(tiled):
    model, _ = load(tiled[1])
    add_lora(model, rank=16, scale=1.0)
    adapted = {path.rpartition(".")[2] for path in lora_updates(model) if "linear_attn" in path}
    assert adapted == {"in_proj_qkv", "in_proj_z", "out_proj"}


def test_an_adapter_of_granite_s_joined_matrix(tmp_path):
    """peft adapts `input_linear`, which is two layers here if the model has no experts."""
    folder = families.write_model(tmp_path, VARIANTS["granite_hybrid, dense"])
    trained, other = load(folder)[0], load(folder)[0]
    add_lora(trained, rank=4, scale=2.0, targets=["gate_proj", "up_proj", "down_proj"], layers=1)
    mlp = trained.blocks[1].mlp
    mlp.up_proj.lora_a = mlp.gate_proj.lora_a
    for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj):
        layer.lora_b = 0.1 * mx.random.normal(layer.lora_b.shape)
    adapter = adapter_of(trained, tmp_path, 0.0)
    down, gate, up = adapter.updates.values()
    joined = {"input": replace(gate, b=mx.concatenate([gate.b, up.b], axis=1)), "output": down}
    updates = {f"model.layers.1.shared_mlp.{name}_linear": low for name, low in joined.items()}
    apply_adapter(other, replace(adapter, updates=updates))
    assert_close(logits(other), logits(trained), 1e-5)


@pytest.mark.parametrize("name", ["granite_hybrid", "granite_hybrid, attention alone"])
def test_granite_as_the_converter_wrote_it_with_transformers_4(
    name, reference, tmp_path, monkeypatch
):
    """That version keeps the kinds of layer under their published names, as config.json does."""
    theirs = their_model(reference, tmp_path, VARIANTS[name])
    theirs.save_pretrained(tmp_path)
    families.write_settings(tmp_path, VARIANTS[name] | {"architectures": [type(theirs).__name__]})
    monkeypatch.setattr(reference("transformers").AutoConfig, "from_pretrained", None)
    file = peers.convert_with_llama_cpp(reference, tmp_path, tmp_path / "model.gguf")
    assert_close(logits(load(file, tokenizer=tmp_path)[0]), peers.their_logits(reference, theirs))


def test_lfm3_s_default_rope_is_proportional_only_in_its_published_code(tmp_path, caplog):
    stated = VARIANTS["lfm3"]["rope_parameters"]
    folder = families.write_model(tmp_path, VARIANTS["lfm3"])

    def logits_with(full, **others):
        ropes = {"rope_parameters": {FULL: stated[FULL] | full, SLIDING: stated[SLIDING]}}
        tiny.write_json(folder / "config.json", VARIANTS["lfm3"] | ropes | others)
        return logits(load(folder)[0])

    half, whole = logits_with({}), logits_with({"partial_rotary_factor": 1.0})
    assert error(half, whole) > 0.01
    code = {"AutoModelForCausalLM": "modeling_lfm3.Lfm3ForCausalLM"}
    with caplog.at_level(logging.WARNING):
        np.testing.assert_array_equal(logits_with({"rope_type": "default"}, auto_map=code), half)
        assert not caplog.text
        np.testing.assert_array_equal(logits_with({"rope_type": "default"}), whole)
    assert 'set its rope_type to "proportional"' in caplog.text


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return load(families.write_model(tmp_path_factory.mktemp("sparse"), VARIANTS["qwen4"]))[0]


def test_sparse_attention_in_rows_that_share_prefixes(sparse):
    requests = crowd()
    staggered(Engine(sparse, max_rows=4, step_tokens=32), requests)
    assert any(request.cached_tokens for request in requests)
    for request in requests:
        assert_close(np.array(request.logits), whole_logits(sparse, request))


def test_sparse_attention_goes_back_after_wrong_guesses(sparse, tmp_path):
    drafter, _ = load(families.write_model(tmp_path, VARIANTS["qwen4"]), quantize="q4")
    engine = Engine(sparse, draft_model=drafter)
    requests = finish(engine, recorded(text(21), 24), recorded(text(6, 1), 24))
    assert 0 < engine.counters.accepted_tokens < engine.counters.guessed_tokens
    for request in requests:
        assert_close(np.array(request.logits), whole_logits(sparse, request))


def test_sparse_attention_over_a_cache_of_8_bits(sparse):
    [request] = finish(Engine(sparse, kv_bits=8), recorded(text(50)))
    assert 0 < error(np.array(request.logits), whole_logits(sparse, request)) < 0.1
