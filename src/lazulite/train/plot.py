"""A run's curves as a picture."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

from lazulite.files.atomic import atomic_write

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
# In the picture's metadata, where it tells a later run that the file may be replaced.
_SIGNATURE = "Drawn by lazulite train"
_TRAINING, _VALIDATION = "#26619c", "#d9730d"
# The first of these that a run reports gets a panel.
_SCORES = {
    "val_accuracy": "Validation accuracy",
    "val_r2": "Validation R²",
    "val_bits_per_character": "Validation bits a character",
    "val_perplexity": "Validation perplexity",
}


def require_plottable(path: Path) -> None:
    """Refuse now what would fail after the training."""
    if path.suffix[1:].lower() not in _FORMATS or path.is_dir():
        raise ValueError(f"The plot {path} must be a file that ends in .png, .svg, .pdf or .jpg.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("A plot needs matplotlib. Run `pip install matplotlib`.")
    if path.is_file() and (held := path.read_bytes()) and _SIGNATURE.encode() not in held:
        raise FileExistsError(
            f"{path} exists, and is not the plot of a run. Remove it, or choose another name."
        )
    path.parent.mkdir(parents=True, exist_ok=True)


def plot_metrics(records: list[dict[str, Any]], path: Path, kept_step: int | None) -> None:
    """Draw the losses, a score and the learning rate, and mark the step whose weights were kept."""
    ticker = importlib.import_module("matplotlib.ticker")

    def curve(name: str) -> tuple[list[int], list[float]]:
        present = [record for record in records if record.get(name) is not None]
        return [record["step"] for record in present], [record[name] for record in present]

    scores = [name for name in _SCORES if curve(name)[0]][:1]
    # A figure made without pyplot needs no display, and leaves the caller's figures alone.
    figure = importlib.import_module("matplotlib.figure").Figure(
        figsize=(8.5 + 3.5 * len(scores), 3.8), dpi=130, layout="constrained"
    )
    loss, *score, rate = figure.subplots(
        1, 2 + len(scores), width_ratios=[3, *[2] * len(scores), 2]
    )
    line = {"color": _TRAINING, "marker": "." if len(records) < 20 else None}
    dots = {"color": _VALIDATION, "marker": "o", "markersize": 3.5}

    loss.plot(*curve("train_loss"), label="training", linewidth=1.2, **line)
    if curve("val_loss")[0]:
        loss.plot(*curve("val_loss"), label="validation", **dots)
    if kept_step is not None:
        loss.axvline(kept_step, color="gray", linestyle=":", label=f"kept: step {kept_step:,}")
    losses = curve("train_loss")[1] + curve("val_loss")[1]
    if losses and 0 < 20 * min(losses) < max(losses):
        loss.set_yscale("log")
    loss.set_title("Loss")
    loss.legend(frameon=False)
    for name, panel in zip(scores, score, strict=True):
        panel.plot(*curve(name), **dots)
        panel.set_title(_SCORES[name])
    rate.plot(*curve("learning_rate"), **line)
    rate.set(title="Learning rate", ylim=(0, 1.08 * max(curve("learning_rate")[1], default=1) or 1))

    for panel in figure.axes:
        panel.set(xlabel="step", xlim=(0, None))
        panel.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    kind = path.suffix[1:].lower()
    signed: dict[str, Any] = {"metadata": {"Creator": _SIGNATURE}}
    if kind in ("jpg", "jpeg"):
        signed = {"pil_kwargs": {"comment": _SIGNATURE}}
    with atomic_write(path) as file:
        figure.savefig(file, format=kind, **signed)
