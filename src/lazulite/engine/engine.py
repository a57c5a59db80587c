"""The generation loop."""

from collections.abc import Hashable, Sequence
from numbers import Integral

import lazulite.core as mx
from lazulite.core.ops.rounding import activation_bits
from lazulite.core.transforms.functions import value_ids
from lazulite.engine.memory import Memory
from lazulite.engine.precision import check_kv_bits
from lazulite.engine.request import Request
from lazulite.engine.runner import Layout, Runner
from lazulite.engine.sampling import choose
from lazulite.engine.scheduler import Scheduler
from lazulite.models.base import LanguageModel

_PREFIXES_PER_ROW = 4


class Engine:
    """Generates for many requests at once. They may be added and cancelled between any two steps.

    It belongs to one thread. Change the model's weights only while it is not `busy`: it then
    notices, and forgets what it had computed.

    Args:
        model: A model from `load`.
        max_rows: The most requests that run at a time. The others wait their turn.
        step_tokens: The most tokens in a step. Fewer let replies go on sooner while a long prompt
            is read, and more read it faster.
        kv_bits: The most bits for each number of the KV cache: 8, 16 or 32. By default, 16 if the
            model has quantized weights, and otherwise as many as the model computes in.
    """

    def __init__(
        self,
        model: LanguageModel,
        *,
        max_rows: int = 16,
        step_tokens: int = 512,
        kv_bits: int | None = None,
    ) -> None:
        check_kv_bits(kv_bits)
        for name, value in (("max_rows", max_rows), ("step_tokens", step_tokens)):
            if not isinstance(value, Integral) or value < 1:
                raise ValueError(f"{name} must be 1 or more, not {value!r}.")
        self.model, self._kv_bits = model, kv_bits
        self._max_rows, self._step_tokens = int(max_rows), int(step_tokens)
        self._computed_with: Hashable
        self._reset(self._fingerprint())

    @property
    def busy(self) -> bool:
        """Whether any request is running or waiting."""
        return bool(self._scheduler.rows or self._scheduler.waiting)

    @property
    def nbytes(self) -> int:
        """The memory that it holds for the state of its requests and prefixes."""
        held = [*self._scheduler.memory.prefixes, *(row.sequence for row in self._scheduler.rows)]
        owned = {id(a): a.nbytes for sequence in held for arrays in sequence.owned for a in arrays}
        return self._runner.nbytes + sum(owned.values())

    def add(self, request: Request) -> Request:
        """Put a request in the queue, and return it."""
        check_prompt(self.model, request.prompt)
        is_new = request.started_at is None and request.finish_reason is None
        if not is_new or request in self._scheduler.waiting:
            raise ValueError("A request can be added only once. Make another.")
        if not self.busy and (fingerprint := self._fingerprint()) != self._computed_with:
            self._reset(fingerprint)
        if self._layout.has_cross_attention and getattr(request.encoded, "ndim", 0) != 2:
            raise ValueError("The model has cross-attention, and needs `encoded` (length, dims).")
        if not self._layout.has_cross_attention and request.encoded is not None:
            raise ValueError("The model has no cross-attention, so it cannot use `encoded`.")
        self._scheduler.waiting.append(request)
        return request

    def cancel(self, request: Request) -> None:
        """End a request now, if it has not ended. What was computed for it can still be reused."""
        self._scheduler.finish(request, "cancelled")

    def step(self) -> list[Request]:
        """Run the model once. Return the requests that gained a token, or ended with an error.

        The list is empty while only prompts are being read.
        """
        if not (spans := self._scheduler.schedule()):
            return []
        try:
            logits, owned = self._runner.run(spans)
        except MemoryError:
            # The pools never shrink, so later requests need new ones.
            self._computed_with = None
            raise
        rows = [span.row for span in spans if span.wants_logits]
        chosen = [] if logits is None else choose([row.request.sampler for row in rows], logits)

        # Up to here, a step that is interrupted can be run again.
        for span, arrays in zip(spans, owned, strict=True):
            self._scheduler.advance(span, arrays)
        for row, token in zip(rows, chosen, strict=True):
            if isinstance(token, ValueError):
                row.request.error = token
                self._scheduler.finish(row.request, "error")
            else:
                row.request.sampler.accept(token)
                self._scheduler.extend(row, token)
        return [row.request for row in rows]

    def _reset(self, fingerprint: Hashable) -> None:
        self._layout = Layout(self.model, self._kv_bits)
        memory = Memory(
            self._layout.windows,
            is_recurrent=bool(self._layout.owned),
            max_prefixes=_PREFIXES_PER_ROW * self._max_rows,
        )
        self._runner = Runner(self.model, self._layout, memory)
        self._scheduler = Scheduler(
            memory,
            self.model.context_length,
            max_rows=self._max_rows,
            step_tokens=self._step_tokens,
        )
        self._computed_with = fingerprint

    def _fingerprint(self) -> Hashable:
        """What the plans and the prefixes depend on."""
        training = getattr(self.model, "training", False)
        return value_ids(self.model), training, activation_bits(), mx.default_device().type


def check_prompt(model: LanguageModel, tokens: Sequence[int]) -> None:
    """Raise unless the model can read these tokens, and has room to reply."""
    if not tokens:
        raise ValueError("The prompt is empty, and this model needs a token to continue from.")
    if len(tokens) >= model.context_length:
        raise ValueError(
            f"The prompt has {len(tokens)} tokens, but the model's context holds "
            f"{model.context_length}, the reply included. Shorten the prompt."
        )
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < model.config.vocab_size:
            raise ValueError(
                f"The prompt holds token {token}, but the model has {model.config.vocab_size} "
                "tokens. Check that the tokenizer is this model's."
            )
