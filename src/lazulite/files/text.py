"""Text and JSON files, however an editor or a shell saved them."""

import codecs
import contextlib
import itertools
import json
import logging
import re
from pathlib import Path
from typing import Any, BinaryIO

from lazulite.files.limits import MAX_NESTING, json_excess, nests_too_deeply

_LOGGER = logging.getLogger(__name__)
LARGEST_FILE = 256_000_000
# What Windows, a Mac or a spreadsheet saves when it does not save Unicode.
_CODE_PAGES = (
    *(f"cp{number}" for number in (874, 932, 949, *range(1250, 1258))),
    *("gb18030", "big5hkscs", "euc_jis_2004", "koi8_r", "mac_roman"),
)
# A word or two fit several code pages about equally, and this one is by far the most used.
_PRIOR = {"cp1252": 1.5}
_SAMPLED_WORDS = 20_000


def regular(path: Path) -> Path:
    """`path`, unless it is a pipe or a device, which in a stranger's folder may never end."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, as each of a model's files must be.")
    return path


def read_bytes(path: Path) -> bytes:
    """The contents of a file that is not one of weights."""
    with path.open("rb") as file:
        data = read_stream(file, str(path))
    if data.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is only a Git LFS pointer. Fetch the file with `git lfs pull`.")
    return data


def read_stream(stream: BinaryIO, origin: str) -> bytes:
    """All that is left in `stream`, up to a limit that no prompt or tokenizer comes near."""
    data = bytearray()
    while block := stream.read(1 << 20):
        data += block
        if len(data) > LARGEST_FILE:
            raise ValueError(f"{origin} is larger than the limit of {LARGEST_FILE // 10**6} MB.")
    return bytes(data)


def decode_text(data: bytes, origin: str) -> str:
    """`data` as text whose lines end in "\\n". Errors name `origin`."""
    encoding: str = json.detect_encoding(data)  # UTF-8, UTF-16 or UTF-32, marked or not.
    if encoding == "utf-8" and not _is_mostly_utf8(data):
        encoding = _code_page(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        name = encoding.removesuffix("-sig").upper()
        raise ValueError(
            f"{origin} is not valid {name} at byte {error.start:,}. "
            "It may be cut short; if not, save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{origin} holds NUL bytes, so it is not text. Save it as UTF-8.")
    if not encoding.startswith("utf"):
        _LOGGER.warning("%s is not UTF-8, so it is read as %s.", origin, encoding)
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    """The text of a file."""
    return decode_text(read_bytes(path), str(path))


def parse_json(text: str, origin: str) -> list[Any]:
    """The JSON values that follow one another in `text`: one for JSON, many for JSON Lines."""
    decoder = json.JSONDecoder()
    values = []
    position = 0
    while position < len(text):
        if text[position].isspace():
            position += 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
            if nests_too_deeply(value):
                raise RecursionError
        except (ValueError, RecursionError) as error:
            place = ""
            if isinstance(error, json.JSONDecodeError):
                place = f" at line {error.lineno}, column {error.colno}"
            raise ValueError(f"{origin} is not valid JSON{place}: {json_fault(error)}.") from None
        values.append(value)
    if not values:
        raise ValueError(f"{origin} is empty, where JSON was expected.")
    return values


def parse_object(text: str, origin: str) -> dict[str, Any]:
    """The one JSON object that `text` holds."""
    if excess := json_excess(text):
        raise ValueError(f"{origin} {excess}.")
    first, *others = parse_json(text, origin)
    if others or not isinstance(first, dict):
        raise ValueError(f'{origin} must hold one JSON object, as in {{"name": "value"}}.')
    return first


def json_fault(error: ValueError | RecursionError) -> str:
    """What the parser's error means to the person who wrote the file."""
    if isinstance(error, RecursionError):
        return f"it is nested too deeply, past the limit of {MAX_NESTING} levels"
    if not isinstance(error, json.JSONDecodeError):
        return "a number is too long"
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not after.strip() or error.msg.startswith("Unterminated"):
        return "it is cut short"
    if after.startswith("```"):
        return "remove the Markdown fence"
    if after.startswith(("//", "/*", "#")):
        return "remove the comment"
    if before.endswith(",") and after.startswith(("]", "}")):
        return "remove the comma before the closing bracket"
    if after.startswith(("'", "\u201c", "\u201d", "\u2018")):
        return "strings need straight double quotes"
    return error.msg.removesuffix(" at")


def _is_mostly_utf8(data: bytes) -> bool:
    """Damaged UTF-8 counts, so that it is refused and not garbled as some code page."""
    with contextlib.suppress(UnicodeDecodeError):
        data.decode()
        return True
    text, used = codecs.utf_8_decode(data, "ignore", False)
    # Two bytes of a character that is cut off at the end are evidence, and one alone is none.
    cut_off = len(data) - used if len(data) - used > 1 else 0
    beyond_ascii = len(data.translate(None, bytes(range(128))))
    invalid = len(data) - len(text.encode()) - cut_off
    return 2 * invalid <= beyond_ascii


def _code_page(data: bytes) -> str:
    import chardet

    # Its statistics are those of prose, which a table's digits and repeated labels would drown.
    lines = (line for line in data.splitlines() if not line.isascii())
    words = (word for line in lines for word in re.findall(rb"[@-\xff]{2,}", line))
    sample = itertools.islice((word for word in words if not word.isascii()), _SAMPLED_WORDS)
    guesses = chardet.detect_all(
        b" ".join(dict.fromkeys(sample)),
        ignore_threshold=True,
        compat_names=False,
        include_encodings=_CODE_PAGES,
        empty_input_encoding="cp1252",
    )
    scores = {guess["encoding"] or "cp1252": guess["confidence"] for guess in guesses}
    return max(scores, key=lambda name: scores[name] * _PRIOR.get(name, 1))
