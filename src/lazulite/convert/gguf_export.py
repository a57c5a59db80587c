"""A model as llama.cpp wants it: its settings and tokenizer as metadata, and its tensors' names."""

import json
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lazulite.core as mx
from lazulite.formats import Checkpoint, Settings, Tensor, TokenizerData, gguf, saving
from lazulite.formats.byte_pairs import splitting_name
from lazulite.formats.gguf_tokenizer import END_KEYS, END_LIST_KEY, TOKEN_KEYS, read_gguf_tokenizer
from lazulite.formats.pieces import Kind, read_pieces
from lazulite.formats.rotary import to_neighbours
from lazulite.models import LlamaConfig, Rope
from lazulite.text import Sampling, Tokenizer
from lazulite.text.vocabulary import open_vocabulary, token_name

_PROBE = "The quick brown fox isn't there.\n\n  It jumps over 12345 lazy dogs, señor! 日本語 🦊"
_NEVER_MERGED = -1e9

_log = logging.getLogger(__name__)


def export_gguf(
    path: Path,
    checkpoint: Checkpoint,
    config: LlamaConfig,
    tokenizer: Tokenizer,
    tensors: saving.Tensors,
) -> int:
    """Write `tensors`, those of `checkpoint` in their final types, and return their bytes."""
    assert checkpoint.tokenizer is not None
    model_type = checkpoint.config.text("model_type")
    architecture = model_type if model_type in gguf.ARCHITECTURES else "llama"
    settings, factors = _model_settings(checkpoint, config, architecture)
    metadata = {
        "general.architecture": architecture,
        "general.type": "model",
        "general.name": path.stem,
        "general.quantization_version": 2,
        **_sampling(tokenizer.default_sampling),
        **settings,
        **_tokenizer_settings(checkpoint.tokenizer, tokenizer, config.vocab_size),
    }
    _compare_tokenizers(path, metadata, tokenizer)
    shapes = {gguf.gguf_name(name): tensor.shape for name, tensor in checkpoint.tensors.items()}
    if factors is not None:
        shapes[gguf.ROPE_FACTORS] = factors.shape

    def stored() -> Iterator[tuple[str, Tensor]]:
        if factors is not None:
            yield gguf.ROPE_FACTORS, factors
        for name, tensor in tensors:
            if architecture == "llama":
                tensor = to_neighbours(name, tensor, config.head_dim)
            if isinstance(tensor, mx.array) and (tensor.ndim == 1 or tensor.dtype == mx.float64):
                # llama.cpp aborts on float64, and on norms and biases of a half type.
                tensor = tensor.astype(mx.float32)
            yield gguf.gguf_name(name), tensor

    return saving.write_gguf(path, metadata, shapes, stored())


def _sampling(sampling: Sampling) -> dict[str, Any]:
    values = {
        "temperature": float(sampling.temp),
        "top_k": int(sampling.top_k),
        "top_p": float(sampling.top_p),
        "min_p": float(sampling.min_p),
        "repetition_penalty": float(sampling.repetition_penalty),
    }
    keyed = {gguf.SAMPLING_KEYS[name]: value for name, value in values.items()}
    return {} if sampling == Sampling() else keyed


def _model_settings(
    checkpoint: Checkpoint, config: LlamaConfig, architecture: str
) -> tuple[dict[str, Any], mx.array | None]:
    """The metadata of the architecture, and the tensor of RoPE's factors if it needs one."""
    source = checkpoint.config
    scaling, kind, theta = Rope.parameters(source)
    settings: dict[str, Any] = {
        "context_length": config.rope.context_length,
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": config.head_dim,
        "rope.freq_base": theta,
    }
    factors = None
    if kind == "llama3" and architecture == "llama":
        pairs = enumerate(config.rope.frequencies)
        factors = mx.array([theta ** (-2 * i / config.head_dim) / slowed for i, slowed in pairs])
    elif kind == "linear":
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": scaling.number("factor")}
    elif kind == "yarn":
        trained = source.integer("max_position_embeddings", config.rope.context_length)
        original = scaling.integer("original_max_position_embeddings", trained)
        factor = scaling.number("factor", trained / original)
        settings |= {
            "rope.scaling.type": kind,
            "rope.scaling.factor": factor,
            "rope.scaling.original_context_length": original,
            "rope.scaling.attn_factor": config.rope.score_scale**0.5 / gguf.yarn_gain(factor),
        }
    if window := max(config.sliding_windows, default=0):
        settings["attention.sliding_window"] = window
        if architecture != "llama":
            settings["attention.sliding_window_pattern"] = list(map(bool, config.sliding_windows))
        _log.warning(
            "llama.cpp ignores this model's sliding window, so its results differ past %d tokens.",
            window,
        )
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}

    # What the file says must be this model's RoPE, whichever settings described it.
    said = gguf.read_config(Settings("GGUF", metadata), architecture, checkpoint.tensors, factors)
    frequencies = Rope.from_settings(Settings("GGUF", said), config.head_dim).frequencies
    if not all(
        math.isclose(ours, theirs, rel_tol=1e-4)
        for ours, theirs in zip(config.rope.frequencies, frequencies, strict=True)
    ):
        raise ValueError(
            f"GGUF cannot describe the {kind} RoPE of {source.origin}. Convert to a folder instead."
        )
    return metadata, factors


def _tokenizer_settings(data: TokenizerData, tokenizer: Tokenizer, size: int) -> dict[str, Any]:
    if tokenizer.vocab_size > size:
        raise ValueError(
            f"{data.path} has {tokenizer.vocab_size:,} tokens, but the model has only {size:,}, "
            "which GGUF does not allow. Check that the tokenizer is this model's."
        )
    vocabulary = open_vocabulary(data)
    names = [vocabulary.name(token) if token < vocabulary.size else "" for token in range(size)]
    kinds: list[int] = [Kind.NORMAL if name else Kind.UNUSED for name in names]
    ids = {"bos_token": tokenizer.bos_token_id, "eos_token": tokenizer.eos_token_id}
    ids |= {
        key: vocabulary.find(token_name(data.config, key) or "") for key in TOKEN_KEYS - ids.keys()
    }
    settings: dict[str, Any] = {"model": "llama", "pre": "default"}

    if data.kind == "sentencepiece":
        pieces = read_pieces(data.serialized)
        kinds[: len(pieces)] = [piece.kind for piece in pieces]
        settings["scores"] = [piece.score for piece in pieces] + [0.0] * (size - len(pieces))
        ids["unk_token"] = kinds.index(Kind.UNKNOWN)
    else:
        parsed = json.loads(data.serialized)
        model = parsed["model"]
        merges = [m.split(" ") if isinstance(m, str) else m for m in model.get("merges", [])]
        if "merges" in model and model.get("byte_fallback"):
            # llama.cpp merges by the score of the result, where tokenizer.json ranks the pairs.
            ranks = {"".join(pair): -float(n) for n, pair in reversed(list(enumerate(merges)))}
            settings["scores"] = [ranks.get(name, _NEVER_MERGED) for name in names]
            for token, name in enumerate(names):
                kinds[token] = Kind.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", name) else kinds[token]
            ids["unk_token"] = vocabulary.find(model.get("unk_token") or "")
        elif "merges" in model and (splitting := splitting_name(parsed)):
            settings = {"model": "gpt2", "pre": splitting, "merges": list(map(" ".join, merges))}
        else:
            raise ValueError(
                f"{data.path} splits text in a way that llama.cpp has no name for, so a GGUF file "
                "would tokenize otherwise. Convert to a folder instead."
            )

    for token in vocabulary.added_ids:
        kinds[token] = Kind.USER_DEFINED
    for token in vocabulary.special_ids | {n for n in ids.values() if n is not None}:
        kinds[token] = Kind.CONTROL
    if settings["model"] == "llama":
        kinds[ids["unk_token"] or 0] = Kind.UNKNOWN
        settings["add_space_prefix"] = names[vocabulary.encode("a")[0]].startswith("▁")
    settings |= {
        "tokens": [name or f"[PAD{token}]" for token, name in enumerate(names)],
        "token_type": list(map(int, kinds)),
        "add_bos_token": bool(tokenizer.encode("")),
        "add_eos_token": False,
    }

    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    ends = sorted(token for token in tokenizer.eos_token_ids if 0 <= token < size)
    if ids["eos_token"] is None and ends:
        ids["eos_token"] = ends[0]
    metadata |= {key: ids[name] for name, key in TOKEN_KEYS.items() if ids[name] is not None}
    if ends:
        metadata |= zip(
            END_KEYS, (t for t in reversed(ends) if t != ids["eos_token"]), strict=False
        )
        metadata[END_LIST_KEY] = ends
    if tokenizer.chat_template is not None:
        metadata["tokenizer.chat_template"] = tokenizer.chat_template
    return metadata


def _compare_tokenizers(path: Path, metadata: dict[str, Any], tokenizer: Tokenizer) -> None:
    """GGUF has no place for a normalizer or a unigram model, so see whether their loss shows."""
    exported = read_gguf_tokenizer(path, Settings(str(path), metadata))
    assert exported is not None
    if Tokenizer(exported).encode(_PROBE) != tokenizer.encode(_PROBE):
        _log.warning(
            "GGUF cannot describe all that this tokenizer does, so %s splits some text otherwise.",
            path,
        )
