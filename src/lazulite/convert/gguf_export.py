"""A model as llama.cpp wants it: its settings and tokenizer as metadata, and its tensors' names.

A model that llama.cpp would run otherwise is refused, before any tensor is converted.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lazulite.core as mx
from lazulite.convert.gguf_vocabulary import vocabulary_metadata
from lazulite.formats import Checkpoint, Settings, Tensor, gguf, saving
from lazulite.formats.gguf_sampling import sampling_metadata
from lazulite.formats.rotary import to_neighbours
from lazulite.models import LlamaConfig, Rope
from lazulite.text import Sampling, Tokenizer

# In llama.cpp the length of a reply is the caller's to choose.
_RULES_NOT_LOST = ("suppress_tokens", "max_length", "max_new_tokens", "sampling_refusal")
_BIASES_OF_QWEN = ("q_proj.bias", "k_proj.bias", "v_proj.bias")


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
    _check_layers(checkpoint, config, architecture)
    settings, factors = _model_settings(checkpoint, config, architecture)
    sampling = _sampling(tokenizer.default_sampling, checkpoint.generation_config)
    metadata = {
        "general.architecture": architecture,
        "general.type": "model",
        "general.quantization_version": 2,
        **sampling_metadata(sampling, config.rope.context_length),
        **settings,
        **vocabulary_metadata(checkpoint.tokenizer, tokenizer, config.vocab_size, path.stem),
    }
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


def _sampling(sampling: Sampling, config: Settings) -> dict[str, Any]:
    """The `sampling` that `config` asks for, under generation_config.json's names."""
    rules = sampling.rules
    if refusal := rules.sampling_refusal if sampling.temp else rules.refusal:
        raise ValueError(refusal)
    for name, value in vars(rules).items():
        if value and name not in _RULES_NOT_LOST:
            raise config.error(name, "GGUF has no key for it. Remove it, or convert to a folder")
    values: dict[str, Any] = {
        "temperature": float(sampling.temp),
        "top_k": int(sampling.top_k),
        "top_p": float(sampling.top_p),
        "min_p": float(sampling.min_p),
        "repetition_penalty": float(sampling.repetition_penalty),
    }
    if sampling == Sampling(rules=rules):
        values = {}
    return values | (
        {"suppress_tokens": list(rules.suppress_tokens)} if rules.suppress_tokens else {}
    )


def _check_layers(checkpoint: Checkpoint, config: LlamaConfig, architecture: str) -> None:
    """Refuses layers that llama.cpp does not have in this architecture."""
    origin, context = checkpoint.config.origin, config.rope.context_length
    if windows := [window for window in config.sliding_windows if 0 < window < context]:
        raise ValueError(
            f"llama.cpp ignores the sliding window of {origin}, so its results would differ past "
            f"{min(windows):,} tokens. Convert to a folder instead, or set "
            f"max_position_embeddings to {min(windows)} to export a model with that context."
        )
    if (
        architecture == "qwen2"
        and config.num_attention_heads * config.head_dim != config.hidden_size
    ):
        raise checkpoint.config.error(
            "head_dim", "llama.cpp needs Qwen 2's heads to add up to hidden_size"
        )
    biases = [name for name in checkpoint.tensors if name.endswith(".bias")]
    extra = [name for name in biases if not name.endswith(_BIASES_OF_QWEN)]
    if architecture != "llama" and extra:
        raise ValueError(
            f"llama.cpp's {architecture} has no place for {extra[0]}. Convert to a folder instead."
        )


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
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}

    # What the file says must be this model's RoPE, whichever settings described it.
    said = gguf.read_config(Settings("GGUF", metadata), architecture, checkpoint.tensors, factors)
    ropes = config.rope, Rope.from_settings(Settings("GGUF", said), config.head_dim)
    ours, theirs = ((*rope.frequencies, rope.score_scale) for rope in ropes)
    if not all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(ours, theirs, strict=True)):
        raise ValueError(
            f"GGUF cannot describe the {kind} RoPE of {source.origin}. Convert to a folder instead."
        )
    return metadata, factors
