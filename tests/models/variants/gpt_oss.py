"""gpt-oss."""

from models.variants import FULL, SIZES, SLIDING, YARN

OSS = SIZES | {"model_type": "gpt_oss", "head_dim": 16, "num_local_experts": 4}

VARIANTS = {
    # The published YaRN has `truncate` off, which llama.cpp ignores. The last variant has it.
    "gpt_oss": OSS
    | {
        "architectures": ["GptOssForCausalLM"],
        "attention_bias": True,
        "experts_per_token": 3,
        "head_dim": 32,
        "hidden_act": "silu",
        "initial_context_length": 128,
        "intermediate_size": 64,
        "layer_types": [SLIDING, FULL],
        "max_position_embeddings": 512,
        "num_experts_per_tok": 3,
        "output_router_logits": False,
        "rms_norm_eps": 1e-3,
        "rope_scaling": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True},
        "rope_theta": 900,
        "router_aux_loss_coef": 0.9,
        "sliding_window": 6,
        "swiglu_limit": 7.0,
        "tie_word_embeddings": False,
    },
    "gpt_oss, other windows and plain RoPE": OSS
    | {
        "layer_types": [FULL, SLIDING, SLIDING],
        "num_hidden_layers": 3,
        "num_local_experts": 6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
        "sliding_window": 3,
    },
    "gpt_oss, other gates and the default YaRN": OSS
    | {
        "attention_bias": False,
        "num_experts_per_tok": 1,
        "swiglu_alpha": 1.1,
        "swiglu_limit": 0.9,
        "tie_word_embeddings": True,
    },
    "gpt_oss, no windows": OSS | {"layer_types": [FULL, FULL]},
}
NOT_IN_GGUF = {
    "gpt_oss, no windows": "needs a sliding layer",
    "gpt_oss, other gates and the default YaRN": "swiglu_alpha .* take it to be 1.702",
}
NOT_CONVERTED = {"gpt_oss, other windows and plain RoPE": "It does not write layer_types."}
NOT_IN_MLX_LM = {
    "gpt_oss": "It cannot read the dense experts of transformers. See test_experts.py."
}
REFUSED = [
    (OSS, "num_experts_per_tok", 5),
    (OSS, "swiglu_limit", 0),
    (OSS, "layer_types", [FULL]),
]
