"""A run's hold on its folder, and on the other processes."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import lazulite.core as mx
from lazulite.core.runtime.groups import abort_at_exit
from lazulite.files.staging import finish_replacement, try_lock
from lazulite.formats import adapters, meta, runs
from lazulite.formats.saving import is_model_part
from lazulite.train.checkpoints import CHECKPOINT
from lazulite.train.loop import Loop
from lazulite.train.metrics import METRICS, is_metrics_file
from lazulite.train.plot import require_plottable
from lazulite.train.settings import RunSettings
from lazulite.train.task import Task


class Run:
    """A folder to train into. Read the data and build the model inside its `with` block.

    Entering refuses a folder that is used or in use, before any slow work, and seeds `mx.random`.
    Under `mpirun`, an exception that leaves the block ends every process when this one exits.
    """

    def __init__(self, folder: str | os.PathLike[str], settings: RunSettings) -> None:
        if folder == "":
            raise ValueError("--out is empty. Name a folder to train into.")
        self.folder = Path(folder).expanduser()
        self.settings = settings
        self.group = mx.distributed.init()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            cleanup.push(_abort_on_error)
            with self.first_process_first():
                if self.group.rank() == 0:
                    self._claim_folder(cleanup)
                else:
                    logger = logging.getLogger("lazulite")
                    cleanup.callback(logger.setLevel, logger.level)
                    logger.setLevel(logging.ERROR)
            self._cleanup = cleanup.pop_all()
        mx.random.seed(self.settings.seed)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.__exit__(*exception)

    def fit(self, task: Task, settings: RunSettings | None = None) -> dict[str, Any]:
        """Train, save the model, and return what `lazulite train --json` prints.

        `settings` replace the run's own, for defaults that depend on the data.
        """
        return Loop(task, settings or self.settings, self.folder, self.group).run()

    @contextlib.contextmanager
    def first_process_first(self) -> Iterator[None]:
        """Have the others run the block after the first process, and so find what it wrote."""
        meeting = mx.distributed.all_sum(mx.array(0), group=self.group)
        if self.group.rank():
            mx.eval(meeting)
        yield
        mx.eval(meeting)

    def _claim_folder(self, cleanup: contextlib.ExitStack) -> None:
        folder = self.folder
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(f"{folder} is a file. Give a folder to train into.")
        if not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            cleanup.callback(_remove_if_empty, folder)
        descriptor = os.open(folder, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)
        if not try_lock(descriptor):
            raise ValueError(
                f"Another run is training into {folder}. Wait for it, or use another folder."
            )
        finish_replacement(folder)
        if not self.settings.resume and runs.has_checkpoint(folder):
            raise FileExistsError(
                f"{folder} holds a run already ({CHECKPOINT}). "
                "Add --resume to go on with it, or train into another folder."
            )
        _refuse_others_files(folder, self.settings.resume and (folder / CHECKPOINT).exists())
        if self.settings.plot is not None:
            require_plottable(Path(self.settings.plot).expanduser())
        # What a kill left of a file that was being written.
        pattern = ".*." + "[0-9a-f]" * 12 + ".tmp"
        for draft in (*folder.glob(pattern), *folder.glob(f"cache/{pattern}")):
            if draft.is_file():
                draft.unlink()


def _refuse_others_files(folder: Path, resuming: bool) -> None:
    """Raise if the run would replace a file that it did not write, or mix its model with one."""
    weights = sorted(folder.glob("*.safetensors"))
    if weights and not (folder / CHECKPOINT).exists():
        raise FileExistsError(
            f"{folder} holds a model already ({weights[0].name}), and no checkpoint to resume. "
            "Train into another folder."
        )
    others = [] if resuming else weights
    # A finished run has written such files, and saving it again leaves them as they are.
    if not (resuming and runs.is_finished(folder)):
        others += [path for path in sorted(folder.iterdir()) if _describes_a_model(path)]
    if not is_metrics_file(folder / METRICS):
        others.append(folder / METRICS)
    if others:
        raise FileExistsError(
            f"{folder} holds {others[0].name}, which this run did not write. "
            "Move it, or train into another folder."
        )


def _describes_a_model(path: Path) -> bool:
    is_named = path.name in (adapters.CONFIG, meta.PARAMS) or is_model_part(path)
    return is_named and path.suffix != ".safetensors"


def _abort_on_error(kind: type[BaseException] | None, *_: object) -> None:
    if kind is not None:
        abort_at_exit(130 if issubclass(kind, KeyboardInterrupt) else 1)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
