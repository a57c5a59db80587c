import pytest
from click.testing import CliRunner
from generation import tiny

import lazulite
from lazulite.cli import main


@pytest.fixture
def folder(tmp_path):
    """A tiny random model that the test may change."""
    return tiny.write_model(tmp_path / "model")


@pytest.fixture(scope="session")
def loaded(tmp_path_factory):
    """That model and its tokenizer, shared between tests."""
    return lazulite.load(tiny.write_model(tmp_path_factory.mktemp("model")))


@pytest.fixture
def run(monkeypatch):
    """Run the command line in this process."""
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    def invoke(*arguments, stdin=None):
        return CliRunner().invoke(main, [str(a) for a in arguments], stdin, catch_exceptions=False)

    return invoke
