"""Granite 4."""

from models.variants import FULL, SIZES, SLIDING, YARN

GRANITE = SIZES | {
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention"],
    "mamba_d_state": 16,
    "mamba_n_heads": 4,
    "shared_intermediate_size": 96,
}
PUBLISHED = GRANITE | {
    "attention_bias": False,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3,
    "hidden_act": "silu",
    "init_method": "mup",
    "logits_scaling": 6,
    "mamba_chunk_size": 16,
    "mamba_conv_bias": True,
    "mamba_d_conv": 4,
    "mamba_d_head": 32,
    "mamba_expand": 2,
    "mamba_n_groups": 1,
    "mamba_proj_bias": False,
    "max_position_embeddings": 512,
    "normalization_function": "rmsnorm",
    "output_router_logits": False,
    "position_embedding_type": "nope",
    "residual_multiplier": 0.7,
    "rms_norm_eps": 1e-3,
    "rope_scaling": None,
    "rope_theta": 10000,
    "router_aux_loss_coef": 0.0,
    "tie_word_embeddings": True,
}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}

VARIANTS = {
    "granite_hybrid": PUBLISHED
    | {"intermediate_size": 32, "num_local_experts": 5, "num_experts_per_tok": 2},
    "granite_hybrid, dense": PUBLISHED | DENSE,
    "granite_hybrid, attention alone": PUBLISHED
    | DENSE
    | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "rope_theta": 90},
    "granite_hybrid, defaults": GRANITE | {"layer_types": None, "mamba_chunk_size": 16},
    "granite_hybrid, groups, RoPE and biases": GRANITE
    | {
        "attention_bias": True,
        "attention_multiplier": 0.3,
        "layer_types": [FULL, "linear_attention"],
        "mamba_chunk_size": 7,
        "mamba_d_conv": 2,
        "mamba_d_head": "auto",
        "mamba_n_groups": 2,
        "mamba_n_heads": 8,
        "num_experts_per_tok": 1,
        "position_embedding_type": "rope",
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 30.0},
    },
    "granite_hybrid, limited steps, odd sizes and gelu": GRANITE
    | {
        "attention_multiplier": 0.3,
        "hidden_act": "gelu",
        "mamba_chunk_size": 16,
        "mamba_conv_bias": False,
        "mamba_d_conv": 1,
        "mamba_d_state": 5,
        "mamba_expand": 3,
        "mamba_n_groups": 3,
        "mamba_n_heads": 6,
        "mamba_proj_bias": True,
        "max_position_embeddings": 512,
        "position_embedding_type": "rope",
        "rope_parameters": YARN,
        "shared_intermediate_size": 10,
        "time_step_limit": [0.7, 1.5],
    },
}
REFUSED = [
    (GRANITE, "layer_types", ["mamba", SLIDING]),
    (GRANITE, "mamba_d_head", 16),
    (GRANITE, "mamba_n_groups", 3),
    (GRANITE, "mamba_n_heads", 5),
    (GRANITE, "mlp_bias", True),
    (GRANITE, "normalization_function", "layernorm"),
    (GRANITE, "num_local_experts", -1),
    (GRANITE, "position_embedding_type", "alibi"),
    (GRANITE, "time_step_limit", [2, 1]),
]
NOT_IN_GGUF = {
    "granite_hybrid, defaults": "needs layers of both kinds",
    "granite_hybrid, limited steps, odd sizes and gelu": "mamba_proj_bias",
}
NOT_CONVERTED = {
    "granite_hybrid, attention alone": "With transformers 5 it finds no attention, and drops RoPE.",
    "granite_hybrid, groups, RoPE and biases": "It drops RoPE from every model that has Mamba.",
}
REPRESENTATIVES = ["granite_hybrid"]
