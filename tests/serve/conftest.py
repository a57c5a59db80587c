import pytest
from embedding import encoders
from generation import tiny
from serve import samples

import lazulite
from lazulite.serve import Server

SCRIPTS = {
    "agent": [
        *("<think>", "\nIt may", " rain.\n", "</think>", "\n\nLet me", " look.\n", "<tool_"),
        *('call>\n{"name": "wea', 'ther", "arguments": {"city"', ': "Tromsø", ', '"days": 2}}'),
        *("\n</tool_call>\n<tool_call>", '\n{"name": "now", "arguments": {}}', "\n</tool_call>"),
    ],
    "thinker": ["<think>", "One", " END", " two", " three", "</think>", "Yes", " EN", "D, no"],
}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Holds the tiny model "tiny", and the others that `server` has, each under its name."""
    folder = tmp_path_factory.mktemp("served")
    tiny.write_model(folder / "tiny")
    for name, steps in SCRIPTS.items():
        samples.write_scripted(folder / name, steps)
    samples.write_adapter(folder / "poet", seed=1)
    samples.write_adapter(folder / "pirate", seed=2)
    encoders.write_model(folder / "embedder")
    encoders.write_model(folder / "reranker", encoders.CROSS)
    return folder


@pytest.fixture(scope="session")
def loaded(folder):
    return lazulite.load(folder / "tiny")


@pytest.fixture(scope="package")
def server(folder):
    """A real server on the loopback address."""
    models = {name: folder / name for name in ("tiny", *SCRIPTS, "embedder", "reranker")}
    adapters = {name: folder / name for name in ("poet", "pirate")}
    with Server(models, adapters=adapters, port=0) as running:
        yield running


@pytest.fixture(scope="package")
def client(server):
    import openai

    # It checks each response against its own types, too.
    settings = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", **settings) as made:
        yield made


@pytest.fixture(scope="package")
def anthropic_client(server):
    import anthropic

    settings = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, **settings) as made:
        yield made
