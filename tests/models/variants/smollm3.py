"""SmolLM3."""

from models.variants import FULL, SIZES, SLIDING, YARN

SMOLLM3 = SIZES | {"model_type": "smollm3", "pad_token_id": 0}

VARIANTS = {
    "smollm3": SMOLLM3
    | {
        "layer_types": [FULL] * 4,
        "max_position_embeddings": 512,
        "max_window_layers": 28,
        "no_rope_layer_interval": 4,
        "no_rope_layers": [1, 1, 1, 0],
        "num_hidden_layers": 4,
        "pretraining_tp": 2,
        "rope_scaling": None,
        "rope_theta": 900.0,
        "sliding_window": None,
        "use_sliding_window": False,
    },
    "smollm3, yarn in every second layer": SMOLLM3
    | {
        "max_position_embeddings": 512,
        "no_rope_layer_interval": 2,
        "rope_scaling": YARN,
        "tie_word_embeddings": False,
    },
    "smollm3, windows without RoPE": SMOLLM3
    | {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 5, "head_dim": 8},
    "smollm3, listed windows and biases": SMOLLM3
    | {
        "attention_bias": True,
        "hidden_act": "quick_gelu",
        "layer_types": [FULL, SLIDING],
        "mlp_bias": True,
        "sliding_window": 7,
    },
}
REFUSED = [(SMOLLM3, "no_rope_layers", [1]), (SMOLLM3, "no_rope_layer_interval", 0)]
NOT_IN_GGUF = {
    "smollm3, yarn in every second layer": "leaves RoPE out of every fourth layer",
    "smollm3, windows without RoPE": "ignores the sliding window",
    "smollm3, listed windows and biases": "llama.cpp would use silu",
}
CONVERTED_ANYWAY = ["smollm3, yarn in every second layer"]
