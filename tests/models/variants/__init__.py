"""Tiny models of every family, as data: one file for each file in lazulite/models.

A file states `VARIANTS`, and any of the other tables:

    VARIANTS: Settings by the variant's name, which begins with its family's. The first of each
        `model_type` is like its published models, and goes through the workflows and mlx-lm.
    REFUSED: Tuples of settings, a name and a value, with which they must be refused by that name.
    NOT_IN_GGUF: For a variant that llama.cpp would run otherwise, what the refusal says.
    NOT_CONVERTED: For a variant that llama.cpp's own converter gets wrong or refuses, why.
    CONVERTED_ANYWAY: The variants that are NOT_IN_GGUF, but which that converter describes fully.
    NOT_IN_MLX_LM: For a first variant that mlx-lm lacks or gets wrong, why.
    ALSO_IN_MLX_LM: Other variants to run in mlx-lm.
"""

FULL, SLIDING = "full_attention", "sliding_attention"
SIZES = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
