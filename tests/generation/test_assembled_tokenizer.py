"""A tokenizer that is handed to the library in parts, against the same one read from JSON."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from lazulite.formats import Settings, TokenizerData
from lazulite.formats.byte_pairs import byte_pair_stages, possible_merges
from lazulite.formats.splittings import SPLITTINGS
from lazulite.formats.tokenizer_config import AddedToken
from lazulite.formats.tokenizer_json import Frame, tokenizer_json
from lazulite.text import json_vocabulary
from lazulite.text.json_vocabulary import JsonVocabulary


def data_of(tokens, merges, added=(), splitting="gpt-2", around=(None,)):
    stages = byte_pair_stages(tokens, merges, SPLITTINGS[splitting])
    contents = tokenizer_json(tokens, dict(added), Frame(*around), **stages)
    return TokenizerData(Path("a.gguf"), "tokenizers", contents, Settings("a.gguf", {}))


def from_json(data):
    return JsonVocabulary(replace(data, contents=data.serialized)).description()


@pytest.mark.parametrize("splitting", ["smollm", "llama3", "qwen2", "domyn-small"])
def test_it_is_the_same_tokenizer(splitting, monkeypatch):
    draw = random.Random(splitting)
    words = ("".join(draw.choices("ab#é▁", k=draw.randint(1, 4))) for _ in range(200))
    tokens = list(dict.fromkeys(words))
    added = {
        token: AddedToken(tokens[token], draw.random() < 0.5, rstrip=draw.random() < 0.5)
        for token in draw.sample(range(len(tokens)), 6)
    }
    data = data_of(tokens, possible_merges(tokens), added, splitting, list(added)[:2])
    expected = from_json(data)
    monkeypatch.delattr(json_vocabulary, "_check_prefix")  # Only the way through JSON calls it.
    assert JsonVocabulary(data).description() == expected


def test_a_token_that_is_not_utf8_does_not_stop_it():
    data = data_of(["a", "b", "ab", "c\udce9"], [("a", "b")])
    assert JsonVocabulary(data).description() == from_json(data)


def test_a_merge_of_unknown_tokens_is_named():
    with pytest.raises(ValueError, match=r"a\.gguf is not a valid tokenizer: .*`z`"):
        JsonVocabulary(data_of(["a", "b"], [("a", "z")]))
