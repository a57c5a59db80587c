"""A description of this installation, and checks that it computes correctly."""

import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import TypedDict

import lazulite.core as mx
from lazulite import __version__
from lazulite.core.runtime.gpu_approval import current_record, record_path
from lazulite.doctor.basics import basic_checks
from lazulite.doctor.gpu import gpu_checks
from lazulite.files.atomic import atomic_write

__all__ = ["Report", "diagnose", "record_gpu_verdict"]

_PACKAGES = ("numpy", "tokenizers", "sentencepiece", "safetensors", "huggingface_hub", "jinja2")


class Report(TypedDict):
    """What `diagnose` finds. A check's result is "ok", or else says what went wrong."""

    versions: dict[str, str | None]
    platform: str
    instruction_set: str
    instruction_sets: list[str]
    threads: int
    devices: list[str]
    gpu: dict[str, str | int]
    checks: dict[str, str]


def diagnose(*, check_gpu: bool = True) -> Report:
    """Versions, hardware, and the results of the self-checks.

    The CPU is checked against plain Python, and each kernel of a GPU against the CPU.
    """
    gpu = mx.metal.device_info() if check_gpu else {}
    with mx.stream(mx.cpu):
        checks = {name: _outcome(check) for name, check in basic_checks().items()}
        if gpu:
            checks |= {f"gpu {name}": _outcome(check) for name, check in gpu_checks().items()}
    return {
        "versions": {
            "lazulite": __version__,
            "python": platform.python_version(),
            **{name: _installed_version(name) for name in _PACKAGES},
        },
        "platform": platform.platform(),
        "instruction_set": mx.instruction_set(),
        "instruction_sets": mx.instruction_sets(),
        "threads": mx.get_num_threads(),
        "devices": [kind.name for kind in (mx.cpu, mx.gpu) if mx.is_available(mx.Device(kind))],
        "gpu": gpu,
        "checks": checks,
    }


def record_gpu_verdict(report: Report) -> bool:
    """Make the GPU the default device of later processes if it passed, and the CPU if it failed.

    Returns whether it passed. A report that did not check a GPU changes nothing.
    """
    if not report["gpu"]:
        return False
    path = Path(record_path())
    if any(result != "ok" for result in report["checks"].values()):
        path.unlink(missing_ok=True)
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(current_record())
    return True


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _outcome(check: Callable[[], None]) -> str:
    try:
        check()
    except Exception as error:
        return f"failed: {error}"
    return "ok"
