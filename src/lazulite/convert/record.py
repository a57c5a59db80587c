"""What a run leaves so that its result can be checked after quantizing: a probe, and sample tokens.

They are the user's data. So they lie beside the tokenized data in the run's cache, and are never
written into a model or an adapter.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import lazulite.core as mx
from lazulite.convert.probe import Probe
from lazulite.convert.quantization import PRESETS
from lazulite.files.text import regular
from lazulite.formats import Tensor, expanded
from lazulite.formats.runs import CHECKPOINT

_FILE = "cache/probe.safetensors"
_PIECES, _PIECE_BYTES = 64, 4096


class Record(NamedTuple):
    """A probe, and the `tokens` of some training examples to calibrate on.

    For an adapter, `base` is the `weights_digest` of its model, after the `preset` of `--quantize`.
    """

    probe: Probe
    tokens: Sequence[int]
    base: str
    preset: str | None


def weights_digest(tensors: Mapping[str, Tensor]) -> str:
    """It tells a model's quantizations apart, whatever the files that hold them."""
    digest = hashlib.sha256()
    matrices = sorted(name for name, tensor in tensors.items() if len(tensor.shape) == 2)
    for name in matrices[:: len(matrices) // 16 + 1]:
        # Adding zero drops the sign of a zero, which depends on the layout.
        digest.update(bytes(mx.contiguous(expanded(tensors[name][:1], mx.float32) + 0.0)))
    return digest.hexdigest()


def write_record(folder: Path, record: Record) -> None:
    """Keep the record of the model or the adapter that is in `folder` now."""
    probe = record.probe
    arrays = {name: value for name, value in vars(probe).items() if isinstance(value, mx.array)}
    about = {"effect": probe.effect, "base": record.base, "preset": record.preset}
    about["files"] = _files_digest(folder)
    (folder / _FILE).parent.mkdir(exist_ok=True)
    mx.save_safetensors(
        folder / _FILE, arrays | {"tokens": mx.array(record.tokens)}, {"about": json.dumps(about)}
    )


def read_record(path: Path, vocab_size: int) -> Record | None:
    """The record of a run's folder or file of weights, unless it is missing, stale or damaged."""
    folder = path.parent if path.suffix in (".safetensors", ".json") else path
    try:
        arrays, metadata = mx.load(regular(folder / _FILE), return_metadata=True)
        about, tokens = json.loads(metadata["about"]), arrays.pop("tokens")
        probe = Probe(**arrays, effect=float(about["effect"]))
        preset = about.get("preset") if about.get("preset") in PRESETS else None
        if about["files"] == _files_digest(folder) and _is_sound(probe, tokens, vocab_size):
            return Record(probe, tokens.tolist(), str(about["base"]), preset)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def _is_sound(probe: Probe, tokens: mx.array, vocab_size: int) -> bool:
    limits = [
        (tokens, 1, vocab_size),
        (probe.inputs, 2, vocab_size),
        (probe.best, 2, vocab_size),
        (probe.places, 1, probe.inputs.size),
    ]
    return (
        all(a.ndim == axes and 0 <= a.min().item() <= a.max().item() < n for a, axes, n in limits)
        and probe.log_shares.shape == probe.best.shape == (len(probe.places), probe.best.shape[1])
        and bool(mx.isfinite(probe.log_shares + probe.effect).all())
    )


def _files_digest(folder: Path) -> str:
    """Of pieces from all over the files of weights."""
    digest = hashlib.sha256()
    for path in sorted(set(folder.glob("*.safetensors")) - {folder / CHECKPOINT}):
        with regular(path).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            for piece in range(_PIECES):
                file.seek(size * piece // _PIECES)
                digest.update(file.read(_PIECE_BYTES))
    return digest.hexdigest()
