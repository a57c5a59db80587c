"""Gemma 3."""

from models.variants import FULL, SIZES, SLIDING, YARN

GEMMA = SIZES | {
    "model_type": "gemma3_text",
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 5,
    "sliding_window_pattern": 2,
}

VARIANTS = {
    "gemma": GEMMA
    | {
        "architectures": ["Gemma3ForCausalLM"],
        "attn_logit_softcapping": None,
        "cache_implementation": "hybrid",
        "final_logit_softcapping": None,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-3,
        "rope_local_base_freq": 30.0,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "rope_theta": 900.0,
        "use_bidirectional_attention": False,
    },
    "gemma, defaults": SIZES
    | {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 7},
    "gemma, listed layers, capped and untied": GEMMA
    | {
        "num_hidden_layers": 3,
        "layer_types": [FULL, SLIDING, SLIDING],
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
        "tie_word_embeddings": False,
    },
    "gemma, no windows": GEMMA
    | {"sliding_window_pattern": 1, "rope_scaling": YARN, "max_position_embeddings": 512},
    "gemma, own scale": GEMMA
    | {"query_pre_attn_scalar": 11, "attention_bias": True, "hidden_activation": "gelu"},
    "gemma, both scaled": GEMMA
    | {
        "max_position_embeddings": 512,
        "rope_parameters": {
            FULL: YARN | {"rope_theta": 900.0, "truncate": False},
            SLIDING: {"rope_type": "linear", "factor": 2.0, "rope_theta": 30.0},
        },
    },
}
REFUSED = [
    (GEMMA, "use_bidirectional_attention", True),
    (GEMMA, "hidden_activation", "prelu"),
    (GEMMA, "layer_types", [FULL]),
    (GEMMA, "layer_types", [SLIDING, "conv"]),
    (GEMMA, "sliding_window", 0),
    (GEMMA, "partial_rotary_factor", 0.5),
    (GEMMA, "num_key_value_heads", 3),
]
NOT_IN_GGUF = {
    "gemma, own scale": "query_pre_attn_scalar to 11, but llama.cpp would take it to be 32",
    "gemma, both scaled": "cannot scale RoPE",
}
NOT_CONVERTED = dict.fromkeys(
    ["gemma", "gemma, listed layers, capped and untied"],
    "It assumes the published models' pattern of sliding layers",
)
