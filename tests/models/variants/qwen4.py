"""Qwen 4. With few heads in the indexer, groups would tie at 0, where transformers has no rule."""

from models.variants import FULL, SLIDING, YARN
from models.variants.qwen3_5 import HYBRID, LINEAR, PUBLISHED

SPARSE = {
    "model_type": "qwen4_text",
    "hc_lowrank": 32,
    "indexer_budget": 8,
    "indexer_head_dim": 32,
    "indexer_n_heads": 16,
}
QWEN = HYBRID | SPARSE

VARIANTS = {
    "qwen4": PUBLISHED
    | SPARSE
    | {
        "hc_count": 4,
        "indexer_compress_ratio": 4,
        "indexer_kv_heads": 1,
        "output_gate_type": "sigmoid",
    },
    "qwen4, defaults, within the budget": QWEN
    | {"num_hidden_layers": 4, "layer_types": None, "indexer_budget": 2048},
    "qwen4, groups of three, a wide indexer and YaRN": QWEN
    | {
        "attention_bias": True,
        "hc_count": 3,
        "hc_lowrank": 5,
        "indexer_budget": 9,
        "indexer_compress_ratio": 3,
        "indexer_head_dim": 40,
        "layer_types": ["indexed_attention", LINEAR],
        "max_position_embeddings": 512,
        "rope_parameters": YARN | {"rope_theta": 50.0},
        "tie_word_embeddings": True,
    },
    "qwen4, single positions, no delta net and gelu": QWEN
    | {
        "full_attention_interval": 1,
        "hc_count": 2,
        "hidden_act": "gelu",
        "indexer_budget": 3,
        "indexer_compress_ratio": 1,
        "indexer_head_dim": 16,
        "layer_types": None,
        "output_gate_type": "silu",
        "partial_rotary_factor": 0.5,
    },
}
REFUSED = [
    (QWEN, "indexer_kv_heads", 2),
    (QWEN, "indexer_budget", 10),
    (QWEN, "indexer_head_dim", 16),
    (QWEN, "layer_types", [FULL, SLIDING]),
    (QWEN, "ple_layer_ids", [1]),
]
NOT_IN_GGUF = dict.fromkeys(VARIANTS, "GGUF")
NOT_IN_MLX_LM = {"qwen4": "It lacks the family."}
REPRESENTATIVES = ["qwen4"]
