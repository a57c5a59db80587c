"""Gemma 2."""

from models.variants import FULL, SIZES, SLIDING, YARN

GEMMA2 = SIZES | {
    "model_type": "gemma2",
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 5,
}

VARIANTS = {
    # mlx-lm has no windows for this family, and this one is longer than what it is given.
    "gemma2": GEMMA2
    | {
        "architectures": ["Gemma2ForCausalLM"],
        "attn_logit_softcapping": 1.5,
        "cache_implementation": "hybrid",
        "final_logit_softcapping": 3.0,
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-3,
        "rope_theta": 10000.0,
        "sliding_window": 33,
        "sliding_window_size": 33,
    },
    "gemma2, listed layers and YaRN": GEMMA2
    | {
        "num_hidden_layers": 3,
        "layer_types": [FULL, SLIDING, SLIDING],
        "max_position_embeddings": 512,
        "rope_parameters": YARN | {"rope_theta": 70.0},
    },
    "gemma2, no caps": GEMMA2
    | {
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "query_pre_attn_scalar": 11,
        "hidden_activation": "relu",
        "attention_bias": True,
        "tie_word_embeddings": False,
    },
}
REFUSED = [
    (GEMMA2, "use_bidirectional_attention", True),
    (GEMMA2, "attn_logit_softcapping", -1),
]
NOT_IN_GGUF = {"gemma2, no caps": "attn_logit_softcapping to null, but llama.cpp"}
NOT_CONVERTED = {"gemma2, listed layers and YaRN": "It writes neither the pattern nor the RoPE"}
