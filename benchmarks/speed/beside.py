"""Another build of Lazulite in the place of every peer, to see what a change has cost.

That build runs the rows of its own checkout in a second process, which is this file as a script.
"""

import importlib
import multiprocessing
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_TAKE_TURN, _GO_ON = "take a turn", "go on"


@contextmanager
def other_build(
    python: str, checkout: str, rows: list[tuple[str, str]], settings: Any, activation_bits: int
) -> Iterator[None]:
    """Within this, `measuring.turns` gives the other build's figures for every side but ours.

    Enter it before importing the modules of `rows`, which are pairs of a module and a function.
    """
    import measuring

    near, far = multiprocessing.Pipe()
    folder = Path(checkout, "benchmarks/speed").resolve()
    command = [python, __file__, str(folder), str(far.fileno())]
    usual_turns = measuring.turns

    def their_turn() -> Any:
        near.send(_TAKE_TURN)
        return near.recv()

    def turns(sides: Mapping[str, Callable], rounds: int, pause: float) -> dict[str, list]:
        # It sets its side up only now, since two pools of spinning threads slow each other badly.
        near.send(_GO_ON)
        near.recv()
        both = usual_turns({"ours": sides[measuring.OURS], "theirs": their_turn}, rounds, pause)
        return {name: both["ours" if name == measuring.OURS else "theirs"] for name in sides}

    with subprocess.Popen(command, pass_fds=[far.fileno()]):
        far.close()
        # As bytes, since the settings' class must come from its checkout.
        near.send((rows, pickle.dumps(settings), activation_bits))
        measuring.turns = turns
        measuring.separate_process = partial(_on_demand, measuring.separate_process)
        try:
            yield
            near.send(_GO_ON)
        except (EOFError, ConnectionError):
            sys.exit("The other build, or a process of ours, has stopped. Its error is above.")
        finally:
            near.close()


def retitled(result: Any) -> Any:
    """The result without what its row meant for the usual peers."""
    remark = "" if "GB/s" in result.remark else result.remark
    return replace(result, peer="the other build", goal="", met=None, remark=remark)


@contextmanager
def _on_demand(separate_process: Callable, *arguments: Any) -> Iterator[Callable[[], Any]]:
    """A side's process starts at its first turn, so those of the usual peers never do."""
    with ExitStack() as stack:
        start = cache(lambda: stack.enter_context(separate_process(*arguments)))
        yield lambda: start()()


def _serve(folder: str, connection: Connection) -> None:
    sys.path[0] = folder
    import measuring

    import lazulite.core as mx

    def turns(sides: Mapping[str, Callable], rounds: int, pause: float) -> dict[str, list]:
        figures = []
        connection.send(None)
        while connection.recv() == _TAKE_TURN:
            figures.append(sides[measuring.OURS]())
            connection.send(figures[-1])
        return dict.fromkeys(sides, figures)

    measuring.turns = turns
    measuring.separate_process = partial(_on_demand, measuring.separate_process)
    rows, pickled, activation_bits = connection.recv()
    settings = pickle.loads(pickled)
    mx.set_num_threads(settings.threads)
    mx.set_quantized_activation_bits(activation_bits)
    connection.recv()
    for module, function in rows:
        mx.clear_cache()
        list(getattr(importlib.import_module(module), function)(settings))


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
