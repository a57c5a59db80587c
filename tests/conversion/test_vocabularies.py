"""Tokenizers from GGUF, and back: against llama.cpp and the vocabularies in its source."""

import random
from contextlib import closing
from pathlib import Path

import pytest
import tokenizers
from conversion import samples
from generation import tiny
from models.peers import llama_cpp_source

import lazulite.core as mx
from lazulite.convert.gguf_vocabulary import vocabulary_metadata
from lazulite.formats import Settings, TokenizerData
from lazulite.formats.gguf.writing import write_gguf
from lazulite.formats.sources import read_tokenizer
from lazulite.formats.splittings import SPLITTINGS
from lazulite.text import Tokenizer

WITH_CASES = """
    bert-bge command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe llama-spm mpt
    phi-3 qwen2 qwen35 refact starcoder
"""
END_OF_CASE = "\n__ggml_vocab_test__\n"
# llama.cpp knows the case only of ASCII letters, and decomposes no Hangul, so there are no others.
PIECES = [
    *(
        "the",
        " The",
        "WE'RE",
        "isn't",
        " camelCase",
        "x",
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "1",
        "2345",
    ),
    *(".", "!?", "/", "`", "_a", "$", "日本", "かな", "שלום", "🦊", "’", "。"),  # noqa: RUF001
]
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+SUFFIX|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*SUFFIX|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)
O200K = CASED.replace("SUFFIX", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?")
QWEN_3_5 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|"
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + SPACES
)
DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",  # noqa: RUF001
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
    " ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
# As each model's tokenizer.json has it: the patterns, and what else it does.
PUBLISHED = {
    "gpt-oss": ("gpt-4o", [O200K], ""),
    "Phi-4-mini": ("gpt-4o", [O200K], "inverted"),
    "Phi-4, OLMo and Granite 4": ("dbrx", [samples.LLAMA3_WORDS], "inverted"),
    "SmolLM3": ("llama-bpe", [samples.LLAMA3_WORDS], "whole"),
    "Qwen 3.5": ("qwen35", [QWEN_3_5], "NFC"),
    "DeepSeek V3": ("deepseek-v3", DEEPSEEK_V3, ""),
    "Tekken": ("tekken", [CASED.replace("SUFFIX", "").replace("{1,3}", "")], "whole"),
    "GPT-NeoX": ("olmo", [], "NFC"),
    "GPT-2": ("gpt-2", [], ""),
}


def texts(count):
    draw = random.Random(0)
    return ["".join(draw.choices(PIECES, k=draw.randint(1, 12))) for _ in range(count)]


def vocabulary_file(name):
    return Path(llama_cpp_source(), f"models/ggml-vocab-{name}.gguf")


def assert_llama_cpp_agrees(reference, file, tokenizer, cases):
    with closing(reference("llama_cpp").Llama(str(file), vocab_only=True, verbose=False)) as peer:
        for text in cases:
            expected = samples.llama_cpp_tokens(peer, text, add_bos=False)
            assert tokenizer.encode(text, add_special_tokens=False) == expected, text


def exported(data, path, architecture="llama"):
    """Writes a file that holds only the tokenizer, and returns its keys."""
    tokenizer = Tokenizer(data)
    keys = vocabulary_metadata(data, tokenizer, tokenizer.vocab_size, "a", architecture)
    write_gguf(path, {"general.architecture": "llama", **keys}, {"a": (1,)}, [("a", mx.ones(1))])
    return keys


@pytest.mark.parametrize("name", WITH_CASES.split())
def test_the_cases_of_llama_cpp(name, reference):
    file = vocabulary_file(name)
    tokenizer = Tokenizer(read_tokenizer(file))
    inputs, outputs = (Path(f"{file}.{end}").read_bytes().decode() for end in ("inp", "out"))
    cases = inputs.removesuffix(END_OF_CASE).split(END_OF_CASE)
    assert len(cases) > 40
    for text, line in zip(cases, outputs.splitlines(), strict=True):
        tokens = tokenizer.encode(text, add_special_tokens=False)
        assert tokens == list(map(int, line.split())), text
        decoded = tokenizer.decode(tokens)
        if name == "bert-bge":  # It keeps neither case nor spaces.
            assert tokenizer.encode(decoded, add_special_tokens=False) == tokens
        else:
            assert decoded == text


@pytest.mark.parametrize("name", ["bert-bge", "deepseek-coder"])
def test_a_vocabulary_that_is_read_and_written_splits_as_in_llama_cpp(name, reference, tmp_path):
    data = read_tokenizer(vocabulary_file(name))
    exported(data, tmp_path / "a.gguf")
    assert_llama_cpp_agrees(reference, tmp_path / "a.gguf", Tokenizer(data), texts(200))


def test_a_unigram_vocabulary_splits_as_in_llama_cpp(reference):
    file = vocabulary_file("nomic-bert-moe")
    assert_llama_cpp_agrees(reference, file, Tokenizer(read_tokenizer(file)), texts(200))


def trained(patterns, trait):
    pre = tokenizers.pre_tokenizers
    how = ("removed", True) if trait == "inverted" else ("isolated", False)
    steps = [pre.Split(tokenizers.Regex(pattern), *how) for pattern in patterns]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=trait == "whole"))
    tokenizer.normalizer = tokenizers.normalizers.NFC() if trait == "NFC" else None
    # Trained on whole texts, it has merges that only the right splitting keeps apart.
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    options = {"special_tokens": tiny.SPECIALS, "initial_alphabet": pre.ByteLevel.alphabet()}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, show_progress=False, **options)
    tokenizer.train_from_iterator(texts(400), trainer)
    tokenizer.pre_tokenizer = pre.Sequence([*steps, pre.ByteLevel(False, use_regex=not patterns)])
    return tokenizer


def data_of(tokenizer):
    config = Settings("the test", {"bos_token": "<s>", "eos_token": "</s>"})
    return TokenizerData(Path("tokenizer.json"), "tokenizers", tokenizer.to_str().encode(), config)


@pytest.mark.parametrize("model", PUBLISHED)
def test_a_published_splitting_gets_its_name(model, reference, tmp_path):
    name, patterns, trait = PUBLISHED[model]
    data, file = data_of(trained(patterns, trait)), tmp_path / "a.gguf"
    assert exported(data, file)["tokenizer.ggml.pre"] == name
    assert_llama_cpp_agrees(reference, file, Tokenizer(data), texts(200))
    assert_llama_cpp_agrees(reference, file, Tokenizer(read_tokenizer(file)), texts(200))


def test_every_name_splits_as_in_llama_cpp(reference, tmp_path):
    keys = exported(data_of(trained([], "")), tmp_path / "a.gguf")
    for name in (name for name, way in SPLITTINGS.items() if way.byte_level):
        named = {"general.architecture": "llama", **keys, "tokenizer.ggml.pre": name}
        file = tmp_path / f"{name}.gguf"
        write_gguf(file, named, {"a": (1,)}, [("a", mx.ones(1))])
        assert_llama_cpp_agrees(reference, file, Tokenizer(read_tokenizer(file)), texts(100))


@pytest.mark.parametrize(("architecture", "kind"), [("gemma2", "llama"), ("gemma4", "gemma4")])
def test_marked_spaces_are_written_as_the_architecture_has_them(
    architecture, kind, reference, tmp_path
):
    letters = ["▁", "\n", "t", "h", "e", "th", "the", "▁the", "▁▁", "\n\n"]
    names = [*tiny.SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "▁"), ("\n", "\n")]
    vocabulary = {name: token for token, name in enumerate(names)}
    model = tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "merged_with_previous")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = tiny.byte_level_tokenizer().post_processor
    tokenizer.add_special_tokens(tiny.SPECIALS)
    data, file = data_of(tokenizer), tmp_path / "a.gguf"
    assert exported(data, file, architecture)["tokenizer.ggml.model"] == kind
    assert_llama_cpp_agrees(reference, file, Tokenizer(data), texts(200))
