"""LFM2."""

from models.variants import FULL, SIZES, SLIDING, YARN

LFM2 = SIZES | {"model_type": "lfm2", "layer_types": ["conv", FULL], "block_multiple_of": 32}

VARIANTS = {
    "lfm2": SIZES
    | {
        "model_type": "lfm2",
        "architectures": ["Lfm2ForCausalLM"],
        "block_auto_adjust_ff_dim": True,
        "block_dim": 64,
        "block_ff_dim": 130,
        "block_ffn_dim_multiplier": 1.3,
        "block_mlp_init_scale": 1.0,
        "block_multiple_of": 32,
        "block_norm_eps": 1e-3,
        "block_use_swiglu": True,
        "block_use_xavier_init": True,
        "conv_L_cache": 3,
        "conv_bias": False,
        "conv_dim": 64,
        "conv_dim_out": 64,
        "full_attn_idxs": [1],
        "norm_eps": 1e-3,
        "num_heads": 4,
        "num_hidden_layers": 3,
        "rope_theta": 900.0,
        "use_pos_enc": True,
    },
    "lfm2, defaults": SIZES | {"model_type": "lfm2", "theta": 1e6},
    "lfm2, untied and as wide as stated": LFM2
    | {"tie_embedding": False, "block_auto_adjust_ff_dim": False, "conv_L_cache": 4},
    "lfm2, biases and YaRN": LFM2
    | {"conv_bias": True, "max_position_embeddings": 512, "rope_parameters": YARN},
    "lfm2, one tap and a stated multiplier": LFM2
    | {"conv_L_cache": 1, "block_ffn_dim_multiplier": 0.7, "block_multiple_of": 10},
}
REFUSED = [
    (LFM2, "block_use_swiglu", False),
    (LFM2, "use_pos_enc", False),
    (LFM2, "layer_types", ["conv", SLIDING]),
    (LFM2, "full_attn_idxs", "1"),
    (LFM2, "num_experts", 4),
    (LFM2 | {"rope_theta": 10.0}, "theta", 20.0),
]
NOT_IN_GGUF = {
    "lfm2, defaults": "needs layers of both kinds",
    "lfm2, biases and YaRN": "conv_bias",
    "lfm2, one tap and a stated multiplier": "conv_L_cache",
}
