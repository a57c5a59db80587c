"""What a model declares about the way from a text to its embedding or its score.

sentence-transformers keeps that in small files beside the model. A checkpoint carries them as they
are, by their paths in the folder, and only embedding and GGUF need to understand them.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import lazulite.core as mx
from lazulite.core.io import safetensors
from lazulite.files.source import Snapshot
from lazulite.files.text import decode_text, parse_json, parse_object, read_bytes, regular
from lazulite.formats.settings import Settings

Files: TypeAlias = Mapping[str, bytes]

MODULES = "modules.json"
ENCODER_SETTINGS = "sentence_bert_config.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
# Each way of pooling, and its flag in older files. Those that are on are joined in this order.
POOLINGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}

_ENCODER_SETTINGS = r"sentence_[a-z-]+_config\.json"
_TOP_FILES = re.compile(rf"{re.escape(MODULES)}|{re.escape(MODEL_SETTINGS)}|{_ENCODER_SETTINGS}")
_FOLDER = r"\w[\w.-]{0,99}"
_USUAL_FOLDER = r"\d+_(?!Transformer)\w{1,80}"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_MODULE_FILES = ("config.json", *_WEIGHTS)
_LIBRARY = "sentence_transformers."
_AFTER_POOLING = ("Dense", "Normalize", "LayerNorm", "Dropout")


class Step(NamedTuple):
    """A module that follows the pooling. `kind` is its class."""

    kind: str
    settings: Settings
    weights: dict[str, mx.array]


@dataclass(frozen=True)
class Pipeline:
    """The files, read. A model that declares nothing has these defaults.

    Attributes:
        pooling: Names among `POOLINGS`, whose results are joined.
        pools_prompt: Whether the tokens of a prompt count in the pooling.
        max_length: The most tokens that a text should have.
        settings: Those of `MODEL_SETTINGS`, such as the prompts.
    """

    pooling: tuple[str, ...] = ()
    pools_prompt: bool = True
    steps: tuple[Step, ...] = ()
    max_length: int | None = None
    lowercases: bool = False
    settings: Settings = field(default_factory=lambda: Settings(MODEL_SETTINGS))


def files_among(listing: Collection[str]) -> list[str]:
    """Those of a repository's files that belong to its pipeline."""
    if MODULES not in listing:
        return []
    folders = {name.partition("/")[0] for name in listing if re.match(f"{_USUAL_FOLDER}/", name)}
    inner = [name for folder in sorted(folders) for name in _module_files(folder, listing)]
    return sorted(filter(_TOP_FILES.fullmatch, listing)) + inner


def is_pipeline_file(name: str) -> bool:
    """Whether a file with that path, in an archive, may be part of a pipeline."""
    folder, _, file = name.partition("/")
    is_inner = re.fullmatch(_FOLDER, folder) is not None and file in _MODULE_FILES
    return is_inner or _TOP_FILES.fullmatch(name) is not None


def is_pipeline_part(path: Path) -> bool:
    """Whether a file or a folder beside a model holds nothing but a part of its pipeline."""
    if not path.is_dir():
        return _TOP_FILES.fullmatch(path.name) is not None
    is_usual = re.fullmatch(rf"\d+_(Pooling|{'|'.join(_AFTER_POOLING)})", path.name) is not None
    return is_usual and all(file.name in _MODULE_FILES for file in path.iterdir())


def read_pipeline_files(folder: Path) -> tuple[Path, Files]:
    """The folder that holds the model itself, and the files as they would lie beside it.

    A list of modules that makes no sense is left for `read_pipeline` to refuse.
    """
    if not (folder / MODULES).is_file():
        return folder, {}
    files = _top_files(folder)
    try:
        modules = _modules(files, folder)
    except ValueError:
        return folder, files
    for name in filter(None, (module.text("path", "") for module in modules[1:])):
        present = [f"{name}/{file}" for file in _MODULE_FILES if (folder / name / file).exists()]
        files |= {file: read_bytes(regular(folder / file)) for file in _module_files(name, present)}
    # The earliest versions gave the model a folder of its own.
    if (inner := folder / modules[0].text("path", "")) != folder and inner.is_dir():
        listed = [{**modules[0].values, "path": ""}, *(module.values for module in modules[1:])]
        return inner, files | _top_files(inner) | {MODULES: _json(listed)}
    return folder, files


def declares_pooling(files: Files) -> bool:
    """Whether the pipeline gives embeddings, whether or not it can be run."""
    return re.search(rb'\.Pooling"', files.get(MODULES, b"")) is not None


def read_pipeline(files: Files, folder: Path) -> Pipeline:
    """What the `files` of `folder` declare. A module or a setting that we lack is refused."""
    if MODULES not in files:
        return Pipeline()
    modules = _modules(files, folder)
    for place, module in enumerate(modules):
        allowed = (("Transformer",), ("Pooling",), _AFTER_POOLING)[min(place, 2)]
        if not module.text("type").startswith(_LIBRARY) or _kind(module) not in allowed:
            raise ValueError(
                f"{folder / MODULES} lists {module.text('type'):.100}, but only a Transformer, a "
                f"Pooling and then {', '.join(_AFTER_POOLING)} are supported, in that order."
            )

    settings = _settings(files, folder, MODEL_SETTINGS)
    if settings.text("model_type", "CrossEncoder") not in ("SentenceTransformer", "CrossEncoder"):
        raise settings.error("model_type", "only dense embeddings and cross-encoders are supported")
    named = sorted(name for name in files if re.fullmatch(_ENCODER_SETTINGS, name))
    encoder = _settings(files, folder, ENCODER_SETTINGS if not named else named[0])
    max_length = encoder.integer("max_seq_length") if "max_seq_length" in encoder else None
    lowercases = encoder.flag("do_lower_case", False)
    _refuse_other_uses(encoder)
    if len(modules) == 1:
        return Pipeline(max_length=max_length, lowercases=lowercases, settings=settings)

    pooling, *steps = (_step(files, folder, module) for module in modules[1:])
    modes, pools_prompt = _pooling(pooling.settings)
    return Pipeline(modes, pools_prompt, tuple(steps), max_length, lowercases, settings)


def pipeline_files(
    pooling: str | None, dims: int, normalizes: bool, encoder: Any, model: Any
) -> dict[str, bytes]:
    """The files of a simple pipeline, with the settings of its `encoder` and its whole `model`."""
    kinds = ["Transformer", *(["Pooling", "Normalize"][: 1 + normalizes] if pooling else [])]
    modules = [
        {
            "idx": place,
            "name": str(place),
            "path": f"{place}_{kind}" if place else "",
            "type": f"{_LIBRARY}models.{kind}",
        }
        for place, kind in enumerate(kinds)
    ]
    files = {MODULES: modules, ENCODER_SETTINGS: encoder, MODEL_SETTINGS: model}
    if pooling:
        flags = {flag: mode == pooling for mode, flag in POOLINGS.items()}
        files["1_Pooling/config.json"] = {"word_embedding_dimension": dims, **flags}
    return {name: _json(contents) for name, contents in files.items() if contents}


def _top_files(folder: Path) -> dict[str, bytes]:
    files = (file for file in sorted(folder.iterdir()) if _TOP_FILES.fullmatch(file.name))
    return {file.name: read_bytes(regular(file)) for file in files}


def _module_files(folder: str, listing: Collection[str]) -> list[str]:
    """A module's settings, and one copy of its weights."""
    config, *weights = (f"{folder}/{file}" for file in _MODULE_FILES)
    return [config] * (config in listing) + [name for name in weights if name in listing][:1]


def _modules(files: Files, folder: Path) -> list[Settings]:
    origin = str(folder / MODULES)
    match parse_json(decode_text(files[MODULES], origin), origin):
        case [[_, *_] as listed] if all(isinstance(entry, dict) for entry in listed):
            modules = [Settings(origin, entry) for entry in listed]
        case _:
            raise ValueError(f"{origin} must hold a list of modules.")
    for module in modules:
        if not re.fullmatch(f"({_FOLDER})?", module.text("path", "")):
            raise module.error("path", "it must be the name of a folder beside that file")
    return modules


def _kind(module: Settings) -> str:
    return module.text("type").rpartition(".")[2]


def _settings(files: Files, folder: Path, name: str) -> Settings:
    origin = str(folder / name)
    return Settings(origin, parse_object(decode_text(files.get(name, b"{}"), origin), origin))


def _step(files: Files, folder: Path, module: Settings) -> Step:
    kind, path = _kind(module), module.text("path", "")
    if f"{path}/config.json" not in files and kind not in ("Normalize", "Dropout"):
        raise FileNotFoundError(
            f"{folder / path / 'config.json'} is missing, but {MODULES} lists that module. "
            "Download it again."
        )
    weights: dict[str, mx.array] = {}
    for name in _module_files(path, files):
        source = Snapshot(str(folder / name), bytearray(files[name]))
        if name.endswith(".safetensors"):
            weights = safetensors.read(source)[0]
        elif name.endswith(".bin"):
            from lazulite.formats.pytorch import read_pytorch

            weights = read_pytorch(source)
    return Step(kind, _settings(files, folder, f"{path}/config.json"), weights)


def _pooling(settings: Settings) -> tuple[tuple[str, ...], bool]:
    flagged = [mode for mode, flag in POOLINGS.items() if settings.flag(flag, False)]
    modes = settings.get("pooling_mode", flagged or "mean")
    modes = modes if isinstance(modes, list) else [modes]
    if not modes or any(mode not in list(POOLINGS) for mode in modes):
        raise settings.error("pooling_mode", f"only {', '.join(POOLINGS)} are supported")
    pools_prompt = settings.flag("include_prompt", True)
    settings.refuse_unknown({*settings.asked, "*embedding_dimension"}, {})
    return tuple(modes), pools_prompt


def _refuse_other_uses(encoder: Settings) -> None:
    """Newer files say which of the model's outputs they take, and from what kinds of input."""
    outputs = ("last_hidden_state", "logits")
    usual = [{"text": {"method": "forward", "method_output_name": name}} for name in outputs]
    if encoder.get("modality_config", usual[0]) not in usual:
        raise encoder.error("modality_config", "only plain text is supported")
    tasks = ("feature-extraction", "sequence-classification")
    if encoder.text("transformer_task", tasks[0]) not in tasks:
        raise encoder.error("transformer_task", f"only {' and '.join(tasks)} are supported")
    encoder.refuse_unknown({*encoder.asked, "module_output_name", "unpad_inputs"}, {})


def _json(contents: object) -> bytes:
    return (json.dumps(contents, indent=2) + "\n").encode()
