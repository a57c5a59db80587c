import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"

LEARNED = {
    "linear_regression": lambda distance: distance < 0.01,
    "logistic_regression": lambda accuracy: accuracy > 0.97,
    "mlp": lambda accuracy: accuracy > 0.97,
    "llama": lambda sample: "one two three four five six seven eight nine ten " * 2 in sample,
}
# tests/models trains own_model.py, which the commands run.
PROGRAMS = {path.stem for path in EXAMPLES.glob("*.py")} - {"own_model"}


@pytest.mark.parametrize("name", sorted(PROGRAMS))
def test_example_learns(name):
    result = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()
    assert LEARNED[name](result), result
