"""What to write for each form of an operator of the accuracy matrix."""

import ast
import functools
import inspect
from pathlib import Path

import lazulite.core as mx
from lazulite import nn, ops

_NAMESPACES = {
    "mx": mx,
    "mx.fast": mx.fast,
    "mx.linalg": mx.linalg,
    "mx.random": mx.random,
    "ops": ops,
    "nn": nn,
    "nn.losses": nn.losses,
}


def form_of(check):
    if check.endswith("_") or "inplace" in check or "put__" in check:
        return "in place"
    if "_backward" in check or check in ("dgeglu", "dreglu"):
        return "backward"
    return "out" if check.endswith("_out") or "_out_" in check else "plain"


def spelling(row, form="plain"):
    text = _source(row.call)
    if form == "backward":
        return f"the vjp of {text}"
    if form == "plain" or " = " in text:
        return text
    if form == "in place" and row.update:
        return f"x {row.update} y"
    call = f"{text}(...)" if text.endswith(f".{row.call.__name__}") else text
    return f"{'out' if form == 'out' else 'x'}[...] = {call}"


@functools.cache
def _functions_in(path):
    nodes = ast.walk(ast.parse(Path(path).read_text()))
    return [node for node in nodes if isinstance(node, ast.Lambda | ast.FunctionDef)]


def _source(function):
    """A public function's name, or the code of a spelling, so that what is shown is what ran."""
    for prefix, module in _NAMESPACES.items():
        if getattr(module, function.__name__, None) is function:
            return f"{prefix}.{function.__name__}"
    line = function.__code__.co_firstlineno
    nodes = [node for node in _functions_in(inspect.getfile(function)) if node.lineno == line]
    node = min(nodes, key=lambda node: node.col_offset)
    return ast.unparse(node.body if isinstance(node, ast.Lambda) else node.body[0])
