"""Qwen 3.5. Most layers have a gated delta net, and every fourth has gated attention."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings, Tensor
from lazulite.formats.settings import names
from lazulite.models.base import LanguageModel
from lazulite.models.decoder import Decoder
from lazulite.models.layers.attention import join_heads, split_heads
from lazulite.models.layers.delta_net import DeltaNetSizes, GatedDeltaNet
from lazulite.models.layers.feed_forward import (
    Activation,
    FeedForward,
    read_activation,
    require_activation,
)
from lazulite.models.layers.norms import OffsetNorm, widened
from lazulite.models.layers.rope import Rope
from lazulite.models.layers.sizes import FULL, Sizes, layer_types
from lazulite.models.spelling import Changed, Dropped, Joined, Rule, Tensors
from lazulite.models.spelling.gguf import DECODER_NAMES, GGUFSpelling, refuse_biases
from lazulite.models.spelling.multimodal import Wrapper
from lazulite.models.spelling.recurrences import (
    are_taps_of_mlx,
    decay_in_gguf,
    recurrent_layers,
    refuse_one_tap,
    taps_in_gguf,
    taps_in_mlx,
)
from lazulite.models.state import BlockState, KVCache

LINEAR = "linear_attention"
# Those with a gain of `1 + weight`. The norm inside a delta net is a plain one.
_OFFSET_NORMS = ("layernorm.weight", "q_norm.weight", "k_norm.weight", "model.norm.weight")


@dataclass(frozen=True)
class Qwen35Config(Sizes):
    """A model's sizes and options, named as in config.json."""

    layer_types: tuple[str, ...]
    delta_net: DeltaNetSizes
    activation: Activation
    rope: Rope
    rms_norm_eps: float
    attention_bias: bool
    tie_word_embeddings: bool

    attention_types: ClassVar[tuple[str, ...]] = (FULL,)

    @classmethod
    def from_settings(cls, config: Settings, **own: Any) -> Self:
        """Read config.json. A subclass passes its `own` fields."""
        sizes, interval = Sizes.read(config), config.integer("full_attention_interval", 4)
        kinds = _periodic(interval, sizes.num_hidden_layers)
        return cls(
            **vars(sizes),
            layer_types=layer_types(config, kinds, LINEAR, *cls.attention_types),
            delta_net=DeltaNetSizes.read(config),
            activation=read_activation(config),
            rope=Rope.from_settings(config, sizes.head_dim, partial=True, long=True),
            rms_norm_eps=config.number("rms_norm_eps", 1e-6),
            attention_bias=config.flag("attention_bias", False),
            tie_word_embeddings=config.flag("tie_word_embeddings", False),
            **own,
        )


def _periodic(interval: int, layers: int) -> list[str]:
    return [LINEAR if (layer + 1) % interval else FULL for layer in range(layers)]


class GatedAttention(nn.Module):
    """Causal self-attention. Each head's query is followed by a gate for that head's output."""

    def __init__(self, config: Qwen35Config) -> None:
        super().__init__()
        dims, head_dim, bias = config.hidden_size, config.head_dim, config.attention_bias
        self.head_dim, self.rope = head_dim, config.rope
        self.scale = config.rope.score_scale * head_dim**-0.5
        self.q_proj = nn.Linear(dims, 2 * config.num_attention_heads * head_dim, bias=bias)
        self.k_proj = nn.Linear(dims, config.num_key_value_heads * head_dim, bias=bias)
        self.v_proj = nn.Linear(dims, config.num_key_value_heads * head_dim, bias=bias)
        self.o_proj = nn.Linear(config.num_attention_heads * head_dim, dims, bias=bias)
        self.q_norm = OffsetNorm(head_dim, config.rms_norm_eps)
        self.k_norm = OffsetNorm(head_dim, config.rms_norm_eps)

    def make_cache(self) -> BlockState:
        return KVCache()

    def __call__(self, x: mx.array, cache: Any) -> mx.array:
        queries, keys, values, gates = self.heads(x, cache.offset)
        return self.output(cache.attend(queries, keys, values, scale=self.scale), gates)

    def heads(self, x: mx.array, offset: int | mx.array) -> tuple[mx.array, ...]:
        """Queries, keys, values and gates, each (batch, heads, length, head_dim)."""
        queries, gates = mx.split(split_heads(self.q_proj(x), 2 * self.head_dim), 2, axis=-1)
        keys = split_heads(self.k_proj(x), self.head_dim)
        values = split_heads(self.v_proj(x), self.head_dim)
        queries = self.rope(self.q_norm(queries), offset)
        return queries, self.rope(self.k_norm(keys), offset), values, gates

    def output(self, attended: mx.array, gates: mx.array) -> mx.array:
        """From the heads' results to the layer's."""
        return self.o_proj(join_heads(attended * mx.sigmoid(gates)))


class HybridBlock(nn.Module):
    """A block's first half: a delta net with this `gate`, or what `attention` makes."""

    def __init__(
        self,
        config: Qwen35Config,
        kind: str,
        attention: Callable[[Any], nn.Module],
        gate: Activation = nn.silu,
    ) -> None:
        super().__init__()
        if kind == LINEAR:
            dims, sizes, eps = config.hidden_size, config.delta_net, config.rms_norm_eps
            self.linear_attn = GatedDeltaNet(
                dims, sizes, eps, activation=config.activation, gate=gate
            )
        else:
            self.self_attn = attention(config)

    @property
    def mixer(self) -> nn.Module:
        return self.linear_attn if "linear_attn" in self else self.self_attn

    def make_cache(self) -> BlockState:
        cache: BlockState = self.mixer.make_cache()
        return cache


class Block(HybridBlock):
    """A delta net or attention, and then `mlp`."""

    def __init__(self, config: Qwen35Config, kind: str, mlp: nn.Module) -> None:
        super().__init__(config, kind, GatedAttention)
        self.input_layernorm = OffsetNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = OffsetNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def __call__(self, x: mx.array, cache: BlockState) -> mx.array:
        mixed: mx.array = self.mixer(self.input_layernorm(x), cache)
        x = x + mixed
        y: mx.array = self.mlp(self.post_attention_layernorm(x))
        return x + y


class Qwen35InGGUF(GGUFSpelling):
    """Norms are stored with their 1 added, and the value heads of delta nets are tiled.

    A quantized file is run in that order, since its blocks of columns may span two heads.
    """

    architectures: ClassVar = {"qwen35": "qwen3_5_text"}
    names: ClassVar[Mapping[str, str]] = DECODER_NAMES | {
        f"model.layers.{{}}.{own}": f"blk.{{}}.{theirs}"
        for own, theirs in [
            ("post_attention_layernorm", "post_attention_norm"),
            ("linear_attn.in_proj_qkv", "attn_qkv"),
            ("linear_attn.in_proj_z", "attn_gate"),
            ("linear_attn.in_proj_a", "ssm_alpha"),
            ("linear_attn.in_proj_b", "ssm_beta"),
            ("linear_attn.conv1d", "ssm_conv1d"),
            ("linear_attn.A_log", "ssm_a"),
            ("linear_attn.dt_bias", "ssm_dt.bias"),
            ("linear_attn.norm", "ssm_norm"),
            ("linear_attn.out_proj", "ssm_out"),
        ]
    }
    float32: ClassVar[tuple[str, ...]] = ("conv1d.weight",)
    partial_rope = True
    harmless_keys = ("rope.dimension_sections",)

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        config = super().read_settings(keys, tensors)
        blocks, key = config["num_hidden_layers"], "nextn_predict_layers"
        layers = blocks - (keys.integer(key, most=blocks - 1) if keys.get(key) else 0)
        key_heads, heads = keys.integer("ssm.group_count"), keys.integer("ssm.time_step_rank")
        head_dim = keys.integer("ssm.state_size")
        if keys.integer("ssm.inner_size") != heads * head_dim:
            raise keys.error("ssm.inner_size", f"only {heads} heads of {head_dim} are supported")
        if isinstance(recurrent := keys.get("attention.recurrent_layers"), list):
            config["layer_types"] = [LINEAR if layer else FULL for layer in recurrent[:layers]]
        if heads != key_heads and not all(isinstance(t, mx.array) for t in tensors.values()):
            config["linear_value_heads_tiled"] = True
        return config | {
            "num_hidden_layers": layers,
            "mtp_num_hidden_layers": blocks - layers,
            "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
            "full_attention_interval": keys.integer("full_attention_interval", 4),
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": heads,
            "linear_key_head_dim": head_dim,
            "linear_value_head_dim": head_dim,
            "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        }

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config, settings, sizes = model.config, model.settings, model.config.delta_net
        require_activation(settings, "silu")
        refuse_biases(model, "attention_bias")
        if sizes.key_dim != sizes.value_dim:
            raise settings.error("linear_value_head_dim", "llama.cpp needs that of the keys")
        refuse_one_tap(model, "linear_conv_kernel_dim")
        # Time, height and width take turns. llama.cpp would not turn a pair that they left out.
        sections = [len(config.rope.frequencies[axis::3]) for axis in range(3)]
        return super().write_settings(model) | {
            "rope.dimension_sections": [*sections, 0],
            "attention.recurrent_layers": recurrent_layers(model, LINEAR),
            "full_attention_interval": settings.integer("full_attention_interval", 4),
            "ssm.conv_kernel": sizes.conv_width,
            "ssm.state_size": sizes.key_dim,
            "ssm.group_count": sizes.key_heads,
            "ssm.time_step_rank": sizes.value_heads,
            "ssm.inner_size": sizes.value_heads * sizes.value_dim,
        }

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        sizes = model.config.delta_net
        gains = Changed(_OFFSET_NORMS, lambda gain: widened(gain) - 1, lambda w: widened(w) + 1)
        is_as_stored = sizes.tiled or sizes.key_heads == sizes.value_heads
        order = [] if is_as_stored else [sizes.other_order("linear_attn")]
        return [taps_in_gguf(), decay_in_gguf(), gains, *order]

    def other_spellings(self, model: LanguageModel) -> Sequence[Rule]:
        """A file may have layers that guess ahead, and join the matrices that share an input."""
        config, sizes = model.config, model.config.delta_net
        first, ahead = config.num_hidden_layers, model.settings.get("mtp_num_hidden_layers", 0)
        gates = sizes.value_heads * sizes.value_dim
        heads = 2 * config.num_attention_heads, *[config.num_key_value_heads] * 2
        attending = [f"blk.{i}.attn" for i, kind in enumerate(config.layer_types) if kind == FULL]
        return [
            Dropped(*(f"blk.{layer}" for layer in range(first, first + ahead))),
            Joined("attn_qkv_gate", ("attn_qkv", "attn_gate"), (sizes.channels, gates)),
            Joined("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
            *(Joined(f"{at}_qkv", [f"{at}_{part}" for part in "qkv"], heads) for at in attending),
        ]


class _GainsOfMlx:
    """mlx-lm adds the norms' 1 as it turns the taps of the convolutions, which alone shows it."""

    def read(self, tensors: Tensors) -> Tensors:
        held = list(tensors)
        if not any(n.endswith("conv1d.weight") and are_taps_of_mlx(t.shape) for n, t in held):
            return held
        return Changed(_OFFSET_NORMS, lambda gain: gain - 1, lambda w: w + 1).read(held)

    def write(self, tensors: Tensors) -> Tensors:
        return tensors


class Qwen35(Decoder):
    """A language model of Qwen 3.5's architecture."""

    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text",)
    wrappers = (Wrapper("qwen3_5", "qwen3_5_text"),)
    architecture = "Qwen3_5ForCausalLM"
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 248_320,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    # These concern the layers that guess ahead, which are not read.
    harmless_settings = names("mtp mtp_*")
    neutral_settings: ClassVar[Mapping[str, object]] = {"attn_output_gate": True}
    stated_settings: ClassVar[tuple[str, ...]] = ("layer_types", "tie_word_embeddings")
    float32_weights = (".A_log",)
    gguf: ClassVar[GGUFSpelling | None] = Qwen35InGGUF()

    config: Qwen35Config

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        if read_activation(settings, "output_gate_type") is not nn.silu:
            raise settings.error("output_gate_type", "Qwen 3.5 has only silu")
        config = cls.read_config(settings)
        blocks = [Block(config, kind, cls.feed_forward(config)) for kind in config.layer_types]
        return cls(config, blocks, OffsetNorm(config.hidden_size, config.rms_norm_eps, wide=True))

    @staticmethod
    def read_config(settings: Settings) -> Qwen35Config:
        """The sizes and options in `settings`."""
        return Qwen35Config.from_settings(settings)

    @staticmethod
    def feed_forward(config: Any) -> nn.Module:
        """The second half of a block."""
        sizes = config.hidden_size, config.intermediate_size
        return FeedForward(*sizes, activation=config.activation)

    def spelling(self) -> Sequence[Rule]:
        sizes = self.config.delta_net
        return [sizes.other_order("linear_attn")] if sizes.tiled else []

    def other_spellings(self) -> Sequence[Rule]:
        return [_GainsOfMlx(), taps_in_mlx()]

    def stored_settings(self) -> dict[str, Any]:
        """Without what is not written: tiled heads, and the layers that guess ahead."""
        lost = ("linear_value_heads_tiled", "mtp")
        return {k: v for k, v in super().stored_settings().items() if not k.startswith(lost)}

    def quantized_settings(self) -> dict[str, Any]:
        """mlx-lm knows only the wrapper's type. It gets that if it would run the model rightly."""
        config, stored = self.config, self.stored_settings()
        kinds = list(config.layer_types)
        interval = [*kinds, FULL].index(FULL) + 1
        if kinds != _periodic(interval, len(kinds)) or config.activation is not nn.silu:
            return stored
        rope = {name: stored.pop(name) for name in ("rope_theta", "partial_rotary_factor")}
        return stored | {
            "model_type": self.wrappers[0].model_type,
            "full_attention_interval": interval,
            "rope_parameters": stored.pop("rope_scaling", {"rope_type": "default"}) | rope,
        }
