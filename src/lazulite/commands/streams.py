"""Standard output that loses no bytes, and text that cannot steer a terminal."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

# Every control character but a tab and a line's end. The last are those of C1, in UTF-8.
_CONTROLS = re.compile(rb"[\0-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)|\xc2[\x80-\x9f]")


def inert(text: str) -> str:
    """`text` with its control characters spelt out, as in \\x1b."""
    return _spelt_out(text.encode(errors="backslashreplace")).decode()


def _spelt_out(data: bytes) -> bytes:
    return _CONTROLS.sub(lambda match: b"\\x%02x" % match[0][-1], data)


class _Terminal(io.BufferedWriter):
    """Shows control characters instead of obeying them."""

    def write(self, data: ReadableBuffer, /) -> int:
        written = bytes(data)
        super().write(_spelt_out(written))
        return len(written)


@contextlib.contextmanager
def guarded_stdout() -> Iterator[None]:
    """Replace `sys.stdout` for the length of the block.

    The new stream always has a buffer, since without one Python ignores a write that is cut short.
    """
    former = sys.stdout
    if not isinstance(former, io.TextIOWrapper) or former is not sys.__stdout__:
        yield
        return
    raw = io.FileIO(former.fileno(), "w", closefd=False)
    buffer = (_Terminal if raw.isatty() else io.BufferedWriter)(raw)
    # A model can write characters that the locale's encoding lacks, and a file must keep them.
    encoding = former.encoding if raw.isatty() or os.getenv("PYTHONIOENCODING") else "utf-8"
    stream = io.TextIOWrapper(buffer, encoding, "replace", line_buffering=True)
    former.flush()
    try:
        with contextlib.redirect_stdout(stream):
            yield
    finally:
        # The command has flushed and reported already, so only what failed then can fail now.
        with contextlib.suppress(OSError):
            stream.close()


def discard_stderr_if_broken() -> None:
    """Keep Python's last flush from failing again on its way out."""
    try:
        sys.stderr.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
