"""Finding the class of a model: among the user's, or in the file of this package that has it."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

from lazulite.formats import Settings, TokenizerData
from lazulite.models.base import FAMILIES, LanguageModel
from lazulite.models.spelling.gguf import GGUFSpelling
from lazulite.models.spelling.multimodal import SHARED_WRAPPERS, Wrapper

Family: TypeAlias = type[LanguageModel]

# For new models, and for files whose layout is older than `model_type`.
DEFAULT_TYPE = "llama"
_TABLE_MODELS = ("mlp", "regression")
_EXPERTS = "expert_count"
_PACKAGE = Path(__file__).parent


def registered(model_type: str) -> Family | None:
    """The class that is registered for `model_type`, if there is one."""
    families = _families(model_type) if model_type else ()
    return next((family for family in families if model_type in family.model_types), None)


def family_of(settings: Settings, own: Sequence[Family] = ()) -> Family:
    """The class for the settings' `model_type`. If `own` classes are given, it is one of them."""
    name = settings.text("model_type")
    for own_family in own:
        if name in own_family.model_types:
            return own_family
    if own:
        raise settings.error("model_type", f"--model-code defines only {_listed(own, _types)}")
    if name in _TABLE_MODELS:
        raise settings.error("model_type", "that is no language model. Use `lazulite predict`")
    if family := registered(name):
        return family
    raise settings.error(
        "model_type",
        f"only {_listed(list(_families()), _types)} are supported. "
        "To run another architecture, name a file that defines it with --model-code",
    )


def wrapper_of(model_type: str, own: Sequence[Family] = ()) -> Wrapper | None:
    """What finds the text model in a multimodal `model_type`, unless a class runs all of it."""
    if any(model_type in family.model_types for family in own) or registered(model_type):
        return None
    declared = [wrapper for family in (*own, *_families(model_type)) for wrapper in family.wrappers]
    return next((w for w in (*declared, *SHARED_WRAPPERS) if w.model_type == model_type), None)


def gguf_spelling_of(metadata: Settings, own: Sequence[Family] = ()) -> GGUFSpelling:
    """What reads a GGUF file of the metadata's architecture."""
    key = "general.architecture"
    name = metadata.text(key)
    has_experts = bool(metadata.get(f"{name}.{_EXPERTS}"))
    for families in (own, _families(name)):
        # A dense family may share its architecture with one that has experts.
        other = None
        for gguf in (family.gguf for family in families):
            if gguf is not None and name in gguf.architectures:
                if (_EXPERTS in gguf.keys.values()) == has_experts:
                    return gguf
                other = other or gguf
        if other is not None:
            return other
    known = _listed([*own, *_families()], _architectures)
    raise metadata.error(key, f"only {known} are supported")


def family_tokenizer(data: TokenizerData) -> TokenizerData:
    """A tokenizer under the rules of the family that it came with, if that is a known one."""
    if data.model_type and (wrapper := wrapper_of(data.model_type)):
        data = replace(data, model_type=wrapper.tokenizer_type or wrapper.text_type)
    family = registered(data.model_type)
    return data if family is None else family.overrule_tokenizer(data)


def built_in_families() -> list[Family]:
    """Every family of this package. It imports them all."""
    return [family for family in _families() if family.is_built_in()]


def run_model_code(file: str | os.PathLike[str] | None) -> list[Family]:
    """Run a user's file, if one is named, and return its models. They are not registered."""
    if file is None:
        return []
    path = Path(file).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"--model-code names {path}, which is not a Python file.")
    # Importing would prefer cached bytecode beside the file, which the user has not named.
    module = ModuleType(f"lazulite_model_code_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    before = len(FAMILIES)
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise ValueError(_failure(path, error)) from error
    finally:
        FAMILIES[before:] = [
            family for family in FAMILIES[before:] if family.__module__ != module.__name__
        ]
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    families = [c for c in classes if issubclass(c, LanguageModel) and "model_types" in vars(c)]
    if own := [family for family in reversed(families) if not family.is_built_in()]:
        return own
    raise ValueError(
        f"{path} defines no model. It needs a subclass of lazulite.models.LanguageModel "
        'with a line such as model_types = ("my_model",).'
    )


def _failure(path: Path, error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    where = f" at line {lines[-1]}" if lines else ""
    return f"{path} failed{where}: {type(error).__name__}: {error}"


def _families(wanted: str | None = None) -> Iterator[Family]:
    """The registered classes, the user's latest first, and then those of this package's files.

    Only the files that quote the `wanted` name are imported. Reading them all is far quicker.
    """
    yield from (family for family in reversed(FAMILIES) if not family.is_built_in())
    imported = [family for family in FAMILIES if family.is_built_in()]
    yield from imported
    for file in sorted(_PACKAGE.glob("[!_.]*.py")):
        if wanted is None or f'"{wanted}"' in file.read_text(encoding="utf-8"):
            module = import_module(f"{__package__}.{file.stem}").__name__
            yield from [f for f in FAMILIES if f.__module__ == module and f not in imported]


def _types(family: Family) -> Sequence[str]:
    return family.model_types


def _architectures(family: Family) -> Sequence[str]:
    return [] if family.gguf is None else list(family.gguf.architectures)


def _listed(families: Sequence[Family], names: Callable[[Family], Sequence[str]]) -> str:
    return ", ".join(sorted({name for family in families for name in names(family)}))
