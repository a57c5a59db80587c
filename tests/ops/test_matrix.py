"""Every line of the accuracy matrix against PyTorch, and the command that prints it."""

import importlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import lazulite.core as mx
from ops.spellings import spelling
from ops.table import MATRIX, OPERATORS

BY_NAME = {row.name: row for row in OPERATORS}


@pytest.fixture(scope="module")
def measure(reference):
    reference("torch")
    return importlib.import_module("ops.measuring").measure


@pytest.mark.parametrize("family", MATRIX)
def test_no_case_fails_and_few_are_skipped(measure, family):
    measured = {row.name: measure(row) for row in MATRIX[family]}
    failures = [f"{name}: {each}" for name, m in measured.items() for each in m.failures.lines()]
    assert not failures, "\n".join([f"{len(failures)} failed", *failures[:12]])
    assert all(m.passed for m in measured.values())
    skipped = sum(m.skips.total() for m in measured.values())
    assert skipped < 0.02 * sum(m.passed for m in measured.values())


@pytest.mark.parametrize(
    ("wrong", "column"),
    [
        (lambda x: mx.exp(x) * (1 + 2**-18), None),
        (lambda x: mx.exp(x).astype(mx.float32), None),
        (lambda x: mx.exp(mx.stop_gradient(x) + (x - mx.stop_gradient(x)) * 1.001), "vjp"),
        (lambda x: mx.exp(mx.stop_gradient(x)), "jvp"),
        (lambda x: mx.exp(x + 0 * len(x.tolist() if x.ndim else [])), "vmap"),
    ],
)
def test_a_wrong_operator_is_found_out(measure, wrong, column):
    measured = measure(replace(BY_NAME["exp"], call=wrong), metal=False)
    assert measured.failures.errors
    assert column is None or measured.has[column] == "FAIL"


def test_the_command_prints_the_matrix(reference):
    reference("torch")
    command = [sys.executable, Path(__file__).parent, "^(hypot|nonzero|bincount_base)$"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines[:4]}
    found = {name: dict(zip(rows["operator"], row, strict=True)) for name, row in rows.items()}
    assert [found["hypot"][each] for each in ("failed", "vjp", "vmap")] == ["0", "yes", "yes"]
    assert [found["nonzero"][each] for each in ("vjp", "vmap", "compile")] == ["-", "no", "no"]
    assert found["bincount_base"]["compile"] == "some"


def test_a_spelling_is_the_code_that_ran():
    assert spelling(BY_NAME["exp"], "out") == "out[...] = mx.exp(...)"
    assert spelling(BY_NAME["add"]) == "x + y"
    assert spelling(BY_NAME["add"], "in place") == "x += y"
    assert spelling(BY_NAME["slice_scatter"]) == "x[index] = values"
    assert spelling(BY_NAME["t_copy"], "out") == "out[...] = x.T"
