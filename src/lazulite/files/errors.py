"""What reading and writing files can raise.

MLX raises `ValueError` for some bad or missing files and `RuntimeError` for others, so ours are
both.
"""

__all__ = ["FileFormatError", "MissingFileError", "abridged", "format_size"]

_LONGEST_MESSAGE = 2000


class FileFormatError(ValueError, RuntimeError):
    """A file is damaged or past a limit, or its format cannot hold what was given."""


class MissingFileError(FileNotFoundError, ValueError, RuntimeError):
    """The file to load, or the folder to save in, does not exist."""


def abridged(message: str) -> str:
    """A message that is safe to print, whatever names and values it quotes from a file."""
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 2]} [...] {message[-_LONGEST_MESSAGE // 2 :]}"
    return "".join(c if c.isprintable() or c.isspace() else ascii(c)[1:-1] for c in message)


def format_size(size: int) -> str:
    """A number of bytes as people say it: "269 MB"."""
    for unit, name in ((10**12, "TB"), (10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if size >= 10 * unit:
            return f"{(size + unit // 2) // unit:,} {name}"
    return f"{size:,} bytes"
