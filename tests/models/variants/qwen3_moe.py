"""Qwen 3 with experts."""

from models.variants import SIZES, SLIDING, YARN

QWEN = SIZES | {"model_type": "qwen3_moe", "moe_intermediate_size": 32, "num_experts": 12}

VARIANTS = {
    "qwen3_moe": QWEN
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "attention_bias": False,
        "decoder_sparse_step": 1,
        "head_dim": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 512,
        "max_window_layers": 2,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "output_router_logits": False,
        "rms_norm_eps": 1e-3,
        "rope_scaling": None,
        "rope_theta": 900.0,
        "router_aux_loss_coef": 0.001,
        "sliding_window": None,
        "tie_word_embeddings": False,
        "use_sliding_window": False,
    },
    "qwen3_moe, defaults": QWEN,
    "qwen3_moe, dense blocks, biases and a window": QWEN
    | {
        "attention_bias": True,
        "decoder_sparse_step": 2,
        "hidden_act": "relu",
        "max_position_embeddings": 512,
        "max_window_layers": 3,
        "mlp_only_layers": [1],
        "num_experts_per_tok": 1,
        "num_hidden_layers": 4,
        "rope_scaling": YARN,
        "sliding_window": 6,
        "tie_word_embeddings": True,
        "use_sliding_window": True,
    },
}
NOT_IN_GGUF = {
    "qwen3_moe, defaults": "llama.cpp would normalize",
    "qwen3_moe, dense blocks, biases and a window": "llama.cpp would use silu",
}
REFUSED = [
    (QWEN, "num_experts_per_tok", 13),
    (QWEN, "shared_expert_intermediate_size", 32),
    (QWEN, "mlp_only_layers", "0"),
    (QWEN, "layer_types", [SLIDING] * 2),
]
