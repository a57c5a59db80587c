"""Every family computes what transformers, llama.cpp and mlx-lm do, from each other's files."""

import numpy as np
import pytest
from conversion.samples import llama_cpp_model
from generation import tiny
from models import families
from models.families import TOKENS, VARIANTS, assert_close, load, logits

from lazulite.convert import convert

# What the error says of each variant that llama.cpp would run otherwise.
NOT_IN_GGUF = {
    "mistral": "ignores the sliding window",
    "gemma, own scale": "query_pre_attn_scalar to 11, but llama.cpp would take it to be 32",
    "gemma, both scaled": "cannot scale RoPE",
    "lfm2, defaults": "needs layers of both kinds",
    "lfm2, biases": "conv_bias",
    "lfm2, one tap": "conv_L_cache",
}


@pytest.fixture
def torch(reference):
    torch = reference("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch


@pytest.fixture
def transformers(reference):
    return reference("transformers")


def random_model(transformers, folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        is_gain = bool((parameter == 1).all())
        parameter.normal_(float(is_gain), 0.15)
    return model.eval()


def their_logits(torch, model):
    return model(torch.tensor([TOKENS])).logits[0].float().numpy()


def reloaded(transformers, folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_transformers(variant, torch, transformers, tmp_path):
    folder = families.write_settings(tmp_path / "theirs", VARIANTS[variant])
    theirs = random_model(transformers, folder)
    expected = their_logits(torch, theirs)

    theirs.save_pretrained(folder)
    assert_close(logits(load(folder)[0]), expected)
    # The settings again as they are published, rather than as transformers rewrote them.
    tiny.write_json(folder / "config.json", VARIANTS[variant])
    model, _ = load(folder)
    assert_close(logits(model), expected)
    assert_close(families.logits_in_pieces(model), expected)
    assert model.context_length == theirs.config.max_position_embeddings

    convert(folder, tmp_path / "ours")
    assert_close(their_logits(torch, reloaded(transformers, tmp_path / "ours")), expected)


def test_experts_under_the_names_that_transformers_has_in_memory(torch, transformers, tmp_path):
    theirs = random_model(transformers, families.write_settings(tmp_path, VARIANTS["granite"]))
    theirs.save_pretrained(tmp_path, save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert_close(logits(load(tmp_path)[0]), their_logits(torch, theirs))


@pytest.mark.parametrize("variant", VARIANTS)
def test_gguf(variant, reference, torch, transformers, tmp_path):
    folder, file = families.write_model(tmp_path / "model", VARIANTS[variant]), tmp_path / "m.gguf"
    if variant in NOT_IN_GGUF:
        with pytest.raises(ValueError, match=NOT_IN_GGUF[variant]):
            convert(folder, file)
        return
    expected = logits(load(folder)[0])
    convert(folder, file)
    with llama_cpp_model(reference, file) as peer:
        peer.eval(TOKENS)
        # llama.cpp keeps keys and values in float16, and looks up GELU in a table of that type.
        assert_close(np.array(peer.scores[: len(TOKENS)]), expected, 0.02)

    convert(file, tmp_path / "back")
    assert_close(their_logits(torch, reloaded(transformers, tmp_path / "back")), expected)


@pytest.mark.parametrize("variant", ["gemma", "granite", "lfm2"])
def test_mlx_lm(variant, reference, tmp_path, choose_bits):
    choose_bits(16)
    mlx, utils = reference("mlx.core"), reference("mlx_lm.utils")

    # At a later token two of Granite's experts tie, to within the activations' rounding.
    tokens = TOKENS[:32]

    def their_logits(model):
        return np.array(model(mlx.array([tokens]))[0])

    folder = families.write_model(tmp_path / "model", VARIANTS[variant])
    convert(folder, tmp_path / "dense")
    convert(folder, tmp_path / "ours", quantize="q4")
    for written in (tmp_path / "ours", tmp_path / "dense"):
        theirs, config = utils.load_model(written)
        assert_close(logits(load(written)[0], tokens), their_logits(theirs))

    theirs, config = utils.quantize_model(theirs, config, 32, 4)
    quantized = families.write_settings(tmp_path / "theirs", config)
    utils.save_model(quantized, theirs)
    assert_close(logits(load(quantized)[0], tokens), their_logits(theirs))
