"""LFM3."""

from models.variants import FULL, SIZES, SLIDING, YARN

LFM3 = SIZES | {
    "model_type": "lfm3",
    "head_dim": 32,
    "layer_types": ["conv", FULL, SLIDING],
    "num_hidden_layers": 3,
    "pad_token_id": 0,
    "sliding_window": 5,
}
HALF = {"rope_type": "proportional", "rope_theta": 90.0, "partial_rotary_factor": 0.5}
PLAIN = {"rope_type": "default", "rope_theta": 30.0}

VARIANTS = {
    "lfm3": LFM3
    | {
        "conv_L_cache": 7,
        "conv_bias": False,
        "max_position_embeddings": 512,
        "norm_eps": 1e-3,
        "rope_parameters": {FULL: HALF, SLIDING: PLAIN},
        "tie_word_embeddings": True,
        "use_sandwich_norm": True,
    },
    "lfm3, defaults": LFM3 | {"layer_types": None, "num_hidden_layers": 5},
    "lfm3, untied, whole heads and no sandwich": LFM3
    | {
        "conv_L_cache": 2,
        "head_dim": 16,
        "layer_types": [SLIDING, "conv", FULL],
        "rope_parameters": {FULL: PLAIN | {"rope_theta": 900.0}, SLIDING: PLAIN},
        "sliding_window": 11,
        "tie_word_embeddings": False,
        "use_sandwich_norm": False,
    },
    "lfm3, biases, no gates and scaled": LFM3
    | {
        "attention_bias": True,
        "conv_L_cache": 1,
        "conv_bias": True,
        "max_position_embeddings": 512,
        "rms_norm_eps": 0.01,
        "rope_parameters": {FULL: YARN, SLIDING: HALF | {"factor": 2.0}},
        "use_attention_gate": False,
    },
}
REFUSED = [
    (LFM3, "layer_types", ["conv", FULL, "linear_attention"]),
    (LFM3, "auto_map", {"AutoModelForCausalLM": "modeling_other.Model"}),
    (LFM3, "block_auto_adjust_ff_dim", True),
    (LFM3, "sliding_window", 0),
]
NOT_IN_GGUF = {"lfm3, biases, no gates and scaled": "attention_bias"}
NOT_IN_MLX_LM = {"lfm3": "It lacks the family."}
