"""A loaded model that embeds texts or scores pairs, in batches with no padding."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import TypeAlias, TypeVar

import lazulite.core as mx
from lazulite.embedding.inputs import Encoded, Reader
from lazulite.embedding.pooling import Function, build_steps, normalized, pool
from lazulite.formats.pipeline import Pipeline
from lazulite.models import LanguageModel
from lazulite.models.encoder import Encoder, Group, last_states

Progress: TypeAlias = Callable[[int, int], None]
Texts: TypeAlias = Iterable[str | Sequence[int]]
_Text = TypeVar("_Text")

# Enough to pay for reading the weights, and few enough for the states to stay in the cache.
_BATCH_TOKENS = 2048

_log = logging.getLogger(__name__)


class _Loaded:
    """What both kinds of model have.

    Attributes:
        model: The network.
        max_length: The most tokens of a text or a pair, with the special ones.
        prompts: What the publisher puts before each kind of text, such as "query".
    """

    def __init__(self, model: LanguageModel, reader: Reader, pipeline: Pipeline) -> None:
        self.model, self.max_length, self._reader = model, reader.max_length, reader
        settings = pipeline.settings
        prompts = settings.section("prompts")
        self.prompts = {name: prompts.text(name, "") for name in prompts.values}
        self._default_prompt = settings.text("default_prompt_name", "")
        if self._default_prompt and self._default_prompt not in self.prompts:
            raise settings.error("default_prompt_name", "its prompts have none of that name")

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None and name is not None:
            raise ValueError("Give either a prompt or the name of one, not both.")
        if name is not None and name not in self.prompts:
            known = f"only {', '.join(self.prompts)}" if self.prompts else "nor any other"
            raise ValueError(f"The model has no prompt named {name!r}, {known}.")
        return self.prompts.get(name or self._default_prompt, "") if prompt is None else prompt

    def _reduced(
        self,
        encoded: Sequence[Encoded],
        reduce: Callable[[mx.array, int], mx.array],
        finish: Function,
        progress: Progress | None,
    ) -> mx.array:
        """A row for each text. `reduce` gets a group's states and its count of `unpooled`."""
        order = sorted(range(len(encoded)), key=lambda index: _kind(encoded[index]))
        rows, done, total = [], 0, sum(len(text.tokens) for text in encoded)
        for batch in _batches(encoded[index] for index in order):
            runs = [list(run) for _, run in groupby(batch, _kind)]
            states = last_states(self.model, list(map(_group, runs)))
            reduced = [reduce(x, run[0].unpooled) for x, run in zip(states, runs, strict=True)]
            rows.append(finish(mx.concatenate(reduced)))
            if not mx.isfinite(rows[-1]).all():
                raise ValueError(
                    "The model's output is not finite. Its weights may be damaged, or too large "
                    "for float16."
                )
            done += sum(len(text.tokens) for text in batch)
            if progress:
                progress(done, total)
        result = mx.concatenate(rows)[mx.argsort(mx.array(order))]
        mx.eval(result)
        return result


class Embedder(_Loaded):
    """A model that gives each text a vector of `dimensions` numbers. `load_encoder` makes one."""

    def __init__(self, model: LanguageModel, reader: Reader, pipeline: Pipeline) -> None:
        super().__init__(model, reader, pipeline)
        self._pipeline, pooled = pipeline, model.config.hidden_size * len(pipeline.pooling)
        self._steps, self._width = build_steps(pipeline.steps, pooled)
        self.dimensions = min(pipeline.settings.integer("truncate_dim", self._width), self._width)

    def embed(
        self,
        texts: Texts,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        dimensions: int | None = None,
        normalize: bool | None = None,
        progress: Progress | None = None,
    ) -> mx.array:
        """A float32 array with a row for each text, or one vector for a lone string.

        Args:
            texts: Strings, or lists of token ids, to which no token is added.
            prompt: What to put before each string, in place of the model's default.
            prompt_name: The same, by its name among `prompts`.
            truncate: Cut a text that is too long, with a warning. Otherwise `TooLong` is raised.
            dimensions: Keep only so many of the first numbers, before the last normalization.
            normalize: Whether each vector gets length 1. By default, as the model declares.
            progress: Called with the number of tokens done, and their total.
        """
        many = [texts] if isinstance(texts, str) else texts
        encoded = self.encode(many, prompt=prompt, prompt_name=prompt_name, truncate=truncate)
        report_cuts(encoded, self.max_length)
        vectors = self.run(encoded, dimensions=dimensions, normalize=normalize, progress=progress)
        return vectors[0] if isinstance(texts, str) else vectors

    def encode(
        self,
        texts: Texts,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> list[Encoded]:
        """The first half of `embed`: the tokens of each text, and how many were cut."""
        prefix, encoded = self._prompt(prompt, prompt_name), []
        is_left_out = prefix and not self._pipeline.pools_prompt
        unpooled = self._reader.prompt_length(prefix) if is_left_out else 0
        for index, text in enumerate(_listed(texts)):
            if isinstance(text, str):
                read = self._reader.text(prefix + text, index, truncate)
                encoded.append(read._replace(unpooled=min(unpooled, len(read.tokens) - 1)))
            elif prompt or prompt_name:
                raise ValueError("A prompt can be put before strings, but not before token ids.")
            else:
                encoded.append(self._reader.text(text, index, truncate))
        return encoded

    def run(
        self,
        encoded: Sequence[Encoded],
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        progress: Progress | None = None,
    ) -> mx.array:
        """The second half of `embed`."""
        if dimensions is not None and not 1 <= dimensions <= self._width:
            raise ValueError(f"The model has 1 to {self._width:,} dimensions, not {dimensions:,}.")
        is_declared = self._steps[-1:] == [normalized]
        steps, width = self._steps[: len(self._steps) - is_declared], dimensions or self.dimensions

        def finish(x: mx.array) -> mx.array:
            for step in steps:
                x = step(x)
            return normalized(x[:, :width]) if wanted else x[:, :width]

        def reduce(states: mx.array, unpooled: int) -> mx.array:
            return pool(states, self._pipeline.pooling, unpooled)

        wanted = is_declared if normalize is None else normalize
        return self._reduced(encoded, reduce, finish, progress) if encoded else mx.zeros((0, width))


class Reranker(_Loaded):
    """A cross-encoder, which reads a query and a text together. `load_encoder` makes one.

    Most have one of their `labels`, whose score is higher the better the text answers the query.
    """

    def __init__(
        self, model: Encoder, reader: Reader, pipeline: Pipeline, activation: Function
    ) -> None:
        super().__init__(model, reader, pipeline)
        self.labels, self._activation = model.labels, activation

    def rerank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        truncate: bool = False,
        raw: bool = False,
        progress: Progress | None = None,
    ) -> mx.array:
        """The float32 score of each text, in their order. With several labels, a row of scores.

        Args:
            truncate: Cut a pair that is too long, with a warning. Otherwise `TooLong` is raised.
            raw: Give the logits, without the activation that the model declares.
            progress: Called with the number of tokens done, and their total.
        """
        encoded = self.encode(query, texts, truncate=truncate)
        report_cuts(encoded, self.max_length)
        return self.run(encoded, raw=raw, progress=progress)

    def encode(self, query: str, texts: Iterable[str], *, truncate: bool = False) -> list[Encoded]:
        """The first half of `rerank`: the tokens of each pair, and how many were cut."""
        query = self._prompt(None, None) + query if isinstance(query, str) else query
        pairs = self._reader.pairs(query, list(_listed(texts)), truncate)
        has_types = self.model.config.type_vocab_size > 1
        return pairs if has_types else [pair._replace(types=None) for pair in pairs]

    def run(
        self, encoded: Sequence[Encoded], *, raw: bool = False, progress: Progress | None = None
    ) -> mx.array:
        """The second half of `rerank`."""

        def finish(x: mx.array) -> mx.array:
            logits = self.model.head(x)
            return logits if raw else self._activation(logits)

        def reduce(states: mx.array, _: int) -> mx.array:
            return pool(states, ["cls"], 0)

        scores = mx.zeros((0, len(self.labels)))
        if encoded:
            scores = self._reduced(encoded, reduce, finish, progress)
        return scores[:, 0] if len(self.labels) == 1 else scores


def report_cuts(encoded: Sequence[Encoded], limit: int) -> None:
    """Warn if any text was cut."""
    if cut := [number for number, text in enumerate(encoded, 1) if text.cut]:
        more = f" and {len(cut) - 1:,} more were" if cut[1:] else " was"
        lost = sum(text.cut for text in encoded)
        _log.warning("Text %d%s truncated to %d tokens, which lost %d.", cut[0], more, limit, lost)


def _listed(texts: Iterable[_Text]) -> Iterable[_Text]:
    if isinstance(texts, str):
        raise ValueError("The texts must be a list, not one string.")
    return texts


def _kind(text: Encoded) -> tuple[int, int, bool]:
    """Texts of one kind can be rows of one array."""
    return len(text.tokens), text.unpooled, text.types is None


def _group(texts: Sequence[Encoded]) -> Group:
    types = None if texts[0].types is None else mx.array([text.types for text in texts])
    return Group(mx.array([text.tokens for text in texts]), types)


def _batches(texts: Iterable[Encoded]) -> Iterator[list[Encoded]]:
    batch: list[Encoded] = []
    size = 0
    for text in texts:
        if batch and size + len(text.tokens) > _BATCH_TOKENS:
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text.tokens)
    yield batch
