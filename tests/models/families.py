"""Tiny models of every family, with their settings as published files spell them."""

from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from pkgutil import iter_modules

import numpy as np
from conversion.samples import trained_tokenizer
from generation import tiny
from models import variants

import lazulite
import lazulite.core as mx
from lazulite.models import Settings, new_model
from lazulite.models.loading import stored_tensors
from lazulite.utils import tree_flatten

EXAMPLE = Path(__file__).parents[2] / "examples/own_model.py"
TOKENS = np.random.default_rng(0).integers(3, 370, 40).tolist()

_FILES = [
    import_module(f"{variants.__name__}.{file.name}") for file in iter_modules(variants.__path__)
]


def _table(name):
    return {key: value for file in _FILES for key, value in getattr(file, name, {}).items()}


def _list(name):
    return [entry for file in _FILES for entry in getattr(file, name, ())]


VARIANTS, NOT_IN_GGUF = _table("VARIANTS"), _table("NOT_IN_GGUF")
NOT_CONVERTED, NOT_IN_MLX_LM = _table("NOT_CONVERTED"), _table("NOT_IN_MLX_LM")
REFUSED = _list("REFUSED")
CONVERTED = [name for name in VARIANTS if name not in NOT_IN_GGUF | NOT_CONVERTED]
CONVERTED += _list("CONVERTED_ANYWAY")
# The first variant of each model_type.
FIRSTS = sorted({VARIANTS[name]["model_type"]: name for name in reversed(VARIANTS)}.values())
IN_MLX_LM = [name for name in FIRSTS if name not in NOT_IN_MLX_LM] + _list("ALSO_IN_MLX_LM")
TIDE = {"model_type": "tide", "vocab_size": 384, "width": 64, "head_dim": 16, "window": 5}


def code_of(settings):
    return EXAMPLE if settings["model_type"] == "tide" else None


@cache
def _tokenizer():
    """It has a token for each row, since llama.cpp's converter drops Gemma's other rows."""
    tokenizer = trained_tokenizer()
    spare = range(tokenizer.get_vocab_size(), variants.SIZES["vocab_size"])
    tokenizer.add_special_tokens([f"<spare{token}>" for token in spare])
    return tokenizer


def write_settings(folder, settings):
    """A folder that lacks only weights."""
    tiny.write_tokenizer(folder)
    _tokenizer().save(str(folder / "tokenizer.json"))
    tiny.write_json(folder / "config.json", settings)
    return folder


def write_model(folder, settings):
    """A folder with random weights, of which none is left at 0 or 1. It needs no reference."""
    model = new_model(Settings("the test", settings), code_of(settings))
    random = np.random.default_rng(0)
    weights = [
        (name, mx.array(random.normal(0, 0.1, w.shape), mx.float32) + (w if w.ndim < 2 else 0))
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
