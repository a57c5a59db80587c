"""The text model of a multimodal checkpoint loads from it, and the rest is never lost."""

import json
import shutil

import numpy as np
import pytest
from conversion import packers
from generation import tiny
from models import families, peers
from models.families import TOKENS, VARIANTS, assert_close, load, logits

import lazulite.core as mx
from lazulite.convert import convert, inspect, save_model
from lazulite.formats import read_checkpoint
from lazulite.models.registry import built_in_families
from lazulite.models.spelling.multimodal import SHARED_WRAPPERS
from lazulite.train import train_llama

PREFIXES = {
    "transformers 5": ("model.language_model.", "lm_head.", "model.vision_tower."),
    "transformers 4": ("language_model.model.", "language_model.lm_head.", "vision_tower."),
    "idefics": ("model.text_model.", "lm_head.", "model.vision_model."),
    "qwen": ("model.", "lm_head.", "visual."),
}


def wrapped(root, spelling="transformers 5", **outer):
    """A text model's folder, and a LLaVA with that text model."""
    text = families.write_model(root / "text", VARIANTS["llama"] | {"tie_word_embeddings": False})
    body, head, vision = PREFIXES[spelling]
    arrays = {
        name.replace("model.", body, 1).replace("lm_head.", head): np.array(array)
        for name, array in mx.load(text / "model.safetensors").items()
    }
    # Integers would be refused if they were looked at.
    others = {
        f"{vision}layers.0.q_proj.weight": np.ones((4, 4), np.int8),
        "mtp.fc": np.ones(2, bool),
    }
    whole = shutil.copytree(text, root / "whole")
    packers.save(whole, arrays | others)
    inner = json.loads((text / "config.json").read_text())
    config = {"model_type": "llava", "text_config": inner, "vision_config": {"hidden_size": 4}}
    tiny.write_json(whole / "config.json", config | outer)
    return text, whole


@pytest.mark.parametrize("spelling", PREFIXES)
def test_every_spelling_gives_the_text_model(tmp_path, spelling):
    text, whole = wrapped(tmp_path, spelling, eos_token_id=[2, 7])
    model, tokenizer = load(whole)
    np.testing.assert_array_equal(logits(model), logits(load(text)[0]))
    assert 7 in tokenizer.eos_token_ids
    summary = inspect(whole)
    assert (summary.architecture, summary.settings["hidden_size"]) == ("llava", 64)


@pytest.mark.parametrize(
    ("outer", "message"),
    [
        ({"architectures": ["LlavaForSequenceClassification"]}, "sets architectures"),
        ({"text_config": {"model_type": "falcon"}}, r"\(text_config\) sets model_type to .falcon"),
        ({"text_config": VARIANTS["llama"] | {"novel": 1}}, r"\(text_config\) sets novel"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "own code is never run"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, outer, message):
    with pytest.raises(ValueError, match=message):
        load(wrapped(tmp_path, **outer)[1])


def test_what_is_written_is_text_only_and_says_so(tmp_path, caplog):
    text, whole = wrapped(tmp_path)
    (tmp_path / "text.txt").write_text("\n".join(tiny.CORPUS))
    convert(whole, tmp_path / "converted")
    save_model(tmp_path / "saved", load(whole)[0], read_checkpoint(whole))
    given = {"context": 16, "steps": 1, "learning_rate": 1e-9, "validation_fraction": 0}
    train_llama(tmp_path / "text.txt", tmp_path / "trained", model=whole, **given)
    for name in ("converted", "saved", "trained"):
        assert caplog.text.count(f"{name} will hold the text model alone, without mtp, vision") == 1
        assert inspect(tmp_path / name).architecture == "llama"
        assert_close(logits(load(tmp_path / name)[0]), logits(load(text)[0]))


def test_the_other_parts_are_never_written_over(tmp_path):
    text, whole = wrapped(tmp_path)
    (tmp_path / "link").symlink_to(whole)
    (tmp_path / "text.txt").write_text("\n".join(tiny.CORPUS))
    before = {file.name: file.read_bytes() for file in whole.iterdir()}
    attempts = [
        lambda: convert(whole, tmp_path / "link", force=True),
        lambda: convert(whole / "model.safetensors", whole, force=True, quantize="q8"),
        lambda: save_model(whole, load(text)[0], read_checkpoint(text)),
        lambda: train_llama(tmp_path / "text.txt", whole, model=whole, steps=1, context=16),
    ]
    for attempt in attempts:
        with pytest.raises((FileExistsError, ValueError), match=r"whole|link"):
            attempt()
        assert {file.name: file.read_bytes() for file in whole.iterdir()} == before


@pytest.mark.parametrize("spelling", PREFIXES)
def test_an_adapter_of_the_whole_model_loads(tmp_path, spelling):
    text, whole = wrapped(tmp_path, spelling)
    body, _, vision = PREFIXES[spelling]
    a, b = mx.random.normal((2, 64)), 0.1 * mx.random.normal((64, 2))

    def adapter(name, *layers):
        (tmp_path / name).mkdir()
        tiny.write_json(tmp_path / name / "adapter_config.json", {"peft_type": "LORA", "r": 2})
        factors = {
            f"base_model.model.{layer}.lora_{which}.weight": factor
            for layer in layers
            for which, factor in (("A", a), ("B", b))
        }
        mx.save_safetensors(tmp_path / name / "adapter_model.safetensors", factors)
        return tmp_path / name

    layer = "layers.1.self_attn.o_proj"
    expected = logits(load(text, adapter_path=adapter("own", f"model.{layer}"))[0])
    both = adapter("both", body + layer, vision + layer)
    np.testing.assert_array_equal(logits(load(whole, adapter_path=both)[0]), expected)
    convert(whole, tmp_path / "fused", adapter_path=both)
    assert_close(logits(load(tmp_path / "fused")[0]), expected)
    with pytest.raises(ValueError, match="adapts no layer of the text model"):
        load(whole, adapter_path=adapter("vision", vision + layer))


def test_a_processor_s_template_that_needs_parts_gets_the_text(tmp_path):
    _, whole = wrapped(tmp_path)
    template = (
        "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
        "{% if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text }}"
        "{% endif %}{% endfor %}{% endfor %}"
    )
    tiny.edit_json(whole / "tokenizer_config.json", chat_template=None)
    tiny.write_json(whole / "chat_template.json", {"chat_template": template})
    convert(whole, tmp_path / "converted")
    for folder in (whole, tmp_path / "converted"):
        tokenizer = load(folder)[1]
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": "the cat"}])
        assert tokenizer.decode(prompt) == "user: the cat"


def test_a_quantized_text_model_loads(tmp_path, choose_bits):
    choose_bits(16)
    packed, plain = packers.write_pair(wrapped(tmp_path)[1], tmp_path, *packers.awq())
    assert_close(logits(load(packed)[0]), logits(load(plain)[0]))


WRAPPERS = {
    wrapper.model_type: wrapper.text_type
    for wrapper in (*SHARED_WRAPPERS, *(w for f in built_in_families() for w in f.wrappers))
}
_TOWER = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "embed_dim", "out_hidden_size"], 16),
    **dict.fromkeys(["num_hidden_layers", "depth", "num_attention_heads", "num_heads"], 1),
    **{"num_key_value_heads": 1, "head_dim": 16, "resampler_depth": 1},
}


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_transformers_gives_the_same_logits_for_text(reference, tmp_path, model_type):
    torch, transformers = reference("torch"), reference("transformers")
    kind = WRAPPERS[model_type]
    text = next(dict(settings) for settings in VARIANTS.values() if settings["model_type"] == kind)
    outer = {"tie_word_embeddings": text.pop("tie_word_embeddings", False)}
    if model_type.endswith(("_vl", "_vl_moe")) and model_type.startswith("qwen"):
        # What is left out has the wrapper's defaults.
        for name in ("model_type", "rope_theta", "rms_norm_eps", "norm_topk_prob"):
            text.pop(name, None)
        pairs = text.get("head_dim", 16) // 2
        text["rope_scaling"] = {"type": "default", "mrope_section": [pairs - 4, 2, 2]}
    outer |= {"perceiver_config": _TOWER} if model_type == "idefics2" else {}
    config = {"model_type": model_type, "text_config": text, "vision_config": _TOWER, **outer}
    folder = families.write_settings(tmp_path / "model", config)
    theirs = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32
    ).eval()
    for tensor in theirs.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.1 * torch.randn_like(tensor))
    expected = peers.their_logits(reference, theirs, TOKENS)

    theirs.save_pretrained(folder, save_original_format=False)
    assert_close(logits(load(folder)[0]), expected)
    theirs.save_pretrained(folder)
    tiny.write_json(folder / "config.json", config)
    convert(folder, tmp_path / "text")
    assert_close(
        peers.their_logits(reference, peers.reloaded(reference, tmp_path / "text")), expected
    )
