"""Qwen 3.5 with experts."""

from models.variants.qwen3_5 import HYBRID, PUBLISHED

EXPERTS = {
    "model_type": "qwen3_5_moe_text",
    "intermediate_size": None,
    "moe_intermediate_size": 32,
    # The last of three weighs little, so a near tie that rounding turns moves the logits less.
    "num_experts": 4,
    "num_experts_per_tok": 3,
    "shared_expert_intermediate_size": 64,
}
MOE = HYBRID | EXPERTS

VARIANTS = {
    "qwen3_5_moe": PUBLISHED
    | EXPERTS
    | {"output_router_logits": False, "router_aux_loss_coef": 0.001},
    "qwen3_5_moe, every expert, tied and relu": MOE
    | {
        "attention_bias": True,
        "hidden_act": "relu",
        "moe_intermediate_size": 20,
        "num_experts": 3,
        "num_experts_per_tok": 3,
        "shared_expert_intermediate_size": 9,
        "tie_word_embeddings": True,
    },
}
REFUSED = [
    (MOE, "norm_topk_prob", False),
    (MOE, "decoder_sparse_step", 2),
    (MOE, "num_experts_per_tok", 6),
]
NOT_IN_GGUF = {"qwen3_5_moe, every expert, tied and relu": "hidden_act"}
NOT_IN_MLX_LM = {"qwen3_5_moe": "It knows only the multimodal model_type. See test_hybrids.py."}
