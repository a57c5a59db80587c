"""The two tokenizer libraries behind one small interface."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from lazulite.formats import TokenizerData
from lazulite.formats.tokenizer_config import AddedToken, check_settings
from lazulite.models.registry import family_tokenizer


class Vocabulary(Protocol):
    """Text to token ids and back. It adds no token of its own accord.

    Attributes:
        added: The tokens that are matched whole before the text is split.
        named: The tokens that a chat template knows by a name, such as bos_token.
        leading, trailing: The tokens that belong before and after a whole text.
    """

    @property
    def size(self) -> int: ...
    @property
    def added(self) -> Mapping[int, AddedToken]: ...
    @property
    def named(self) -> Mapping[str, int]: ...
    @property
    def leading(self) -> Sequence[int]: ...
    @property
    def trailing(self) -> Sequence[int]: ...
    def encode(self, text: str) -> list[int]: ...
    def find(self, name: str) -> int | None: ...
    def name(self, token: int) -> str: ...
    def spell(self, token: int, first: bool) -> bytes:
        """A token's bytes. The `first` of a text loses the space that `encode` may put there."""


def open_vocabulary(data: TokenizerData) -> Vocabulary:
    """The vocabulary in `data`, through the library that reads its kind."""
    data = family_tokenizer(data)
    check_settings(data.config)
    if data.kind == "sentencepiece":
        from lazulite.text.piece_vocabulary import PieceVocabulary

        return PieceVocabulary(data)
    from lazulite.text.json_vocabulary import JsonVocabulary

    return JsonVocabulary(data)
