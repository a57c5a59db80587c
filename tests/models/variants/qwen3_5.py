"""Qwen 3.5."""

from models.variants import FULL, SIZES, SLIDING, YARN

LINEAR = "linear_attention"
HYBRID = SIZES | {
    "head_dim": 32,
    "layer_types": [LINEAR, FULL],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
PUBLISHED = HYBRID | {
    "attention_bias": False,
    "attn_output_gate": True,
    "full_attention_interval": 2,
    "hidden_act": "silu",
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 512,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "output_gate_type": "swish",
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 0.25,
        "rope_theta": 900,
        "rope_type": "default",
    },
}
QWEN = HYBRID | {"model_type": "qwen3_5_text"}

VARIANTS = {
    "qwen3_5": PUBLISHED | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3_5, defaults and a key head each": QWEN
    | {"num_hidden_layers": 4, "layer_types": None, "linear_num_value_heads": 2},
    "qwen3_5, attention first, with YaRN": QWEN
    | {
        "layer_types": [FULL, LINEAR],
        "linear_conv_kernel_dim": 2,
        "max_position_embeddings": 512,
        "rope_parameters": YARN | {"rope_theta": 50.0, "partial_rotary_factor": 0.5},
    },
    "qwen3_5, odd sizes, biases and gelu": QWEN
    | {
        "attention_bias": True,
        "full_attention_interval": 2,
        "hidden_act": "gelu",
        "layer_types": None,
        "linear_conv_kernel_dim": 1,
        "linear_key_head_dim": 7,
        "linear_num_key_heads": 3,
        "linear_value_head_dim": 10,
        "num_hidden_layers": 3,
        "partial_rotary_factor": 1.0,
        "rms_norm_eps": 0.01,
    },
    "qwen3_5, delta nets alone": QWEN | {"layer_types": None},
}
REFUSED = [
    (QWEN, "attn_output_gate", False),
    (QWEN, "output_gate_type", "sigmoid"),
    (QWEN, "layer_types", [LINEAR, SLIDING]),
    (QWEN, "linear_num_value_heads", 3),
    (QWEN, "mlp_only_layers", [0]),
    (QWEN, "num_experts", 4),
]
NOT_IN_GGUF = {
    "qwen3_5, odd sizes, biases and gelu": "hidden_act",
    "qwen3_5, delta nets alone": "needs layers of both kinds",
}
NOT_IN_MLX_LM = {"qwen3_5": "It knows only the multimodal model_type. See test_hybrids.py."}
REPRESENTATIVES = ["qwen3_5"]
