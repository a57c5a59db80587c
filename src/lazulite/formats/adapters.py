"""LoRA adapters. Those of mlx-lm, peft and llama.cpp are read. All but peft's are written."""

import json
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import lazulite.core as mx
from lazulite.files.atomic import atomic_write
from lazulite.files.text import regular
from lazulite.formats import runs
from lazulite.formats.adapter_settings import check_mlx_settings, check_peft_settings
from lazulite.formats.gguf import is_gguf
from lazulite.formats.gguf.adapter import (
    StoredAdapter,
    holds_adapter,
    read_stored_adapter,
    write_stored_adapter,
)
from lazulite.formats.hub_names import HubName
from lazulite.formats.settings import Settings, read_settings

CONFIG = "adapter_config.json"
WEIGHTS = "adapters.safetensors"
PEFT_WEIGHTS = "adapter_model.safetensors"
FORMAT_VERSION = 1

_LONGEST_NAME = 200
_MLX_NAME = re.compile(r"(.+)\.lora_([ab])")
_PEFT_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_PEFT_COPY = re.compile(r"(?:base_model\.model\.)?(.+)\.base_layer\.weight")


@dataclass(frozen=True)
class LowRank:
    """The map `x -> scale * x @ a @ b`, to be added to a layer's own.

    For a layer of experts, `a` and `b` have one more axis in front, with a pair for each expert.
    """

    a: mx.array  # (inputs, rank). An embedding's inputs are its tokens.
    b: mx.array  # (rank, outputs)
    scale: float

    @property
    def rank(self) -> int:
        """The inner size of `a @ b`."""
        return self.a.shape[-1]


@dataclass(frozen=True)
class Adapter:
    """Updates by the paths of their layers, such as "model.layers.0.self_attn.q_proj"."""

    path: Path
    updates: dict[str, LowRank] = field(repr=False)
    dropout: float = 0.0
    # Whether an embedding's update also holds where a tied model uses that table for its output.
    follows_ties: bool = True
    # Whether the queries and keys are in the order of MLX's `rope_traditional`. None
    # stands for that of the model's file, since mlx-lm does not say.
    rope_traditional: bool | None = False
    # The weights that peft saved of the layers that it adapted, which it uses in their place.
    base_weights: dict[str, mx.array] = field(default_factory=dict, repr=False)
    # The paths of the model's embeddings, which no file states: `fitted` fills them in.
    embeddings: frozenset[str] = frozenset()
    # GGUF's architecture, as long as the updates have GGUF's names and order.
    architecture: str | None = None

    @property
    def folder(self) -> Path:
        """Where its files are."""
        return self.path if self.path.is_dir() else self.path.parent

    def factors(self, path: str) -> tuple[mx.array, mx.array]:
        """Two matrices whose product is the update of a layer, laid out as its weight is."""
        low = self.updates[path]
        if path in self.embeddings:
            return low.scale * low.a, low.b
        return low.scale * low.b.swapaxes(-1, -2), low.a.swapaxes(-1, -2)


def _locate(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if os.fspath(source) and path.exists():
        return path
    # A mistyped name among the user's own folders is not sent to the Hub.
    is_local = not isinstance(source, str) or Path(source.partition("/")[0]).is_dir()
    if is_local or (name := HubName.parse(os.fspath(source))) is None:
        raise FileNotFoundError(
            f"The adapter '{source}' does not exist. Give its path, or a name like owner/adapter."
        )
    from lazulite.formats.hub import fetch_adapter

    return fetch_adapter(name)


def is_adapter(source: str | os.PathLike[str]) -> bool:
    """Whether `source` is a local file or folder that holds an adapter, and no model."""
    path = Path(source).expanduser()
    if not (os.fspath(source) and path.exists()):
        return False
    if is_gguf(path):
        return holds_adapter(path)
    if path.is_dir():
        return (path / CONFIG).exists() and not (path / "config.json").exists()
    return path.name in (CONFIG, WEIGHTS, PEFT_WEIGHTS)


def read_adapter(source: str | os.PathLike[str]) -> Adapter:
    """The adapter in a folder, a GGUF file or a safetensors file by its settings, or on the Hub."""
    path = _locate(source)
    if is_gguf(path):
        return _read_gguf(path)
    folder = path if path.is_dir() else path.parent
    if not (folder / CONFIG).exists():
        if (folder / "config.json").exists():
            raise FileNotFoundError(
                f"{folder} holds a whole model, not an adapter. Give it as --model."
            )
        runs.refuse_unfinished(folder)
        raise FileNotFoundError(f"{folder} has no {CONFIG}, so it is not a finished adapter.")
    config = read_settings(folder / CONFIG)
    from_peft = "peft_type" in config
    file = path
    if path.is_dir() or path.name == CONFIG:
        file = folder / (PEFT_WEIGHTS if from_peft else WEIGHTS)
    if not file.exists():
        raise FileNotFoundError(f"{file} is missing. Adapters are read from safetensors only.")
    return (_read_peft if from_peft else _read_mlx)(path, regular(file), config)


def trained_on(folder: Path) -> str | None:
    """The model that the adapter in `folder` was trained on, if its settings name one."""
    config = read_settings(folder / CONFIG)
    name = config.get("model", config.get("base_model_name_or_path"))
    return name if isinstance(name, str) else None


def write_adapter(folder: Path, adapter: Adapter, base_model: str, blocks: Sequence[str]) -> None:
    """Write an adapter for `base_model`, whose blocks have the paths `blocks`."""
    first = next(iter(adapter.updates.values()))
    tensors, keys, lowest = {}, set(), len(blocks)
    for name, update in adapter.updates.items():
        # The layout has one scale for all.
        tensors[f"{name}.lora_a"] = _as_in_mlx(update.a)
        tensors[f"{name}.lora_b"] = _as_in_mlx(update.b) * (update.scale / first.scale)
        inside = [index for index, block in enumerate(blocks) if name.startswith(f"{block}.")]
        keys.add(name.removeprefix(f"{blocks[inside[0]]}.") if inside else name)
        lowest = min([lowest, *inside])
    config = {
        "format_version": FORMAT_VERSION,
        "fine_tune_type": "lora",
        "model": base_model,
        "num_layers": len(blocks) - lowest,
        "lora_parameters": {
            "rank": first.rank,
            "scale": first.scale,
            "dropout": adapter.dropout,
            "keys": sorted(keys),
        },
    }
    if adapter.rope_traditional:
        config["rope_traditional"] = True
    mx.save_safetensors(folder / WEIGHTS, tensors, {"format": "mlx"})
    with atomic_write(folder / CONFIG) as file:
        file.write(json.dumps(config, indent=2).encode() + b"\n")


def write_gguf_adapter(path: Path, adapter: Adapter, dtype: mx.Dtype) -> None:
    """Write an adapter whose updates have GGUF's names and order."""
    assert adapter.architecture is not None
    first = next(iter(adapter.updates.values()))
    alpha, factors = first.scale * first.rank, {}
    for name, update in adapter.updates.items():
        # The file has one alpha for all.
        b = update.b * (update.scale * update.rank / alpha)
        for key, factor in {f"{name}.lora_a": update.a, f"{name}.lora_b": b}.items():
            factors[key] = _as_in_mlx(factor).astype(dtype)
            if not mx.isfinite(factors[key]).all():
                raise ValueError(f"{key} has values too large for {dtype.name}. Use float32.")
    write_stored_adapter(path, StoredAdapter(adapter.architecture, alpha, factors))


def _as_in_mlx(factor: mx.array) -> mx.array:
    """To mlx-lm's layout or from it, in which only the factors of experts are transposed."""
    return factor.swapaxes(1, 2) if factor.ndim == 3 else factor


def _read_mlx(path: Path, file: Path, config: Settings) -> Adapter:
    if config.integer("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise config.error("format_version", f"this Lazulite reads up to {FORMAT_VERSION}. Upgrade")
    check_mlx_settings(config)
    parameters = config.section("lora_parameters")
    scale = parameters.number("scale")
    pairs = _pairs(file, mx.load(file, format="safetensors"), _MLX_NAME, from_peft=False)
    updates = {name: LowRank(a, b, scale) for name, (a, b) in pairs.items()}
    order = config.flag("rope_traditional", False) if "format_version" in config else None
    return Adapter(path, updates, _dropout(parameters, "dropout"), rope_traditional=order)


def _read_gguf(path: Path) -> Adapter:
    architecture, alpha, factors = read_stored_adapter(path)
    pairs = _pairs(path, factors, _MLX_NAME, from_peft=False).items()
    updates = {name: LowRank(a, b, alpha / a.shape[-1] or 1.0) for name, (a, b) in pairs}
    return Adapter(path, updates, follows_ties=False, architecture=architecture)


def _read_peft(path: Path, file: Path, config: Settings) -> Adapter:
    check_peft_settings(config)
    tensors = mx.load(file, format="safetensors")
    copies = {
        f"{copy[1]}.weight": tensors.pop(name)
        for name in list(tensors)
        if len(name) <= _LONGEST_NAME and (copy := _PEFT_COPY.fullmatch(name))
    }
    alphas, updates = config.section("alpha_pattern"), {}
    patterns = {key: _layer_pattern(key, config) for key in alphas.values}
    for name, (a, b) in _pairs(file, tensors, _PEFT_NAME, from_peft=True).items():
        own = [key for key, pattern in patterns.items() if pattern.fullmatch(name)]
        alpha = alphas.number(own[0]) if own else config.number("lora_alpha", 8)
        rank = a.shape[1]
        divisor = math.sqrt(rank) if config.flag("use_rslora", False) else rank
        updates[name] = LowRank(a, b, alpha / divisor)
    dropout = _dropout(config, "lora_dropout")
    return Adapter(path, updates, dropout, follows_ties=False, base_weights=copies)


def _layer_pattern(key: str, config: Settings) -> re.Pattern[str]:
    """What matches the paths of the layers that a key of `alpha_pattern` stands for."""
    if _may_backtrack(key):
        raise config.error("alpha_pattern", "a pattern could take too long. Merge it with peft")
    try:
        with warnings.catch_warnings(action="error"):
            return re.compile(rf"(.*\.)?({key})")
    except (re.error, OverflowError, RecursionError, ValueError, Warning) as error:
        raise config.error("alpha_pattern", f"a pattern is not valid: {error}") from None


def _may_backtrack(pattern: str) -> bool:
    """Whether a regular expression repeats a group, or has more choices than a name needs."""
    if len(pattern) > 10 * _LONGEST_NAME:
        return True
    repeats = sum(map(pattern.count, "*+{"))
    choices = math.prod(part.count("|") + 1 for part in pattern.split("(")) << pattern.count("?")
    return bool(re.search(r"\)[*+{]|\(\?[^:!=<]", pattern)) or choices * 30**repeats > 10**6


def _dropout(config: Settings, name: str) -> float:
    dropout = config.number(name) if config.get(name) else 0.0
    if dropout >= 1:
        raise config.error(name, "it must be below 1")
    return dropout


def _pairs(
    file: Path, tensors: Mapping[str, mx.array], naming: re.Pattern[str], *, from_peft: bool
) -> dict[str, tuple[mx.array, mx.array]]:
    """The two factors for each layer, in float32."""
    factors: dict[str, dict[str, mx.array]] = {}
    for name, tensor in sorted(tensors.items()):
        parts = naming.fullmatch(name) if len(name) <= _LONGEST_NAME else None
        if not parts or tensor.ndim not in ((2,) if from_peft else (2, 3)) or not tensor.size:
            raise ValueError(f"{file} holds {name}, which is no LoRA matrix. Give a plain adapter.")
        if not mx.isfinite(tensor).all():
            raise ValueError(f"{file} holds NaN or infinity in {name}. Train the adapter again.")
        pair, which = factors.setdefault(parts[1], {}), parts[2].lower()
        if which in pair:
            raise ValueError(f"{file} holds {name} under two names. Give a single adapter.")
        pair[which] = (tensor.T if from_peft else _as_in_mlx(tensor)).astype(mx.float32)
    if not factors:
        raise ValueError(f"{file} holds no LoRA matrices.")
    for name, pair in factors.items():
        if len(pair) != 2 or pair["a"].swapaxes(-1, -2).shape[:-1] != pair["b"].shape[:-1]:
            raise ValueError(f"{file} lacks two matrices of one rank for {name}. It is damaged.")
    return {name: (pair["a"], pair["b"]) for name, pair in factors.items()}
