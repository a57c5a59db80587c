"""LLaMA, Mistral, Qwen 2 and Qwen 3."""

from models.variants import SIZES

LLAMA = SIZES | {"max_position_embeddings": 512, "rope_theta": 500.0, "rms_norm_eps": 1e-3}

VARIANTS = {
    "llama": LLAMA | {"model_type": "llama"},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": None},
    "mistral, window": LLAMA | {"model_type": "mistral", "sliding_window": 5},
    "qwen2": LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 32},
}
NOT_IN_GGUF = {"mistral, window": "ignores the sliding window"}
