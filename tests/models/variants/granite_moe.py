"""Granite MoE."""

from models.variants import SIZES

GRANITE = SIZES | {"model_type": "granitemoe"}

VARIANTS = {
    "granitemoe": GRANITE
    | {
        "architectures": ["GraniteMoeForCausalLM"],
        "attention_bias": False,
        "attention_multiplier": 0.125,
        "embedding_multiplier": 3.0,
        "hidden_act": "silu",
        "intermediate_size": 64,
        "logits_scaling": 6.0,
        "max_position_embeddings": 512,
        "num_experts_per_tok": 3,
        "num_local_experts": 5,
        "output_router_logits": False,
        "residual_multiplier": 0.7,
        "rms_norm_eps": 1e-3,
        "rope_scaling": None,
        "rope_theta": 900.0,
        "router_aux_loss_coef": 0.0,
        "tie_word_embeddings": True,
    },
    "granitemoe, defaults": GRANITE,
    "granitemoe, biases and one expert a token": GRANITE
    | {
        "attention_bias": True,
        "attention_multiplier": 0.3,
        "num_experts_per_tok": 1,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 30.0},
    },
}
REFUSED = [
    (GRANITE, "num_experts_per_tok", 9),
    (GRANITE, "shared_intermediate_size", 64),
    (GRANITE, "hidden_act", "xielu"),
    (GRANITE, "logits_scaling", 0),
    (GRANITE, "sliding_window", 8),
    (GRANITE | {"num_local_experts": 1}, "num_experts_per_tok", 2),
]
