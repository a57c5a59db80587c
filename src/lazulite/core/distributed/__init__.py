"""Communication between processes that `mpirun` started, through mpi4py.

The ops are lazy like any other, so every process must build and evaluate them in the same order.
A program that runs alone is a group of one, and needs no MPI.
"""

from lazulite.core.distributed._ops import (
    all_gather,
    all_max,
    all_min,
    all_sum,
    recv,
    recv_like,
    send,
    sum_scatter,
)
from lazulite.core.runtime.groups import Group, init, is_available

__all__ = [
    "Group",
    "all_gather",
    "all_max",
    "all_min",
    "all_sum",
    "init",
    "is_available",
    "recv",
    "recv_like",
    "send",
    "sum_scatter",
]
