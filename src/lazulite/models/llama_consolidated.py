"""LLaMA as Meta's own code stores it, and as the MLX tutorial converts that."""

import re
from dataclasses import replace
from typing import Any

from lazulite.formats import Checkpoint, Settings, Tensor
from lazulite.formats.settings import names
from lazulite.models.spelling import Interleaved

_EMBEDDING = "model.embed_tokens.weight"
_NAMES = {
    "tok_embeddings": "model.embed_tokens",
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "out_proj": "lm_head",
}
# Hugging Face's name for each part of a layer, then Meta's and the tutorial's.
_LAYER = (
    ("self_attn.q_proj", "attention.wq", "attention.query_proj"),
    ("self_attn.k_proj", "attention.wk", "attention.key_proj"),
    ("self_attn.v_proj", "attention.wv", "attention.value_proj"),
    ("self_attn.o_proj", "attention.wo", "attention.out_proj"),
    ("mlp.gate_proj", "feed_forward.w1", "linear1"),
    ("mlp.up_proj", "feed_forward.w3", "linear2"),
    ("mlp.down_proj", "feed_forward.w2", "linear3"),
    ("input_layernorm", "attention_norm", "norm1"),
    ("post_attention_layernorm", "ffn_norm", "norm2"),
)
_LAYER_NAMES = {other: ours for ours, *others in _LAYER for other in others}
_USUAL_HEAD_DIM = 128
# LLaMA 3.2's 1B and 3B, by width and depth, stretch RoPE further than params.json says.
_ROPE_FACTORS = {(2048, 16): 32.0, (3072, 28): 32.0}
_KNOWN = names("""
    _* *_version model_type dim hidden_dim head_dim n_layers n_heads n_kv_heads vocab_size norm_eps
    rope_theta rope_traditional use_scaled_rope rope_scaling_factor rope_high_freq_factor
    sliding_window max_seq_len max_position_embeddings tied_embeddings
    multiple_of ffn_dim_multiplier max_batch_size dropout vision_max_num_chunks
""")
_OFF = {"use_qk_norm": False, "vision_chunk_size": -1, "vision_num_cross_attention_layers": -1}


def from_consolidated(stored: Checkpoint) -> Checkpoint:
    """The settings and the tensors as transformers has them. The settings may be so already."""
    params, tensors = stored.config, stored.tensors
    renamed = {_renamed(name): tensor for name, tensor in tensors.items() if name != "rope.freqs"}
    config = params if "hidden_size" in params else _config(params, renamed)
    heads = config.integer("num_attention_heads")
    head_dim = config.integer("head_dim", config.integer("hidden_size") // heads)
    values = {name: value for name, value in config.values.items() if name != "rope_traditional"}
    # MLX's example turns this off for the models that it takes from Hugging Face.
    if params.flag("rope_traditional", True):
        layers = (name.rpartition(".")[0] for name in renamed)
        rotated = {path: head_dim for path in layers if path.endswith((".q_proj", ".k_proj"))}
        renamed = dict(Interleaved(rotated).read(renamed.items()))
    return replace(stored, config=Settings(config.origin, values), tensors=renamed)


def _renamed(name: str) -> str:
    layer, _, kind = name.rpartition(".")
    if (inner := re.fullmatch(r"(layers\.\d+)\.(.+)", layer)) and inner[2] in _LAYER_NAMES:
        return f"model.{inner[1]}.{_LAYER_NAMES[inner[2]]}.{kind}"
    return f"{_NAMES[layer]}.{kind}" if layer in _NAMES else name


def _config(params: Settings, tensors: dict[str, Tensor]) -> Settings:
    """Sizes come from the tensors, since params.json gives some only as a recipe or as -1."""

    def shape(name: str) -> tuple[int, ...]:
        if name not in tensors or len(tensors[name].shape) != 2:
            raise ValueError(f"The weights for {params.origin} lack the matrix {name}.")
        return tensors[name].shape

    params.refuse_unknown(_KNOWN, _OFF)
    vocabulary, width = shape(_EMBEDDING)
    queries, keys = (shape(f"model.layers.0.self_attn.{x}_proj.weight")[0] for x in "qk")
    if params.integer("dim", width) != width:
        raise params.error("dim", f"the embedding is {width} wide. A shard may be missing")
    if "n_heads" not in params and queries % _USUAL_HEAD_DIM:
        raise ValueError(
            f"The weights do not show how many heads the model has. Write {params.origin} with "
            'its settings, as in {"n_heads": 8}.'
        )
    heads = params.integer("n_heads", queries // _USUAL_HEAD_DIM, most=max(queries, 1))
    if queries != (expected := heads * params.integer("head_dim", width // heads)):
        raise params.error(
            "n_heads", f"wq has {queries} rows, not {expected}. A shard may be missing"
        )
    head_dim = queries // heads
    layers = params.integer("n_layers", sum(n.endswith("q_proj.weight") for n in tensors))
    context = params.integer("max_position_embeddings", _usual_context(params))
    config: dict[str, Any] = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": shape("model.layers.0.mlp.gate_proj.weight")[0],
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": params.integer("n_kv_heads", keys // head_dim),
        "head_dim": head_dim,
        "rms_norm_eps": params.number("norm_eps", 1e-5),
        "rope_theta": params.number("rope_theta", 10_000.0),
        "max_position_embeddings": params.integer("max_seq_len", context),
    }
    if params.flag("use_scaled_rope", False):
        factor = params.number("rope_scaling_factor", _ROPE_FACTORS.get((width, layers), 8.0))
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": params.number("rope_high_freq_factor", 4.0),
            "original_max_position_embeddings": 8192,
        }
    if "sliding_window" in params:
        config |= {"model_type": "mistral", "sliding_window": params.integer("sliding_window")}
    return Settings(params.origin, config)


def _usual_context(params: Settings) -> int:
    """params.json does not give the context, but its other settings tell the releases apart."""
    if params.flag("use_scaled_rope", False):
        return 131_072
    if "sliding_window" in params:
        return 32_768
    if params.number("norm_eps", 1e-5) == 1e-6:
        return 2048
    return {500_000.0: 8192, 1_000_000.0: 16_384}.get(params.number("rope_theta", 1), 4096)
