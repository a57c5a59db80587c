"""How `generate` and `chat` print a reply."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from lazulite.commands.reporting import note

if TYPE_CHECKING:
    from lazulite.engine import Logprobs
    from lazulite.text import Piece, Tokenizer


def print_reply(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Piece:
    """Print text as it comes, then any log-probabilities, and return the last piece."""
    scored = []
    for piece in pieces:
        print(piece.text, end="", flush=True)
        scored += [logprobs_fields(piece.logprobs, tokenizer)] if piece.logprobs else []
    print(flush=True)
    for entry in scored:
        best = ", ".join(f"{top['token']!r} {top['logprob']:.3f}" for top in entry["top_logprobs"])
        note(f"{entry['token']!r:20} {entry['logprob']:8.3f}   {best}".rstrip())
    return piece


def logprobs_fields(logprobs: Logprobs, tokenizer: Tokenizer) -> dict[str, Any]:
    """A token's entry under `--json`."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        text = tokenizer.token_bytes(token).decode(errors="replace")
        return {"id": token, "token": text, "logprob": logprob}

    best = [entry(*pair) for pair in logprobs.top]
    return entry(logprobs.token, logprobs.logprob) | {"top_logprobs": best}
