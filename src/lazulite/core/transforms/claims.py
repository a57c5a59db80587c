"""Threads take turns at the modules and the state that a transform changes in place.

A transform puts traced arrays into a module while its function runs. Were another thread to put in
its own meanwhile, the function would read those, and its gradient would be wrong. So whoever
changes a tree first claims it, and keeps it until the thread's outermost `Claim` block ends.
"""

import os
import threading
from collections.abc import Iterable


class _Table:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.held: dict[int, dict[int, object]] = {}  # By thread, and then by id.
        self.wanted: dict[int, tuple[object, ...]] = {}


_table = _Table()


def _forget_other_threads() -> None:
    global _table
    held, _table = _table.held, _Table()
    if (thread := threading.get_ident()) in held:
        _table.held[thread] = held[thread]


os.register_at_fork(after_in_child=_forget_other_threads)


class Claim:
    """A `with` block in which no other thread has claimed a list or dict of `trees`.

    With no trees it waits for nothing, and only makes the claims inside it last to its end.
    """

    __slots__ = ("_is_outermost", "_trees")

    def __init__(self, *trees: object) -> None:
        self._trees = trees

    def __enter__(self) -> None:
        thread, table = threading.get_ident(), _table
        with table.lock:
            self._is_outermost = thread not in table.held
            if len(table.held) > (not self._is_outermost):
                self._wait(thread)
            held = table.held.setdefault(thread, {})
            for tree in self._trees:
                held[id(tree)] = tree

    def __exit__(self, *exception: object) -> None:
        if self._is_outermost:
            with _table.lock:
                del _table.held[threading.get_ident()]
                if _table.wanted:
                    _table.changed.notify_all()

    def _wait(self, thread: int) -> None:
        _table.wanted[thread] = self._trees
        try:
            while _blockers(thread):
                _refuse_deadlock(thread)
                _table.changed.wait()
        finally:
            del _table.wanted[thread]


def _container_ids(trees: Iterable[object]) -> set[int]:
    """It copies each container in one step, since its holder may be changing it."""
    found, pending = set(), list(trees)
    while pending:
        tree = pending.pop()
        if isinstance(tree, tuple):
            pending += tree
        elif isinstance(tree, list | dict) and id(tree) not in found:
            found.add(id(tree))
            pending += dict.values(tree) if isinstance(tree, dict) else tree
    return found


def _blockers(thread: int) -> set[int]:
    """The threads that hold what `thread` is waiting for."""
    wanted = _container_ids(_table.wanted.get(thread, ()))
    return {
        other
        for other, trees in _table.held.items()
        if wanted and other != thread and not wanted.isdisjoint(_container_ids(trees.values()))
    }


def _refuse_deadlock(thread: int) -> None:
    seen: set[int] = set()
    pending = _blockers(thread)
    while pending:
        if thread in pending:
            raise RuntimeError(
                "Two threads are each inside a transform of one module, and wait to change the "
                "other's. Put both modules in one parent module, and transform that."
            )
        seen |= pending
        pending = {further for other in pending for further in _blockers(other)} - seen
