"""A sentencepiece model, with the added tokens and the spacing that its settings give it."""

import re
from collections.abc import Iterator

from sentencepiece import SentencePieceProcessor

from lazulite.formats import TokenizerData, tokenizer_config
from lazulite.formats.pieces import Kind, parse_model
from lazulite.formats.tokenizer_config import (
    GENERIC_CLASS,
    SPACE_MARKING_CLASSES,
    AddedToken,
    SpaceRule,
)

_WORD = re.compile(r"\w")


class PieceVocabulary:
    """A `Vocabulary`.

    Attributes:
        model: The parsed file.
        space_rule: Where a space is put before text.
        doubles_space: Whether that is done even if the text starts with one.
    """

    def __init__(self, data: TokenizerData) -> None:
        config = data.config
        name = tokenizer_config.class_name(config)
        if name not in (GENERIC_CLASS, *SPACE_MARKING_CLASSES):
            raise config.error(
                "tokenizer_class",
                f"what that class does to {data.path.name} is not known. Use a tokenizer.json",
            )
        self._library = library = _load(data, data.serialized)
        self.model = parse_model(data.serialized)
        self._pieces: int = library.GetPieceSize()
        if self.model.trainer_spec.model_type != self.model.trainer_spec.BPE and config.flag(
            "clean_up_tokenization_spaces", False
        ):
            raise config.error(
                "clean_up_tokenization_spaces", "text is always decoded as its tokens spell it"
            )

        has_prefix = self.model.normalizer_spec.add_dummy_prefix
        self.space_rule: SpaceRule = "always" if config.flag("legacy", True) else "first"
        if name in SPACE_MARKING_CLASSES:
            self.space_rule = tokenizer_config.class_space_rule(config, name, has_prefix)
        elif not has_prefix:
            self.space_rule = "never"
        self.doubles_space = self.space_rule == "always" and name not in SPACE_MARKING_CLASSES
        self._with_space, self._without_space = (
            library if prefix == has_prefix else self._variant(data, prefix)
            for prefix in (True, False)
        )

        self.added: dict[int, AddedToken] = {}
        self._ids_by_name: dict[str, int] = {}
        self.size = self._pieces
        self.named = self._add_tokens(data, name)
        splits_special = config.flag("split_special_tokens", False)
        matched = [
            text
            for text, token in self._ids_by_name.items()
            if not (splits_special and self.added[token].special)
        ]
        longest_first = sorted(matched, key=len, reverse=True)
        self._added_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

        def surrounding(key: str, default: bool) -> list[int]:
            wanted = config.flag(f"add_{key}", default) and key in self.named
            return [self.named[key]] if wanted else []

        self.leading, self.trailing = (
            surrounding("bos_token", True),
            surrounding("eos_token", False),
        )

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for index, part in enumerate(self._parts(text)):
            if isinstance(part, int):
                tokens.append(part)
                continue
            spaced = self.space_rule == "always" or (self.space_rule == "first" and index == 0)
            if part.startswith((" ", "▁")) and not self.doubles_space:
                # A model that drops extra spaces would lose this one.
                spaced = self.model.normalizer_spec.remove_extra_whitespaces
            tokens += (self._with_space if spaced else self._without_space).EncodeAsIds(part)
        return tokens

    def find(self, name: str) -> int | None:
        token = self._ids_by_name.get(name, self._library.PieceToId(name))
        return token if self.name(token) == name else None

    def name(self, token: int) -> str:
        if token in self.added:
            return self.added[token].content
        return self._library.IdToPiece(token) if token < self._pieces else ""

    def spell(self, token: int, first: bool) -> bytes:
        name = self.name(token)
        if token in self.added or not name:
            return name.encode()
        if self._library.IsByte(token):
            return bytes.fromhex(name[3:5])
        if first and self.space_rule != "never":
            name = name.removeprefix("▁")
        return name.replace("▁", " ").encode()

    def _variant(self, data: TokenizerData, prefix: bool) -> SentencePieceProcessor:
        model = parse_model(data.serialized)
        model.normalizer_spec.add_dummy_prefix = prefix
        return _load(data, model.SerializeToString())

    def _add_tokens(self, data: TokenizerData, name: str) -> dict[str, int]:
        """Fills `added`, and returns the tokens with names."""
        library, config = self._library, data.config
        # The library never finds these in text, where chat templates write them.
        whole = {Kind.UNKNOWN, Kind.CONTROL}
        if name in SPACE_MARKING_CLASSES:
            whole.add(Kind.USER_DEFINED)
        for token, piece in enumerate(self.model.pieces):
            if piece.type in whole:
                self._add(token, AddedToken(piece.piece, piece.type != Kind.USER_DEFINED))
        for token, entry in tokenizer_config.added_tokens(config).items():
            is_control = token in self.added and self.added[token].special
            self._add(token, entry._replace(special=entry.special or is_control))

        own = {"bos_token": library.bos_id(), "eos_token": library.eos_id()}
        own["unk_token"] = library.unk_id()
        named = {
            key: token for key, token in own.items() if token >= 0 and key not in config.values
        }
        special: list[tuple[str | None, AddedToken]] = [
            *tokenizer_config.named_tokens(config).items(),
            *((None, entry) for entry in tokenizer_config.unnamed_tokens(config)),
        ]
        for key, entry in special:
            found = self.find(entry.content)
            token = self.size if found is None else found
            self._add(token, self.added.get(token, entry)._replace(special=True))
            if key is not None:
                named[key] = token
        return named

    def _add(self, token: int, entry: AddedToken) -> None:
        if token in self.added:
            self._ids_by_name.pop(self.added[token].content, None)
        self.added[token] = entry
        if entry.content:
            self._ids_by_name[entry.content] = token
        self.size = max(self.size, token + 1)

    def _parts(self, text: str) -> Iterator[str | int]:
        """The added tokens in `text`, and the stretches of text between them."""
        done = 0
        for match in self._added_pattern.finditer(text):
            token, (start, end) = self._ids_by_name[match[0]], match.span()
            entry = self.added[token]
            if entry.single_word and _WORD.search(text[start - 1 : start] + text[end : end + 1]):
                continue
            if before := text[done:start].rstrip() if entry.lstrip else text[done:start]:
                yield before
            yield token
            while entry.rstrip and text[end : end + 1].isspace():
                end += 1
            done = end
        if done < len(text):
            yield text[done:]


def _load(data: TokenizerData, serialized: bytes) -> SentencePieceProcessor:
    library = SentencePieceProcessor()
    try:
        library.LoadFromSerializedProto(serialized)
    except (RuntimeError, ValueError, OSError):
        raise ValueError(
            f"{data.path} is not a valid sentencepiece model. "
            "Download it again, or use the model's tokenizer.json."
        ) from None
    return library
