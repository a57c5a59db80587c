"""What tells the folder of a training run from that of a finished model."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

CHECKPOINT = "checkpoint.safetensors"
_FINISHED_MARKS = ("config.json", "adapter_config.json")


def has_checkpoint(folder: Path) -> bool:
    """Whether a run saved a checkpoint in `folder`. Other programs use the same name."""
    if not (folder / CHECKPOINT).is_file():
        return False
    try:
        with safe_open(folder / CHECKPOINT, "numpy") as file:
            return {"identity", "progress"} <= set(file.metadata() or ())
    except SafetensorError:
        return False


def is_finished(folder: Path) -> bool:
    """Whether `folder` has the file that a model or an adapter is given last."""
    return any((folder / name).exists() for name in _FINISHED_MARKS)


def refuse_unfinished(folder: Path) -> None:
    """Raise if `folder` has a run's checkpoint, and no model or adapter yet."""
    if has_checkpoint(folder) and not is_finished(folder):
        raise FileNotFoundError(
            f"The run in {folder} is not finished. Repeat its command with --resume."
        )
