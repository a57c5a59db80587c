"""The tokenizer, the chat templates and the stop tokens in a GGUF file's metadata."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lazulite.formats import tokenizer_json as forms
from lazulite.formats.byte_pairs import byte_pair_stages
from lazulite.formats.checkpoint import TokenizerData
from lazulite.formats.gguf import special_tokens as special
from lazulite.formats.gguf.keys import check_tokenizer_keys
from lazulite.formats.pieces import Kind, Piece, byte_pair_model
from lazulite.formats.settings import Settings
from lazulite.formats.splittings import SPLITTINGS, Splitting
from lazulite.formats.tokenizer_config import USUAL_TOKENS, AddedToken, chat_template_setting

# The values of tokenizer.ggml.model. The last is BPE over lines, spelt as sentencepiece spells.
PIECES, BYTE_PAIRS, WORD_PIECES, UNIGRAM, LINE_PAIRS = "llama", "gpt2", "bert", "t5", "gemma4"
TEMPLATE_KEY = "tokenizer.chat_template"
TOKEN_KEYS = {
    "bos_token": "tokenizer.ggml.bos_token_id",
    "eos_token": special.EOS_KEY,
    "unk_token": "tokenizer.ggml.unknown_token_id",
    "pad_token": "tokenizer.ggml.padding_token_id",
    "sep_token": "tokenizer.ggml.seperator_token_id",  # GGUF spells it so.
    **{
        f"{role}_token": f"tokenizer.ggml.{role}_token_id" for role in ("eot", "eom", "cls", "mask")
    },
}
# Lazulite 0.1.0 listed the stop tokens here.
_END_LIST_KEY = "tokenizer.lazulite.eos_token_ids"
_SCHEME_KEY = "tokenizer.ggml.metaspace.prepend_scheme"
_ADDED_KINDS = {Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED}
# What llama.cpp takes for the tokens that a file does not name.
_USUAL_IDS = {
    PIECES: {"unk_token": 0, "bos_token": 1, "eos_token": 2},
    WORD_PIECES: {"unk_token": 100, "bos_token": 101, "sep_token": 102, "pad_token": 0},
    UNIGRAM: {"unk_token": 2, "eos_token": 1, "pad_token": 0},
}
_OWN_KEYS = {
    WORD_PIECES: ("normalizer.lowercase", "normalizer.strip_accents"),
    UNIGRAM: ("remove_extra_whitespaces", "precompiled_charsmap"),
}


def read_gguf_tokenizer(path: Path, metadata: Settings) -> TokenizerData | None:
    """The file's tokenizer, if it has one."""
    model = metadata.text("tokenizer.ggml.model", "none")
    if model in ("none", "no_vocab") or "tokenizer.ggml.tokens" not in metadata:
        return None
    splitting = _splitting(metadata, model)
    check_tokenizer_keys(metadata, _OWN_KEYS.get(model, ()))

    tokens = _list(metadata, "tokens", str)
    kinds = _list(metadata, "token_type", int, [Kind.NORMAL.value] * len(tokens))
    scores = _list(metadata, "scores", float, [0.0] * len(tokens))
    usual = _USUAL_IDS.get(model, {})
    ids = {name: _token(metadata, key, tokens, usual.get(name)) for name, key in TOKEN_KEYS.items()}
    if model == WORD_PIECES:
        tokens = list(map(_word_piece, tokens, kinds))
        ids["eos_token"] = ids["sep_token"]
    keyed = {key: _token(metadata, key, tokens, None) for key in special.END_KEYS}
    keyed[special.EOS_KEY] = ids["eos_token"]
    end_ids = {key: token for key, token in keyed.items() if token is not None}
    # Writers pad the vocabulary to the size of the embedding.
    size = len(tokens)
    while size and kinds[size - 1] == Kind.UNUSED and tokens[size - 1].startswith("[PAD"):
        size -= 1
    tokens, kinds, scores = tokens[:size], kinds[:size], scores[:size]
    ids = {
        name: token if token is not None and token < size else None for name, token in ids.items()
    }

    by_name = {name: token for token, name in enumerate(tokens)}
    for token, kind in special.corrected_kinds(by_name, end_ids).items():
        kinds[token] = kind
    model_name = str(metadata.get("general.name", ""))
    added = {
        token: AddedToken(
            text, kind != Kind.USER_DEFINED, rstrip=special.strips_spaces_after(model_name, text)
        )
        for token, (text, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in _ADDED_KINDS
    }
    ends = special.end_tokens(by_name, end_ids)
    ends.update(_list(metadata, _END_LIST_KEY, int, [], any_length=True))

    templates = _templates(metadata)
    config: dict[str, Any] = {
        name: tokens[token]
        for name, token in ids.items()
        if token is not None
        and (name in USUAL_TOKENS or (token in added and name in "".join(templates.values())))
    }
    config["add_bos_token"], adds_eos = _surrounds(metadata, model, splitting)
    config["chat_template"] = chat_template_setting(templates)
    if adds_eos:
        config["add_eos_token"] = True
    if model == WORD_PIECES:
        config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]

    contents: bytes | dict[str, Any]
    if model == PIECES:
        contents = _sentencepiece(metadata, tokens, scores, kinds, ids["unk_token"] or 0)
        config |= {
            "add_prefix_space": metadata.flag("tokenizer.ggml.add_space_prefix", True),
            "legacy": True,
            "added_tokens_decoder": {
                str(token): {"content": e.content, "special": e.special, "normalized": False}
                | ({"rstrip": True} if e.rstrip else {})
                for token, e in added.items()
            },
        }
    else:
        if splitting is not None:
            spaced: list[str] = _list(metadata, "merges", str, [], any_length=True)
            stages = byte_pair_stages(tokens, [m.partition(" ")[::2] for m in spaced], splitting)
        elif model == WORD_PIECES:
            stages = _word_pieces(metadata, tokens, ids["unk_token"] or 0)
        else:
            stages = _unigram(metadata, tokens, scores, ids["unk_token"] or 0)
        leading, trailing = (ids[k] if config.get(f"add_{k}") else None for k in USUAL_TOKENS[:2])
        # Files that are older than this key hold encoders that were trained with the token.
        separates = metadata.flag("tokenizer.ggml.add_sep_token", True) and model != WORD_PIECES
        between = ids["sep_token"] if separates else None
        frame = forms.Frame(leading, trailing, between, int(model == WORD_PIECES))
        contents = forms.tokenizer_json(tokens, added, frame, **stages)
    return TokenizerData(
        path,
        "sentencepiece" if model == PIECES else "tokenizers",
        contents,
        Settings(str(path), config),
        tuple(sorted(ends)),
    )


def _splitting(metadata: Settings, model: str) -> Splitting | None:
    """How a BPE vocabulary cuts text. The other kinds have one way each."""
    remedy = "that is not supported. Name the model's own tokenizer with --tokenizer"
    if model in (WORD_PIECES, UNIGRAM):
        return None
    if model == PIECES:
        scheme = "always" if metadata.flag("tokenizer.ggml.add_space_prefix", True) else "never"
        if metadata.text(_SCHEME_KEY, scheme) != scheme:
            raise metadata.error(_SCHEME_KEY, remedy)
        if metadata.flag("tokenizer.ggml.normalizer.nfc", False):
            raise metadata.error("tokenizer.ggml.normalizer.nfc", remedy)
        return None
    if model not in (BYTE_PAIRS, LINE_PAIRS):
        raise metadata.error("tokenizer.ggml.model", remedy)
    name = metadata.text("tokenizer.ggml.pre", "default") if model == BYTE_PAIRS else LINE_PAIRS
    if (splitting := SPLITTINGS.get(name)) is None:
        raise metadata.error("tokenizer.ggml.pre", remedy)
    scheme = metadata.text(_SCHEME_KEY, "never")
    if scheme != "never" and (scheme != "first" or splitting.byte_level):
        raise metadata.error(_SCHEME_KEY, remedy)
    normalizes = metadata.flag("tokenizer.ggml.normalizer.nfc", splitting.normalizes)
    return replace(splitting, normalizes=normalizes, space_first=scheme == "first")


def _surrounds(metadata: Settings, model: str, splitting: Splitting | None) -> tuple[bool, bool]:
    """Whether llama.cpp puts a token before each text, and whether it puts one after."""
    if model == WORD_PIECES:
        return True, True
    by_default = model == PIECES or (splitting is not None and splitting.whole_words)
    leads = metadata.flag("tokenizer.ggml.add_bos_token", by_default) or model == LINE_PAIRS
    return leads, metadata.flag("tokenizer.ggml.add_eos_token", model == UNIGRAM)


def _word_piece(text: str, kind: int) -> str:
    """GGUF marks the tokens that begin a word, where WordPiece marks those that continue one."""
    if text.startswith("▁") and text != "▁":
        return text[1:]
    return forms.CONTINUATION + text if kind == Kind.NORMAL else text


def _word_pieces(metadata: Settings, tokens: list[str], unknown: int) -> dict[str, Any]:
    lowercase = metadata.flag("tokenizer.ggml.normalizer.lowercase", True)
    strip_accents = metadata.flag("tokenizer.ggml.normalizer.strip_accents", lowercase)
    normalizer = forms.word_piece_normalizer(lowercase, strip_accents)
    return forms.word_piece_stages(tokens, tokens[unknown] if tokens else "", normalizer)


def _unigram(
    metadata: Settings, tokens: list[str], scores: list[float], unknown: int
) -> dict[str, Any]:
    table = _list(metadata, "precompiled_charsmap", int, [], any_length=True)
    return forms.unigram_stages(
        list(zip(tokens, scores, strict=True)),
        unknown,
        bytes(byte & 0xFF for byte in table),
        space_prefix=metadata.flag("tokenizer.ggml.add_space_prefix", False),
        joins_spaces=metadata.flag("tokenizer.ggml.remove_extra_whitespaces", False),
    )


def _templates(metadata: Settings) -> dict[str, str]:
    prefix = f"{TEMPLATE_KEY}."
    keys = {key.removeprefix(prefix): key for key in metadata.values if key.startswith(prefix)}
    sources = {name: metadata.text(k, "") for name, k in {"default": TEMPLATE_KEY, **keys}.items()}
    return {name: source for name, source in sources.items() if source}


def _list(
    metadata: Settings,
    name: str,
    kind: type,
    default: list[Any] | None = None,
    *,
    any_length: bool = False,
) -> list[Any]:
    key = name if "." in name else f"tokenizer.ggml.{name}"
    values = metadata.get(key, default)
    values = list(values) if isinstance(values, bytes) else values
    # The items of a list all have one type.
    kinds = (int, float) if kind is float else (kind,)
    if not isinstance(values, list) or any(type(value) not in kinds for value in values[:1]):
        raise metadata.error(key, f"it must be a list of {kind.__name__}")
    if default is not None and not any_length and len(values) != len(default):
        raise metadata.error(key, f"it must have an entry for each of the {len(default):,} tokens")
    return values


def _token(metadata: Settings, key: str, tokens: list[str], default: int | None) -> int | None:
    token = metadata.get(key, default)
    # Writers mark a token that does not exist with -1, signed or not.
    return token if type(token) is int and 0 <= token < len(tokens) else None


def _sentencepiece(
    metadata: Settings, tokens: list[str], scores: list[float], kinds: list[int], unknown: int
) -> bytes:
    """sentencepiece insists on distinct pieces, one that is unknown, and all bytes or none."""
    has_bytes = kinds.count(Kind.BYTE) == 256
    pieces, seen = [], {""}
    for token, (text, score, kind) in enumerate(zip(tokens, scores, kinds, strict=True)):
        if text in seen:
            text, kind = f"[UNUSED{token}]", Kind.UNUSED
        if token == unknown:
            kind = Kind.UNKNOWN
        elif kind == Kind.UNKNOWN:
            kind = Kind.CONTROL
        elif not Kind.NORMAL <= kind <= Kind.BYTE or (kind == Kind.BYTE and not has_bytes):
            kind = Kind.NORMAL
        seen.add(text)
        pieces.append(Piece(text, score, kind))
    space_prefix = metadata.flag("tokenizer.ggml.add_space_prefix", True)
    try:
        return byte_pair_model(pieces, space_prefix=space_prefix)
    except ValueError:
        raise metadata.error("tokenizer.ggml.tokens", "not all of them are UTF-8") from None
