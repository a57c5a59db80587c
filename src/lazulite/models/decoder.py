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
from lazulite.models.layers.sizes import Sizes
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
    """Attention and then a feed-forward network, each after an RMSNorm.

    Each result is multiplied by `scale` and added to what the layer was given.
    """

    def __init__(
        self, dims: int, eps: float, attention: nn.Module, mlp: nn.Module, scale: float = 1.0
    ) -> None:
        super().__init__()
        self.scale = scale
        self.input_layernorm = LayerInputNorm(dims, eps=eps)
        self.self_attn = attention
        self.post_attention_layernorm = LayerInputNorm(dims, eps=eps)
        self.mlp = mlp

    def make_cache(self) -> BlockState:
        cache: BlockState = self.self_attn.make_cache()
        return cache

    def __call__(self, x: mx.array, cache: BlockState) -> mx.array:
        x = x + self._scaled(self.self_attn(self.input_layernorm(x), cache))
        return x + self._scaled(self.mlp(self.post_attention_layernorm(x)))

    def _scaled(self, y: mx.array) -> mx.array:
        return y if self.scale == 1 else self.scale * widened(y)


class Decoder(LanguageModel):
    """`model.embed_tokens`, `model.layers`, `model.norm` and, unless it is tied, `lm_head`.

    Args:
        config: `Sizes` with `tie_word_embeddings`. Unless the family says otherwise, its `rope`
            sets the context length, and its `rms_norm_eps` is that of the last norm.
        layers: The blocks.
        norm: The last norm, if it is not the usual RMSNorm.

    Attributes:
        architecture: The class that transformers has for the family.
        defaults: What transformers takes for the settings that config.json leaves out.
        embedding_name, layers_name, norm_name: What the three parts of `model` are called.
    """

    architecture: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]] = {}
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
    def context_length(self) -> int:
        """The most tokens that a sequence may have."""
        return int(self.config.rope.context_length)

    @property
    def short_context(self) -> int:
        """With LongRoPE, the length past which a sequence is computed anew from its start."""
        rope: Rope | None = getattr(self.config, "rope", None)
        return 0 if rope is None else rope.short_context

    def make_cache(self) -> list[BlockState]:
        make = super().make_cache
        return RereadingCache(make, self.short_context) if self.short_context else make()

    def run_blocks(self, x: mx.array, cache: Sequence[BlockState] | None = None) -> mx.array:
        if isinstance(cache, RereadingCache):
            return cache.run(super().run_blocks, x)
        return super().run_blocks(x, cache)

    def stored_settings(self) -> dict[str, Any]:
        """With the sizes stated, since programs differ in their defaults.

        One RoPE for all layers is spelt as in transformers 4, which every program reads.
        """
        stored = super().stored_settings()
        if hasattr(self.config, "rope"):
            stored = with_plain_rope(Settings(self.settings.origin, stored))
        sizes = {size.name: getattr(self.config, size.name) for size in fields(Sizes)}
        return {"architectures": [self.architecture], **stored, **sizes}
