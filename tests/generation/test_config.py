"""What config.json and the tensors say about a model is honoured, or refused by name."""

import json
import math

import numpy as np
import pytest
import safetensors.numpy
from conversion import samples
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite.convert import convert, save_model
from lazulite.formats import read_checkpoint

TOKENS = np.random.default_rng(0).integers(0, 320, 40).tolist()
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def logits(source, **options):
    return np.array(lazulite.load(source, **options)[0](mx.array([TOKENS]))[0])


@pytest.fixture
def their_logits(reference):
    torch, transformers = reference("torch"), reference("transformers")

    def compute(folder):
        with torch.no_grad():
            model = transformers.AutoModelForCausalLM.from_pretrained(folder)
            return model(torch.tensor([TOKENS])).logits[0].numpy()

    return compute


def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(tmp_path, their_logits):
    weights = tiny.random_weights(tiny.CONFIG)
    weights["lm_head.weight"][:-1] = weights["model.embed_tokens.weight"][:-1]
    folder = tiny.write_model(tmp_path / "model", weights, tie_word_embeddings=True)
    expected = their_logits(folder)
    for path in (folder, *(convert(folder, tmp_path / name).path for name in ("a", "a.gguf"))):
        np.testing.assert_allclose(logits(path), expected, atol=1e-4)
    assert json.loads((tmp_path / "a/config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    "scaling", [YARN, LLAMA3, LLAMA3 | {"original_max_position_embeddings": 9}]
)
def test_the_original_context_may_be_at_the_top_level(scaling, tmp_path, their_logits):
    settings = {"rope_scaling": scaling, "original_max_position_embeddings": 32}
    folder = tiny.write_model(tmp_path / "model", **settings)
    expected = their_logits(folder)
    for path in (folder, *(convert(folder, tmp_path / name).path for name in ("a", "a.gguf"))):
        np.testing.assert_allclose(logits(path), expected, atol=1e-4)


def test_yarns_attn_factor_multiplies_the_usual_magnitude(tmp_path, their_logits):
    # DeepSeek's distilled Qwen 3 cancels the magnitude in this way.
    cancelling = {"attn_factor": 1 / (1 + 0.1 * math.log(4))}
    folder = tiny.write_model(tmp_path / "model", rope_scaling=YARN | cancelling)
    same = tiny.write_model(tmp_path / "same", rope_scaling=YARN | {"attention_factor": 1.0})
    expected = their_logits(same)
    np.testing.assert_allclose(logits(folder), expected, atol=1e-4)
    np.testing.assert_allclose(
        their_logits(convert(folder, tmp_path / "a").path), expected, atol=1e-4
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"is_causal": False},
        {"attention_chunk_size": 4},
        {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}},
        {"layer_types": ["full_attention", "linear_attention"]},
        {"layer_types": ["sliding_attention"] * 2, "model_type": "qwen2"},
        {"auto_map": {"AutoModelForCausalLM": "modeling.Own"}},
        {"model_file": "own.py"},
        {"transformers_weights": "other.safetensors"},
        {"quantize_activations": True},
        {"final_logit_softcapping": 30.0},
        {"embedding_multiplier": 12},
        {"no_rope_layers": [1, 0]},
        {"invented_next_year": False},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_setting_that_is_not_known_to_be_harmless_is_refused(changes, folder):
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=rf"config\.json sets {next(iter(changes))} to"):
        lazulite.load(folder)


def test_the_settings_that_publishers_add_change_nothing(folder):
    expected = logits(folder)
    added = {"_name_or_path": "a/b", "unsloth_fixed": True, "unsloth_version": "2025.1"}
    added |= {"transformers.js_config": {"dtype": "q4"}, "is_llama_config": True}
    added |= {"use_mrope": False, "is_causal": True, "rope_interleaved": False, "pruned_heads": {}}
    added |= {"_attn_implementation_autoset": True, "tf_legacy_loss": False, "num_beams": 1}
    added |= {"pad_token_id": 0, "attention_dropout": 0.1, "invented_next_year": None}
    tiny.edit_json(folder / "config.json", **added)
    assert np.array_equal(logits(folder), expected)


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_all_that_transformers_writes_is_known(family, reference):
    values = getattr(reference("transformers"), f"{family}Config")().to_dict()
    config = lazulite.models.LlamaConfig.from_settings(lazulite.formats.Settings("file", values))
    assert config.hidden_size == 4096


@pytest.mark.parametrize("quantize", [None, "q8"])
def test_a_model_with_traditional_rope_is_saved_as_it_ran(quantize, tmp_path):
    folder = tiny.write_model(tmp_path / "model", **samples.CONFIG, rope_traditional=True)
    model, _ = lazulite.load(folder, quantize=quantize)
    save_model(tmp_path / "saved", model, read_checkpoint(folder))
    np.testing.assert_allclose(logits(tmp_path / "saved"), model(mx.array([TOKENS]))[0], atol=1e-5)


def test_metas_names_with_rope_traditional_off_are_not_reordered(folder):
    expected, weights = logits(folder), tiny.random_weights(tiny.CONFIG)
    renamed = {samples.renamed(name, samples.META_NAMES): w for name, w in weights.items()}
    safetensors.numpy.save_file(renamed, folder / "model.safetensors")
    tiny.write_json(folder / "config.json", {"dim": 48, "n_heads": 6, "rope_traditional": False})
    assert np.array_equal(logits(folder), expected)
    tiny.edit_json(folder / "config.json", yarn={"factor": 16})
    with pytest.raises(ValueError, match="sets yarn to"):
        lazulite.load(folder)
