"""OLMo 3."""

from models.variants import FULL, SIZES, SLIDING, YARN

OLMO3 = SIZES | {"model_type": "olmo3", "sliding_window": 5, "layer_types": [SLIDING, FULL]}

VARIANTS = {
    "olmo3": OLMO3
    | {
        "attention_bias": False,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-3,
        "rope_scaling": YARN | {"attention_factor": 1.138629436, "beta_fast": 32.0, "beta_slow": 1},
        "rope_theta": 500_000,
        "tie_word_embeddings": False,
    },
    "olmo3, defaults and tied": SIZES
    | {
        "model_type": "olmo3",
        "num_hidden_layers": 4,
        "sliding_window": 7,
        "tie_word_embeddings": True,
    },
    "olmo3, two thetas": OLMO3
    | {
        "rope_parameters": {
            FULL: {"rope_type": "linear", "factor": 2.0, "rope_theta": 900.0},
            SLIDING: {"rope_type": "default", "rope_theta": 30.0},
        }
    },
    "olmo3, biases": OLMO3 | {"attention_bias": True, "hidden_act": "gelu_new", "head_dim": 8},
}
REFUSED = [(OLMO3, "layer_types", [FULL]), (OLMO3, "clip_qkv", 8.0)]
NOT_IN_GGUF = {"olmo3, two thetas": "the others' theta", "olmo3, biases": "would use silu"}
CONVERTED_ANYWAY = ["olmo3, two thetas"]
