"""What is asked of the engine, and what has come of it so far."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Literal, TypeAlias

import lazulite.core as mx
from lazulite.engine.sampling import Sampler, Sampling

FinishReason: TypeAlias = Literal["stop", "length", "cancelled", "error"]


class Request:
    """A prompt to continue, with all that decides its reply.

    Args:
        prompt: Token ids.
        max_tokens: The most tokens to generate. None goes on until the context is full.
        sampling: How tokens are chosen. By default the best is taken.
        seed: Makes sampling repeatable.
        end_tokens: The model's end tokens, which `sampling` may hold back for a minimum length.
        stop_tokens: The tokens that end the reply, if not `end_tokens`.
        encoded: For a model with cross-attention, its encoder's output (length, dims).
        snapshot: Keep the state of sliding windows and recurrent layers at the end of the prompt,
            for a later prompt that goes on from there with another reply.

    Attributes:
        tokens: The reply so far, with the token that ended it.
        finish_reason: None until it ends, and then "stop", "length", "cancelled" or "error".
        error: Why it ended with "error".
        cached_tokens: How much of the prompt the engine already held.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        *,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        seed: int | None = None,
        end_tokens: Collection[int] = (),
        stop_tokens: Collection[int] | None = None,
        encoded: mx.array | None = None,
        snapshot: bool = True,
    ) -> None:
        if not all(isinstance(token, Integral) for token in set(prompt)):
            raise TypeError("The prompt of a request must be a list of token ids.")
        if max_tokens is not None and (not isinstance(max_tokens, Integral) or max_tokens < 1):
            raise ValueError(f"max_tokens must be 1 or more, or None, not {max_tokens!r}.")
        self.prompt = list(map(int, prompt))
        self.max_tokens = max_tokens
        self.sampler = Sampler(sampling or Sampling(), self.prompt, seed, end_tokens)
        self.stop_tokens = frozenset(end_tokens if stop_tokens is None else stop_tokens)
        self.encoded = encoded
        self.snapshot = snapshot

        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.error: ValueError | None = None
        self.cached_tokens = 0
        self.started_at: float | None = None  # By `time.perf_counter`, as it left the queue.
