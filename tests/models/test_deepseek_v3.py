"""DeepSeek's compressed cache, and the several ways in which files hold its matrices."""

import numpy as np
import pytest
from engine.test_engine import finish, recorded, staggered, whole_logits
from models import families, peers
from models.families import TOKENS, VARIANTS, assert_close, error, load, logits

import lazulite.core as mx
from lazulite import ops
from lazulite.convert import convert
from lazulite.engine import Engine
from lazulite.models import Settings, new_model
from lazulite.models.deepseek_gguf import DeepseekInGGUF
from lazulite.models.layers.latent_attention import SplitByHead
from lazulite.models.spelling import written_by

DEEPSEEK = VARIANTS["deepseek"]
LAYERS, RANK, ROTARY = (
    DEEPSEEK[n] for n in ("num_hidden_layers", "kv_lora_rank", "qk_rope_head_dim")
)
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.write_model(tmp_path_factory.mktemp("deepseek"), DEEPSEEK)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)[0]


def weights_of(folder):
    return mx.load(str(folder / "model.safetensors"))


def written(folder, weights, settings=DEEPSEEK):
    families.write_settings(folder, settings)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder


def test_a_cache_holds_one_latent_and_one_rotary_key_a_position(model):
    cache = model.make_cache()
    logits(model, cache=cache)
    assert sum(state.nbytes for state in cache) == LAYERS * len(TOKENS) * (RANK + ROTARY) * 4


@pytest.mark.parametrize(("bits", "width"), [(32, 4 * (RANK + ROTARY)), (8, RANK + ROTARY + 8)])
def test_so_do_the_engine_s_pages_which_no_step_copies(model, bits, width):
    engine = Engine(model, kv_bits=bits)
    engine.add(recorded(TOKENS * 7, 8))
    for _ in range(3):
        engine.step()
    copied = mx.get_copied_bytes()
    finish(engine)
    assert mx.get_copied_bytes() == copied
    assert engine.nbytes == LAYERS * 288 * width


def test_a_large_rotary_key_costs_the_latent_none_of_its_eight_bits(folder):
    model, requests = load(folder)[0], [recorded(TOKENS[:n], 6) for n in (30, 3, 17)]
    for block in model.blocks:
        attention = block.self_attn
        attention.kv_a_proj_with_mqa.weight[RANK:] *= 200
        queries = attention.q_b_proj.weight.reshape(4, -1, DEEPSEEK["q_lora_rank"])
        queries[:, -ROTARY:] /= 200
        attention.q_b_proj.weight = queries.flatten(0, 1)
    staggered(Engine(model, kv_bits=8, step_tokens=16), requests)
    errors = [error(np.array(r.logits), whole_logits(model, r)) for r in requests]
    assert 0 < np.median(errors) < 0.03


def test_a_published_folder_loads_without_its_code_and_its_prediction_layer(
    folder, model, tmp_path
):
    weights = weights_of(folder)
    extra = {n.replace("layers.1.", "layers.2."): w for n, w in weights.items()}
    extra["model.layers.2.eh_proj.weight"] = mx.ones((64, 128))
    code = {"auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}}
    published = load(written(tmp_path, weights | extra, DEEPSEEK | code))[0]
    np.testing.assert_array_equal(logits(published), logits(model))


def test_the_router_s_bias_stays_in_float32(folder, tmp_path):
    convert(folder, tmp_path / "half", dtype="bfloat16")
    gate = load(tmp_path / "half")[0].blocks[1].mlp.gate
    assert gate.weight.dtype == mx.bfloat16
    assert mx.array_equal(gate.e_score_correction_bias, weights_of(folder)[BIAS])
    assert "e_score_correction_bias" not in gate.unfreeze().trainable_parameters()


@pytest.mark.parametrize("seed", range(4))
def test_experts_come_from_the_best_groups(seed):
    random = np.random.default_rng(seed)
    groups, size = int(random.integers(2, 6)), int(random.integers(1, 5))
    kept = int(random.integers(1, groups))
    count = int(random.integers(1, kept * size + 1))
    routing = {"n_group": groups, "n_routed_experts": groups * size, "topk_group": kept}
    settings = Settings("the test", DEEPSEEK | routing | {"num_experts_per_tok": count})
    gate = new_model(settings).blocks[1].mlp.gate
    # With negative biases, a group that is left out must not pass for one that scores 0.
    bias, x = random.normal(-1, 0.3, groups * size), random.normal(0, 1, (9, 64))
    gate.e_score_correction_bias = mx.array(bias, mx.float32)
    chosen, _ = gate.route(mx.array(x, mx.float32))
    for token, found in zip(x, chosen.tolist(), strict=True):
        ranks = 1 / (1 + np.exp(-np.array(gate.weight) @ token)) + bias
        best = np.argsort(-np.sort(ranks.reshape(groups, -1))[:, -2:].sum(-1))[:kept]
        assert found == [e for e in np.argsort(-ranks) if e // size in best][:count]


def test_one_quantized_matrix_for_keys_and_values_is_split_exactly(folder, tmp_path, choose_bits):
    choose_bits(16)
    packed, rounded = weights_of(folder), weights_of(folder)
    for layer in range(LAYERS):
        path = f"model.layers.{layer}.self_attn.kv_b_proj"
        parts = mx.quantize(packed[f"{path}.weight"], 32, 4)
        packed |= {
            f"{path}.{n}": p for n, p in zip(("weight", "scales", "biases"), parts, strict=True)
        }
        rounded[f"{path}.weight"] = mx.dequantize(*parts, 32, 4)
    quantization = {"quantization": {"group_size": 32, "bits": 4}}
    model = load(written(tmp_path / "packed", packed, DEEPSEEK | quantization))[0]
    attention = model.blocks[0].self_attn
    assert (attention.embed_q.weight.dtype, attention.unembed_out.bits) == (mx.float32, 4)
    assert_close(logits(model), logits(load(written(tmp_path / "rounded", rounded))[0]))


def test_the_older_gguf_layout_gives_llama_cpp_s_logits(
    folder, model, reference, tmp_path, monkeypatch
):
    sizes, newer = model.config.latent, (DeepseekInGGUF.metadata_of, DeepseekInGGUF.write_tensors)

    def metadata_of(*given):
        keys = newer[0](*given) | {"deepseek2.attention.head_count_kv": sizes.num_attention_heads}
        for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
            keys[key] = keys.pop(f"{key}_mla")
        return keys

    def write_tensors(*given):
        rule = SplitByHead("attn_kv_b", "attn_k_b", "attn_v_b", sizes)
        return written_by([rule], newer[1](*given))

    with monkeypatch.context() as older:
        older.setattr(DeepseekInGGUF, "metadata_of", metadata_of)
        older.setattr(DeepseekInGGUF, "write_tensors", write_tensors)
        convert(folder, file := tmp_path / "model.gguf")
    assert b"blk.1.attn_kv_b.weight" in file.read_bytes()
    assert_close(logits(load(file)[0]), peers.llama_cpp_logits(reference, file), 0.02)


def test_peft_s_update_of_the_one_matrix_is_applied_and_fused(folder, reference, tmp_path):
    peft, torch = reference("peft"), reference("torch")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules=["kv_b_proj", "q_b_proj"], init_lora_weights=False)
    theirs = peft.get_peft_model(peers.reloaded(reference, folder), config).eval()
    theirs.save_pretrained(adapter := tmp_path / "adapter")
    expected = peers.their_logits(reference, theirs)
    assert_close(logits(load(folder, adapter_path=adapter)[0]), expected)
    convert(folder, tmp_path / "fused", adapter_path=adapter)
    assert_close(logits(load(tmp_path / "fused")[0]), expected)


def test_fp8_blocks_that_straddle_heads_are_split_exactly(folder, tmp_path):
    packed, rounded = weights_of(folder), weights_of(folder)
    for name in [name for name in packed if name.endswith("kv_b_proj.weight")]:
        codes, scales = ops.quantize_fp8(packed[name], (32, 32))
        packed |= {name: codes, f"{name}_scale_inv": scales}
        rounded[name] = ops.dequantize_fp8(codes, scales, (32, 32))
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
    model = load(written(tmp_path / "packed", packed, DEEPSEEK | fp8))[0]
    assert_close(logits(model), logits(load(written(tmp_path / "rounded", rounded))[0]), 1e-4)
