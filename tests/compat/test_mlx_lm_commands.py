"""The commands of unmodified mlx-lm, on a real model."""

import json
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

import lazulite
from lazulite.formats.sources import locate_model

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = [sys.executable, "-m", "lazulite.compat", "-m", "mlx_lm"]
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid"}


def question(country):
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


@pytest.fixture
def mlx_lm(reference, tmp_path):
    reference("mlx_lm")

    def run(*arguments):
        command = [*COMMAND, *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def test_generate(mlx_lm):
    prompt = question("France")[0]["content"]
    printed = mlx_lm("generate", "--model", MODEL, "--prompt", prompt, "--max-tokens", 7)
    expected = lazulite.generate(*lazulite.load(MODEL), question("France"), max_tokens=7, temp=0)
    assert "Paris" in expected
    assert f"\n{expected}\n" in printed


def test_convert_and_lora(mlx_lm, reference, tmp_path):
    mlx_lm("convert", "--hf-path", MODEL, "--mlx-path", "q4", "-q")
    mlx, name = reference("mlx.core"), "model.layers.7.mlp.down_proj"
    dense = mlx.load(str(locate_model(MODEL) / "model.safetensors"))[f"{name}.weight"]
    written = mlx.load(str(tmp_path / "q4/model.safetensors"))
    for part, expected in zip(("weight", "scales", "biases"), mlx.quantize(dense), strict=True):
        assert mlx.array_equal(written[f"{name}.{part}"], expected)

    rows = [
        {"messages": [*question(country), {"role": "assistant", "content": f"Arr, {city}!"}]}
        for country, city in CAPITALS.items()
    ]
    (tmp_path / "data").mkdir()
    for part in ("train", "valid"):
        (tmp_path / f"data/{part}.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows))
    size = ["--iters", 12, "--batch-size", 1, "--num-layers", 4, "--learning-rate", 5e-4]
    mlx_lm("lora", "--model", "q4", "--train", "--data", "data", "--mask-prompt", *size)
    tuned = lazulite.load(tmp_path / "q4", adapter_path=tmp_path / "adapters")
    assert lazulite.generate(*tuned, question("Egypt"), max_tokens=4, temp=0).startswith("Arr,")


@pytest.fixture
def post(reference, tmp_path):
    """Send a request to a server of this test's own."""
    reference("mlx_lm")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path / "server.log"

    def send(path, **fields):
        connection = HTTPConnection("127.0.0.1", port, timeout=600)
        connection.request("POST", path, json.dumps({"max_tokens": 10} | fields))
        with connection.getresponse() as response:
            assert response.status == 200, log.read_text()
            return response.read().decode()

    command = [*COMMAND, "server", "--model", MODEL, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as server:
        try:
            while "Starting httpd" not in log.read_text():
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            yield send
        finally:
            server.kill()


def test_server(post):
    def ask(country):
        reply = json.loads(post("/v1/chat/completions", messages=question(country)))
        return reply["choices"][0]["message"]["content"]

    with ThreadPoolExecutor(len(CAPITALS)) as pool:
        answers = dict(zip(CAPITALS, pool.map(ask, CAPITALS), strict=True))
    for country, city in CAPITALS.items():
        assert city in answers[country]

    events = post("/v1/chat/completions", messages=question("Japan"), stream=True)
    deltas = [json.loads(e)["choices"][0]["delta"] for e in re.findall(r"data: (\{.*)", events)]
    assert len(deltas) > 2
    assert "Tokyo" in "".join(delta.get("content", "") for delta in deltas)

    def sample(seed):
        reply = post("/v1/completions", prompt="Once upon", temperature=1.0, top_p=0.95, seed=seed)
        return json.loads(reply)["choices"][0]["text"]

    assert sample(1) == sample(1) != sample(2)
