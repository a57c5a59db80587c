"""How GGUF spells Gemma 4."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from lazulite.formats import Settings, Tensor
from lazulite.formats.gguf.keys import ROPE_FACTORS
from lazulite.models.base import LanguageModel
from lazulite.models.gemma import GemmaInGGUF
from lazulite.models.gemma4_config import Gemma4Config, Heads, rope_settings
from lazulite.models.layers.rope import Rope
from lazulite.models.layers.sizes import FULL, SLIDING
from lazulite.models.spelling import Dropped, Rule, Tensors
from lazulite.models.spelling.experts import other_gguf_experts
from lazulite.models.spelling.gguf_rope import read_proportional, slowdowns
from lazulite.models.spelling.gguf_windows import (
    PATTERN_KEY,
    read_kinds,
    require_sliding_layers,
)

_KV_HEADS = "attention.head_count_kv"
_EXPERT_KEYS = {
    "num_experts": "expert_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}


class Gemma4InGGUF(GemmaInGGUF):
    """The usual keys describe the layers that see everything, and those with `_swa` the others."""

    architectures: ClassVar = {"gemma4": "gemma4_text"}
    period = 0
    names: ClassVar = {
        **GemmaInGGUF.names,
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
    } | {
        f"model.layers.{{}}.{own}": f"blk.{{}}.{theirs}"
        for own, theirs in [
            ("layer_scalar", "layer_output_scale.weight"),
            ("per_layer_input_gate", "inp_gate"),
            ("per_layer_projection", "proj"),
            ("post_per_layer_input_norm", "post_norm"),
            ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
            ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
            ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
            ("router.proj", "ffn_gate_inp"),
            ("router.scale", "ffn_gate_inp.scale"),
            ("router.per_expert_scale", "ffn_down_exps.scale"),
            *((f"experts.switch_glu.{m}_proj", f"ffn_{m}_exps") for m in ("gate", "up", "down")),
        ]
    }
    float32 = ("router.proj.weight",)
    # llama.cpp adds the second one's update after each expert's scale, and not before it.
    without_lora = ("per_layer_model_proj", "ffn_down_exps")
    # Converters write them for a model that has no experts too.
    harmless_keys = tuple(_EXPERT_KEYS.values())

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        kinds = read_kinds(keys, self.period)
        if kinds[-1] != FULL:
            raise keys.error(PATTERN_KEY, "the last layer must see the whole context")
        shared = "attention.shared_kv_layers"
        sharing = keys.integer(shared, most=len(kinds)) if keys.get(shared) else 0
        widths, kv_heads = _by_layer(keys, "feed_forward_length"), _by_layer(keys, _KV_HEADS)
        first = replace(
            keys, values={**keys.values, "feed_forward_length": widths[0], _KV_HEADS: kv_heads[0]}
        )
        config = super().read_settings(
            first, {n: t for n, t in tensors.items() if n != ROPE_FACTORS}
        )
        if "rope_scaling" in config:
            raise keys.error("rope.scaling.factor", "Gemma 4's RoPE cannot be scaled so")

        dims = {FULL: config["head_dim"], SLIDING: keys.integer("attention.key_length_swa")}
        for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
            if keys.integer(key, dims[SLIDING]) != dims[SLIDING]:
                raise keys.error(key, f"only the head size, {dims[SLIDING]}, is supported")
        heads = (Heads(dims[kind], count) for kind, count in zip(kinds, kv_heads, strict=True))
        local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 1e4)}
        turning = read_proportional(keys, tensors.get(ROPE_FACTORS), dims[FULL] // 2)
        inputs = "embedding_length_per_layer_input"
        config |= {
            "per_layer_config": {str(layer): own._asdict() for layer, own in enumerate(heads)},
            "rope_parameters": {
                FULL: turning | {"rope_theta": config.pop("rope_theta")},
                SLIDING: local,
            },
            "num_kv_shared_layers": sharing,
            "use_double_wide_mlp": widths[-1] != widths[0],
            "attention_k_eq_v": f"blk.{kinds.index(FULL)}.attn_v.weight" not in tensors,
            "hidden_size_per_layer_input": keys.integer(inputs) if keys.get(inputs) else 0,
            "vocab_size_per_layer_input": config["vocab_size"],
        }
        if "blk.0.ffn_gate_inp.weight" not in tensors:
            return config
        experts = {name: keys.integer(key) for name, key in _EXPERT_KEYS.items()}
        return config | experts | {"enable_moe_block": True}

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        config, kinds = model.config, model.config.layer_types
        require_sliding_layers(model)
        _require_llama_cpp_s_layout(config, model.settings)
        keys = super().write_settings(model) | {
            "feed_forward_length": [config.width_of(layer) for layer in range(len(kinds))],
            _KV_HEADS: [config.heads[kind].num_key_value_heads for kind in kinds],
            "attention.shared_kv_layers": len(config.sources),
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
            "rope.freq_base_swa": Rope.parameters(rope_settings(model.settings)[SLIDING])[2],
        }
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {key: config.heads[FULL].head_dim, f"{key}_swa": config.head_dim}
        if config.num_experts:
            keys |= {key: getattr(config, name) for name, key in _EXPERT_KEYS.items()}
        return keys

    def architecture(self, model: LanguageModel) -> str:
        return "gemma4"

    def rope_settings(self, model: LanguageModel) -> Settings:
        """With all pairs turning. A tensor of factors says which do not."""
        theta = Rope.parameters(rope_settings(model.settings)[FULL])[2]
        return Settings(model.settings.origin, {"rope_theta": theta})

    def write_tensors(self, model: LanguageModel, tensors: Tensors) -> Tensors:
        head_dim = model.config.ropes[FULL].dims
        yield ROPE_FACTORS, slowdowns(rope_settings(model.settings)[FULL], head_dim)
        yield from super().write_tensors(model, tensors)

    def other_spellings(self, model: LanguageModel) -> Sequence[Rule]:
        unused = ("attn_k", "attn_v", "attn_k_norm")
        return [
            Dropped(*(f"blk.{layer}.{name}" for layer in model.config.sources for name in unused)),
            *other_gguf_experts(),
        ]


def _by_layer(keys: Settings, key: str) -> list[int]:
    """The sizes under a key that has one for all layers, or one for each."""
    layers = keys.integer("block_count")
    if not isinstance(sizes := keys.get(key), list):
        return [keys.integer(key)] * layers
    if len(sizes) != layers or any(type(size) is not int for size in sizes):
        raise keys.error(key, f"it must have a whole number for each of the {layers} layers")
    return sizes


def _require_llama_cpp_s_layout(config: Gemma4Config, settings: Settings) -> None:
    first = config.num_hidden_layers - len(config.sources)
    assumed = {SLIDING: first - 2, FULL: first - 1}
    if first < 2 or any(assumed[config.layer_types[n]] != at for n, at in config.sources.items()):
        raise settings.error(
            "num_kv_shared_layers",
            "in llama.cpp the layers that make keys must end with a sliding and a full one",
        )
    if config.vocab_size_per_layer_input not in (0, config.vocab_size):
        raise settings.error("vocab_size_per_layer_input", "llama.cpp takes it to be vocab_size")
    scalings = {kind: Rope.parameters(own)[1] for kind, own in rope_settings(settings).items()}
    if scalings[SLIDING] != "default" or scalings[FULL] not in (
        "default",
        "linear",
        "proportional",
    ):
        raise settings.error("rope_parameters", "llama.cpp's Gemma 4 cannot scale RoPE so")
