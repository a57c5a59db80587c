import json
import re

import numpy as np
import pytest
import safetensors.numpy
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite.engine import Sampling
from lazulite.utils import tree_flatten

INDEX = "model.safetensors.index.json"


def logits(source, **options):
    return lazulite.load(source, **options)[0](mx.array([[5, 80, 300]])).tolist()


def shard(folder):
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for file in set(places.values()):
        part = {name: weights[name] for name in weights if places[name] == file}
        safetensors.numpy.save_file(part, folder / file)
    tiny.write_json(folder / INDEX, {"weight_map": places})


def test_every_layout_gives_the_same_model(folder):
    expected = logits(folder)
    assert logits(str(folder)) == logits(folder / "model.safetensors") == expected
    shard(folder)
    (folder / "consolidated.safetensors").write_bytes(b"not listed in the index")
    assert logits(folder) == expected
    (folder / "consolidated.safetensors").rename(folder / "._part-0.safetensors")
    (folder / INDEX).unlink()
    assert logits(folder) == expected


def test_weights_are_mapped_and_not_copied(tmp_path):
    folder = tiny.write_model(tmp_path, vocab_size=50_000)
    mx.reset_peak_memory()
    before = mx.get_peak_memory()
    model, _ = lazulite.load(folder)
    assert mx.get_peak_memory() - max(before, mx.get_active_memory()) < 100_000

    # A copy would not notice that the file was overwritten.
    file = folder / "model.safetensors"
    size = file.stat().st_size
    with file.open("r+b") as opened:
        start = 8 + int.from_bytes(opened.read(8), "little")
        opened.seek(start)
        opened.write(bytes(size - start))
    for _, weight in tree_flatten(model.parameters()):
        with pytest.raises(RuntimeError, match=r"model\.safetensors was overwritten"):
            mx.eval(weight != 0)


def test_tied_models_load_however_the_shared_tensor_is_stored(tmp_path):
    config = tiny.CONFIG | {"tie_word_embeddings": True}
    weights = tiny.random_weights(config)
    expected = logits(tiny.write_model(tmp_path, weights, **config))
    assert logits(tiny.write_model(tmp_path, weights, tie_word_embeddings=None)) == expected

    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)
    assert logits(tiny.write_model(tmp_path, weights, **config)) == expected
    del weights["model.embed_tokens.weight"]
    assert logits(tiny.write_model(tmp_path, weights, **config)) == expected


def test_the_type_of_most_weights_is_the_models(tmp_path):
    weights = {
        name: value if value.ndim == 1 else value.astype(np.float16)
        for name, value in tiny.random_weights(tiny.CONFIG).items()
    }
    folder = tiny.write_model(tmp_path, weights)
    for asked, expected in [(None, mx.float16), ("bfloat16", mx.bfloat16), (mx.float32,) * 2]:
        model, _ = lazulite.load(folder, dtype=asked)
        assert {weight.dtype for _, weight in tree_flatten(model.parameters())} == {expected}
    for wrong in ("int8", mx.int8):
        with pytest.raises(ValueError, match=r"must be one of float32.*int8"):
            lazulite.load(folder, dtype=wrong)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bloom"}, 'model_type to "bloom", but only .*llama.*--model-code'),
        ({"model_type": None}, "lacks the setting model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "xielu"}, 'hidden_act to "xielu"'),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config.*hqq"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "short_factor.*a list of 4 numbers"),
        ({"rope_parameters": {"rope_type": "novel"}}, 'rope_type to "novel"'),
        ({"rope_scaling": {"type": "linear"}}, "lacks the setting factor"),
        ({"rope_scaling": {"factor": 2}}, "factor to 2, but default RoPE has no such setting"),
        ({"rope_scaling": "linear"}, "rope_scaling.*must be an object"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor to 0.5"),
        ({"sliding_window": 16}, "sliding_window to 16"),
        ({"hidden_size": None}, "lacks the setting hidden_size"),
        ({"hidden_size": "48"}, 'hidden_size to "48", but it must be a whole number'),
        ({"num_attention_heads": 0}, "num_attention_heads to 0"),
        ({"num_key_value_heads": 4}, "must divide the 6 query heads"),
        ({"num_hidden_layers": 10**9}, "from 1 to 1,024"),
        ({"head_dim": 7}, "odd head_dim"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps to NaN"),
        ({"mlp_bias": "no"}, "must be true or false"),
        ({"eos_token_id": "</s>"}, "eos_token_id.*must be a token id"),
        ({"num_hidden_layers": 3}, "they lack model.layers.2.input_layernorm.weight and 8 more"),
        ({"num_hidden_layers": 1}, "no place for model.layers.1.input_layernorm.weight and 8 more"),
        ({"vocab_size": 4_000_000}, r"embed_tokens.weight has shape \(320, 48\), not \(4000000"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(changes, message, folder):
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message) as error:
        lazulite.load(folder)
    assert str(folder / "config.json") in str(error.value)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
)
def test_a_damaged_file_is_named(name, folder):
    whole = (folder / name).read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n"
    for damaged in (whole[: len(whole) // 2], whole[:-1], b"", b"[1]", b"\xff\x00" * 9, pointer):
        (folder / name).write_bytes(damaged)
        with pytest.raises(ValueError, match=re.escape(str(folder / name))):
            lazulite.load(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_named(name, folder):
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        lazulite.load(folder)


def test_faulty_shards_are_named(folder):
    shard(folder)
    (folder / "part-1.safetensors").rename(folder.parent / "part-1.safetensors")
    with pytest.raises(FileNotFoundError, match=r"part-1\.safetensors is missing"):
        lazulite.load(folder)
    tiny.write_json(folder / INDEX, {"weight_map": {"w": "../part-1.safetensors"}})
    with pytest.raises(ValueError, match="in the same folder"):
        lazulite.load(folder)
    (folder / INDEX).unlink()
    (folder / "spare.safetensors").write_bytes((folder / "part-0.safetensors").read_bytes())
    with pytest.raises(ValueError, match=r"spare\.safetensors repeats"):
        lazulite.load(folder)


def test_integer_weights_are_refused(tmp_path):
    weights = tiny.random_weights(tiny.CONFIG)
    weights["lm_head.weight"] = weights["lm_head.weight"].astype(np.int8)
    with pytest.raises(ValueError, match=r"lm_head\.weight holds .*int8"):
        lazulite.load(tiny.write_model(tmp_path, weights))


def test_what_is_not_a_model_is_refused(folder):
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        lazulite.load(str(folder / "nowhere"))
    with pytest.raises(ValueError, match="Give a model's folder"):
        lazulite.load(folder / "config.json")
    with pytest.raises(ValueError, match="empty"):
        lazulite.load("")


def test_the_tokenizer_may_come_from_elsewhere(folder, tmp_path):
    (folder / "tokenizer.json").unlink()
    other = tiny.write_tokenizer(tmp_path / "other", chat_template="other")
    for source in (other, other / "tokenizer.json"):
        assert lazulite.load(folder, tokenizer=source)[1].chat_template == "other"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, Sampling()),
        ({"do_sample": True}, Sampling(temp=1.0, top_k=50)),
        ({"do_sample": True, "top_k": 0}, Sampling(temp=1.0)),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9}, Sampling(1.0, 0.6, 50, 0.9)),
        ({"temperature": 0.7, "top_k": 20.0, "min_p": None}, Sampling(temp=0.7, top_k=20)),
        ({"do_sample": False, "temperature": 0.7, "repetition_penalty": 1.1}, Sampling(1.1)),
    ],
)
def test_sampling_defaults_come_from_generation_config(settings, expected, folder):
    tiny.write_json(folder / "generation_config.json", settings)
    assert lazulite.load(folder)[1].default_sampling == expected


def test_a_wrong_sampling_default_names_its_file(folder):
    tiny.write_json(folder / "generation_config.json", {"top_p": 90})
    with pytest.raises(ValueError, match=r"generation_config\.json sets top_p to 90.*0 to 1"):
        lazulite.load(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_saved_on_windows_load(encoding, folder):
    expected = lazulite.generate(*lazulite.load(folder), "hé", max_tokens=8)
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_bytes()), indent=1, ensure_ascii=False)
        file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert lazulite.generate(*lazulite.load(folder), "hé", max_tokens=8) == expected
