"""Qwen 3's mixtures of experts: its attention, and in some or all blocks many small experts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

from lazulite import nn
from lazulite.formats import Settings, Tensor, TokenizerData
from lazulite.formats.matrices import transposed
from lazulite.models.base import LanguageModel
from lazulite.models.decoder import Block, Decoder, DecoderConfig
from lazulite.models.layers.feed_forward import require_activation
from lazulite.models.layers.mixture import Mixture
from lazulite.models.layers.rope import Rope
from lazulite.models.layers.sizes import FULL, SLIDING, layer_types
from lazulite.models.llama import Llama
from lazulite.models.spelling import Rule, Tensors
from lazulite.models.spelling.experts import (
    EXPERT_KEYS,
    each_expert,
    expert_counts,
    fused_experts,
    gguf_expert_names,
    other_gguf_experts,
)
from lazulite.models.spelling.gguf import DECODER_NAMES, GGUFSpelling, refuse_biases
from lazulite.models.spelling.gguf_windows import (
    refuse_windows,
)


@dataclass(frozen=True)
class Qwen3MoeConfig(DecoderConfig):
    """A model's sizes and options, named as in config.json. A window of 0 is none.

    A block has experts if its number, from 1, is a multiple of `decoder_sparse_step`, unless its
    index is among the `mlp_only_layers`. The others have a network of `intermediate_size`.
    """

    num_local_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    norm_topk_prob: bool
    decoder_sparse_step: int
    mlp_only_layers: tuple[int, ...]
    sliding_window: int
    rope: Rope

    @classmethod
    def from_settings(cls, config: Settings) -> Self:
        """Read config.json."""
        common = DecoderConfig.read(config)
        common.require_no_biases(config, "mlp_bias")
        dense = config.get("mlp_only_layers", [])
        if not isinstance(dense, list) or any(type(layer) is not int for layer in dense):
            raise config.error("mlp_only_layers", "it must list the indices of layers")
        rope = Rope.from_settings(config, common.head_dim, long=True)
        window = _window(config, common.num_hidden_layers)
        return cls(
            **vars(common),
            **expert_counts(config, experts=128, per_token=8),
            moe_intermediate_size=config.integer("moe_intermediate_size", 768, most=2**20),
            norm_topk_prob=config.flag("norm_topk_prob", False),
            decoder_sparse_step=config.integer("decoder_sparse_step", 1),
            mlp_only_layers=tuple(dense),
            sliding_window=window if window < rope.context_length else 0,
            rope=rope,
        )

    def has_experts(self, layer: int) -> bool:
        """Whether the block of this index has."""
        return layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0


def _window(config: Settings, layers: int) -> int:
    """Every layer has it. It is turned off by a null, and not by leaving it out."""
    is_on = config.flag("use_sliding_window", False) and config.values.get("sliding_window", True)
    kind = SLIDING if is_on else FULL
    layer_types(config, [kind] * layers, kind)
    return config.integer("sliding_window", 4096) if is_on else 0


def _block(config: Qwen3MoeConfig, layer: int) -> Block:
    dims, eps = config.hidden_size, config.rms_norm_eps
    head_norm = partial(nn.RMSNorm, eps=eps)
    attention = config.attention(config.rope, window=config.sliding_window, head_norm=head_norm)
    if not config.has_experts(layer):
        return Block(dims, eps, attention, config.feed_forward())
    mixture = Mixture(
        config.num_local_experts,
        config.num_experts_per_tok,
        dims,
        config.moe_intermediate_size,
        activation=config.activation,
        normalized=config.norm_topk_prob,
    )
    return Block(dims, eps, attention, mixture)


class InputsFirst:
    """Qwen3-VL was published with each expert as (inputs, outputs), which only its shape shows."""

    def __init__(self, config: Qwen3MoeConfig) -> None:
        dims, width = config.hidden_size, config.moe_intermediate_size
        self.shapes = {"gate_up_proj": (2 * width, dims), "down_proj": (dims, width)}

    def read(self, tensors: Tensors) -> Tensors:
        for name, tensor in tensors:
            usual = self.shapes.get(name.rpartition(".")[2], tensor.shape[1:])
            yield name, tensor if tensor.shape[1:] == usual else transposed(tensor)

    def write(self, tensors: Tensors) -> Tensors:
        return tensors


class Qwen3MoeInGGUF(GGUFSpelling):
    """llama.cpp gives every block experts, and always normalizes their weights."""

    architectures: ClassVar = {"qwen3moe": "qwen3_moe"}
    keys: ClassVar = EXPERT_KEYS | {"moe_intermediate_size": "expert_feed_forward_length"}
    names: ClassVar = DECODER_NAMES | gguf_expert_names()
    float32 = (".gate.weight",)
    neutral_keys: ClassVar = {"expert_shared_feed_forward_length": 0, "expert_weights_norm": True}

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        return super().read_settings(keys, tensors) | {"norm_topk_prob": True}

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config, settings = model.config, model.settings
        require_activation(settings, "silu")
        refuse_windows(model, [config.sliding_window])
        if not all(map(config.has_experts, range(config.num_hidden_layers))):
            name = "mlp_only_layers" if config.decoder_sparse_step == 1 else "decoder_sparse_step"
            raise settings.error(name, "llama.cpp needs experts in every block")
        if not config.norm_topk_prob:
            raise settings.error("norm_topk_prob", "llama.cpp would normalize the experts' weights")
        refuse_biases(model, "attention_bias")
        return super().write_settings(model)

    def other_spellings(self, model: LanguageModel) -> Sequence[Rule]:
        return other_gguf_experts()


class Qwen3Moe(Decoder):
    """A language model of the architecture of Qwen 3's mixtures of experts."""

    model_types = ("qwen3_moe",)
    architecture = "Qwen3MoeForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
    }
    harmless_settings = Llama.harmless_settings
    neutral_settings: ClassVar = {
        **Llama.neutral_settings,
        "use_qk_norm": True,
        "shared_expert_intermediate_size": 0,
    }
    stated_settings = (
        *("num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob", "rms_norm_eps"),
        *("decoder_sparse_step", "mlp_only_layers", "tie_word_embeddings"),
    )
    gguf = Qwen3MoeInGGUF()

    config: Qwen3MoeConfig

    def __init__(self, settings: Settings) -> None:
        config = Qwen3MoeConfig.from_settings(settings)
        super().__init__(config, (_block(config, n) for n in range(config.num_hidden_layers)))

    def spelling(self) -> Sequence[Rule]:
        return each_expert()

    def other_spellings(self) -> Sequence[Rule]:
        return [InputsFirst(self.config), *fused_experts()]

    def stored_settings(self) -> dict[str, Any]:
        """With the count of experts under its published name."""
        stored = super().stored_settings()
        stored.pop("num_local_experts", None)
        return stored | {"num_experts": self.config.num_local_experts}

    @classmethod
    def overrule_tokenizer(cls, data: TokenizerData) -> TokenizerData:
        return Llama.overrule_tokenizer(replace(data, model_type="qwen3"))
