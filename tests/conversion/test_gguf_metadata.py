"""What a GGUF file's keys mean, against llama.cpp."""

import math
import random

import gguf
import numpy as np
import pytest
from conversion import samples
from conversion.samples import logits, relative_error
from generation import tiny

import lazulite
from lazulite.convert import convert
from lazulite.formats import read_checkpoint
from lazulite.formats.gguf import models_among

YARN = {
    "llama.rope.scaling.type": "yarn",
    "llama.rope.scaling.factor": 4.0,
    "llama.rope.scaling.original_context_length": 512,
}
NORMAL, CONTROL = 1, 3


def write(path, keys, renamed=(), **options):
    """A GGUF file with more `keys`, in which `renamed` pairs of text and type are tokens 320 on."""

    def edit(writer):
        for key, value in keys.items():
            kind = gguf.GGUFValueType.get_type(value)
            is_count = kind == gguf.GGUFValueType.INT32
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
        for token, (text, kind) in enumerate(renamed, 320):
            writer.kv_data[0]["tokenizer.ggml.tokens"].value[token] = text
            writer.kv_data[0]["tokenizer.ggml.token_type"].value[token] = kind

    return samples.write_gguf(path, edit=edit, **options)


def stops(reference, peer):
    api = reference("llama_cpp")
    vocabulary = api.llama_model_get_vocab(peer.model)
    return {token for token in range(peer.n_vocab()) if api.llama_vocab_is_eog(vocabulary, token)}


def test_it_stops_and_splits_as_llama_cpp_does(tmp_path, reference):
    names = ["<|end|>", "<|im_end|>", "<end_of_turn>", "<|eot_id|>", "<|endoftext|>", "<|user|>"]
    names += ["<|return|>", "<|call|>", "<|file_sep|>", "<|fim_pad|>", "<|fim_prefix|>", "<EOT>"]
    draw = random.Random(0)
    for _ in range(12):
        renamed = [(name, draw.choice([NORMAL, CONTROL])) for name in draw.sample(names, 8)]
        role = draw.choice(["eos", "eot", "eom", "fim_pad", "padding"])
        keys = {f"tokenizer.ggml.{role}_token_id": 328, "tokenizer.ggml.add_eos_token": True}
        if "<|endoftext|>" in dict(renamed):
            keys["general.name"] = draw.choice(["Phi-3 mini", "other"])
        path = write(tmp_path / "a.gguf", keys, [*renamed, ("<|other|>", CONTROL)])
        tokenizer = lazulite.load(path)[1]
        text = "".join(f"a{name}\n" for name in names)
        with samples.llama_cpp_model(reference, path) as peer:
            assert tokenizer.eos_token_ids == stops(reference, peer)
            assert tokenizer.encode(text) == samples.llama_cpp_tokens(peer, text)


def test_a_template_gets_the_tokens_that_keys_name(tmp_path):
    keys = {"tokenizer.ggml.seperator_token_id": 320, "tokenizer.ggml.eot_token_id": 321}
    keys["tokenizer.chat_template"] = "{{ sep_token }}{{ eot_token }}"
    path = write(tmp_path / "a.gguf", keys, [("<a>", CONTROL), ("<b>", CONTROL)])
    assert lazulite.load(path)[1].render_chat([]) == "<a><b>"


@pytest.mark.parametrize("scaling", [{}, YARN])
def test_attn_factor_scales_attention_as_in_llama_cpp(scaling, tmp_path, reference):
    path = write(tmp_path / "a.gguf", scaling | {"llama.rope.scaling.attn_factor": 1.5})
    with samples.llama_cpp_model(reference, path) as peer:
        theirs = samples.llama_cpp_logits(peer)
    assert relative_error(logits(path), theirs) < 5e-3
    assert relative_error(logits(write(tmp_path / "plain.gguf", scaling)), theirs) > 0.1
    for name in ("b", "c.gguf"):
        path = convert(path, tmp_path / name).path
        assert relative_error(logits(path), theirs) < 5e-3


def test_a_yarn_attn_factor_that_cancels_the_gain(tmp_path):
    keys = YARN | {"llama.rope.scaling.yarn_attn_factor": 1 / (1 + 0.1 * math.log(4))}
    model, _ = lazulite.load(write(tmp_path / "a.gguf", keys))
    assert model.config.rope.score_scale == pytest.approx(1)


@pytest.mark.parametrize(
    "keys",
    [
        {"llama.attention.causal": False},
        {"llama.pooling_type": 4},
        {"llama.final_logit_softcapping": 30.0},
        {"llama.made_up": 1},
        {"llama.rope.scaling.yarn_beta_fast": 4.0, **YARN},
        {"llama.rope.scaling.yarn_attn_factor": 1.5, **YARN},
        {"llama.rope.scaling.attn_factor": 1.5, "llama.rope.scaling.factor": 2.0},
        {"prism.hadamard.version": 1},
        {"general.sampling.mirostat": 2},
        {"general.sampling.penalty_last_n": 64, "general.sampling.penalty_repeat": 1.1},
        {"tokenizer.ggml.normalizer.lowercase": True},
        {"tokenizer.ggml.metaspace.prepend_scheme": "first"},
        {"tokenizer.ggml.pre": "other", "tokenizer.ggml.model": "gpt2"},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_key_that_is_not_honoured_is_named(keys, tmp_path):
    with pytest.raises(ValueError, match=f"a.gguf sets {next(iter(keys))} to"):
        lazulite.load(write(tmp_path / "a.gguf", keys))


def test_descriptions_and_neutral_values_change_nothing(tmp_path, expected):
    keys = {
        "general.tags": ["a"],
        "general.base_model.count": 1,
        "quantize.imatrix.chunks_count": 125,
        "someone.quantized_on": "a laptop",
        "llama.attention.causal": True,
        "llama.use_parallel_residual": True,
        "llama.rope.scaling.yarn_beta_fast": 32.0,
        "general.sampling.mirostat": 0,
    }
    assert relative_error(logits(write(tmp_path / "a.gguf", keys), quantize=None), expected) < 1e-5


def test_another_tokenizer_stands_in_for_one_that_is_not_supported(folder, tmp_path, caplog):
    path = write(tmp_path / "a.gguf", {"tokenizer.ggml.model": "rwkv"})
    caplog.clear()
    assert lazulite.load(path, tokenizer=folder)[1].vocab_size == 370
    assert not caplog.text
    with pytest.raises(ValueError, match="--tokenizer"):
        convert(path, tmp_path / "out")


def test_sampling_that_a_file_leaves_open_is_llama_cpps(tmp_path):
    keys = {"general.sampling.top_p": 0.5, "general.sampling.penalty_repeat": 1.5}
    path = write(tmp_path / "a.gguf", keys | {"general.sampling.penalty_last_n": 0})
    found = lazulite.load(path)[1].default_sampling
    assert (found.temp, found.top_k, found.top_p, found.min_p) == (0.8, 40, 0.5, 0.05)
    assert found.repetition_penalty == 1


def test_a_part_is_missed_whatever_the_names_say(tmp_path):
    samples.write_gguf(tmp_path / "a.gguf", split_max_tensors=8)
    for number in (1, 2):
        part = tmp_path / f"a-0000{number}-of-00003.gguf"
        part.rename(tmp_path / f"b-0000{number}-of-00002.gguf")
    with pytest.raises(
        FileNotFoundError, match=r"split\.count to 3.*b-00003-of-00003.gguf is miss"
    ):
        read_checkpoint(tmp_path / "b-00001-of-00002.gguf")
    (tmp_path / "b-00001-of-00002.gguf").rename(tmp_path / "c.gguf")
    with pytest.raises(FileNotFoundError, match=r"c-00002-of-00003\.gguf is missing"):
        read_checkpoint(tmp_path / "c.gguf")


def test_files_that_go_with_a_model_are_no_models(tmp_path):
    models = ["Q4_0/x-imatrix.gguf", "x-Q4_K_M-imatrix.gguf", "x-imatrix-IQ2_S.gguf"]
    others = ["imatrix.gguf", "x.imatrix.gguf", "MMPROJ-F16.gguf", "mtp-x.gguf", "Q4_0/._x.gguf"]
    assert models_among(models + others) == models

    samples.write_gguf(tmp_path / "model.gguf")
    for kind in ("adapter", "imatrix", "mmproj"):
        writer = gguf.GGUFWriter(tmp_path / f"{kind[1:]}.gguf", "llama")
        writer.add_type(kind)
        writer.add_tensor("a", np.zeros(4, np.float32))
        samples.finish(writer)
        with pytest.raises(ValueError, match=r"holds an? [\w ]+, not a model"):
            read_checkpoint(tmp_path / f"{kind[1:]}.gguf")
    assert read_checkpoint(tmp_path).path.name == "model.gguf"


@pytest.mark.parametrize("form", ["tokenizer.model", "tokenizer.json"])
@pytest.mark.parametrize("settings", [{"legacy": False}, {"add_prefix_space": False}])
def test_an_export_keeps_the_tokenizers_spaces(form, settings, tmp_path, reference):
    load_theirs = reference("transformers").AutoTokenizer.from_pretrained
    source = samples.write_model(tmp_path / "model", "sentencepiece")
    tiny.edit_json(source / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **settings)
    original = load_theirs(source)
    if form == "tokenizer.json":
        original.backend_tokenizer.save(str(source / form))
    path = convert(source, tmp_path / "a.gguf").path
    ours, back = lazulite.load(path)[1], load_theirs(convert(path, tmp_path / "back").path)
    draw = random.Random(0)
    parts = ["Hi", " ", "  ", "the", "\n", "é", "</s>", "<s>", "🦊"]
    with samples.llama_cpp_model(reference, path) as peer:
        for text in ["Hi</s>\n", *("".join(draw.choices(parts, k=4)) for _ in range(100))]:
            ids = original.encode(text, add_special_tokens=False)
            assert samples.llama_cpp_tokens(peer, text, False) == ours.encode(text, False) == ids
            assert back.encode(text, add_special_tokens=False) == ids
        ids = original.encode("the , é\n the", add_special_tokens=False)
        assert peer.detokenize(ids).decode().lstrip() == "the , é\n the"


def test_an_export_keeps_named_tokens_stops_and_the_penalty(folder, tmp_path, reference):
    template = "{{ eot_token }}{{ eos_token }}"
    tiny.edit_json(folder / "tokenizer_config.json", eot_token='<"é">', chat_template=template)
    generation = {
        "eos_token_id": [5, 6, 7, 8, 9],
        "repetition_penalty": 1.5,
        "suppress_tokens": [4],
    }
    tiny.write_json(folder / "generation_config.json", generation)
    # The name alone would make llama.cpp tokenize as for Phi-3.
    with samples.llama_cpp_model(reference, convert(folder, tmp_path / "phi3.gguf").path) as peer:
        rules = lazulite.load(tmp_path / "phi3.gguf")[1].default_sampling.rules
        assert rules.suppress_tokens == (4,)
        assert stops(reference, peer) == {2, 5, 6, 7, 8, 9}
        assert peer.metadata["general.sampling.penalty_last_n"] == "2048"
        formatter = reference("llama_cpp.llama_chat_format").Jinja2ChatFormatter
        rendered = formatter(peer.metadata["tokenizer.chat_template"], "</s>", "<s>")(messages=[])
        assert rendered.prompt == '<"é"></s>'
        assert samples.llama_cpp_tokens(peer, rendered.prompt, False) == [370, 2]


def added(**flags):
    return {"added_tokens_decoder": {"2": {"content": "</s>", "special": True, **flags}}}


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "Lowercase normalizer"),
        ("tokenizer.json", {"normalizer": {"type": "NFKC"}}, "NFKC normalizer"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "no name for"),
        ("tokenizer.json", {"decoder": None}, "would print the token"),
        (
            "tokenizer.json",
            {"model": {"type": "Unigram", "vocab": [["a", 0]], "unk_id": None}},
            "Unig",
        ),
        ("tokenizer_config.json", added(lstrip=True), "would split"),
        ("tokenizer_config.json", added(rstrip=True), "would split"),
        ("tokenizer_config.json", added(single_word=True), "would split"),
        ("tokenizer_config.json", {"split_special_tokens": True}, "would split"),
        ("tokenizer_config.json", {"eos_token": None}, "no eos_token"),
        ("generation_config.json", {"no_repeat_ngram_size": 2}, "no_repeat_ngram_size"),
        ("generation_config.json", {"num_beams": 2}, "num_beams"),
        ("config.json", {"eos_token_id": list(range(5, 12))}, "each of its 8 end tokens"),
        ("config.json", {"model_type": "mistral", "sliding_window": 64}, "sliding window"),
    ],
)
def test_an_export_that_would_differ_is_refused_at_once(file, changes, message, folder, tmp_path):
    tiny.write_json(folder / "generation_config.json", {"max_length": 100})
    tiny.edit_json(folder / file, **changes)
    with pytest.raises(ValueError, match=message):
        convert(folder, tmp_path / "a.gguf", progress=lambda *_: pytest.fail("Work began."))
    assert not (tmp_path / "a.gguf").exists()


def test_an_export_tries_every_word_if_the_merging_differs(folder, tmp_path):
    model = samples.read_json(folder / "tokenizer.json")["model"]
    model["vocab"]["zzq"] = len(model["vocab"])
    tiny.edit_json(folder / "tokenizer.json", model=model | {"ignore_merges": True})
    with pytest.raises(ValueError, match="would split"):
        convert(folder, tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [("qwen2", {"head_dim": 32}, "head_dim"), ("qwen3", {"attention_bias": True}, r"o_proj\.bias")],
)
def test_layers_that_llama_cpp_lacks_are_refused(family, settings, message, tmp_path, reference):
    samples.write_relative(reference, tmp_path / "model", family, **settings)
    with pytest.raises(ValueError, match=message):
        convert(tmp_path / "model", tmp_path / "a.gguf")
