"""What is asked of the engine, and what has come of it so far."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Literal, TypeAlias

import lazulite.core as mx
from lazulite.engine.logprobs import Logprobs, check_logprobs
from lazulite.engine.sampling import Mask, Sampler, Sampling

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
        mask: Limits which tokens may come. The reply ends with "stop" once it is finished.
        adapter: The name of one of the engine's adapters.
        logprobs: Report the log-probability of each new token, and of this many of the best.
        prompt_logprobs: The same for the prompt, of which no prefix is then reused.
        speculate: Let the engine guess its tokens, if that speculates at all.

    Attributes:
        tokens: The reply so far, with the token that ended it.
        finish_reason: None until it ends, and then "stop", "length", "cancelled" or "error".
        error: Why it ended with "error".
        cached_tokens: How much of the prompt the engine already held.
        accepted_tokens: How many of `tokens` had been guessed, and so took no step of their own.
        logprobs: An entry for each of `tokens`, if they were asked for.
        prompt_logprobs: Likewise for each token of the prompt but the first.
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
        mask: Mask | None = None,
        adapter: str | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        speculate: bool = True,
    ) -> None:
        if not all(isinstance(token, Integral) for token in set(prompt)):
            raise TypeError("The prompt of a request must be a list of token ids.")
        if max_tokens is not None and (not isinstance(max_tokens, Integral) or max_tokens < 1):
            raise ValueError(f"max_tokens must be 1 or more, or None, not {max_tokens!r}.")
        check_logprobs("logprobs", logprobs)
        check_logprobs("prompt_logprobs", prompt_logprobs)
        self.prompt = list(map(int, prompt))
        self.max_tokens = max_tokens
        self.sampling = sampling or Sampling()
        self.sampler = Sampler(self.sampling, self.prompt, seed, end_tokens, mask)
        self.stop_tokens = frozenset(end_tokens if stop_tokens is None else stop_tokens)
        self.encoded = encoded
        self.snapshot = snapshot
        self.adapter, self.speculate = adapter, speculate
        self.top_count, self.prompt_top_count = logprobs, prompt_logprobs

        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.error: ValueError | None = None
        self.cached_tokens = self.accepted_tokens = 0
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []
        self.started_at: float | None = None  # By `time.perf_counter`, as it left the queue.

    @property
    def needs_prompt_logits(self) -> bool:
        """Whether some of the `prompt_logprobs` that it asks for are still to come."""
        is_asked = self.prompt_top_count is not None
        return is_asked and len(self.prompt_logprobs) < len(self.prompt) - 1
