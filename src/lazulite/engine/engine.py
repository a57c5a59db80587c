"""The generation loop."""

import time
from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import lazulite.core as mx
from lazulite.core.ops.rounding import activation_bits
from lazulite.core.transforms.functions import value_ids
from lazulite.engine.budget import Budget
from lazulite.engine.drafter import Drafter
from lazulite.engine.logprobs import scored
from lazulite.engine.memory import Memory, Owned
from lazulite.engine.pace import Pace
from lazulite.engine.precision import check_kv_bits
from lazulite.engine.request import FinishReason, Request
from lazulite.engine.runner import Layout, Runner, footprint
from lazulite.engine.sampling import choose
from lazulite.engine.scheduler import Counters, Row, Scheduler, Span
from lazulite.engine.speculation import Speculator
from lazulite.models.base import LanguageModel

if TYPE_CHECKING:
    from lazulite.models.adapter_switch import AdapterSource

Speculate: TypeAlias = Literal["auto", "off"]
# A draft model's share of the memory is in proportion to what a row of this length takes.
_TYPICAL_LENGTH = 2048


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
        max_memory: The most bytes for keys, values, recurrent states and snapshots.
        speculate: "auto" verifies guessed tokens where that pays, and "off" never does.
        draft_model: A small model with the same vocabulary, to take guesses from.
        adapters: LoRA adapters, or their paths, by the names under which requests ask for them.

    Attributes:
        context_length: The most tokens of a request: the model's context, or what fits the memory.
        counters: What it has done so far.
    """

    def __init__(
        self,
        model: LanguageModel,
        *,
        max_rows: int = 16,
        step_tokens: int = 512,
        kv_bits: int | None = None,
        max_memory: int | None = None,
        speculate: Speculate = "auto",
        draft_model: LanguageModel | None = None,
        adapters: "Mapping[str, AdapterSource] | None" = None,
    ) -> None:
        check_kv_bits(kv_bits)
        sizes = {"max_rows": max_rows, "step_tokens": step_tokens}
        for name, value in (
            sizes | ({} if max_memory is None else {"max_memory": max_memory})
        ).items():
            if not isinstance(value, Integral) or value < 1:
                raise ValueError(f"{name} must be 1 or more, not {value!r}.")
        check_speculate(speculate, draft_model)
        self.model, self.counters = model, Counters()
        self._kv_bits, self._max_memory = kv_bits, max_memory
        self._max_rows, self._step_tokens = int(max_rows), int(step_tokens)
        self._speculates, self._draft_model = speculate == "auto", draft_model
        self._adapters = dict(adapters or {})
        self._computed_with: Hashable
        self._reset(self._fingerprint())

    @property
    def busy(self) -> bool:
        """Whether any request is running or waiting."""
        return bool(self._scheduler.rows or self._scheduler.waiting)

    @property
    def running(self) -> int:
        """How many requests have a row."""
        return len(self._scheduler.rows)

    @property
    def waiting(self) -> int:
        """How many requests wait for one."""
        return len(self._scheduler.waiting)

    @property
    def nbytes(self) -> int:
        """The memory that it holds for the state of its requests and prefixes."""
        drafter = self._speculator and self._speculator.drafter
        own = self._runner.nbytes(row.sequence for row in list(self._scheduler.rows))
        return own + (drafter.nbytes if drafter else 0)

    def check(self, request: Request) -> None:
        """Raise ValueError if it could never run the request. Any thread may call this."""
        check_prompt(self.model, request.prompt)
        if len(request.prompt) >= self.context_length:
            raise ValueError(
                f"The prompt has {len(request.prompt)} tokens, but the memory limit holds "
                f"{self.context_length}, the reply included. Shorten it, or raise --max-memory."
            )
        vocab_size = self.model.config.vocab_size
        if (token := max(request.sampling.logit_bias, default=0)) >= vocab_size:
            raise ValueError(f"logit_bias names token {token}, but the model has {vocab_size}.")
        if request.adapter is not None and request.adapter not in self._adapters:
            known = ", ".join(self._adapters) or "none"
            raise ValueError(f"There is no adapter named {request.adapter!r}. It has {known}.")
        if self._layout.has_cross_attention and getattr(request.encoded, "ndim", 0) != 2:
            raise ValueError("The model has cross-attention, and needs `encoded` (length, dims).")
        if not self._layout.has_cross_attention and request.encoded is not None:
            raise ValueError("The model has no cross-attention, so it cannot use `encoded`.")

    def add(self, request: Request) -> Request:
        """Put a request in the queue, and return it."""
        is_new = request.started_at is None and request.finish_reason is None
        if not is_new or request in self._scheduler.waiting:
            raise ValueError("A request can be added only once. Make another.")
        if not self.busy and (fingerprint := self._fingerprint()) != self._computed_with:
            self._reset(fingerprint)
        self.check(request)
        self._scheduler.waiting.append(request)
        return request

    def warm_up(self) -> None:
        """Run one step, so that the first request does not wait for the weights to be read."""
        if not self.busy and not self._layout.has_cross_attention:
            self.add(Request([0], max_tokens=1, snapshot=False))
            self.step()
            self.counters = self._scheduler.counters = Counters()

    def cancel(self, request: Request) -> None:
        """End a request now, if it has not ended. What was computed for it can still be reused."""
        self._scheduler.finish(request, "cancelled")

    def step(self) -> list[Request]:
        """Run the model once. Return the requests that gained tokens, or ended with an error.

        The list is empty while only prompts are being read.
        """
        speculator = self._speculator
        try:
            if not (spans := self._scheduler.schedule(speculator.guess if speculator else None)):
                return []
            started, traces = time.perf_counter(), self._runner.traces
            logits, owned = self._runner.run(spans)
        except MemoryError:
            # The pools never shrink, so later requests need new ones.
            self._computed_with = None
            raise
        if speculator and traces == self._runner.traces and spans[-1].is_reply:
            speculator.record(spans, time.perf_counter() - started)
        self.counters.steps += 1

        # Until a row has advanced, a step that is interrupted can be run again for it.
        replies, first = {}, 0
        for span, arrays in zip(spans, owned, strict=True):
            if span.is_reply:
                replies[span.row] = _Verification(span, arrays, first)
                self.counters.guessed_tokens += span.end - len(span.row.tokens)
            else:
                if logits is not None and span.wants_logits:
                    _score_prompt(span, logits[first : first + len(span.tokens)])
                self._scheduler.advance(span, arrays)
            first += len(span.tokens)
        gained = [row.request for row in self._scheduler.rows if row in replies]
        if logits is not None:
            self._reply(list(replies.values()), logits)
        return gained

    def _reply(self, pending: list["_Verification"], logits: mx.array) -> None:
        """Choose each row's next token, and go on for as long as that was its guess."""
        while pending:
            of_rows = [logits[each.next_logits] for each in pending]
            chosen = choose([each.span.row.request.sampler for each in pending], of_rows)
            pending = [
                each
                for each, token, of_row in zip(pending, chosen, of_rows, strict=True)
                if self._take(each, token, of_row)
            ]

    def _take(self, each: "_Verification", token: int | ValueError, logits: mx.array) -> bool:
        """Add the token to its reply. Return whether the step has the logits of the next too."""
        span, row = each.span, each.span.row
        position = len(row.tokens)
        ending = self._extend(row, token, logits)
        if ending is None and position < span.end and span.tokens[position - span.start] == token:
            row.request.accepted_tokens += 1
            self.counters.accepted_tokens += 1
            return True
        self._scheduler.advance(span, each.owned, position)
        if ending:
            self._scheduler.finish(row.request, ending)
        return False

    def _extend(self, row: Row, token: int | ValueError, logits: mx.array) -> FinishReason | None:
        request = row.request
        try:
            if isinstance(token, ValueError):
                raise token
            count = request.top_count
            logprobs = [] if count is None else scored(logits[None], [token], count)
            request.sampler.accept(token)
        except ValueError as error:
            request.error = error
            return "error"
        request.logprobs += logprobs
        return self._scheduler.extend(row, token)

    def _reset(self, fingerprint: Hashable) -> None:
        model, switch = self.model, None
        self._layout = Layout(model, self._kv_bits)
        if self._adapters:
            from lazulite.models.adapter_switch import AdapterSwitch

            if self._layout.has_cross_attention:
                raise ValueError("A model with cross-attention takes one adapter, from `load`.")
            switch = AdapterSwitch(model, self._adapters)
            model = switch.model
        layouts = [(model, self._layout)]
        if (draft := self._draft_model) is not None:
            layouts.append((draft, Layout(draft, None)))
            if layouts[-1][1].has_cross_attention:
                raise ValueError("A draft model cannot have cross-attention.")
        budgets = self._budgets(layouts)

        memory = _memory(self._layout, budgets[0])
        self._runner = Runner(model, self._layout, memory, switch)
        self.context_length = budgets[0].context
        self._scheduler = Scheduler(
            memory,
            self.context_length,
            max_rows=budgets[0].rows,
            step_tokens=self._step_tokens,
            counters=self.counters,
            short_context=getattr(model, "short_context", 0),
        )
        drafter, self._speculator = None, None
        if draft is not None:
            runner = Runner(*layouts[1], _memory(layouts[1][1], budgets[1]))
            vocab_size = min(model.config.vocab_size, draft.config.vocab_size)
            drafter = Drafter(runner, vocab_size, budgets[1].context, self._step_tokens)
        if self._speculates:
            pace = Pace(self.model, draft)
            self._speculator = Speculator(pace, drafter, is_recurrent=memory.is_recurrent)
        self._computed_with = fingerprint

    def _budgets(self, layouts: list[tuple[LanguageModel, Layout]]) -> list[Budget]:
        """For the model, and for the draft model if there is one."""
        budgets = [Budget.usual(self._max_rows, model.context_length) for model, _ in layouts]
        if self._max_memory is None:
            return budgets
        footprints = [footprint(model, layout) for model, layout in layouts]
        shares = [each.of_row(_TYPICAL_LENGTH) or 1 for each in footprints]
        return [
            budget.within(self._max_memory * share // sum(shares), each, self._step_tokens)
            for budget, each, share in zip(budgets, footprints, shares, strict=True)
        ]

    def _fingerprint(self) -> Hashable:
        """What the plans and the prefixes depend on."""
        training = getattr(self.model, "training", False)
        weights = value_ids((self.model, self._draft_model))
        return weights, training, activation_bits(), mx.default_device().type


class _Verification(NamedTuple):
    """A reply's span, the arrays that it left, and the place of its first logits in the step's."""

    span: Span
    owned: Owned
    first: int

    @property
    def next_logits(self) -> int:
        return self.first + len(self.span.row.tokens) - 1 - self.span.start


def _memory(layout: Layout, budget: Budget) -> Memory:
    return Memory(
        layout.windows,
        is_recurrent=bool(layout.owned),
        max_prefixes=budget.prefixes,
        limits=budget.pages,
    )


def _score_prompt(span: Span, logits: mx.array) -> None:
    request = span.row.request
    following = request.prompt[span.start + 1 : span.end + 1]
    found = scored(logits, following, request.prompt_top_count or 0)
    request.prompt_logprobs[span.start : span.end] = found


def check_speculate(speculate: str, draft_model: LanguageModel | None) -> None:
    """Raise unless these two settings go together."""
    if speculate not in ("auto", "off"):
        raise ValueError(f'speculate must be "auto" or "off", not {speculate!r}.')
    if draft_model is not None and speculate == "off":
        raise ValueError("A draft model is for speculation, which is off. Leave out one of them.")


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
