"""A tokenizer as GGUF's metadata, or an error if llama.cpp would then read text otherwise."""

import base64
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from lazulite.formats import Settings, TokenizerData, byte_pairs, splittings, tokenizer_json
from lazulite.formats.gguf import special_tokens as special
from lazulite.formats.gguf import tokenizer as stored
from lazulite.formats.gguf.tokenizer import TEMPLATE_KEY, TOKEN_KEYS, read_gguf_tokenizer
from lazulite.formats.pieces import Kind
from lazulite.formats.tokenizer_config import USUAL_TOKENS, AddedToken
from lazulite.text import Tokenizer
from lazulite.text.vocabulary import Vocabulary, open_vocabulary

_SAMPLES = (
    "The quick brown fox isn't there, and WE'RE not.",
    "It jumps over 1234567 lazy dogs,   señor! 日本語 🦊 ",
    "\n\n  if (a[1] != b/c) {\r\n\treturn;\n        }\n",
)
_CHAT = [{"role": role, "content": "Hi there"} for role in ("user", "assistant", "user")]
_NEVER_MERGED = -1e9
_TOKENS_A_LINE = 50


class _Form(NamedTuple):
    """How a vocabulary is written. With `is_copy`, llama.cpp merges by the very same rules."""

    settings: dict[str, Any]
    unknown: int | None = None
    is_copy: bool = False


def vocabulary_metadata(
    data: TokenizerData, tokenizer: Tokenizer, size: int, name: str, architecture: str = ""
) -> dict[str, Any]:
    """The keys of the tokenizer of a model with `size` tokens, and general.name.

    The name is among them because llama.cpp's tokenizer looks at it. One `architecture` has a kind
    of tokenizer that is named after it.
    """
    vocabulary = open_vocabulary(data)
    # The model can neither read nor write an added token that lies past its embedding.
    if any(token not in vocabulary.added for token in range(size, vocabulary.size)):
        raise ValueError(
            f"{data.path} has {vocabulary.size:,} tokens, but the model has only {size:,}, "
            "which GGUF does not allow. Check that the tokenizer is this model's."
        )
    names = [vocabulary.name(token) if token < vocabulary.size else "" for token in range(size)]
    kinds: list[int] = [Kind.NORMAL if name else Kind.UNUSED for name in names]
    ids = {key: token for key, token in vocabulary.named.items() if key in USUAL_TOKENS}
    if vocabulary.leading:
        ids["bos_token"] = vocabulary.leading[0]
    if vocabulary.trailing and (separator := vocabulary.named.get("sep_token")) is not None:
        ids["sep_token"] = separator
    ids = {key: token for key, token in ids.items() if token < size}
    if len(vocabulary.leading) > 1 or any(token >= size for token in vocabulary.leading):
        raise _refusal(data, "GGUF can only put one of the model's tokens before a text")

    if data.kind == "sentencepiece":
        settings, unknown, is_copy = _from_pieces(data, vocabulary, names, kinds)
    else:
        settings, unknown, is_copy = _from_json(data, vocabulary, names, kinds, architecture)
    for token, entry in _matched_whole(vocabulary).items():
        if token < size:
            is_special = entry.special or token in ids.values()
            kinds[token] = Kind.CONTROL if is_special else Kind.USER_DEFINED
    if unknown is not None and unknown < size:
        kinds[unknown], ids["unk_token"] = Kind.UNKNOWN, unknown
    written = [name or f"[PAD{token}]" for token, name in enumerate(names)]
    if settings["model"] == stored.WORD_PIECES:
        written = list(map(_marked_word, written, kinds))
        ids["sep_token"] = vocabulary.trailing[0]
    elif "sep_token" in ids and data.kind == "tokenizers":
        settings["add_sep_token"] = _separates_pairs(vocabulary)
    settings |= {
        "tokens": written,
        "token_type": list(map(int, kinds)),
        "add_bos_token": bool(vocabulary.leading),
        "add_eos_token": bool(vocabulary.trailing),
    }

    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    metadata |= {TOKEN_KEYS[key]: token for key, token in ids.items()}
    metadata |= _end_keys(data, tokenizer, names)
    metadata |= _templates(tokenizer, vocabulary)
    metadata |= _name(name, vocabulary)
    _compare(data, tokenizer, vocabulary, metadata, every_word=not is_copy)
    return metadata


def _matched_whole(vocabulary: Vocabulary) -> dict[int, AddedToken]:
    """The added tokens, less those that spell spaces as "▁". Text reaches those by merging."""
    added = vocabulary.added.items()
    return {token: e for token, e in added if vocabulary.spell(token, False) == e.content.encode()}


def _marked_word(name: str, kind: int) -> str:
    """WordPiece marks the tokens that continue a word, and GGUF those that begin one."""
    if kind != Kind.NORMAL:
        return name
    rest = name.removeprefix(tokenizer_json.CONTINUATION)
    return rest if rest and rest != name else f"▁{name}"


def _separates_pairs(vocabulary: Any) -> bool:
    """Whether the first text of a pair is followed by a second token."""
    each_alone = 1 + len(vocabulary.leading) + len(vocabulary.trailing)
    return len(vocabulary.around_pair()) > 2 * each_alone - len(vocabulary.leading)


def _refusal(data: TokenizerData, reason: str) -> ValueError:
    return ValueError(
        f"GGUF cannot hold the tokenizer of {data.path}: {reason}. Convert to a folder instead."
    )


def _from_pieces(data: TokenizerData, vocabulary: Any, names: list[str], kinds: list[int]) -> _Form:
    """The form of a sentencepiece model. It fills in `kinds`."""
    trainer, normalizer = vocabulary.model.trainer_spec, vocabulary.model.normalizer_spec
    if trainer.model_type != trainer.BPE or trainer.treat_whitespace_as_suffix:
        raise _refusal(data, "it is not a BPE model that marks the starts of words")
    if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
        raise _refusal(data, "llama.cpp does not apply its normalizer")
    pieces = vocabulary.model.pieces[: len(names)]
    kinds[: len(pieces)] = [piece.type for piece in pieces]
    scores = [piece.score for piece in pieces] + [0.0] * (len(names) - len(pieces))
    ranked = sorted(range(len(pieces)), key=lambda token: -scores[token])
    words = [names[t] for t in ranked if kinds[t] == Kind.NORMAL and t not in vocabulary.added]
    settings = _marked_spaces(data, vocabulary, kinds, scores, byte_pairs.possible_merges(words))
    return _Form(settings, kinds.index(Kind.UNKNOWN))


def _from_json(
    data: TokenizerData, vocabulary: Any, names: list[str], kinds: list[int], architecture: str
) -> _Form:
    """The same for a tokenizer.json."""
    parsed = vocabulary.description()
    model, normalizers = parsed["model"], splittings.steps(parsed, "normalizer")
    if model["type"] == "WordPiece":
        return _from_word_pieces(data, vocabulary, parsed)
    if model["type"] == "Unigram":
        return _from_unigram(data, parsed, len(names))
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _refusal(data, f"llama.cpp does not run its kind of {model['type']} model")

    if "ByteLevel" in json.dumps(parsed["pre_tokenizer"]):
        name = splittings.splitting_name(parsed)
        if name is None:
            raise _refusal(data, "it splits text in a way that llama.cpp has no name for")
        merges = list(map(" ".join, model["merges"]))
        settings: dict[str, Any] = {
            "model": stored.BYTE_PAIRS,
            "pre": name,
            "merges": merges,
        }
        if splittings.SPLITTINGS[name].may_normalize:
            settings["normalizer.nfc"] = {"type": "NFC"} in normalizers
            normalizers = [step for step in normalizers if step["type"] != "NFC"]
        if normalizers:
            raise _refusal(data, f"llama.cpp lacks its {normalizers[0]['type']} normalizer")
        whole_words = splittings.SPLITTINGS[name].whole_words
        return _Form(settings, is_copy=model["ignore_merges"] == whole_words)

    for step in normalizers + splittings.steps(parsed, "pre_tokenizer"):
        if not splittings.only_marks_spaces(step):
            raise _refusal(data, f"llama.cpp has no name for its {step['type']} step")
    for token, name in enumerate(names):
        if model["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", name):
            kinds[token] = Kind.BYTE
    # llama.cpp merges by the score of the result, where tokenizer.json ranks the pairs.
    ranks = {"".join(pair): -float(n) for n, pair in reversed(list(enumerate(model["merges"])))}
    scores = [ranks.get(name, _NEVER_MERGED) for name in names]
    settings = _marked_spaces(data, vocabulary, kinds, scores, model["merges"])
    if architecture == stored.LINE_PAIRS and vocabulary.leading and not _has_space(vocabulary, "a"):
        settings = {"model": stored.LINE_PAIRS, "merges": list(map(" ".join, model["merges"]))}
    return _Form(settings, vocabulary.find(model["unk_token"] or "<unk>"))


def _from_word_pieces(data: TokenizerData, vocabulary: Any, parsed: dict[str, Any]) -> _Form:
    model, casing = parsed["model"], parsed["normalizer"] or {}
    lowercase, strip_accents = casing.get("lowercase", False), casing.get("strip_accents")
    if (
        casing != tokenizer_json.word_piece_normalizer(lowercase, strip_accents)
        or parsed["pre_tokenizer"] != tokenizer_json.WORD_PIECE_SPLIT
        or model["continuing_subword_prefix"] != tokenizer_json.CONTINUATION
    ):
        raise _refusal(data, "llama.cpp cuts text into words for WordPiece in one way only")
    if not len(vocabulary.leading) == len(vocabulary.trailing) == 1:
        raise _refusal(data, "llama.cpp puts a token before and after each text for WordPiece")
    settings = {
        "model": stored.WORD_PIECES,
        "pre": "default",
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip_accents is None else strip_accents,
    }
    return _Form(settings, vocabulary.find(model["unk_token"]), is_copy=True)


def _from_unigram(data: TokenizerData, parsed: dict[str, Any], size: int) -> _Form:
    model = parsed["model"]
    if model["byte_fallback"] or model["unk_id"] is None:
        raise _refusal(data, "llama.cpp's Unigram needs an unknown token, and has no byte fallback")
    scores = [float(score) for _, score in model["vocab"][:size]]
    settings = {
        "model": stored.UNIGRAM,
        "pre": "default",
        "scores": scores + [0.0] * (size - len(scores)),
        "add_space_prefix": False,
        "remove_extra_whitespaces": False,
    }
    for step in splittings.steps(parsed, "normalizer") + splittings.steps(parsed, "pre_tokenizer"):
        match step:
            case {"type": "Precompiled", "precompiled_charsmap": table}:
                settings["precompiled_charsmap"] = base64.b64decode(table)
            case {"type": "WhitespaceSplit"} | {"type": "Replace", "pattern": {"Regex": " {2,}"}}:
                settings["remove_extra_whitespaces"] = True
            case {"type": "Metaspace", "prepend_scheme": scheme}:
                settings["add_space_prefix"] = scheme != "never"
            case {"type": "Strip"} | {"type": "Prepend", "prepend": "▁"}:
                pass  # The comparison of the two tokenizers shows whether they matter.
            case _:
                raise _refusal(data, f"llama.cpp has no name for its {step['type']} step")
    return _Form(settings, model["unk_id"], is_copy=True)


def _has_space(vocabulary: Vocabulary, text: str) -> bool:
    return any("▁" in vocabulary.name(token) for token in vocabulary.encode(text))


def _marked_spaces(
    data: TokenizerData, vocabulary: Vocabulary, kinds: list[int], scores: list[float], merges: Any
) -> dict[str, Any]:
    """The settings of a vocabulary that spells a space as "▁"."""
    if kinds.count(Kind.BYTE) != 256:
        raise _refusal(data, "llama.cpp needs byte fallback, with a token for each byte")

    plain = [e.content for e in vocabulary.added.values() if not e.rstrip and "▁" not in e.content]
    if _has_space(vocabulary, "a") and plain and not _has_space(vocabulary, plain[-1] + "a"):
        # llama.cpp's sentencepiece always puts a space after a special token, and its BPE does not.
        return {
            "model": stored.BYTE_PAIRS,
            "pre": splittings.PIECES_BY_LINE,
            "merges": list(map(" ".join, merges)),
            "metaspace.prepend_scheme": "first",
            "clean_spaces": False,
        }
    return {
        "model": stored.PIECES,
        "pre": "default",
        "scores": scores,
        "add_space_prefix": _has_space(vocabulary, "a"),
    }


def _end_keys(data: TokenizerData, tokenizer: Tokenizer, names: list[str]) -> dict[str, int]:
    """The keys that make llama.cpp stop at each end token."""
    ends = sorted(token for token in tokenizer.eos_token_ids if 0 <= token < len(names))
    if not ends:
        raise _refusal(data, "it has no eos_token, and llama.cpp would stop at an ordinary token")
    eos = tokenizer.eos_token_id if tokenizer.eos_token_id in ends else ends[0]
    ids = {name: token for token, name in enumerate(names)}
    keyed = {special.EOS_KEY: eos}
    for key in list(special.END_KEYS)[1:]:
        if missed := set(ends) - special.end_tokens(ids, keyed):
            keyed[key] = max(missed)
    if set(ends) - special.end_tokens(ids, keyed):
        raise _refusal(data, f"llama.cpp cannot stop at each of its {len(ends)} end tokens")
    return keyed


def _name(name: str, vocabulary: Vocabulary) -> dict[str, str]:
    """general.name, which tells llama.cpp whether to drop the spaces after special tokens."""
    is_phi_3 = all(vocabulary.find(text) is not None for text in special.PHI_3_TOKENS)
    strips = is_phi_3 and any(entry.rstrip for entry in vocabulary.added.values())
    if strips == special.strips_spaces_after(name, "</s>"):
        return {"general.name": name}
    return {"general.name": f"{name} (Phi-3 tokenizer)"} if strips else {}


def _templates(tokenizer: Tokenizer, vocabulary: Vocabulary) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for name, source in tokenizer.chat_templates.items():
        # llama.cpp gives a template no named tokens but these two, so it defines the others itself.
        for key in sorted(vocabulary.named.keys() - {"bos_token", "eos_token"}):
            text = json.dumps(vocabulary.name(vocabulary.named[key]), ensure_ascii=False)
            line = f"{{% set {key} = {text} %}}\n"
            if key.isidentifier() and re.search(rf"\b{key}\b", source) and line not in source:
                source = line + source
        metadata[TEMPLATE_KEY if name == "default" else f"{TEMPLATE_KEY}.{name}"] = source
    if others := [name for name in tokenizer.chat_templates if name != "default"]:
        metadata["tokenizer.chat_templates"] = others
    return metadata


def _compare(
    data: TokenizerData,
    tokenizer: Tokenizer,
    ours: Vocabulary,
    metadata: dict[str, Any],
    *,
    every_word: bool,
) -> None:
    """Reads `metadata` back as llama.cpp would, and tries both tokenizers on the same texts."""
    exported = read_gguf_tokenizer(data.path, Settings(str(data.path), metadata))
    assert exported is not None
    theirs = open_vocabulary(exported)
    words, whole = [], _matched_whole(ours)
    for token in range(min(ours.size, theirs.size)):
        spelling = ours.spell(token, False)
        # llama.cpp takes an ordinary token such as Qwen's </s> for special, whatever a file says.
        if not ours.name(token) or (token in theirs.added and token not in ours.added):
            continue
        if spelling != theirs.spell(token, False):
            raise _refusal(data, f"llama.cpp would print the token {ours.name(token)!r} otherwise")
        if every_word and token not in whole:
            words.append(spelling.decode(errors="ignore"))
    taken = [entry.content for token, entry in theirs.added.items() if token not in ours.added]

    def texts() -> Iterator[str]:
        with contextlib.suppress(ValueError):
            yield tokenizer.render_chat(_CHAT)
        yield from _SAMPLES
        # Where a space is put before text that has one, sentencepiece and transformers disagree.
        space = "" if metadata.get("tokenizer.ggml.add_space_prefix") else " "
        yield f"{space}a"
        for token, entry in whole.items():
            # llama.cpp keeps the space before a mask, which only pretraining writes.
            if token < theirs.size and token != ours.named.get("mask_token"):
                yield from (f"a{entry.content}a", f"a {entry.content}\na", entry.content + space)
        for start in range(0, len(words), _TOKENS_A_LINE):
            line = words[start : start + _TOKENS_A_LINE]
            yield "".join(f"\n{word}" for word in line if not any(name in word for name in taken))

    for text in texts():
        if ours.encode(text) != theirs.encode(text):
            raise _refusal(data, f"llama.cpp would split {text!r:.80} into other tokens")
