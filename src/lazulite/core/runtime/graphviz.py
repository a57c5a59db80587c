"""Drawing graphs with Graphviz."""

import os
from collections.abc import Iterator
from typing import TextIO

from lazulite import _native
from lazulite._native import array
from lazulite.files.atomic import atomic_write

__all__ = ["export_to_dot"]


def export_to_dot(file: str | os.PathLike[str] | TextIO, *args: object, **kwargs: array) -> None:
    """Write the unevaluated graph behind some arrays in Graphviz's DOT language.

    Positional arguments are arrays or trees of them. A keyword also gives its array a name in the
    picture. Nothing is evaluated.
    """
    for value in (*args, *kwargs.values()):
        if not isinstance(value, array | list | tuple | dict):
            raise ValueError(f"[export_to_dot] Expected arrays, got {type(value).__name__}.")
    outputs, _ = _native.flatten_tree((args, kwargs))
    names = {_native.value_id(a): name for name, a in kwargs.items() if isinstance(a, array)}
    text = "digraph {\n" + "".join(f"  {line};\n" for line in _statements(outputs, names)) + "}\n"
    if isinstance(file, str | os.PathLike):
        with atomic_write(file) as output:
            output.write(text.encode())
    elif hasattr(file, "write"):
        file.write(text)
    else:
        raise ValueError(
            f"[export_to_dot] Expected a path or a text file, got {type(file).__name__}."
        )


def _statements(outputs: list[array], names: dict[int, str]) -> Iterator[str]:
    # Numbering by appearance makes the same program give the same file.
    vertices: dict[int, str] = {}

    def declare(a: array) -> Iterator[str]:
        value = _native.value_id(a)
        if value not in vertices:
            vertices[value] = f"array{len(vertices)}"
            name = _escape(names[value]) + "\\n" if value in names else ""
            yield f'{vertices[value]} [label="{name}{a.dtype.name} {a.shape}"]'

    for index, node in enumerate(_native.tape(outputs)):
        label = (
            getattr(node.attributes["routine"], "name", "host") if node.op == "host" else node.op
        )
        yield f'op{index} [label="{_escape(label)}", shape=rectangle]'
        for a in node.inputs:
            yield from declare(a)
            yield f"{vertices[_native.value_id(a)]} -> op{index}"
        for a in node.outputs:
            yield from declare(a)
            yield f"op{index} -> {vertices[_native.value_id(a)]}"
    for a in outputs:
        yield from declare(a)


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"')
