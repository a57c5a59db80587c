"""The turns of `lazulite chat`, as they are typed at a terminal or piped in."""

import codecs
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lazulite.commands.reporting import note

if TYPE_CHECKING:
    from prompt_toolkit.history import History

_log = logging.getLogger(__name__)


def turns(lines: Iterator[str]) -> Iterator[str]:
    """A line that ends in a backslash goes on in the next."""
    begun = ""
    for line in lines:
        if line.endswith("\\"):
            begun += line[:-1] + "\n"
        else:
            yield begun + line
            begun = ""
    if begun:
        yield begun.removesuffix("\n")


def typed_lines(commands: Sequence[str], keeps_history: bool) -> Iterator[str]:
    """What is entered at the prompt. A paste is one entry, however many lines it has."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    # It finds the cursor's row only to place menus, and would warn if the terminal did not answer.
    os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")
    session: PromptSession[str] = PromptSession(
        "> ",
        history=_history() if keeps_history else None,
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        key_bindings=keys,
        # `sys.stdout` would spell out the escape sequences, and a file of replies gets no prompts.
        output=create_output(sys.__stdout__ if sys.stdout.isatty() else sys.stderr),
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                note("Ctrl-D or /bye leaves.")
        except EOFError:
            return


def _history() -> "History | None":
    from prompt_toolkit.history import FileHistory

    folder = Path(os.getenv("XDG_STATE_HOME") or Path.home() / ".local/state", "lazulite")
    file = folder / "chat_history"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        os.close(os.open(file, os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError as error:
        _log.warning("The history will not be kept: %s: %s.", error.filename, error.strerror)
        return None
    return FileHistory(file)


def piped_lines() -> Iterator[str]:
    """The lines of stdin."""
    from lazulite.files.text import decode_text

    # A program at the other end may wait for each reply, so lines are taken as they come.
    for line in sys.stdin.buffer if sys.stdin is not None else ():
        if b"\0" in line or line.startswith(codecs.BOM_UTF16_LE):
            # In UTF-16 a newline byte does not end a line.
            line += sys.stdin.buffer.read()
        yield from decode_text(line, "stdin").removesuffix("\n").split("\n")
