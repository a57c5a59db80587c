"""Mixtral."""

from models.variants import SIZES, YARN

MIXTRAL = SIZES | {"model_type": "mixtral"}

VARIANTS = {
    "mixtral": MIXTRAL
    | {
        "architectures": ["MixtralForCausalLM"],
        "attention_dropout": 0.0,
        "hidden_act": "silu",
        "max_position_embeddings": 512,
        "num_experts_per_tok": 2,
        "num_local_experts": 4,
        "output_router_logits": False,
        "rms_norm_eps": 1e-3,
        "rope_theta": 900.0,
        "router_aux_loss_coef": 0.02,
        "router_jitter_noise": 0.0,
        "sliding_window": None,
        "tie_word_embeddings": False,
    },
    "mixtral, defaults and YaRN": MIXTRAL
    | {"head_dim": 24, "max_position_embeddings": 512, "rope_scaling": YARN},
    "mixtral, a window and every expert": MIXTRAL
    | {
        "hidden_act": "gelu",
        "num_experts_per_tok": 3,
        "num_local_experts": 3,
        "router_jitter_noise": 0.1,
        "sliding_window": 7,
        "tie_word_embeddings": True,
    },
}
NOT_IN_GGUF = {"mixtral, a window and every expert": "llama.cpp would use silu"}
REFUSED = [
    (MIXTRAL, "num_experts_per_tok", 9),
    (MIXTRAL, "attention_bias", True),
    (MIXTRAL | {"num_local_experts": 4}, "num_experts", 8),
]
