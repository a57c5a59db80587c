"""What most families have in common: the shell around their blocks, and the usual block."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings
from lazulite.models.base import LanguageModel
from lazulite.models.layers.norms import LayerInputNorm, widened
from lazulite.models.layers.rope import with_plain_rope
from lazulite.models.layers.sizes import Sizes
from lazulite.models.state import BlockState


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
        norm_name: What files call the last norm.
    """

    architecture: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]] = {}
    norm_name: ClassVar[str] = "norm"
    tied_weights = ("lm_head", "model.embed_tokens")

    def __init__(
        self, config: Any, layers: Iterable[nn.Module], norm: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.config, dims = config, config.hidden_size
        self.model = nn.Module()
        self.model.embed_tokens = nn.Embedding(config.vocab_size, dims)
        self.model.layers = list(layers)
        norm = nn.RMSNorm(dims, eps=config.rms_norm_eps) if norm is None else norm
        setattr(self.model, self.norm_name, norm)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(dims, config.vocab_size, bias=False)

    @classmethod
    def build(cls, settings: Settings) -> Self:
        return super().build(settings.with_defaults(cls.defaults))

    def embed(self, tokens: mx.array) -> mx.array:
        return widened(self.model.embed_tokens(tokens))

    @property
    def blocks(self) -> list[nn.Module]:
        layers: list[nn.Module] = self.model.layers
        return layers

    def head(self, x: mx.array) -> mx.array:
        output = self.lm_head if "lm_head" in self else self.model.embed_tokens.as_linear
        logits: mx.array = output(self.model[self.norm_name](x))
        return logits

    @property
    def context_length(self) -> int:
        """The most tokens that a sequence may have."""
        return int(self.config.rope.context_length)

    def stored_settings(self) -> dict[str, Any]:
        """With the sizes stated, since programs differ in their defaults.

        One RoPE for all layers is spelt as in transformers 4, which every program reads.
        """
        stored = super().stored_settings()
        if hasattr(self.config, "rope"):
            stored = with_plain_rope(Settings(self.settings.origin, stored))
        sizes = {size.name: getattr(self.config, size.name) for size in fields(Sizes)}
        return {"architectures": [self.architecture], **stored, **sizes}
