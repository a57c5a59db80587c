"""The files of a model's folder that make up its tokenizer."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from lazulite.files.text import decode_text, read_bytes, read_text, regular
from lazulite.formats import meta, tokenizer_config
from lazulite.formats import tokenizer_json as forms
from lazulite.formats.byte_pairs import from_tiktoken, is_tiktoken
from lazulite.formats.checkpoint import TokenizerData
from lazulite.formats.settings import Settings, read_settings

TEMPLATE_FOLDER = "additional_chat_templates"
VOCABULARIES = ("tokenizer.json", "tokenizer.model")
# WordPiece's list. Any folder may have such a file, so it counts only where the others are missing.
WORD_LIST = "vocab.txt"
_PROCESSOR_TEMPLATE = "chat_template.json"
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    _PROCESSOR_TEMPLATE,
    *VOCABULARIES,
)


def read_folder_tokenizer(path: Path) -> TokenizerData | None:
    """The tokenizer in a folder, if it has one, or the one in a given file."""
    folder = path if path.is_dir() else path.parent
    if path.is_dir():
        places = [path / name for name in VOCABULARIES]
        if (path / meta.PARAMS).exists():
            # The sizes of LLaMA 1 and 2 share one tokenizer, which lies beside their folders.
            places.append(Path(os.path.abspath(path)).parent / "tokenizer.model")
        if (path / "config.json").exists():
            places.append(path / WORD_LIST)
        present = [place for place in places if place.exists()]
        if not present:
            return None
        path = present[0]
    model_type = str(read_settings(folder / "config.json").get("model_type", ""))
    data = _read_vocabulary(path, folder, _read_config(folder))
    return data and replace(data, model_type=model_type)


def tokenizer_documents(data: TokenizerData) -> dict[str, bytes]:
    """The vocabulary and the settings, which together hold all of a tokenizer, by file name."""
    is_json = data.kind == "tokenizers"
    name = tokenizer_config.class_name(data.config)
    # Without these, transformers guesses from the model's type and may split text otherwise.
    config: dict[str, Any] = {"tokenizer_class": name} if is_json else {"add_bos_token": True}
    config |= {
        key: value
        for key, value in data.config.values.items()
        if value not in (None, {}) or key in tokenizer_config.default_tokens(name, is_json=is_json)
    }
    # transformers 4 lacks the name that 5 gives the generic class.
    if config.get("tokenizer_class", name).removesuffix("Fast") != name.removesuffix("Fast"):
        config["tokenizer_class"] = name
    return {
        "tokenizer_config.json": (json.dumps(config, indent=2) + "\n").encode(),
        "tokenizer.json" if is_json else "tokenizer.model": data.serialized,
    }


def template_files(data: TokenizerData) -> dict[str, bytes]:
    """The chat templates as the files in which transformers keeps them, by relative path."""
    templates = tokenizer_config.chat_templates(data.config)
    # Any file overrules all of tokenizer_config.json's templates, so all are written or none.
    if not all(re.fullmatch(r"[a-z0-9_-]{1,100}", name) for name in templates):
        return {}
    return {
        "chat_template.jinja" if name == "default" else f"{TEMPLATE_FOLDER}/{name}.jinja": (
            source.encode()
        )
        for name, source in templates.items()
    }


def _read_vocabulary(path: Path, folder: Path, config: Settings) -> TokenizerData | None:
    data = read_bytes(regular(path))
    if path.suffix.lower() == ".json":
        return TokenizerData(path, "tokenizers", decode_text(data, str(path)).encode(), config)
    if path.name == WORD_LIST:
        return _from_word_list(path, decode_text(data, str(path)), config)
    if is_tiktoken(data):
        params = read_settings(folder / meta.PARAMS)
        before_3_1 = bool(params.values) and not params.flag("use_scaled_rope", False)
        return from_tiktoken(path, decode_text(data, str(path)), config, before_3_1=before_3_1)
    return TokenizerData(path, "sentencepiece", data, config)


def _from_word_list(path: Path, text: str, config: Settings) -> TokenizerData | None:
    """The tokenizer that WordPiece's class makes of it, unless it is some other list."""
    name, tokens = tokenizer_config.WORD_PIECE_CLASS, text.removesuffix("\n").split("\n")
    stated = {key: entry.content for key, entry in tokenizer_config.named_tokens(config).items()}
    named = tokenizer_config.default_tokens(name) | stated
    unknown, first, last = (named[f"{role}_token"] for role in ("unk", "cls", "sep"))
    is_other = config.text("tokenizer_class", name).removesuffix("Fast") != name
    if is_other or not {unknown, first, last} <= set(tokens):
        return None
    frame = forms.Frame(tokens.index(first), tokens.index(last), second_type=1)
    stages = forms.word_piece_stages(tokens, unknown, forms.word_piece_normalizer(True, None))
    config = Settings(config.origin, {**config.values, "tokenizer_class": name})
    contents = forms.tokenizer_json(tokens, {}, frame, **stages)
    return TokenizerData(path, "tokenizers", contents, config)


def _read_config(folder: Path) -> Settings:
    """tokenizer_config.json, joined by what older and newer folders keep in files of their own."""
    config = read_settings(folder / "tokenizer_config.json")
    older = read_settings(folder / "special_tokens_map.json").values
    # A null says nothing, unless it may turn off a default.
    usual = tokenizer_config.USUAL_TOKENS
    stated = {k: v for k, v in config.values.items() if v is not None or k in usual}
    values = {**older, **stated}
    # As in transformers, this table marks a config that no longer needs the older files.
    if "added_tokens_decoder" in config:
        values = {key: value for key, value in values.items() if key in stated}
    else:
        values |= {k: v for k, v in older.items() if _content(v) != _content(values[k])}
        added = read_settings(folder / "added_tokens.json").values
        values["added_tokens_decoder"] = {
            str(token): {"content": text} for text, token in added.items()
        }

    files = {"default": folder / "chat_template.jinja"}
    files |= {file.stem: file for file in sorted(folder.glob(f"{TEMPLATE_FOLDER}/[!.]*.jinja"))}
    if templates := {name: read_text(regular(f)) for name, f in files.items() if f.exists()}:
        values["chat_template"] = tokenizer_config.chat_template_setting(templates)
    elif "chat_template" not in config and (folder / _PROCESSOR_TEMPLATE).exists():
        # A multimodal model may have a template only for its processor.
        values["chat_template"] = read_settings(folder / _PROCESSOR_TEMPLATE).text("chat_template")
    return Settings(config.origin, values)


def _content(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token
