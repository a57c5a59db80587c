"""Models in llama.cpp's GGUF files."""

import math
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import lazulite.core as mx
from lazulite.core.io.gguf import GGUFFile
from lazulite.files.text import regular
from lazulite.formats.checkpoint import Checkpoint, Quantized, Tensor
from lazulite.formats.gguf_keys import SIZE_KEYS, as_written, check_model_keys
from lazulite.formats.gguf_sampling import read_sampling
from lazulite.formats.gguf_tokenizer import read_gguf_tokenizer
from lazulite.formats.rotary import to_halves
from lazulite.formats.settings import Settings

ARCHITECTURES = ("llama", "qwen2", "qwen3")
ROPE_FACTORS = "rope_freqs.weight"

_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers.#.input_layernorm": "blk.#.attn_norm",
    "model.layers.#.self_attn.q_proj": "blk.#.attn_q",
    "model.layers.#.self_attn.k_proj": "blk.#.attn_k",
    "model.layers.#.self_attn.v_proj": "blk.#.attn_v",
    "model.layers.#.self_attn.o_proj": "blk.#.attn_output",
    "model.layers.#.self_attn.q_norm": "blk.#.attn_q_norm",
    "model.layers.#.self_attn.k_norm": "blk.#.attn_k_norm",
    "model.layers.#.post_attention_layernorm": "blk.#.ffn_norm",
    "model.layers.#.mlp.gate_proj": "blk.#.ffn_gate",
    "model.layers.#.mlp.up_proj": "blk.#.ffn_up",
    "model.layers.#.mlp.down_proj": "blk.#.ffn_down",
}
_OUR_NAMES = {theirs: ours for ours, theirs in _NAMES.items()}
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_QUANTIZATION = re.compile(r"(?<![a-z0-9])([it]?q\d|b?f(16|32)|fp(16|32)|mxfp4)")
_COMPANIONS = {
    "imatrix": "an importance matrix",
    "adapter": "an adapter",
    "mmproj": "a multimodal projector",
    "clip": "a multimodal projector",
    "controlvector": "a control vector",
}


def gguf_name(name: str) -> str:
    """llama.cpp's name for a tensor."""
    return _translated(name, _NAMES)


def _translated(name: str, table: dict[str, str]) -> str:
    layer, _, kind = name.rpartition(".")
    number = re.search(r"\d+", layer)
    known = table.get(layer.replace(number[0], "#", 1) if number else layer)
    return name if known is None else f"{known.replace('#', number[0] if number else '')}.{kind}"


def split_names(name: str) -> list[str]:
    """All the files of the model that the file `name` is a part of, or `name` alone."""
    if not (split := _SPLIT.fullmatch(name)):
        return [name]
    stem, count, suffix = split.groups()
    return [f"{stem}-{n:05}-of-{count}{suffix}" for n in range(1, int(count) + 1)] or [name]


def is_gguf(path: Path) -> bool:
    """Whether `path` names a GGUF file."""
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def models_among(names: Collection[str], tag: str = "") -> list[str]:
    """The first file of each GGUF model in a listing, or of those with a `tag` like Q4_K_M."""
    firsts = {split_names(n)[0] for n in names if _may_be_model(n.lower())}
    # The tag ends the name, so that Q4_K is not taken for Q4_K_M.
    ending = rf"(^|[-._/]){re.escape(tag)}(-00001-of-\d+)?(\.gguf)?$" if tag else ""
    return sorted(n for n in firsts if re.search(ending, n, re.IGNORECASE))


def _may_be_model(path: str) -> bool:
    """Repositories keep other GGUF files beside their models."""
    name = path.rpartition("/")[2]
    if not name.endswith(".gguf") or name.startswith((".", "mtp-")) or "mmproj" in name:
        return False
    # A model that was quantized with an importance matrix may say so in its name.
    return "imatrix" not in name or _QUANTIZATION.search(path) is not None


def models_in(folder: Path) -> list[str]:
    """`models_among` the files of a folder, less those whose metadata shows that they are none."""
    found = models_among(os.listdir(folder))
    return [name for name in found if len(found) == 1 or not _is_companion(folder / name)]


def _is_companion(path: Path) -> bool:
    try:
        return _companion(GGUFFile.open(regular(path)).metadata) is not None
    except (OSError, ValueError):
        return False


def _companion(metadata: dict[str, Any]) -> str | None:
    """What a file that goes with a model holds."""
    kinds = (str(metadata.get(f"general.{key}")) for key in ("type", "architecture"))
    return next((_COMPANIONS[kind] for kind in kinds if kind in _COMPANIONS), None)


def choose_file(names: Collection[str], origin: str, remedy: str, tag: str = "") -> str:
    """The first file of the one model that `models_among` finds."""
    found = models_among(names, tag)
    if len(found) == 1:
        return found[0]
    count = f"{len(found)} GGUF models" if found else "no GGUF model"
    choices = ", ".join(found or models_among(names))
    raise FileNotFoundError(
        f"{origin} has {count}{f' for {tag}' if tag else ''}."
        + (f" {remedy}: {choices}." if choices else "")
    )


def read_metadata(path: Path, files: list[GGUFFile]) -> Settings:
    """The metadata of a model from `open_parts`."""
    return Settings(str(path), files[0].metadata)


def open_parts(path: Path) -> list[GGUFFile]:
    """The file, or all those that it was split into. The first holds the metadata."""
    names = split_names(path.name)
    files: list[GGUFFile] = []
    for index, part in enumerate(map(path.with_name, names)):
        if not part.exists():
            raise FileNotFoundError(
                f"{part} is missing, and is part {index + 1} of {len(names)}. Download it again."
            )
        files.append(GGUFFile.open(regular(part)))
        _check_part(part, Settings(str(part), files[-1].metadata), index, len(names))
    return files


def _check_part(path: Path, metadata: Settings, index: int, count: int) -> None:
    """The file's name must agree with its metadata on which part of how many it is."""
    stated = metadata.integer("split.count", most=99_999) if metadata.get("split.count") else count
    if stated != count:
        split = _SPLIT.fullmatch(path.name)
        names = split_names(f"{split[1] if split else path.stem}-00001-of-{stated:05}.gguf")
        missing = f"{names[count]} is missing. " if stated > count else ""
        raise FileNotFoundError(
            f"{path} sets split.count to {stated}, but by its name the model has {count}. "
            f"{missing}The parts must lie in one folder, named like {names[0]}."
        )
    if metadata.get("split.no", index) != index:
        raise metadata.error("split.no", f"by its name it must be {index}")


def read_gguf(path: Path, *, with_tokenizer: bool = True) -> Checkpoint:
    """The model in a GGUF file. Quantized matrices stay quantized."""
    files = open_parts(path)
    metadata = read_metadata(path, files)
    if companion := _companion(files[0].metadata):
        raise ValueError(f"{path} holds {companion}, not a model. Give the model's own file.")
    architecture = metadata.text("general.architecture")
    if architecture not in ARCHITECTURES:
        raise metadata.error(
            "general.architecture", f"only {', '.join(ARCHITECTURES)} are supported"
        )
    check_model_keys(metadata, architecture)
    tensors: dict[str, Tensor] = {
        _translated(name, _OUR_NAMES): (
            stored.quantized() if stored.is_quantized and len(stored.shape) == 2 else stored.dense()
        )
        for file in files
        for name, stored in file.tensors.items()
    }
    if len(tensors) != sum(len(file.tensors) for file in files):
        raise ValueError(f"{path} holds a tensor twice. Check that its parts come from one model.")
    factors = tensors.pop(ROPE_FACTORS, None)
    config = read_config(metadata, architecture, tensors, factors)
    if architecture == "llama":
        tensors = {name: to_halves(name, t, config["head_dim"]) for name, t in tensors.items()}
    sampling = read_sampling(metadata, config["max_position_embeddings"])
    return Checkpoint(
        path,
        config=Settings(str(path), config),
        generation_config=Settings(str(path), sampling),
        tensors=_with_narrow_vectors(tensors),
        tokenizer=read_gguf_tokenizer(path, metadata) if with_tokenizer else None,
        sources=tuple(file.source for file in files),
    )


def read_config(
    metadata: Settings, architecture: str, tensors: dict[str, Tensor], factors: Tensor | None
) -> dict[str, Any]:
    """The config.json that says the same as the metadata, the tensors and RoPE's `factors`."""

    def key(name: str) -> str:
        return f"{architecture}.{name}"

    if metadata.get(key("expert_count")):
        raise metadata.error(key("expert_count"), "mixtures of experts are not supported")
    embedding = tensors.get("model.embed_tokens.weight")
    if embedding is None or len(embedding.shape) != 2:
        raise ValueError(f"{metadata.origin} lacks the matrix token_embd.weight.")
    config: dict[str, Any] = {"model_type": architecture, "vocab_size": embedding.shape[0]}
    config |= {ours: metadata.integer(key(theirs)) for ours, theirs in SIZE_KEYS.items()}
    heads = config["num_attention_heads"]
    head_dim = metadata.integer(key("attention.key_length"), config["hidden_size"] // heads)
    for name in ("attention.value_length", "rope.dimension_count"):
        if metadata.integer(key(name), head_dim) != head_dim:
            raise metadata.error(key(name), f"only the head size, {head_dim}, is supported")
    config |= {
        "num_key_value_heads": metadata.integer(key("attention.head_count_kv"), heads),
        "head_dim": head_dim,
        "rms_norm_eps": as_written(metadata.number(key("attention.layer_norm_rms_epsilon"))),
        "rope_theta": as_written(metadata.number(key("rope.freq_base"), 10_000.0)),
        "tie_word_embeddings": "lm_head.weight" not in tensors,
    }
    if "model.layers.0.self_attn.o_proj.bias" in tensors:
        config["attention_bias"] = True
    if "model.layers.0.mlp.up_proj.bias" in tensors:
        config["mlp_bias"] = True
    if scaling := _rope_scaling(metadata, key("rope"), config, factors):
        config["rope_scaling"] = scaling

    # llama.cpp ignores a window, but the program that wrote one means it.
    if metadata.get(key("attention.sliding_window")):
        config["sliding_window"] = metadata.integer(key("attention.sliding_window"))
        pattern = metadata.get(key("attention.sliding_window_pattern"))
        if architecture == "llama" and pattern is None:
            config["model_type"] = "mistral"
        elif architecture != "llama" and isinstance(pattern, list):
            kinds = ["sliding_attention" if slides else "full_attention" for slides in pattern]
            config |= {"use_sliding_window": True, "layer_types": kinds}
        elif pattern is not None:
            raise metadata.error(key("attention.sliding_window_pattern"), "that is not supported")
    return config


def _rope_scaling(
    metadata: Settings, prefix: str, config: dict[str, Any], factors: Tensor | None
) -> dict[str, Any] | None:
    kind = metadata.text(f"{prefix}.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise metadata.error(f"{prefix}.scaling.type", "only linear and yarn are supported")
    given = metadata.get(f"{prefix}.scaling.factor") or metadata.get(f"{prefix}.scale_linear")
    factor = 1.0 if kind == "none" else as_written(given or 1.0)
    if type(factor) not in (int, float) or not 0 < factor < math.inf:
        raise metadata.error(f"{prefix}.scaling.factor", "it must be a number above 0")
    gain = as_written(metadata.number(f"{prefix}.scaling.attn_factor", 1))
    if gain != 1 and (factors is not None or (kind == "linear" and factor != 1)):
        raise metadata.error(
            f"{prefix}.scaling.attn_factor", "that is only supported with YaRN or unscaled RoPE"
        )
    if isinstance(factors, mx.array):
        scaling = _llama3_scaling(factors.reshape(-1).tolist(), config)
        if scaling is None or factor != 1:
            raise ValueError(
                f"{metadata.origin} has a {ROPE_FACTORS} that is not LLaMA 3's frequency scaling, "
                "the only kind that is supported."
            )
        return scaling
    if kind == "yarn" and _cancels_yarn_gain(
        metadata, f"{prefix}.scaling.yarn_attn_factor", factor
    ):
        gain /= yarn_gain(factor)
    if gain == 1 and (factor == 1 or kind == "linear"):
        return None if factor == 1 else {"rope_type": kind, "factor": factor}
    # YaRN by a factor of 1 changes nothing, and is the only kind in config.json that has a gain.
    original = metadata.integer(
        f"{prefix}.scaling.original_context_length", config["max_position_embeddings"]
    )
    scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    return scaling if gain == 1 else scaling | {"attention_factor": gain * yarn_gain(factor)}


def _cancels_yarn_gain(metadata: Settings, key: str, factor: float) -> bool:
    """Converters fill `key` with the whole gain or with a multiple of YaRN's, and say not which.

    Three values leave no doubt: 1 and YaRN's own gain, which change nothing, and its inverse.
    """
    value, gain = metadata.number(key, 1), yarn_gain(factor)
    if value == 1 or math.isclose(value, gain, rel_tol=1e-4):
        return False
    if not math.isclose(value * gain, 1, rel_tol=1e-4):
        raise metadata.error(key, "that is not supported")
    return True


def yarn_gain(factor: float) -> float:
    """What llama.cpp multiplies queries and keys by under YaRN, before the file's own factor."""
    return 1 + 0.1 * math.log(max(factor, 1))


def _llama3_scaling(factors: list[float], config: dict[str, Any]) -> dict[str, Any] | None:
    """The settings that slow each pair down by its factor, since only they fit in config.json.

    A pair's share of the whole slowdown falls linearly from 1 to 0 as its frequency rises.
    """
    pairs = config["head_dim"] // 2
    if len(factors) != pairs or not all(1 <= factor < math.inf for factor in factors):
        return None
    most = max(factors)
    if most == 1:
        return {}
    turns = [config["rope_theta"] ** (-i / pairs) / math.tau for i in range(pairs)]
    shares = [(1 - 1 / factor) / (1 - 1 / most) for factor in factors]

    # The line through two points of the slope. Where it has fewer, its neighbours serve.
    ramps = [(1 / 8192, 4 / 8192)]
    slope = [i for i, share in enumerate(shares) if 0 < share < 1]
    ends = [(slope[0], slope[-1])] if slope else []
    for i, j in (*ends, *((i, i + 1) for i in range(pairs - 1))):
        if shares[i] != shares[j]:
            width = (turns[i] - turns[j]) / (shares[j] - shares[i])
            ramps.append((turns[i] - (1 - shares[i]) * width, turns[i] + shares[i] * width))
    ramps.append((turns[0], 2 * turns[0]))

    for low, high in ramps:
        if 0 < low < high and all(
            abs(min(max((high - n) / (high - low), 0), 1) - share) < 1e-5
            for n, share in zip(turns, shares, strict=True)
        ):
            original = max(round(1 / low), 1)
            return {
                "rope_type": "llama3",
                "factor": as_written(most),
                "low_freq_factor": round(low * original, 5),
                "high_freq_factor": round(high * original, 5),
                "original_max_position_embeddings": original,
            }
    return None


def _with_narrow_vectors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """GGUF widens norms and biases to float32. They take the matrices' type if it is exact."""
    vectors = {n: t for n, t in tensors.items() if isinstance(t, mx.array) and t.ndim == 1}
    kinds = {
        None if isinstance(t, Quantized) else t.dtype
        for n, t in tensors.items()
        if n not in vectors
    }
    if len(kinds) != 1 or (dtype := kinds.pop()) is None:
        return tensors
    narrow = {name: vector.astype(dtype) for name, vector in vectors.items()}
    exact = all(mx.array_equal(narrow[name], vector) for name, vector in vectors.items())
    return tensors | narrow if exact else tensors
