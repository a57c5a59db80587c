"""Phi-3 and Phi-4. test_long_rope.py takes them past the original context."""

from models.variants import SIZES

PHI3 = SIZES | {"model_type": "phi3", "pad_token_id": 0}


def long_rope(pairs, kind="longrope"):
    return {
        "type": kind,
        "short_factor": [1 + pair / 4 for pair in range(pairs)],
        "long_factor": [1.5 + 3 * pair for pair in range(pairs)],
    }


VARIANTS = {
    "phi3": PHI3
    | {
        "attention_bias": False,
        "embd_pdrop": 0.0,
        "max_position_embeddings": 512,
        "original_max_position_embeddings": 512,
        "resid_pdrop": 0.0,
        "rms_norm_eps": 1e-3,
        "rope_scaling": None,
        "rope_theta": 900.0,
        "sliding_window": None,
    },
    "phi3, window": PHI3 | {"sliding_window": 5, "num_key_value_heads": 4},
    "phi3, 3.5": PHI3
    | {
        "auto_map": {"AutoModelForCausalLM": "microsoft/Phi-3.5--modeling_phi3.Phi3ForCausalLM"},
        "max_position_embeddings": 16_384,
        "rope_scaling": long_rope(8, "su"),
        "sliding_window": 262_144,
    },
    "phi3, 4-mini": PHI3
    | {
        "full_attn_mod": 1,
        "interpolate_factor": 1,
        "lm_head_bias": False,
        "max_position_embeddings": 2048,
        "mlp_bias": False,
        "original_max_position_embeddings": 256,
        "partial_rotary_factor": 0.75,
        "rope_scaling": long_rope(6),
        "tie_word_embeddings": True,
    },
    "phi3, own heads and relu": PHI3
    | {"head_dim": 32, "hidden_act": "relu", "partial_rotary_factor": 0.25},
}
REFUSED = [
    (PHI3, "auto_map", {"AutoModelForCausalLM": "modeling_own.Phi3ForCausalLM"}),
    (PHI3, "full_attn_mod", 2),
    (PHI3, "partial_rotary_factor", 0.01),
]
NOT_IN_GGUF = {
    "phi3, window": "ignores the sliding window",
    "phi3, own heads and relu": "would use silu",
}
CONVERTED_ANYWAY = ["phi3, window"]
