"""LLaMA, Mistral, Qwen 2 and Qwen 3."""

from models.variants import FULL, LLAMA3, SIZES, SLIDING, YARN

USUAL = SIZES | {"max_position_embeddings": 512, "rope_theta": 500.0, "rms_norm_eps": 1e-3}
LLAMA, MISTRAL, QWEN2, QWEN3 = (
    USUAL | {"model_type": name} for name in ("llama", "mistral", "qwen2", "qwen3")
)
WINDOW = {"use_sliding_window": True, "sliding_window": 6}

VARIANTS = {
    "llama": LLAMA,
    "llama, 3.2": LLAMA
    | {"rope_scaling": LLAMA3, "tie_word_embeddings": True, "head_dim": 24, "pretraining_tp": 2},
    "llama, biases": LLAMA
    | {
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": 1,
        "rope_scaling": {"type": "linear", "factor": 3.0},
    },
    "llama, gelu and dynamic": LLAMA
    | {"hidden_act": "gelu", "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "mistral": MISTRAL | {"sliding_window": None},
    "mistral, window": SIZES | {"model_type": "mistral", "sliding_window": 5, "head_dim": 32},
    "qwen2": QWEN2 | {"tie_word_embeddings": True},
    "qwen2, later layers slide": QWEN2
    | WINDOW
    | {"max_window_layers": 1, "rope_scaling": YARN | {"beta_fast": 8, "truncate": False}},
    "qwen3": QWEN3 | {"head_dim": 32},
    "qwen3, yarn": QWEN3 | {"rope_scaling": YARN},
    "qwen3, listed layers and biases": QWEN3
    | WINDOW
    | {
        "layer_types": [SLIDING, FULL],
        "attention_bias": True,
        "head_dim": 8,
        "hidden_act": "relu2",
    },
}
REFUSED = [
    (LLAMA, "hidden_act", "xielu"),
    (LLAMA, "partial_rotary_factor", 0.5),
    (LLAMA, "sliding_window", 8),
    (QWEN2, "layer_types", [SLIDING, FULL]),
]
NOT_IN_GGUF = {
    "llama, gelu and dynamic": "llama.cpp would use silu",
    "mistral, window": "ignores the sliding window",
    "qwen2, later layers slide": "ignores the sliding window",
    "qwen3, listed layers and biases": "llama.cpp would use silu",
}
