"""Failures inside the tokenizer libraries, as errors that name the file."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

_STDERR = 2
_redirecting = threading.RLock()


def require_characters(text: str, name: str = "The text") -> None:
    """Raise for a lone surrogate, which the libraries cannot take."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} holds half of a character, {text[error.start]!a}, at position {error.start:,}."
        ) from None


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """The libraries accept files on which they later fail, in any way, and even with a panic."""
    try:
        yield
    except BaseException as error:
        is_clear = type(error) is ValueError or isinstance(error, MemoryError | OSError)
        is_foreign = isinstance(error, Exception) and not is_clear
        if is_foreign or type(error).__name__ == "PanicException":
            raise ValueError(
                f"{path} is not a valid tokenizer, or its settings do not fit it: {error!s:.200}. "
                "Download it again."
            ) from error
        raise


@contextlib.contextmanager
def hiding_panics() -> Iterator[None]:
    """Rust prints a panic straight to stderr before raising it, and has no switch for that.

    What other threads write there meanwhile is lost too, so this is not for every call.
    """
    with _redirecting, contextlib.ExitStack() as undo:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        undo.callback(os.close, nowhere)
        saved = os.dup(_STDERR)
        undo.callback(os.close, saved)
        undo.callback(os.dup2, saved, _STDERR)
        os.dup2(nowhere, _STDERR)
        yield
