"""What the files beside a tokenizer say, against transformers."""

import json
import random

import pytest
import tokenizers
from conversion import samples
from generation import tiny
from generation.test_tokenizer import opened, write_converted_sentencepiece, write_sentencepiece
from generation.tiny import BOS, EOS

import lazulite
from lazulite.convert import convert

NAMES = "{{ bos_token }}|{{ eos_token }}|{{ sep_token }}|{{ eot_token }}|{{ image }}"
MESSAGES = [{"role": "user", "content": "Hi"}]
PARTS = ["Hi", " ", "  ", "the", "\n", "é", "</s>", "<s>", "<x>", "<sep>", "<eot>"]
TEMPLATES = {"default": "plain", "tool_use": "{{ tools[0].name }}"}
WRITERS = {
    "sentencepiece": (write_sentencepiece, 320),
    "converted": (write_converted_sentencepiece, 269),
    "byte-level": (tiny.write_tokenizer, 259),
}


def write(folder, kind, model_type="llama", **config):
    folder.mkdir(exist_ok=True)
    WRITERS[kind][0](folder)
    tiny.write_json(folder / "config.json", {"model_type": model_type})
    tiny.write_json(folder / "tokenizer_config.json", {"chat_template": NAMES} | config)
    return folder


def assert_alike(reference, folder, texts):
    theirs, ours = reference("transformers").AutoTokenizer.from_pretrained(folder), opened(folder)
    assert ours.render_chat(MESSAGES) == theirs.apply_chat_template(MESSAGES, tokenize=False)
    assert ours.encode("the") == theirs.encode("the")
    for text in texts:
        assert ours.encode(text, False) == theirs.encode(text, add_special_tokens=False), text


@pytest.mark.parametrize("kind", WRITERS)
def test_any_mixture_of_settings_gives_the_ids_of_transformers(kind, tmp_path, reference):
    draw = random.Random(0)
    for trial in range(20):
        added = {
            str(token): {"content": content, "special": True, "normalized": False}
            | {side: draw.random() < 0.3 for side in ("lstrip", "rstrip", "single_word")}
            for token, content in [*enumerate(tiny.SPECIALS), (WRITERS[kind][1], "<x>")]
        }
        choices = {
            "tokenizer_class": ["LlamaTokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast"],
            **{key: [True, False] for key in ("legacy", "add_prefix_space", "add_eos_token")},
            "split_special_tokens": [True, False, False],
            "bos_token": ["<s>"],
            "eos_token": ["</s>"],
            "sep_token": ["<sep>"],
            "eot_token": ["<eot>", "</s>"],
            "extra_special_tokens": [{"image": "<x>"}, ["<x>"]],
            "added_tokens_decoder": [added],
        }
        config = {
            key: draw.choice(values) for key, values in choices.items() if draw.random() < 0.6
        }
        config["add_bos_token"] = draw.random() < 0.5
        family = draw.choice(["llama", "llama", "mistral"])
        texts = ["".join(draw.choices(PARTS, k=draw.randint(1, 4))) for _ in range(30)]
        assert_alike(reference, write(tmp_path / str(trial), kind, family, **config), texts)


@pytest.mark.parametrize("kind", ["sentencepiece", "converted"])
def test_only_legacy_puts_a_space_after_a_special_token(kind, tmp_path):
    for legacy in (True, False):
        tokenizer = opened(write(tmp_path, kind, tokenizer_class="LlamaTokenizer", legacy=legacy))
        text = tokenizer.decode(tokenizer.encode("Hi</s>\n", False))
        assert text == ("Hi</s> \n" if legacy else "Hi</s>\n")


def test_the_post_processor_overrules_add_bos_token(tmp_path):
    assert opened(tiny.write_tokenizer(tmp_path, add_bos_token=False)).encode("") == [BOS]
    tiny.write_tokenizer(tmp_path, add_bos_token=True)
    tiny.edit_json(tmp_path / "tokenizer.json", post_processor=None)
    assert opened(tmp_path).encode("") == []


def test_eos_ends_a_whole_text_but_not_a_prompt(tmp_path, reference):
    def end_with(name, token):
        library = tiny.byte_level_tokenizer()
        library.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"<s> $A {name}", special_tokens=[("<s>", BOS), (name, token)]
        )
        library.save(str(tmp_path / "tokenizer.json"))

    write(tmp_path, "byte-level", eos_token="</s>")
    end_with("</s>", EOS)
    assert_alike(reference, tmp_path, [])
    tokenizer = opened(tmp_path)
    assert (
        tokenizer.encode("a") == tokenizer.encode("a</s>") == [*tokenizer.encode_prompt("a"), EOS]
    )
    end_with("<unk>", tiny.UNK)
    with pytest.raises(ValueError, match="post_processor that ends each text with <unk>"):
        opened(tmp_path)


def test_a_byte_level_class_takes_add_prefix_space(tmp_path, reference):
    config = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "</s>")
    write(tmp_path, "byte-level", tokenizer_class="GPT2Tokenizer", add_prefix_space=True, **config)
    assert_alike(reference, tmp_path, ["a", " a", "a</s>b"])


def test_fix_mistral_regex_splits_words_at_capitals(tmp_path, reference):
    write(tmp_path, "byte-level", "mistral", fix_mistral_regex=True)
    parsed = json.loads(samples.trained_tokenizer("llama-bpe").to_str())
    # transformers mends only vocabularies of Tekken's size.
    names = ["aB", *(f"[{number}]" for number in range(100_000))]
    parsed["model"]["vocab"] |= {name: token for token, name in enumerate(names, 370)}
    tiny.write_json(tmp_path / "tokenizer.json", parsed)
    assert len(opened(tmp_path).encode("aB")) == 2
    assert_alike(reference, tmp_path, ["aB", "12345"])


def test_special_tokens_map_counts_only_in_older_folders(tmp_path, reference):
    tiny.write_json(tmp_path / "special_tokens_map.json", {"eos_token": "<s>", "sep_token": "<s>"})
    for config in ({}, {"added_tokens_decoder": {}}):
        assert_alike(reference, write(tmp_path, "byte-level", eos_token="</s>", **config), [])


def test_dropout_does_not_vary_a_prompt(tmp_path):
    library = samples.trained_tokenizer()
    expected = library.encode(tiny.CORPUS[0]).ids
    library.model.dropout = 0.9
    library.save(str(tmp_path / "tokenizer.json"))
    assert opened(tmp_path).encode(tiny.CORPUS[0]) == expected


@pytest.mark.parametrize(
    "setting",
    [
        {"do_lower_case": True},
        {"sanitize_control_tokens": True},
        {"sp_model_kwargs": {"enable_sampling": True}},
        {"tokenizer_class": "OtherTokenizer"},
        {"made_up": 3},
    ],
)
def test_a_setting_that_is_not_honoured_is_named(setting, tmp_path):
    harmless = {"model_max_length": 8, "padding_side": "left", "sp_model_kwargs": {}}
    assert opened(write(tmp_path, "sentencepiece", **harmless)).encode("") == [BOS]
    with pytest.raises(ValueError, match=rf"tokenizer_config\.json sets {next(iter(setting))} to"):
        opened(write(tmp_path, "sentencepiece", **setting))


@pytest.mark.parametrize("place", ["list", "files"])
def test_named_templates_survive_each_conversion(place, tmp_path, reference):
    path = samples.write_model(tmp_path / "model")
    if place == "list":
        listed = [{"name": name, "template": source} for name, source in TEMPLATES.items()]
        tiny.edit_json(path / "tokenizer_config.json", chat_template=listed)
    else:
        (path / "additional_chat_templates").mkdir()
        (path / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATES["tool_use"])
        (path / "chat_template.jinja").write_text(TEMPLATES["default"])
    for name in ("a", "b.gguf", "c.npz", "d"):
        path = convert(path, tmp_path / name).path
        tokenizer = lazulite.load(path)[1]
        assert tokenizer.chat_templates == TEMPLATES
        assert tokenizer.render_chat(MESSAGES, tools=[{"name": "add"}]) == "add"
    assert reference("transformers").AutoTokenizer.from_pretrained(path).chat_template == TEMPLATES
    with samples.llama_cpp_model(reference, tmp_path / "b.gguf") as peer:
        assert peer.metadata["tokenizer.chat_template.tool_use"] == TEMPLATES["tool_use"]


def test_a_templates_name_never_becomes_a_path(tmp_path):
    source = samples.write_model(tmp_path / "model")
    templates = {"default": "a", "../../up": "b"}
    tiny.edit_json(source / "tokenizer_config.json", chat_template=templates)
    assert lazulite.load(convert(source, tmp_path / "out").path)[1].chat_templates == templates
    assert not list(tmp_path.rglob("*.jinja"))


@pytest.mark.parametrize(
    ("stage", "damage"),
    [
        ("post_processor", {"special_tokens": {}}),
        ("normalizer", {"type": "Precompiled", "precompiled_charsmap": "AAAA"}),
        ("normalizer", {"type": "Replace", "pattern": {"Regex": ""}, "content": "a"}),
        ("decoder", {"type": "Strip", "content": "a", "start": 0, "stop": 5}),
        ("model", {"continuing_subword_prefix": "a", "merges": [["a", "é"]]}),
    ],
)
def test_a_damaged_tokenizer_is_named_and_prints_no_panic(stage, damage, tmp_path, capfd):
    file = tiny.write_tokenizer(tmp_path) / "tokenizer.json"
    tiny.edit_json(file, **{stage: (json.loads(file.read_text())[stage] or {}) | damage})
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a valid tokenizer"):
        tokenizer = opened(tmp_path)
        tokenizer.decode(tokenizer.encode("a é"))
    assert capfd.readouterr().err == ""
