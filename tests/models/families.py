"""Tiny models of every family, with their settings as published files spell them."""

from itertools import pairwise
from pathlib import Path

import numpy as np
from conversion.samples import trained_tokenizer
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite.models import Settings, new_model
from lazulite.models.loading import stored_tensors
from lazulite.utils import tree_flatten

EXAMPLE = Path(__file__).parents[2] / "examples/own_model.py"
TOKENS = np.random.default_rng(0).integers(3, 370, 40).tolist()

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
LLAMA = SIZES | {"max_position_embeddings": 512, "rope_theta": 500.0, "rms_norm_eps": 1e-3}
GEMMA = SIZES | {
    "model_type": "gemma3_text",
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 5,
    "sliding_window_pattern": 2,
}
GRANITE = SIZES | {"model_type": "granitemoe"}
LFM2 = SIZES | {"model_type": "lfm2", "layer_types": ["conv", FULL], "block_multiple_of": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

# The first of each family is like its published models.
VARIANTS = {
    "llama": LLAMA | {"model_type": "llama"},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 5},
    "qwen2": LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 32},
    "gemma": GEMMA
    | {
        "architectures": ["Gemma3ForCausalLM"],
        "attn_logit_softcapping": None,
        "cache_implementation": "hybrid",
        "final_logit_softcapping": None,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-3,
        "rope_local_base_freq": 30.0,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "rope_theta": 900.0,
        "use_bidirectional_attention": False,
    },
    "gemma, defaults": SIZES
    | {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 7},
    "gemma, listed layers, capped and untied": GEMMA
    | {
        "num_hidden_layers": 3,
        "layer_types": [FULL, SLIDING, SLIDING],
        "final_logit_softcapping": 2.0,
        "tie_word_embeddings": False,
    },
    "gemma, no windows": GEMMA
    | {"sliding_window_pattern": 1, "rope_scaling": YARN, "max_position_embeddings": 512},
    "gemma, own scale": GEMMA | {"query_pre_attn_scalar": 11, "attention_bias": True},
    "gemma, both scaled": GEMMA
    | {
        "max_position_embeddings": 512,
        "rope_parameters": {
            FULL: YARN | {"rope_theta": 900.0},
            SLIDING: {"rope_type": "linear", "factor": 2.0, "rope_theta": 30.0},
        },
    },
    "granite": GRANITE
    | {
        "architectures": ["GraniteMoeForCausalLM"],
        "attention_bias": False,
        "attention_multiplier": 0.125,
        "embedding_multiplier": 3.0,
        "hidden_act": "silu",
        "intermediate_size": 64,
        "logits_scaling": 6.0,
        "max_position_embeddings": 512,
        "num_experts_per_tok": 3,
        "num_local_experts": 5,
        "output_router_logits": False,
        "residual_multiplier": 0.7,
        "rms_norm_eps": 1e-3,
        "rope_scaling": None,
        "rope_theta": 900.0,
        "router_aux_loss_coef": 0.0,
        "tie_word_embeddings": True,
    },
    "granite, defaults": GRANITE,
    "granite, biases and one expert a token": GRANITE
    | {
        "attention_bias": True,
        "attention_multiplier": 0.3,
        "num_experts_per_tok": 1,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 30.0},
    },
    "lfm2": SIZES
    | {
        "model_type": "lfm2",
        "architectures": ["Lfm2ForCausalLM"],
        "block_auto_adjust_ff_dim": True,
        "block_dim": 64,
        "block_ff_dim": 130,
        "block_ffn_dim_multiplier": 1.3,
        "block_mlp_init_scale": 1.0,
        "block_multiple_of": 32,
        "block_norm_eps": 1e-3,
        "block_use_swiglu": True,
        "block_use_xavier_init": True,
        "conv_L_cache": 3,
        "conv_bias": False,
        "conv_dim": 64,
        "conv_dim_out": 64,
        "full_attn_idxs": [1],
        "norm_eps": 1e-3,
        "num_heads": 4,
        "num_hidden_layers": 3,
        "rope_theta": 900.0,
        "use_pos_enc": True,
    },
    "lfm2, defaults": SIZES | {"model_type": "lfm2", "theta": 1e6},
    "lfm2, untied and as wide as stated": LFM2
    | {"tie_embedding": False, "block_auto_adjust_ff_dim": False, "conv_L_cache": 4},
    "lfm2, biases": LFM2 | {"conv_bias": True},
    "lfm2, one tap": LFM2 | {"conv_L_cache": 1},
}
TIDE = {"model_type": "tide", "vocab_size": 384, "width": 64, "head_dim": 16, "window": 5}


def code_of(settings):
    return EXAMPLE if settings["model_type"] == "tide" else None


def write_settings(folder, settings):
    """A folder that lacks only weights."""
    tiny.write_tokenizer(folder)
    trained_tokenizer().save(str(folder / "tokenizer.json"))
    tiny.write_json(folder / "config.json", settings)
    return folder


def write_model(folder, settings):
    """A folder with random weights, of which none is left at 0 or 1. It needs no reference."""
    model = new_model(Settings("the test", settings), code_of(settings))
    random = np.random.default_rng(0)
    weights = [
        (name, mx.array(random.normal(0, 0.1, w.shape), mx.float32) + (w if w.ndim == 1 else 0))
        for name, w in tree_flatten(model.parameters())
    ]
    write_settings(folder, settings)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(stored_tensors(model, weights)))
    return folder


def load(path, settings=None, **options):
    return lazulite.load(path, model_code=settings and code_of(settings), **options)


def logits(model, tokens=TOKENS, cache=None):
    return np.array(model(mx.array([tokens]), cache)[0].astype(mx.float32))


def logits_in_pieces(model):
    """Some pieces are longer than the windows, and some shorter than the convolutions."""
    cache, cuts = model.make_cache(), [0, 1, 2, 4, 13, 14, 15, 18, 33, 34, len(TOKENS)]
    pieces = [TOKENS[start:end] for start, end in pairwise(cuts)]
    return np.concatenate([logits(model, piece, cache) for piece in pieces])


def assert_close(got, expected, share=1e-3):
    """No logit is off by more than a `share` of their standard deviation."""
    np.testing.assert_allclose(got, expected, rtol=0, atol=share * expected.std())


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected - expected.mean())
