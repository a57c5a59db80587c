"""DeepSeek-V3."""

from models.variants import SIZES, YARN

DEEPSEEK = SIZES | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 512,
}

VARIANTS = {
    "deepseek": DEEPSEEK
    | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "aux_loss_alpha": 0.001,
        "ep_size": 1,
        "hidden_act": "silu",
        "moe_layer_freq": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 1,
        "rope_scaling": {
            "type": "yarn",
            "factor": 4,
            "original_max_position_embeddings": 128,
            "beta_fast": 32,
            "beta_slow": 1,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
        "rope_theta": 10000,
        # With the published 2.5, one token that rounding reroutes would swamp all other errors.
        "routed_scaling_factor": 0.5,
        "scoring_func": "sigmoid",
        "seq_aux": True,
        "topk_method": "noaux_tc",
    },
    "deepseek, one query matrix and all groups": DEEPSEEK
    | {
        "q_lora_rank": None,
        "first_k_dense_replace": 0,
        "n_group": 2,
        "topk_group": 2,
        "n_shared_experts": 2,
        "norm_topk_prob": False,
        "routed_scaling_factor": 0.7,
        "rope_parameters": YARN | {"rope_theta": 50.0},
        "tie_word_embeddings": True,
    },
    "deepseek, halves and two gains": DEEPSEEK
    | {
        "rope_interleave": False,
        "rope_parameters": YARN | {"rope_theta": 50.0, "mscale": 3.0, "mscale_all_dim": 0.7},
        "n_group": 2,
        "topk_group": 1,
        "qk_nope_head_dim": 5,
        "kv_lora_rank": 19,
    },
    "deepseek, biases": DEEPSEEK
    | {"attention_bias": True, "hidden_act": "gelu", "rms_norm_eps": 0.1, "num_mtp_layers": 2},
}
REFUSED = [
    (DEEPSEEK, "scoring_func", "softmax"),
    (DEEPSEEK, "topk_method", "greedy"),
    (DEEPSEEK, "moe_layer_freq", 2),
    (DEEPSEEK, "n_group", 3),
    (DEEPSEEK, "topk_group", 5),
    (DEEPSEEK, "num_experts_per_tok", 5),
    (DEEPSEEK, "qk_rope_head_dim", 7),
    (DEEPSEEK, "auto_map", {"AutoModelForCausalLM": "modeling_deepseek.Other"}),
]
NOT_IN_GGUF = {"deepseek, biases": "llama.cpp would use silu"}
NOT_CONVERTED = {"deepseek, halves and two gains": "It ignores rope_interleave and mscale"}
