"""/v1/completions"""

from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from lazulite.engine import Logprobs
from lazulite.serve.catalog import Generator
from lazulite.serve.choices import Choice, Update
from lazulite.serve.planning import Plan, plan_text
from lazulite.serve.protocols.fields import Json, Texts, TopLogprobs, finite
from lazulite.serve.protocols.openai import BOOKKEEPING, ChoicesBody, ChoicesWriter


class CompletionBody(ChoicesBody):
    harmless = BOOKKEEPING
    neutral: ClassVar = {"suffix": ("",), "store": (False,), "cache_prompt": (True,)}

    prompt: Texts
    max_tokens: Annotated[int, Field(ge=0, lt=2**63)] = 16
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int | None = None

    def writer(self, model: Generator) -> "_CompletionWriter":
        if self.best_of not in (None, self.n):
            raise ValueError("best_of is not supported, unless it is the same as n.")
        if not self.max_tokens and not self.echo:
            raise ValueError("max_tokens can be 0 only with echo.")
        options = self.options(self.max_tokens or 1, self.stop, self.logprobs)
        options["json_schema"] = self.response_format.enforced()
        options["prompt_logprobs"] = self.logprobs if self.echo else None
        return _CompletionWriter(plan_text(model, self.prompt, self.n, options), self)


class _CompletionWriter(ChoicesWriter):
    prefix, kinds = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, plan: Plan, body: CompletionBody) -> None:
        super().__init__(plan, body)
        self._body, decode = body, plan.model.tokenizer.decode
        self._prompts = [p if isinstance(p, str) else decode(p) for p in body.prompt]
        self._offsets: dict[Choice, int] = {}

    def whole_choice(self, choice: Choice) -> Json:
        return self._entry(choice, choice.text_of("text"), choice.logprobs)

    def start(self) -> str:
        return ""

    def add(self, update: Update) -> str:
        text = "".join(text for _, text in update.additions)
        if not (text or update.logprobs or update.choice.finish_reason):
            return ""
        return self.chunk(self._entry(update.choice, text, [*filter(None, [update.logprobs])]))

    def usage(self) -> Json:
        usage = super().usage()
        if not self._body.max_tokens:
            usage |= {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]}
        return usage

    def _entry(self, choice: Choice, text: str, logprobs: Sequence[Logprobs]) -> Json:
        """More of a choice. With `echo`, the prompt comes before the first of it."""
        body, ending = self._body, choice.finish_reason
        if not body.max_tokens:
            text, logprobs, ending = "", [], "length"
        tokens: list[tuple[int, Logprobs | None]] = [(entry.token, entry) for entry in logprobs]
        if choice not in self._offsets:
            prompt = self._prompts[choice.index // body.n]
            self._offsets[choice] = 0 if body.echo else len(prompt)
            if body.echo:
                text = prompt + text
                first = self.plan.choices[choice.index - choice.index % body.n]
                scored = [None, *(first.reply.request.prompt_logprobs or ())]
                tokens[:0] = zip(choice.prompt, scored, strict=False)
        columns = None if body.logprobs is None else self._columns(choice, tokens)
        return {"index": choice.index, "text": text, "logprobs": columns, "finish_reason": ending}

    def _columns(self, choice: Choice, tokens: list[tuple[int, Logprobs | None]]) -> Json:
        tokenizer = self.plan.model.tokenizer

        def name(token: int) -> str:
            return tokenizer.token_bytes(token).decode(errors="backslashreplace")

        def best(entry: Logprobs) -> Json:
            scores: Json = {}
            for token, score in (*entry.top, (entry.token, entry.logprob)):
                scores.setdefault(name(token), finite(score))
            return scores

        offsets, prompt = [], self._prompts[choice.index // self._body.n]
        for token, entry in tokens:
            offsets.append(self._offsets[choice])
            # The tokenizer may have put a first token before the text.
            if (
                entry
                or tokenizer.special_token_id(name(token)) is None
                or prompt.startswith(name(token))
            ):
                self._offsets[choice] += _characters_begun(tokenizer.token_bytes(token))
        return {
            "tokens": [name(token) for token, _ in tokens],
            "token_logprobs": [entry and finite(entry.logprob) for _, entry in tokens],
            "top_logprobs": [entry and best(entry) for _, entry in tokens],
            "text_offset": offsets,
        }


def _characters_begun(spelling: bytes) -> int:
    return sum(byte >> 6 != 0b10 for byte in spelling)
