"""What most families have in common: the shell around their blocks, and the usual block."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings
from lazulite.models.base import LanguageModel
from lazulite.models.layers.attention import Attention
from lazulite.models.layers.feed_forward import Activation, FeedForward, read_activation
from lazulite.models.layers.norms import LayerInputNorm, widened
from lazulite.models.layers.rope import Rope, with_plain_rope
from lazulite.models.layers.sizes import FULL, Sizes
from lazulite.models.rereading import RereadingCache
from lazulite.models.state import BlockState


@dataclass(frozen=True)
class DecoderConfig(Sizes):
    """The options that LLaMA and its close relatives state in the same words."""

    rms_norm_eps: float
    activation: Activation
    attention_bias: bool
    mlp_bias: bool
    tie_word_embeddings: bool

    @staticmethod
    def read(config: Settings) -> "DecoderConfig":
        return DecoderConfig(
            **vars(Sizes.read(config)),
            rms_norm_eps=config.number("rms_norm_eps", 1e-6),
            activation=read_activation(config),
            attention_bias=config.flag("attention_bias", False),
            mlp_bias=config.flag("mlp_bias", False),
            tie_word_embeddings=config.flag("tie_word_embeddings", False),
        )

    def require_no_biases(self, config: Settings, *settings: str) -> None:
        """Raise if `config` turns on one of these `settings`, which the family lacks."""
        for name in settings:
            if getattr(self, name):
                raise config.error(name, "this family has no such biases")

    def attention(self, rope: Rope | None, **options: Any) -> Attention:
        """A layer of these sizes and biases, with the other `options` of `Attention`."""
        heads = self.num_attention_heads, self.num_key_value_heads, self.head_dim
        options = dict.fromkeys(("qkv_bias", "output_bias"), self.attention_bias) | options
        return Attention(self.hidden_size, *heads, rope, **options)

    def feed_forward(self) -> FeedForward:
        """The gated network of these sizes."""
        sizes = self.hidden_size, self.intermediate_size
        return FeedForward(*sizes, activation=self.activation, bias=self.mlp_bias)


class Block(nn.Module):
    """A layer that mixes positions and then a feed-forward network, each after an RMSNorm.

    Each result is multiplied by `scale` and added to what the layer was given. `names` are those
    that files give the two.
    """

    def __init__(
        self,
        dims: int,
        eps: float,
        mixer: nn.Module,
        mlp: nn.Module,
        scale: float = 1.0,
        names: tuple[str, str] = ("self_attn", "mlp"),
    ) -> None:
        super().__init__()
        self.scale = scale
        self.mixer_name, self.mlp_name = names
        self.input_layernorm = LayerInputNorm(dims, eps=eps)
        setattr(self, self.mixer_name, mixer)
        self.post_attention_layernorm = LayerInputNorm(dims, eps=eps)
        setattr(self, self.mlp_name, mlp)

    def make_cache(self) -> BlockState:
        cache: BlockState = self[self.mixer_name].make_cache()
        return cache

    def __call__(self, x: mx.array, cache: BlockState) -> mx.array:
        x = x + self._scaled(self[self.mixer_name](self.input_layernorm(x), cache))
        return x + self._scaled(self.feed_forward(self.post_attention_layernorm(x)))

    def feed_forward(self, x: mx.array) -> mx.array:
        """The second layer's result, to which a subclass may add."""
        y: mx.array = self[self.mlp_name](x)
        return y

    def _scaled(self, y: mx.array) -> mx.array:
        return y if self.scale == 1 else self.scale * widened(y)


class Decoder(LanguageModel):
    """`model.embed_tokens`, `model.layers`, `model.norm` and, unless it is tied, `lm_head`.

    Args:
        config: `Sizes` with `tie_word_embeddings`. Unless the family says otherwise, its `rope`
            sets the context length, and its `rms_norm_eps` is that of the last norm. In place of
            `rope` it may have `ropes`, with one for each kind of layer.
        layers: The blocks.
        norm: The last norm, if it is not the usual RMSNorm.

    Attributes:
        architecture: The class that transformers has for the family.
        defaults: What transformers takes for the settings that config.json leaves out.
        stated_settings: The fields of `config` that a written config.json always has, beside the
            sizes, since other programs have no defaults for them, or others.
        embedding_name, layers_name, norm_name: What the three parts of `model` are called.
    """

    architecture: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]] = {}
    stated_settings: ClassVar[tuple[str, ...]] = ()
    embedding_name: ClassVar[str] = "embed_tokens"
    layers_name: ClassVar[str] = "layers"
    norm_name: ClassVar[str] = "norm"
    tied_weights = ("lm_head", "model.embed_tokens")

    def __init__(
        self, config: Any, layers: Iterable[nn.Module], norm: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.config, dims = config, config.hidden_size
        self.model = nn.Module()
        setattr(self.model, self.embedding_name, nn.Embedding(config.vocab_size, dims))
        setattr(self.model, self.layers_name, list(layers))
        norm = nn.RMSNorm(dims, eps=config.rms_norm_eps) if norm is None else norm
        setattr(self.model, self.norm_name, norm)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(dims, config.vocab_size, bias=False)

    @classmethod
    def build(cls, settings: Settings) -> Self:
        return super().build(settings.with_defaults(cls.defaults))

    def embed(self, tokens: mx.array) -> mx.array:
        return widened(self.model[self.embedding_name](tokens))

    @property
    def blocks(self) -> list[nn.Module]:
        layers: list[nn.Module] = self.model[self.layers_name]
        return layers

    def head(self, x: mx.array) -> mx.array:
        output = self.lm_head if "lm_head" in self else self.model[self.embedding_name].as_linear
        logits: mx.array = output(self.model[self.norm_name](x))
        return logits

    @property
    def _rope(self) -> Rope | None:
        """That of the layers which see the whole context."""
        ropes: Mapping[str, Rope] = getattr(self.config, "ropes", {})
        return ropes[FULL] if ropes else getattr(self.config, "rope", None)

    @property
    def context_length(self) -> int:
        """The most tokens that a sequence may have."""
        assert self._rope is not None
        return self._rope.context_length

    @property
    def short_context(self) -> int:
        """With LongRoPE, the length past which a sequence is computed anew from its start."""
        return 0 if self._rope is None else self._rope.short_context

    def make_cache(self) -> list[BlockState]:
        make = super().make_cache
        return RereadingCache(make, self.short_context) if self.short_context else make()

    def run_blocks(self, x: mx.array, cache: Sequence[BlockState] | None = None) -> mx.array:
        if isinstance(cache, RereadingCache):
            return cache.run(super().run_blocks, x)
        return super().run_blocks(x, cache)

    def stored_settings(self) -> dict[str, Any]:
        """With the sizes and the `stated_settings`.

        One RoPE for all layers is spelt as in transformers 4, which every program reads.
        """
        stored = super().stored_settings()
        if hasattr(self.config, "rope"):
            stored = with_plain_rope(Settings(self.settings.origin, stored))
        names = (*(size.name for size in fields(Sizes)), *self.stated_settings)
        stated = {name: getattr(self.config, name) for name in names}
        lists = {name: list(value) for name, value in stated.items() if isinstance(value, tuple)}
        return {"architectures": [self.architecture], **stored, **stated, **lists}
