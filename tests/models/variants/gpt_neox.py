"""GPT-NeoX and Pythia."""

from models.variants import SIZES, YARN

NEOX = {name: size for name, size in SIZES.items() if name != "num_key_value_heads"}
NEOX |= {"model_type": "gpt_neox"}

VARIANTS = {
    "gpt_neox": NEOX
    | {
        "hidden_act": "gelu",
        "intermediate_size": 256,
        "layer_norm_eps": 1e-3,
        "max_position_embeddings": 512,
        "rotary_emb_base": 10_000,
        "rotary_pct": 0.25,
        "tie_word_embeddings": False,
        "use_parallel_residual": True,
    },
    "gpt_neox, 20B": NEOX | {"hidden_act": "gelu_fast", "intermediate_size": 256},
    "gpt_neox, in turn and tied": NEOX
    | {
        "hidden_act": "gelu_fast",
        "rotary_emb_base": 300,
        "rotary_pct": 1.0,
        "tie_word_embeddings": True,
        "use_parallel_residual": False,
    },
    "gpt_neox, yarn on half": NEOX
    | {
        "max_position_embeddings": 512,
        "rope_parameters": YARN | {"rope_theta": 900.0, "partial_rotary_factor": 0.5},
    },
    "gpt_neox, defaults without biases": NEOX | {"attention_bias": False},
}
REFUSED = [(NEOX, "num_key_value_heads", 2), (NEOX, "rotary_pct", 1.5)]
NOT_IN_GGUF = {"gpt_neox, defaults without biases": "needs those biases"}
NOT_CONVERTED = dict.fromkeys(
    ["gpt_neox, 20B", "gpt_neox, in turn and tied", "gpt_neox, yarn on half"],
    "It needs rotary_pct, and drops the activation and RoPE's other settings",
)
NOT_IN_MLX_LM = {"gpt_neox": "It approximates GELU, whatever the settings say"}
ALSO_IN_MLX_LM = ["gpt_neox, 20B"]
