"""The finished blocks of a calibration, kept beside its destination until that is written."""

import hashlib
import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import lazulite.core as mx
from lazulite.convert.grids import AnyScheme, Scheme
from lazulite.formats import Blocks, Packed, Quantized
from lazulite.formats.matrices import Reordered
from lazulite.utils import tree_flatten, tree_map_with_path

_STATE = "state.safetensors"

_log = logging.getLogger(__name__)


class Journal:
    """It serves only a run with the same settings, and whose `sources` have not changed."""

    def __init__(self, destination: Path, sources: Iterable[Path], *settings: object) -> None:
        target = destination.resolve()
        name = hashlib.sha256(bytes(target)).hexdigest()[:12]
        self.folder = target.parent / f".{target.name[:40]}.calibration-{name}"
        files = [f for s in sources for f in (sorted(s.iterdir()) if s.is_dir() else [s])]
        stamps = [
            (file.resolve(), file.stat().st_size, file.stat().st_mtime_ns)
            for file in files
            if file.is_file() and not file.name.startswith(".")
        ]
        self._origin, self._key = (stamps, settings), ""

    def resume(self, state: Any, settings: object) -> tuple[int, Any]:
        """How many blocks are done, and the state after them. With none, that is `state`."""
        self._key = hashlib.sha256(repr((self._origin, settings)).encode()).hexdigest()
        try:
            saved, about = mx.load(self.folder / _STATE, return_metadata=True)
            if about["key"] == self._key:
                done = int(about["blocks"])
                for index in range(done):
                    mx.load(self._file(index))
                state = tree_map_with_path(lambda path, _: saved[path], [state])[0]
                _log.warning("Resuming the calibration after block %d.", done)
                return done, state
        except (OSError, ValueError, RuntimeError, KeyError):
            pass
        self.remove()
        return 0, state

    def matrices(
        self, blocks: int, schemes: Mapping[str, AnyScheme], orders: Mapping[str, mx.array]
    ) -> Iterator[tuple[str, Packed]]:
        """Those of the first `blocks`, in the order of their making."""
        for index in range(blocks):
            saved, about = mx.load(self._file(index), return_metadata=True)
            for name in about["names"].split():
                matrix: Packed
                if isinstance(scheme := schemes[name], Scheme):
                    words, scales, biases = (saved[f"{name}.{part}"] for part in range(3))
                    matrix = Quantized(words, scales, biases, scheme.group_size, scheme.bits)
                else:
                    matrix = Blocks(saved[f"{name}.0"], scheme)
                yield name, Reordered(matrix, orders[name]) if name in orders else matrix

    def record(self, index: int, matrices: Mapping[str, Packed], state: Any) -> None:
        """Keep a block's results. Each file appears whole, and the state's comes last."""
        self.folder.mkdir(exist_ok=True)
        parts = {f"{n}.{i}": part for n, m in matrices.items() for i, part in enumerate(m.parts)}
        mx.save_safetensors(self._file(index), parts, {"names": " ".join(matrices)})
        about = {"key": self._key, "blocks": str(index + 1)}
        mx.save_safetensors(self.folder / _STATE, dict(tree_flatten([state])), about)

    def remove(self) -> None:
        """Delete what was kept."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def _file(self, index: int) -> Path:
        return self.folder / f"block-{index}.safetensors"
