"""GPT-2, GPT-NeoX and Phi-3: the older files that they come in, and other programs' adapters."""

import numpy as np
import pytest
import safetensors.numpy
from models import families, peers
from models.families import TOKENS, VARIANTS, assert_close, load, logits

from lazulite.convert import convert
from lazulite.train import train_llama

MASK = np.tril(np.ones((1, 1, 128, 128), np.uint8))


def test_gpt2_from_a_file_with_its_masks_and_a_copy_of_its_embedding(tmp_path):
    folder = families.write_model(tmp_path, VARIANTS["gpt2"] | {"tie_word_embeddings": True})
    expected, file = logits(load(folder)[0]), folder / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    tensors |= {"h.0.attn.bias": MASK, "h.1.attn.masked_bias": np.array(-1e4, np.float32)}
    for prefix in ("", "transformer."):
        older = {prefix + name: tensor for name, tensor in tensors.items()}
        safetensors.numpy.save_file(older | {"lm_head.weight": tensors["wte.weight"]}, file)
        model, _ = load(folder)
        assert "lm_head" not in model
        np.testing.assert_array_equal(logits(model), expected)


def test_gpt2_refuses_a_position_that_it_has_no_row_for(tmp_path):
    model, _ = load(families.write_model(tmp_path, VARIANTS["gpt2"] | {"n_positions": 39}))
    with pytest.raises(ValueError, match="has 39 positions, and got 40"):
        logits(model)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "phi3"])
def test_an_adapter_from_peft(name, reference, tmp_path):
    torch, peft = reference("torch"), reference("peft")
    folder = families.write_settings(tmp_path / "model", VARIANTS[name])
    theirs = peers.random_model(reference, folder)
    theirs.save_pretrained(folder)
    plain = peers.their_logits(reference, theirs)
    config = peft.LoraConfig(r=4, target_modules="all-linear", fan_in_fan_out=name == "gpt2")
    adapted = peft.get_peft_model(theirs, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained(tmp_path / "adapter")

    expected = peers.their_logits(reference, adapted.eval())
    assert families.error(plain, expected) > 0.1
    for model in (folder, convert(folder, tmp_path / "model.gguf").path):
        assert_close(logits(load(model, adapter_path=tmp_path / "adapter")[0]), expected)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox, 20B", "phi3"])
def test_mlx_lm_takes_our_adapter(name, reference, tmp_path):
    mlx, utils = reference("mlx.core"), reference("mlx_lm.utils")
    folder = convert(families.write_model(tmp_path / "model", VARIANTS[name]), tmp_path / "a").path
    (text := tmp_path / "text.txt").write_text("one two three " * 20)
    schedule = {"steps": 2, "learning_rate": 0.01, "validation_fraction": 0, "context": 16}
    train_llama(text, tmp_path / "adapter", model=folder, lora=True, **schedule)

    ours = logits(load(folder, adapter_path=tmp_path / "adapter")[0])
    assert families.error(logits(load(folder)[0]), ours) > 0.02
    theirs = utils.load_adapters(utils.load_model(folder)[0], tmp_path / "adapter").eval()
    assert_close(np.array(theirs(mlx.array([TOKENS]))[0]), ours)
