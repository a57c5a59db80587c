"""Dense Granite."""

from models.variants import LLAMA3, SIZES

GRANITE = SIZES | {"model_type": "granite"}

VARIANTS = {
    "granite": GRANITE
    | {
        "attention_bias": False,
        "attention_multiplier": 0.125,
        "embedding_multiplier": 3.0,
        "intermediate_size": 128,
        "logits_scaling": 8.0,
        "max_position_embeddings": 512,
        "mlp_bias": False,
        "residual_multiplier": 0.22,
        "rms_norm_eps": 1e-3,
        "rope_scaling": None,
        "rope_theta": 900.0,
        "tie_word_embeddings": True,
    },
    "granite, biases": GRANITE
    | {
        "attention_bias": True,
        "mlp_bias": True,
        "attention_multiplier": 0.3,
        "rope_scaling": LLAMA3,
    },
    "granite, defaults and mish": GRANITE | {"hidden_act": "mish"},
}
REFUSED = [(GRANITE, "logits_scaling", 0), (GRANITE, "num_local_experts", 4)]
NOT_IN_GGUF = {"granite, defaults and mish": "llama.cpp would use silu"}
NOT_CONVERTED = {"granite, biases": "It has no place for LLaMA 3's RoPE in Granite"}
