"""GPT-2."""

GPT2 = {
    "model_type": "gpt2",
    "vocab_size": 384,
    "n_embd": 64,
    "n_head": 4,
    "n_layer": 2,
    "n_positions": 128,
    "n_ctx": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

VARIANTS = {
    "gpt2": GPT2
    | {
        "activation_function": "gelu_new",
        "attn_pdrop": 0.1,
        "layer_norm_epsilon": 1e-3,
        "summary_proj_to_labels": True,
        "summary_type": "cls_index",
        "task_specific_params": {"text-generation": {"do_sample": True, "max_length": 50}},
    },
    "gpt2, untied and narrow": GPT2
    | {"n_inner": 96, "tie_word_embeddings": False, "reorder_and_upcast_attn": True},
    "gpt2, scaled by depth": GPT2 | {"scale_attn_by_inverse_layer_idx": True, "n_embd": 60},
    "gpt2, unscaled": GPT2 | {"scale_attn_weights": False, "activation_function": "gelu"},
}
REFUSED = [
    (GPT2, "add_cross_attention", True),
    (GPT2, "architectures", ["GPT2ForSequenceClassification"]),
    (GPT2, "n_head", 5),
]
NOT_IN_GGUF = {
    "gpt2, scaled by depth": "scales all layers' scores alike",
    "gpt2, unscaled": "would use gelu_new",
}
