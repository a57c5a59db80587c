"""The models that a server has loaded. A request chooses among them, and can load nothing."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import lazulite.core as mx
from lazulite.embedding import Embedder, Reranker, encoder_task, load_encoder
from lazulite.engine import Engine
from lazulite.formats.adapters import Adapter, read_adapter
from lazulite.formats.sources import Source
from lazulite.loading import filler, load
from lazulite.models import LanguageModel
from lazulite.models.loading import read_model
from lazulite.serve.errors import ApiError
from lazulite.text import Tokenizer, check_draft
from lazulite.text.dialects import Dialect
from lazulite.text.loading import open_tokenizer

Models: TypeAlias = Source | Sequence[Source] | Mapping[str, Source]

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Generator:
    """A language model, alone or with one of its adapters."""

    name: str
    engine: Engine
    tokenizer: Tokenizer
    dialect: Dialect
    base: str

    @property
    def adapter(self) -> str | None:
        return None if self.name == self.base else self.name


Served: TypeAlias = Generator | Embedder | Reranker
_S = TypeVar("_S", Generator, Embedder, Reranker)
TASKS = {Generator: "generate", Embedder: "embed", Reranker: "rerank"}


class Catalog:
    """Models by name, in the order in which they were given."""

    def __init__(self, models: Mapping[str, Served]) -> None:
        self.models, self.loaded_at = models, int(time.time())
        self.engines = {m.base: m.engine for m in models.values() if isinstance(m, Generator)}

    def named(self, name: str) -> Served:
        if name not in self.models:
            message = f"There is no model {name!r:.100}. There are: {', '.join(self.models)}."
            raise ApiError(404, message, code="model_not_found", param="model")
        return self.models[name]

    def find(self, name: str | None, kind: type[_S]) -> tuple[str, _S]:
        """The model of that name, or else the first of its kind."""
        able = {name: model for name, model in self.models.items() if isinstance(model, kind)}
        if name:
            self.named(name)
        if (chosen := name or next(iter(able), "")) in able:
            return chosen, able[chosen]
        subject = f"{name} cannot" if name else "No model here can"
        remedy = f"Use {', '.join(able)}" if able else "Start the server with one that can"
        raise ApiError(400, f"{subject} {TASKS[kind]}. {remedy}.", param="model")


def by_name(models: Models) -> dict[str, Source]:
    """The sources under the names that requests will use."""
    if isinstance(models, Mapping):
        named = dict(models)
    else:
        sources = [models] if isinstance(models, str | os.PathLike) else models
        named = {os.fspath(source): source for source in sources}
    if not named:
        raise ValueError("There must be a model to serve.")
    return named


def load_catalog(
    sources: Mapping[str, Source],
    adapters: Mapping[str, Source],
    *,
    draft_model: Source | None,
    max_memory: int | None,
    max_damage: float | None,
    loading: Mapping[str, Any],
    running: Mapping[str, Any],
) -> Catalog:
    """Load it all, with the keywords of `load` and of `Engine`."""
    if twice := adapters.keys() & sources.keys():
        raise ValueError(f"{min(twice)} is the name of both a model and an adapter.")
    read = {name: read_adapter(path) for name, path in adapters.items()}
    models: dict[str, Served] = {}
    loaded: dict[str, tuple[LanguageModel, Tokenizer]] = {}
    for name, source in sources.items():
        if encoder_task(source, loading["model_code"]):
            models[name] = load_encoder(source, **loading)
        else:
            fill = filler(
                loading["dtype"], loading["quantize"], None, None, max_damage, [*read.values()]
            )
            model, checkpoint = read_model(source, loading["tokenizer"], loading["model_code"])
            fill(model, checkpoint)
            loaded[name] = model, open_tokenizer(checkpoint)
    if not loaded and (adapters or draft_model):
        raise ValueError("Adapters and a draft model need a model that generates text.")

    draft = None
    if draft_model is not None:
        draft, draft_tokenizer = load(draft_model, **{**loading, "tokenizer": None})
        check_draft(next(iter(loaded.values()))[1], draft_tokenizer)
    adapters_of: dict[str, dict[str, Adapter]] = {name: {} for name in loaded}
    for name, adapter in read.items():
        adapters_of[_base_of(name, adapter, loaded)][name] = adapter

    share = (max_memory or _usual_memory()) // max(len(loaded), 1)
    for base, (model, tokenizer) in loaded.items():
        own = adapters_of[base]
        engine = Engine(model, max_memory=share, draft_model=draft, adapters=own, **running)
        engine.warm_up()
        dialect, draft = Dialect(tokenizer), None
        models |= {name: Generator(name, engine, tokenizer, dialect, base) for name in (base, *own)}
    return Catalog({name: models[name] for name in (*sources, *adapters)})


def _base_of(
    name: str, adapter: Adapter, loaded: Mapping[str, tuple[LanguageModel, Tokenizer]]
) -> str:
    """The model that is named before a colon, or else the first that the adapter fits."""
    *earlier, last = [base for base in loaded if name.startswith(f"{base}:")] or loaded
    for base in earlier:
        try:
            Engine(loaded[base][0], adapters={name: adapter})
        except ValueError:
            continue
        return base
    return last


def _usual_memory() -> int:
    """Half of what the weights leave of the machine's memory, or of the container's."""
    sizes = [int(mx.device_info(mx.cpu)["memory_size"])]
    for path in map(Path, _CGROUP_LIMITS):
        if path.is_file() and (text := path.read_text().strip()).isdigit():
            sizes.append(int(text))
    return max(min(sizes) - mx.get_active_memory(), min(sizes) // 4) // 2
