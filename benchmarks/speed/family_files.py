"""The GGUF files of families.py, and the bytes that a model reads and keeps."""

import json
import tempfile
from pathlib import Path

import llama_peer
import models
from sides import random_tokens

import lazulite
import lazulite.core as mx
from lazulite import nn
from lazulite.convert import convert
from lazulite.core.io.gguf import GGUFFile
from lazulite.formats import Settings
from lazulite.models import RecurrentState
from lazulite.models.loading import new_model
from lazulite.utils import tree_flatten

_PUBLISHED = {"granite-moe": "ibm-granite/granite-3.1-1b-a400m-instruct"}
_EMBEDDING_GAIN = 32
# The sizes of Qwen3.5-0.8B and LFM2-1.2B.
_RANDOM = {
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "full_attention_interval": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "tie_word_embeddings": True,
    },
    "lfm2": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 2048,
        "intermediate_size": 12288,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
}


def gguf_file(name: str, kind: str, cache: Path) -> Path:
    """What llama.cpp's quantizer makes of the model in bfloat16."""
    path = cache / f"{name}-{kind}.gguf"
    if models.is_missing(path):
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            whole = Path(folder, "whole.gguf")
            if name in _PUBLISHED:
                convert(_PUBLISHED[name], whole, dtype="bfloat16")
            else:
                source = _write_random(Path(folder, "random"), _RANDOM[name])
                convert(source, whole, tokenizer=models.hub_name("135M"))
            llama_peer.quantize(whole, path, kind)
    return path


def _write_random(folder: Path, settings: dict) -> Path:
    mx.random.seed(0)
    model = new_model(Settings(settings["model_type"], settings))
    # On a faint embedding, random layers magnify rounding until no two programs agree.
    for layer in model.modules():
        if isinstance(layer, nn.Embedding):
            layer.weight *= _EMBEDDING_GAIN
    model.set_dtype(mx.bfloat16)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    mx.save_safetensors(folder / "model.safetensors", dict(tree_flatten(model.parameters())))
    return folder


def active_bytes(path: Path) -> float:
    """Those that a token reads: neither idle experts, nor an embedding that is only looked up."""
    file = GGUFFile.open(path)
    prefix = file.metadata["general.architecture"]
    used, experts = (file.metadata.get(f"{prefix}.expert{n}_count") or 1 for n in ("_used", ""))
    sizes = {name: tensor.data.nbytes for name, tensor in file.tensors.items()}
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    return sum(size * (used / experts if "_exps." in name else 1) for name, size in sizes.items())


def state_bytes(path: Path, length: int) -> int:
    """The recurrent states of one sequence, and `length` keys and values in float16."""
    model, _ = lazulite.load(path)
    cache = model.make_cache()
    model(mx.array([random_tokens(length)]), cache)  # Sizes are known with nothing computed.
    states = [state for _, state in tree_flatten(cache)]
    return sum(
        state.nbytes if isinstance(state, RecurrentState) else sum(2 * a.size for a in state.state)
        for state in states
    )
