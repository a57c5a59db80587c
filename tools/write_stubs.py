"""Write the type stub of the elementwise ops from the native table. Run it after adding a row."""

from pathlib import Path

from lazulite._native import elementwise_ops
from lazulite.core.ops import elementwise

STUB = Path(__file__).parents[1] / "src/lazulite/core/ops/elementwise.pyi"
HEADER = """\
# Written by tools/write_stubs.py.
# fmt: off
# ruff: noqa: E501, RUF022

from lazulite._native import array
from lazulite.core.kit.op import ScalarOrArray, StreamOrDevice

"""


def stub_text() -> str:
    definitions = []
    for function in elementwise_ops.values():
        signature, docstring = str(function.__doc__).split("\n\n", 1)
        definitions.append(f'def {signature}:\n    """{docstring}"""\n')
    names = "".join(f'    "{name}",\n' for name in sorted(elementwise.__all__))
    return f"{HEADER}__all__ = [\n{names}]\n\n" + "".join(definitions)


if __name__ == "__main__":
    STUB.write_text(stub_text())
