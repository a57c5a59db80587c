"""Groups of processes, and the start and the end of MPI."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

_MPI_BACKENDS = ("any", "mpi")
_BACKENDS = (*_MPI_BACKENDS, "ring", "nccl", "jaccl")
# MPICH and Intel MPI set the first, Open MPI the second, and Slurm with PMIx only the third.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_LAUNCH_VARIABLES = (*_SIZE_VARIABLES, "PMIX_RANK")


class Group:
    """Processes that can communicate. `init` gives the group of all of them."""

    def __init__(self, communicator: Any = None) -> None:
        self._communicator = communicator

    def __repr__(self) -> str:
        return f"Group(rank={self.rank()}, size={self.size()})"

    def rank(self) -> int:
        """This process's place in the group, from 0."""
        return 0 if self._communicator is None else int(self._communicator.rank)

    def size(self) -> int:
        """How many processes the group has."""
        return 1 if self._communicator is None else int(self._communicator.size)

    def split(self, color: int, key: int = -1) -> "Group":
        """The group of those who give the same `color`, in order of `key`, or else of rank.

        Every process of this group must call it.
        """
        if color < 0:
            raise ValueError(f"[split] The color must be zero or more, not {color}.")
        if self._communicator is None:
            return self
        return Group(self._communicator.Split(color, self.rank() if key < 0 else key))


_ALONE = Group()


def is_available(backend: str = "any") -> bool:
    """Whether mpi4py and an MPI library are installed. MPI is the only back end."""
    if backend not in _MPI_BACKENDS:
        return False
    import subprocess

    # Loading MPI starts it, which a question should not do to this process.
    probe = "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI"
    return "mpi4py.MPI" in sys.modules or not (
        subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode
    )


def init(
    strict: bool = False,
    backend: str = "any",
    *,
    all_gather_factory: Callable[[int, int], Callable[[bytes, int], bytes]] | None = None,
) -> Group:
    """The group of all the processes that were launched together.

    Without a launcher that is this process alone, or an error if `strict`. Once MPI has started,
    an uncaught exception in one process ends them all. `all_gather_factory` belongs to the jaccl
    back end, which is not supported.
    """
    if backend not in _BACKENDS:
        raise ValueError(
            f"[init] The back end must be one of {', '.join(_BACKENDS)}, not {backend!r}."
        )
    if all_gather_factory is not None and backend != "jaccl":
        raise ValueError(f"[init] all_gather_factory is for the jaccl back end, not {backend!r}.")
    if all_gather_factory is not None and not callable(all_gather_factory):
        raise TypeError(f"[init] all_gather_factory must be callable, not {all_gather_factory!r}.")
    if backend not in _MPI_BACKENDS:
        reason = f"The {backend} back end is not supported. Use mpi."
    elif not any(name in os.environ for name in _LAUNCH_VARIABLES):
        reason = "This process was not started by an MPI launcher. Use `mpirun -n N`."
    else:
        return _world()
    if strict:
        raise RuntimeError(f"[init] {reason}")
    return _ALONE


def abort_at_exit(status: int = 1) -> None:
    """End every process when this one exits, since they would wait for it forever."""
    if _world.cache_info().currsize and _world().size() > 1:
        importlib.import_module("mpi4py.run").set_abort_status(status)


@functools.cache
def _world() -> Group:
    launched = max(int(os.environ.get(name, 1)) for name in _SIZE_VARIABLES)
    try:
        world = Group(importlib.import_module("mpi4py.MPI").COMM_WORLD)
    except (ImportError, RuntimeError) as error:
        if launched == 1:
            return _ALONE
        raise OSError(
            f"[init] {launched} processes were launched, but MPI cannot be loaded: "
            f"{str(error).splitlines()[0]}. Run `pip install mpi4py`, "
            "and `pip install mpich` if the system has no MPI."
        ) from error
    if world.size() < launched:
        raise OSError(
            f"[init] {launched} processes were launched, but MPI sees {world.size()}. "
            "Use the mpirun that belongs to the MPI library that mpi4py loads."
        )
    report = sys.excepthook

    def report_and_abort(*exception: Any) -> None:
        abort_at_exit()
        report(*exception)

    sys.excepthook = report_and_abort
    return world
