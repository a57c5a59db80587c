"""What counts as public in the package, for the tools that pin it and document it."""

import ast
import contextlib
import enum
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator, Sequence
from inspect import Parameter, Signature
from types import ModuleType
from typing import Any

import lazulite
from lazulite import nn

_INTERNAL = {"cli", "commands", "doctor", "files", "loading"}
# In these packages the submodules are public too. The others export all that is public.
_OPEN = {"nn", "optimizers"}
# These packages export more, for each other. Only what the manual shows of them is public.
SHOWN = {
    "lazulite.compat": ("install", "is_installed"),
    "lazulite.convert": (
        *("convert", "inspect", "save_model"),
        *("Converted", "Summary", "TensorSummary"),
    ),
    "lazulite.embedding": ("Embedder", "Reranker", "TooLong"),
    "lazulite.extension": (
        "Node",
        "broadcasting",
        "op",
        "register_rules",
        "stacked",
        "unbroadcast",
    ),
    "lazulite.formats": ("read_checkpoint",),
    "lazulite.formats.downloads": ("pull_model", "list_models", "remove_model", "Download"),
    "lazulite.models": (
        *("LanguageModel", "Llama", "Settings", "GGUFSpelling"),
        *("KVCache", "RingCache", "SharedCache", "RecurrentState", "FixedCache"),
        *("Renamed", "Joined", "Stacked", "Changed", "Wrapper"),
    ),
    "lazulite.models.layers": (
        *("Attention", "Rope", "FeedForward", "ShortConvolution", "split_heads", "join_heads"),
        *("Router", "top_experts", "Experts", "ExpertLinear"),
    ),
    "lazulite.text": ("Chat", "Piece", "PromptCache", "Tokenizer", "stream_batch"),
    "lazulite.train": (
        *("train_llama", "evaluate_llama", "Run", "RunSettings", "Task"),
        *("train_mlp", "train_regression", "evaluate_table", "predict", "Predictions", "Predictor"),
    ),
}
# Users are given these and do not make them, so their constructors are free to change.
_RESULTS = {
    *("Converted", "Summary", "TensorSummary", "Llama", "Piece", "Tokenizer"),
    *("Logprobs", "Predictions", "Predictor", "Download"),
}
# The public members of the classes that have others too.
_MEMBERS = {
    **dict.fromkeys(("Renamed", "Joined", "Stacked", "Changed", "RingCache", "Wrapper"), ()),
    "FixedCache": ("attend", "fill"),
    "KVCache": ("append", "attend", "attend_latent"),
    "SharedCache": (),
    "LanguageModel": (
        *("__call__", "build", "make_cache", "model_types", "harmless_settings"),
        *("neutral_settings", "tied_weights", "spelling", "other_spellings", "stored_settings"),
        *("gguf", "float32_weights"),
    ),
    "Llama": ("__call__", "context_length", "make_cache"),
    "RecurrentState": ("scan",),
    "Rope": ("__call__", "context_length", "from_settings"),
    "Request": (),
    "Sampling": (
        *("frequency_penalty", "logit_bias", "min_p", "presence_penalty", "repetition_penalty"),
        *("temp", "top_k", "top_p"),
    ),
    "Settings": ("error", "flag", "get", "integer", "number", "section", "text"),
    "Node": ("attributes", "inputs", "op", "outputs", "stream", "with_inputs"),
    "Predictions": ("classes", "ids", "predictions", "probabilities", "save"),
    "Predictor": ("coefficients", "evaluate", "load", "predict", "save"),
    "Run": ("fit",),
    "RunSettings": (),
    "Tokenizer": ("apply_chat_template", "decode", "encode", "encode_prompt"),
}


def modules() -> Iterator[ModuleType]:
    """The public modules, each package before its parts."""
    yield lazulite
    for found in pkgutil.iter_modules(lazulite.__path__):
        if not found.name.startswith("_") and found.name not in _INTERNAL:
            module = importlib.import_module(f"lazulite.{found.name}")
            yield from _with_parts(module, exported_only=found.name not in _OPEN)


def _with_parts(module: ModuleType, exported_only: bool) -> Iterator[ModuleType]:
    yield module
    for found in pkgutil.iter_modules(getattr(module, "__path__", [])):
        exported = found.name in getattr(module, "__all__", vars(module))
        exported = exported or f"{module.__name__}.{found.name}" in SHOWN
        if not found.name.startswith("_") and (exported or not exported_only):
            part = importlib.import_module(f"{module.__name__}.{found.name}")
            yield from _with_parts(part, exported_only)


def names(module: ModuleType) -> dict[str, Any]:
    """What a module offers, but for other modules, in alphabetical order."""
    offered = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    if module.__name__ in SHOWN:
        offered = {name: getattr(module, name) for name in SHOWN[module.__name__]}
    elif hasattr(module, "__all__"):
        offered = {name: getattr(module, name) for name in module.__all__}
    elif not hasattr(module, "__path__"):
        # What it defines, less the helpers that layers share.
        is_layer = module.__name__.startswith("lazulite.nn.layers.")
        offered = {
            name: value
            for name, value in offered.items()
            if getattr(value, "__module__", None) == module.__name__
            and (not is_layer or hasattr(nn, name))
        }
    order = sorted(offered, key=lambda name: (name.lower(), name))
    return {name: offered[name] for name in order if not inspect.ismodule(offered[name])}


def members(cls: type, *, inherited: bool = False) -> dict[str, Any]:
    """A class's methods, properties and fields. A field is None."""
    if issubclass(cls, enum.Enum):
        return dict.fromkeys(cls.__members__)
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        counts = base is cls or inherited or base.__name__.startswith("_")
        counts = counts or cls.__name__ in _MEMBERS
        if counts and base.__module__.startswith("lazulite"):
            found |= dict.fromkeys(inspect.get_annotations(base))
            for name, value in vars(base).items():
                is_code = hasattr(value, "__get__") and not inspect.ismemberdescriptor(value)
                found[name] = getattr(cls, name, None) if is_code else None
    if cls.__name__ in _MEMBERS:
        return {name: found[name] for name in _MEMBERS[cls.__name__]}
    return {name: found[name] for name in sorted(found) if name[0] != "_" or name == "__call__"}


def is_function(value: Any) -> bool:
    """Whether it is a function or a method, also a native or a wrapped one."""
    is_code = inspect.isroutine(value) or _is_native(value) or hasattr(value, "__wrapped__")
    return is_code and callable(value) and not inspect.isclass(value)


def signature(value: Any) -> Signature | None:
    """How to call a function, a class or a method, without annotations or `self`.

    The defaults are source text. It is None for what is not called, or does not say how.
    """
    if not (is_function(value) or inspect.isclass(value)):
        return None
    if inspect.isclass(value):
        if issubclass(value, enum.Enum | BaseException) or getattr(value, "_is_protocol", False):
            return None
        if value.__name__ in _RESULTS:
            return None
        if _is_native(value.__init__):
            value = value.__init__
    if _is_native(value):
        return _without_self(parse(_native_heading(value)))
    with contextlib.suppress(ValueError):
        parameters = inspect.signature(value).parameters.values()
        plain = [p.replace(annotation=p.empty, default=_source(p.default)) for p in parameters]
        return _without_self(Signature(plain))
    return None


def member_signature(cls: type, name: str) -> Signature | None:
    """Like `signature`, for a method whose first parameter need not be called `self`."""
    value: Any = getattr(cls, name, None)
    found = signature(value)
    if found and inspect.isfunction(inspect.getattr_static(cls, name)):
        first = next(iter(inspect.signature(value).parameters.values()))
        if first.name != "self" and first.kind is not Parameter.VAR_POSITIONAL:
            return Signature(list(found.parameters.values())[1:])
    return found


def parse(text: str) -> Signature:
    """The signature that prints as `text`, such as "(a, /, axis=None)"."""
    definition = ast.parse(f"def f{text}: ...").body[0]
    assert isinstance(definition, ast.FunctionDef)
    given = definition.args
    positional = given.posonlyargs + given.args
    defaults = dict(zip(reversed(positional), reversed(given.defaults), strict=False))
    defaults |= {k: v for k, v in zip(given.kwonlyargs, given.kw_defaults, strict=True) if v}
    sources = {each: _Source(ast.unparse(default)) for each, default in defaults.items()}
    kinds: dict[Any, Sequence[ast.arg | None]] = {
        Parameter.POSITIONAL_ONLY: given.posonlyargs,
        Parameter.POSITIONAL_OR_KEYWORD: given.args,
        Parameter.VAR_POSITIONAL: [given.vararg],
        Parameter.KEYWORD_ONLY: given.kwonlyargs,
        Parameter.VAR_KEYWORD: [given.kwarg],
    }
    return Signature(
        [
            Parameter(each.arg, kind, default=sources.get(each, Parameter.empty))
            for kind, group in kinds.items()
            for each in filter(None, group)
        ]
    )


def docstring(value: Any) -> str:
    """The text that was written for a value, without the signature that nanobind puts first."""
    text = inspect.cleandoc(value.__doc__ or "")
    return re.sub(r"\A(\w+\(.*\)( -> .*)?(\n+|\Z))+", "", text)


class _Source(str):
    """A default value that prints as it would be written."""

    def __repr__(self) -> str:
        return str(self)


def _source(default: Any) -> Any:
    if default is Parameter.empty:
        return default
    if inspect.isroutine(default) or inspect.isclass(default):
        return _Source(default.__name__ if default.__name__.isidentifier() else "...")
    if isinstance(default, enum.Enum):
        return _Source(default.name)
    text = repr(default).replace("lazulite.core.", "")
    try:
        return _Source(ast.unparse(ast.parse(text, mode="eval")))
    except SyntaxError:  # An address, or a dataclass's factory.
        return _Source("...")


def _is_native(value: Any) -> bool:
    return type(value).__name__ in ("nb_func", "nb_method")


def _native_heading(function: Any) -> str:
    heading = function.__doc__.splitlines()[0].replace("lazulite.core.", "")
    return str(heading[heading.index("(") :])


def _without_self(found: Signature) -> Signature:
    return Signature([each for each in found.parameters.values() if each.name != "self"])
