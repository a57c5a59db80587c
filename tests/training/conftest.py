import json

import pytest
from click.testing import CliRunner
from generation import tiny

from lazulite.cli import main

WORDS = ["red", "green", "blue", "gold", "grey", "pink", "teal", "plum"]


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny random model, with one token for each byte and a chat template."""
    return tiny.write_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def answers(tmp_path_factory):
    """Rows whose answers differ in length."""
    path = tmp_path_factory.mktemp("data") / "answers.jsonl"
    rows = [
        {"prompt": f"{n} {word}?", "completion": "ok" + "!" * (n % 3)}
        for n in range(5)
        for word in WORDS
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "corpus.txt"
    path.write_text("".join(f"{a} is not {b}.\n" for a in WORDS for b in WORDS if a != b) * 4)
    return path


@pytest.fixture
def run():
    """Run the command line in this process. With --json, its object is `result.fields`."""

    def invoke(*arguments, code=0):
        result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
        assert result.exit_code == code, result.stderr
        if "--json" in arguments and code == 0:
            result.fields = json.loads(result.stdout)
        return result

    return invoke
