"""Models that read a whole text at once and generate nothing, and decoders that are used so."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeAlias

import lazulite.core as mx
from lazulite.formats import Checkpoint, Settings
from lazulite.formats.pipeline import Pipeline, declares_pooling, read_pipeline
from lazulite.models.base import LanguageModel
from lazulite.models.layers.attention import join_heads, split_heads

# The count and the length of each group of texts whose tokens follow each other along one axis.
Packing: TypeAlias = Sequence[tuple[int, int]]

# Where the first cross-encoders' config.json names the function that makes their scores.
OLDEST_ACTIVATION = "sbert_ce_default_activation_function"
_LAST_NORM = "model.norm"
_INSTEAD = (
    "which predicts no text and so cannot generate, be trained or be evaluated as a language "
    "model. Use `lazulite embed`, or `lazulite rerank` for a cross-encoder"
)


class Group(NamedTuple):
    """Texts of one length: their tokens (count, length), and which text of a pair each is in."""

    tokens: mx.array
    types: mx.array | None = None


class Encoder(LanguageModel):
    """From tokens (batch, length) to a state for each (batch, length, dims).

    Its parts are those of any `LanguageModel`, but `embed` also takes the tokens' types, and a
    block gets a `Packing` or None in place of a cache.

    Attributes:
        labels: What `head` scores in a cross-encoder. Other encoders have none.
        head: From the state of a text's first token to the logits of the labels.
    """

    generates = False

    if TYPE_CHECKING:

        def embed(self, tokens: mx.array, types: mx.array | None = None) -> mx.array: ...

    def __call__(self, tokens: mx.array, types: mx.array | None = None) -> mx.array:  # type: ignore[override]
        return self.packed([Group(tokens, types)])[0]

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(getattr(self.config, "labels", ()))

    def packed(self, groups: Sequence[Group]) -> list[mx.array]:
        """The states of each group. All their tokens share the matrix products."""
        packing = [(len(group.tokens), group.tokens.shape[1]) for group in groups]
        x = mx.concatenate([self.embed(*group).flatten(0, 1) for group in groups])
        for block in self.blocks:
            x = block(x, packing)
        return _unpacked(x, packing)

    def make_cache(self) -> NoReturn:
        raise ValueError(f"{type(self).__name__} is an encoder, {_INSTEAD}.")


def attend_within_texts(
    queries: mx.array, keys: mx.array, values: mx.array, heads: int, packing: Packing | None
) -> mx.array:
    """Each token attends to all of its own text. Without `packing`, each text is a row."""
    if packing is not None:
        groups = zip(*(_unpacked(x, packing) for x in (queries, keys, values)), strict=True)
        mixed = (attend_within_texts(q, k, v, heads, None) for q, k, v in groups)
        return mx.concatenate([x.flatten(0, 1) for x in mixed])
    head_dim = queries.shape[-1] // heads
    split = (split_heads(x, head_dim) for x in (queries, keys, values))
    return join_heads(mx.fast.scaled_dot_product_attention(*split, scale=head_dim**-0.5))


def _unpacked(x: mx.array, packing: Packing) -> list[mx.array]:
    starts = accumulate((count * length for count, length in packing), initial=0)
    return [
        x[start : start + count * length].reshape(count, length, -1)
        for start, (count, length) in zip(starts, packing, strict=False)
    ]


def last_states(model: LanguageModel, groups: Sequence[Group]) -> list[mx.array]:
    """The states (count, length, dims) of each group, from an encoder or a decoder."""
    if isinstance(model, Encoder):
        return model.packed(groups)
    norm = dict(model.named_modules()).get(_LAST_NORM)
    if norm is None:
        raise ValueError(f"{type(model).__name__} has no {_LAST_NORM}, whose output is pooled.")
    return [norm(model.run_blocks(model.embed(group.tokens))) for group in groups]


def declared_pipeline(model: LanguageModel, checkpoint: Checkpoint) -> Pipeline:
    """The checkpoint's pipeline, with what its config.json and its tokenizer add to that."""
    pipeline = read_pipeline(checkpoint.pipeline, checkpoint.path)
    limit = pipeline.max_length
    if limit is None and checkpoint.tokenizer is not None:
        limit = checkpoint.tokenizer.config.get("model_max_length")
    is_limit = type(limit) is int and 0 < limit < model.context_length
    config, settings = checkpoint.config, pipeline.settings
    older = config.section("sentence_transformers").get(
        "activation_fn", config.get(OLDEST_ACTIVATION)
    )
    if older is not None and "activation_fn" not in settings:
        settings = Settings(config.origin, {**settings.values, "activation_fn": older})
    return replace(
        pipeline, max_length=limit if is_limit else model.context_length, settings=settings
    )


def require_generator(family: type[LanguageModel], origin: object, is_bare: bool = False) -> None:
    """Raise for a model that cannot continue a text, and so cannot be trained or scored on one."""
    if is_bare or not family.generates:
        kind = "an embedding model" if family.generates else "an encoder"
        raise ValueError(f"{origin} is {kind}, {_INSTEAD}.")


def is_bare_decoder(stored: Checkpoint) -> bool:
    """Whether a generator's files hold only what its declared pooling needs, and no head."""
    if not declares_pooling(stored.pipeline):
        return False
    has_outer_names = any(name.startswith("model.") for name in stored.tensors)
    return not has_outer_names or whole_model_settings(stored.config) is not stored.config


def with_unused_head(checkpoint: Checkpoint) -> Checkpoint:
    """A bare decoder as its family's whole model, whose head is the embedding."""
    if checkpoint.layout == "gguf":
        return checkpoint
    refuse_own_code(checkpoint.config)
    config = whole_model_settings(checkpoint.config)
    config = Settings(config.origin, {**config.values, "tie_word_embeddings": True})
    tensors = {
        f"model.{name.removeprefix('model.')}": tensor
        for name, tensor in checkpoint.tensors.items()
        if not name.startswith("lm_head.")
    }
    return replace(checkpoint, config=config, tensors=tensors)


def whole_model_settings(config: Settings) -> Settings:
    """The settings, without `architectures` if that names a class with no head."""
    match config.get("architectures"):
        case [str(name)] if name.endswith("Model"):
            return Settings(config.origin, {**config.values, "architectures": None})
    return config


def refuse_own_code(config: Settings) -> None:
    """Such code often turns off the causal mask, or changes the layers."""
    if "AutoModel" in config.section("auto_map"):
        raise config.error(
            "auto_map", "a model's own code is never run. If it is not needed, remove that setting"
        )
