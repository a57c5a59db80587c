"""Gemma 4."""

from models.variants import FULL, SIZES, SLIDING, YARN

GEMMA4 = SIZES | {
    "model_type": "gemma4_text",
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 5,
    "layer_types": [SLIDING, FULL],
    "vocab_size_per_layer_input": 384,
    "hidden_size_per_layer_input": 32,
}
SHARING = GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_kv_shared_layers": 2,
}
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 3}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 900.0}
PLAIN = {"rope_type": "default", "rope_theta": 30.0}

VARIANTS = {
    "gemma4": SHARING
    | EXPERTS
    | {
        "architectures": ["Gemma4ForCausalLM"],
        "attention_k_eq_v": True,
        "final_logit_softcapping": 30.0,
        "hidden_activation": "gelu_pytorch_tanh",
        "moe_intermediate_size": 32,
        "num_global_key_value_heads": 1,
        # With a small one, random unscaled attention magnifies every rounding error.
        "rms_norm_eps": 0.5,
        "rope_parameters": {FULL: PROPORTIONAL, SLIDING: PLAIN},
        "use_bidirectional_attention": "vision",
        "use_double_wide_mlp": True,
    },
    "gemma4, defaults": SIZES
    | {
        "model_type": "gemma4_text",
        "num_hidden_layers": 3,
        "head_dim": 16,
        "global_head_dim": 32,
        "expert_intermediate_size": None,
        "hidden_size_per_layer_input": 0,
        "num_global_key_value_heads": 1,
        "num_experts": 4,
    },
    "gemma4, heads by layer and untied": GEMMA4
    | {
        "per_layer_config": {"1": {"head_dim": 24, "num_key_value_heads": 4}},
        "rope_parameters": {
            FULL: PROPORTIONAL | {"partial_rotary_factor": 0.6, "factor": 3.0},
            SLIDING: PLAIN,
        },
        "tie_word_embeddings": False,
    },
    "gemma4, other sources and YaRN": GEMMA4
    | {
        "num_hidden_layers": 6,
        "layer_types": [FULL, SLIDING, SLIDING, FULL, SLIDING, SLIDING],
        "num_kv_shared_layers": 3,
        "max_position_embeddings": 512,
        "rope_parameters": {FULL: PLAIN, SLIDING: YARN | {"rope_theta": 50.0}},
        "hidden_activation": "silu",
        "attention_bias": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 400,
    },
    "gemma4, unified": SIZES
    | {
        "model_type": "gemma4_unified_text",
        "attention_k_eq_v": True,
        "global_head_dim": 16,
        "head_dim": 8,
        "layer_types": [SLIDING, FULL],
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 0,
        "rope_parameters": {FULL: PROPORTIONAL, SLIDING: PLAIN},
        "sliding_window": 5,
    },
}
REFUSED = [
    (GEMMA4, "use_bidirectional_attention", "all"),
    (GEMMA4, "num_kv_shared_layers", 1),
    (SHARING, "num_kv_shared_layers", 4),
    (SHARING, "per_layer_config", {"1": {"head_dim": 4}}),
    (GEMMA4, "per_layer_config", {"2": {"head_dim": 8}}),
    (GEMMA4, "global_head_dim", 7),
    (GEMMA4 | {"attention_k_eq_v": True}, "num_global_key_value_heads", 3),
    (GEMMA4 | EXPERTS, "top_k_experts", 5),
]
NOT_IN_GGUF = {"gemma4, other sources and YaRN": "must end with a sliding and a full one"}
NOT_IN_MLX_LM = {"gemma4, unified": "It has this model_type only inside its wrapper"}
NOT_CONVERTED = {
    "gemma4, heads by layer and untied": "It leaves out the factor of RoPE",
    "gemma4, unified": "It has this model_type only inside its wrapper",
}
