"""The import hook, which answers for the package `mlx` and for its metadata."""

import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType

from lazulite.compat._mlx_lm import REPLACED, ReplacingLoader

MLX_VERSION = "0.32.5"
PATH_ENTRY = str(Path(__file__).parent / "_path")

_ALIASED = {"core", "nn", "optimizers", "utils"}
# The other parts of an installed MLX, which work only with its own core.
_HIDDEN = {"extension", "include", "lib", "share"}


class Finder(DistributionFinder):
    """Stands first in `sys.meta_path`, so an installed MLX is never reached."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in REPLACED:
            return _with_our_kernels(fullname, path)
        package, *parts = fullname.split(".")
        if package != "mlx":
            return None
        if not parts:
            source = Path(PATH_ENTRY, "mlx.py")
            return importlib.util.spec_from_file_location(
                fullname, source, submodule_search_locations=[]
            )
        if parts[0] in _ALIASED:
            return _alias(fullname, ".".join(["lazulite", *parts]))
        if len(parts) > 1 or parts[0] in _HIDDEN or parts[0].startswith("_"):
            return None
        # Other projects install into MLX's namespace, as mlx-data does with `mlx.data`.
        return PathFinder.find_spec(fullname, [os.path.join(entry, "mlx") for entry in sys.path])

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> Iterator[Distribution]:
        context = context or DistributionFinder.Context()
        if (context.name or "mlx").lower() == "mlx" and PATH_ENTRY in context.path:
            yield _Metadata()


def _with_our_kernels(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, path)
    if spec and isinstance(spec.loader, SourceFileLoader):
        spec.loader = ReplacingLoader(name, spec.loader.path)
    return spec


def _alias(name: str, ours: str) -> ModuleSpec | None:
    found = importlib.util.find_spec(ours)
    if found is None:
        return None
    spec = ModuleSpec(name, _AliasLoader(ours), origin=found.origin)
    spec.submodule_search_locations = found.submodule_search_locations
    return spec


class _AliasLoader(importlib.abc.Loader):
    """Gives the module itself, not a copy, so that classes and patches are shared."""

    def __init__(self, ours: str) -> None:
        self.ours = ours

    def exec_module(self, module: ModuleType) -> None:
        # Returning ours from `create_module` would let Python overwrite its `__spec__`.
        sys.modules[module.__name__] = importlib.import_module(self.ours)


class _Metadata(Distribution):
    """What `importlib.metadata` finds for `mlx`. None of it is on disk."""

    def read_text(self, filename: str) -> str | None:
        return {
            "METADATA": (
                f"Metadata-Version: 2.1\nName: mlx\nVersion: {MLX_VERSION}\n"
                "Summary: Lazulite under the name of MLX\n"
            ),
            "top_level.txt": "mlx\n",
        }.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(PATH_ENTRY, path)
