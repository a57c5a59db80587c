"""Granite 4. Most layers have Mamba-2, and the others attention, usually without positions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings, Tensor
from lazulite.models.base import LanguageModel
from lazulite.models.decoder import Block
from lazulite.models.granite import GraniteDecoder, GraniteInGGUF
from lazulite.models.granite_moe import (
    EXPERTS_IN_MEMORY,
    MIXTURE,
    PUBLISHED_EXPERTS,
    GraniteMoeConfig,
    joined_inputs,
)
from lazulite.models.layers.feed_forward import FeedForward, gated
from lazulite.models.layers.mamba import Mamba2, MambaSizes
from lazulite.models.layers.sizes import FULL, layer_types
from lazulite.models.spelling import Changed, Joined, Rule, Tensors
from lazulite.models.spelling.experts import EXPERT_KEYS, expert_counts, gguf_expert_names
from lazulite.models.spelling.gguf import refuse_biases
from lazulite.models.spelling.recurrences import (
    decay_in_gguf,
    kv_heads_by_layer,
    refuse_one_tap,
    taps_in_gguf,
    taps_in_mlx,
)

_MAMBA, _ATTENTION = "mamba", "attention"
# The published names are also those that every program reads.
_KINDS = {_MAMBA: _MAMBA, _ATTENTION: _ATTENTION, "linear_attention": _MAMBA, FULL: _ATTENTION}
_KV_HEADS = "attention.head_count_kv"
# No step is this long. JSON has no infinity that every program reads.
_NO_LIMIT = 1e30


@dataclass(frozen=True)
class GraniteHybridConfig(GraniteMoeConfig):
    """There may be no expert but the shared one."""

    layer_types: tuple[str, ...]
    position_embedding_type: str
    shared_intermediate_size: int
    mamba: MambaSizes
    mamba_conv_bias: bool
    mamba_proj_bias: bool
    time_step_limit: tuple[float, float]

    @classmethod
    def from_settings(cls, config: Settings, **own: Any) -> Self:
        usual = [_MAMBA] * config.integer("num_hidden_layers", most=1024)
        if "layers_block_type" in config:
            config = config.with_defaults({"layer_types": config.get("layers_block_type")})
        positions = config.text("position_embedding_type", "nope")
        if positions not in ("rope", "nope"):
            raise config.error("position_embedding_type", "only rope and nope are supported")
        if config.get("num_local_experts") == 0:
            counts = dict.fromkeys(EXPERT_KEYS, 0)
        else:
            counts = expert_counts(config, experts=8, per_token=2)
        return super().from_settings(
            config,
            layer_types=tuple(_KINDS[kind] for kind in layer_types(config, usual, *_KINDS)),
            position_embedding_type=positions,
            **counts,
            shared_intermediate_size=config.integer("shared_intermediate_size", 1024, most=2**20),
            mamba=_mamba_sizes(config),
            mamba_conv_bias=config.flag("mamba_conv_bias", True),
            mamba_proj_bias=config.flag("mamba_proj_bias", False),
            time_step_limit=_step_limits(config),
        )


def _mamba_sizes(config: Settings) -> MambaSizes:
    inner = config.integer("mamba_expand", 2, most=64) * config.integer("hidden_size")
    heads = config.integer("mamba_n_heads", 128, most=2**16)
    if inner % heads:
        raise config.error("mamba_n_heads", f"it must divide Mamba's {inner} features")
    if config.get("mamba_d_head", "auto") not in ("auto", inner // heads):
        raise config.error("mamba_d_head", f"{heads} heads must add up to {inner} features")
    if heads % (groups := config.integer("mamba_n_groups", 1)):
        raise config.error("mamba_n_groups", f"it must divide the {heads} heads")
    state_dim = config.integer("mamba_d_state", 256, most=2**12)
    width = config.integer("mamba_d_conv", 4, most=256)
    return MambaSizes(heads, inner // heads, state_dim, groups, width)


def _step_limits(config: Settings) -> tuple[float, float]:
    match config.get("time_step_limit", [0, math.inf]):
        case [int() | float() as least, {"__float__": "Infinity"}] if 0 <= least <= _NO_LIMIT:
            return float(least), _NO_LIMIT
        case [int() | float() as least, int() | float() as most] if 0 <= least <= most:
            return float(min(least, _NO_LIMIT)), float(min(most, _NO_LIMIT))
    raise config.error("time_step_limit", "it must be two numbers from 0, the lesser first")


class SharedExpert(nn.Module):
    """The gated network, with one matrix for its gate and its input."""

    def __init__(self, config: GraniteHybridConfig) -> None:
        super().__init__()
        dims, width = config.hidden_size, config.shared_intermediate_size
        self.activation = config.activation
        self.input_linear = nn.Linear(dims, 2 * width, bias=False)
        self.output_linear = nn.Linear(width, dims, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        gate, up = mx.split(self.input_linear(x), 2, axis=-1)
        return self.output_linear(gated(self.activation, gate, up, training=self.training))


class BlockWithExperts(Block):
    """Every token takes the shared expert too."""

    def __init__(self, config: GraniteHybridConfig, name: str, mixer: nn.Module) -> None:
        dims, eps, scale = config.hidden_size, config.rms_norm_eps, config.residual_multiplier
        super().__init__(dims, eps, mixer, config.mixture(), scale, (name, MIXTURE))
        self.shared_mlp = SharedExpert(config)

    def feed_forward(self, x: mx.array) -> mx.array:
        return super().feed_forward(x) + self.shared_mlp(x)


def _block(config: GraniteHybridConfig, kind: str) -> Block:
    """Mamba or attention, and then the experts, in the matrices that mlx-lm has for them."""
    dims, eps = config.hidden_size, config.rms_norm_eps
    mixer: nn.Module
    if kind == _MAMBA:
        mixer = Mamba2(
            dims,
            config.mamba,
            eps,
            activation=config.activation,
            bias=config.mamba_proj_bias,
            conv_bias=config.mamba_conv_bias,
            step_limits=config.time_step_limit,
        )
    else:
        rope = config.rope if config.position_embedding_type == "rope" else None
        mixer = config.attention(rope, scale=config.attention_multiplier)
    name = "mamba" if kind == _MAMBA else "self_attn"
    if config.num_local_experts:
        return BlockWithExperts(config, name, mixer)
    mlp = FeedForward(dims, config.shared_intermediate_size, activation=config.activation)
    return Block(dims, eps, mixer, mlp, config.residual_multiplier, (name, "mlp"))


class _SharedHalves:
    """GGUF has a matrix each for the gate and the input of the shared expert."""

    def read(self, tensors: Tensors) -> Tensors:
        held = dict(tensors)
        for gate in [name for name in held if name.endswith("shared_mlp.gate.weight")]:
            up = gate.replace(".gate.", ".up.")
            # Halves that do not fit are refused, by name, when the tensors are checked.
            if up in held and held[up].shape == held[gate].shape:
                whole = _stacked_rows(held.pop(gate), held.pop(up))
                held[gate.replace(".gate.", ".input_linear.")] = whole
        return held.items()

    def write(self, tensors: Tensors) -> Tensors:
        return Joined("shared_mlp.input_linear", ("shared_mlp.gate", "shared_mlp.up")).read(tensors)


def _stacked_rows(top: Tensor, bottom: Tensor) -> Tensor:
    if isinstance(top, mx.array) or isinstance(bottom, mx.array) or top.layout != bottom.layout:
        return mx.concatenate([t if isinstance(t, mx.array) else t.dense() for t in (top, bottom)])
    return top.with_parts(map(mx.concatenate, zip(top.parts, bottom.parts, strict=True)))


class GraniteHybridInGGUF(GraniteInGGUF):
    """A block with no heads of keys has Mamba. `rope.scaling.finetuned` switches RoPE on."""

    architectures: ClassVar = {"granitehybrid": "granitemoehybrid"}
    names: ClassVar = {**GraniteInGGUF.names, **gguf_expert_names(MIXTURE)} | {
        f"model.layers.{{}}.{own}": f"blk.{{}}.{theirs}"
        for own, theirs in [
            ("mamba.in_proj", "ssm_in"),
            ("mamba.conv1d", "ssm_conv1d"),
            ("mamba.dt_bias", "ssm_dt.bias"),
            ("mamba.A_log", "ssm_a"),
            ("mamba.D", "ssm_d"),
            ("mamba.norm", "ssm_norm"),
            ("mamba.out_proj", "ssm_out"),
            ("shared_mlp.gate", "ffn_gate_shexp"),
            ("shared_mlp.up", "ffn_up_shexp"),
            ("shared_mlp.output_linear", "ffn_down_shexp"),
        ]
    }
    float32 = ("moe.gate.weight", "conv1d.weight", "mamba.norm.weight", ".A_log", ".D")

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        has_rope = keys.flag("rope.scaling.finetuned", True)
        heads = _kv_heads_by_block(keys, tensors)
        usual = {"rope.scaling.finetuned": True, _KV_HEADS: heads if any(heads) else None}
        config = super().read_settings(replace(keys, values={**keys.values, **usual}), tensors)
        expansion, rest = divmod(keys.integer("ssm.inner_size"), config["hidden_size"])
        if rest:
            raise keys.error("ssm.inner_size", "it must be a multiple of embedding_length")
        shared = keys.integer("expert_shared_feed_forward_length", config["intermediate_size"])
        return config | {
            "layer_types": [_ATTENTION if count else _MAMBA for count in heads],
            "position_embedding_type": "rope" if has_rope else "nope",
            "num_local_experts": keys.get("expert_count", 0),
            "num_experts_per_tok": keys.get("expert_used_count", 0),
            "shared_intermediate_size": shared,
            "attention_bias": any(name.endswith("attn_output.bias") for name in tensors),
            "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in tensors),
            "mamba_expand": expansion,
            "mamba_n_heads": keys.integer("ssm.time_step_rank"),
            "mamba_n_groups": keys.integer("ssm.group_count"),
            "mamba_d_state": keys.integer("ssm.state_size"),
            "mamba_d_conv": keys.integer("ssm.conv_kernel"),
        }

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config, settings, mamba = model.config, model.settings, model.config.mamba
        if _MAMBA not in config.layer_types:
            return self._settings_without_mamba(model)
        refuse_biases(model, "mamba_proj_bias")
        if not config.mamba_conv_bias:
            raise settings.error("mamba_conv_bias", "llama.cpp needs those biases")
        if config.time_step_limit != (0, _NO_LIMIT):
            raise settings.error("time_step_limit", "llama.cpp does not limit the steps")
        if mamba.inner_dims != 2 * config.hidden_size:
            raise settings.error("mamba_expand", "llama.cpp needs 2")
        refuse_one_tap(model, "mamba_d_conv")
        shared = config.shared_intermediate_size
        return super().write_settings(model) | {
            _KV_HEADS: kv_heads_by_layer(model, _MAMBA),
            "rope.scaling.finetuned": config.position_embedding_type == "rope",
            "feed_forward_length": config.intermediate_size if config.num_local_experts else shared,
            "expert_count": config.num_local_experts,
            "expert_used_count": config.num_experts_per_tok,
            "expert_shared_feed_forward_length": shared,
            "ssm.inner_size": mamba.inner_dims,
            "ssm.time_step_rank": mamba.heads,
            "ssm.group_count": mamba.groups,
            "ssm.state_size": mamba.state_dim,
            "ssm.conv_kernel": mamba.conv_width,
        }

    def architecture(self, model: LanguageModel) -> str:
        """llama.cpp's hybrids need a recurrent layer. Without one, this is the dense Granite."""
        return super().architecture(model) if _MAMBA in model.config.layer_types else "granite"

    def _settings_without_mamba(self, model: LanguageModel) -> dict[str, Any]:
        config = model.config
        if config.num_local_experts or config.position_embedding_type != "rope":
            reason = "without Mamba, GGUF holds only a model with RoPE and no experts"
            raise model.settings.error("layer_types", reason)
        width = {"feed_forward_length": config.shared_intermediate_size}
        return super().write_settings(model) | width

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        groups = model.config.mamba.groups
        return [
            Changed((".A_log", ".D"), mx.flatten, lambda by_head: by_head[:, None]),
            Changed("mamba.norm.weight", mx.flatten, lambda gains: gains.reshape(groups, -1)),
            taps_in_gguf(),
            decay_in_gguf(),
            _SharedHalves(),
            *super().rules(model),
        ]


def _kv_heads_by_block(keys: Settings, tensors: Mapping[str, Tensor]) -> list[int]:
    """With transformers 5, llama.cpp's converter takes every block for Mamba's in this key."""
    if not isinstance(heads := keys.get(_KV_HEADS), list):
        raise keys.error(_KV_HEADS, "it must list every block")
    if any(heads):
        return heads
    head_dim = keys.integer("embedding_length") // keys.integer("attention.head_count") or 1
    matrices = [tensors.get(f"blk.{block}.attn_k.weight") for block in range(len(heads))]
    heads = [0 if matrix is None else matrix.shape[0] // head_dim for matrix in matrices]
    if all(heads):
        raise keys.error(_KV_HEADS, "all have attention, whose RoPE is lost. Use the folder")
    return heads


class GraniteHybrid(GraniteDecoder):
    """A language model of Granite 4's architecture."""

    model_types = ("granitemoehybrid",)
    architecture = "GraniteMoeHybridForCausalLM"
    harmless_settings = ("mamba_chunk_size", "init_method", "num_experts_per_tok")
    neutral_settings: ClassVar = {"normalization_function": "rmsnorm"}
    stated_settings = (
        *("layer_types", "position_embedding_type", "shared_intermediate_size", *EXPERT_KEYS),
        *("mamba_conv_bias", "mamba_proj_bias", "time_step_limit"),
    )
    float32_weights = (".A_log",)
    gguf = GraniteHybridInGGUF()

    config: GraniteHybridConfig

    def __init__(self, settings: Settings) -> None:
        config = GraniteHybridConfig.from_settings(settings)
        config.require_no_biases(settings, "mlp_bias")
        super().__init__(config, (_block(config, kind) for kind in config.layer_types))

    def spelling(self) -> Sequence[Rule]:
        has_experts = self.config.num_local_experts > 0
        return PUBLISHED_EXPERTS if has_experts else joined_inputs("shared_mlp", "mlp")

    def other_spellings(self) -> Sequence[Rule]:
        return [taps_in_mlx(), *EXPERTS_IN_MEMORY]

    def stored_settings(self) -> dict[str, Any]:
        mamba = self.config.mamba
        return super().stored_settings() | {
            "mamba_n_heads": mamba.heads,
            "mamba_d_head": mamba.head_dim,
            "mamba_d_state": mamba.state_dim,
            "mamba_n_groups": mamba.groups,
            "mamba_d_conv": mamba.conv_width,
        }
