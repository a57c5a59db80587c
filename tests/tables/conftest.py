import itertools
import json

import pytest
from click.testing import CliRunner

from lazulite.cli import main


@pytest.fixture
def out(tmp_path):
    """Gives a new folder's name at each call."""
    numbers = itertools.count()
    return lambda: tmp_path / f"run{next(numbers)}"


@pytest.fixture
def write(tmp_path):
    """Saves text or bytes, and returns the path."""

    def save(contents, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    return save


@pytest.fixture
def run():
    """Runs the command line in this process."""
    return lambda *arguments: CliRunner().invoke(main, [str(a) for a in arguments])


@pytest.fixture
def run_json(run):
    def invoke(*arguments):
        result = run(*arguments, "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return invoke
