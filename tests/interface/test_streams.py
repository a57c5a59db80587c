"""What reaches a terminal, a pipe and a full disk."""

import contextlib
import os
import pty
import resource
import signal
import subprocess
import sys

import pytest

HOSTILE = "a\x1b[2Jb\x9bc\x07\rd é"
SPELT_OUT = r"a\x1b[2Jb\x9bc\x07\x0dd é"
# The command line, with one more command that prints by each route that the real ones use.
PROGRAM = f"""
import logging, click
from lazulite.cli import main
from lazulite.commands.reporting import note

@main.command()
@click.argument("route")
def say(route, text={HOSTILE!a}):
    if route == "error":
        raise ValueError(text)
    if route == "usage":
        raise click.UsageError(text)
    {{
        "print": print,
        "echo": click.echo,
        "bytes": lambda text: click.echo(text.encode()),
        "unfinished": lambda text: print(text, end=""),
        "note": note,
        "notice": logging.getLogger("lazulite").warning,
    }}[route](text)

main()
"""


def run(*arguments, environment=None, **options):
    environment = os.environ | {"PYTHONUTF8": "1"} | (environment or {})
    return subprocess.run([sys.executable, "-c", PROGRAM, *arguments], env=environment, **options)


@pytest.mark.parametrize("route", ["print", "echo", "bytes", "note", "notice", "error", "usage"])
def test_control_characters_stay_text_at_a_terminal(route):
    screen, terminal = pty.openpty()
    run("say", route, stdout=terminal, stderr=terminal)
    os.set_blocking(screen, False)
    shown = b""
    with contextlib.suppress(BlockingIOError):
        while piece := os.read(screen, 4096):
            shown += piece
    os.close(screen)
    os.close(terminal)
    assert SPELT_OUT in shown.decode()


@pytest.mark.parametrize("route", ["print", "echo", "bytes"])
def test_a_pipe_gets_the_bytes_in_any_locale(route):
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    result = run("say", route, environment=plain, capture_output=True)
    assert result.stdout == HOSTILE.encode() + b"\n"


@pytest.mark.parametrize("unbuffered", ["1", ""])
@pytest.mark.parametrize("arguments", [("say", "bytes"), ("say", "unfinished"), ("--help",)])
def test_output_that_is_cut_short_is_an_error(arguments, unbuffered, tmp_path):
    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5, 5))

    with (tmp_path / "out").open("wb") as file:
        result = run(
            *arguments,
            environment={"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"},
            stdout=file,
            stderr=subprocess.PIPE,
            preexec_fn=fill_the_disk,
        )
    assert (result.returncode, result.stderr) == (1, b"Error: File too large.\n")
