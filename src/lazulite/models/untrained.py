"""The model that training from scratch starts with."""

import math

import lazulite.core as mx
from lazulite.formats import Settings
from lazulite.models.base import LanguageModel
from lazulite.models.loading import default_settings, new_model
from lazulite.utils import tree_map_with_path


def untrained_model(
    *,
    vocab_size: int,
    hidden_size: int,
    layers: int,
    heads: int,
    kv_heads: int,
    context: int,
    special_tokens: dict[str, int | None],
) -> tuple[LanguageModel, Settings]:
    """A LLaMA with tied embeddings and small random weights, and its config.json."""
    values = default_settings(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        # LLaMA's 8/3, in whole groups of quantization.
        intermediate_size=64 * math.ceil(hidden_size * 8 / 3 / 64),
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=context,
        rms_norm_eps=1e-5,
        rope_theta=10000.0,
        tie_word_embeddings=True,
    )
    settings = Settings("The new model", values | special_tokens)
    model = new_model(settings)

    def drawn(name: str, weight: mx.array) -> mx.array:
        if weight.ndim == 1:
            return weight
        # Those that add to the residual stream start smaller, the more of them there are.
        writers = 2 * layers if ".o_proj" in name or ".down_proj" in name else 1
        return mx.random.normal(weight.shape, scale=0.02 / math.sqrt(writers))

    return model.update(tree_map_with_path(drawn, model.parameters())), settings
