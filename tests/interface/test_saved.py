"""Files that a release wrote keep opening, with the results that it gave.

They stand for users' files, so they must never be made again. A release that changes a format adds
a folder. The table models are in tests/tables/saved.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import lazulite
import lazulite.core as mx
from lazulite.formats import adapters
from lazulite.train import checkpoints, train_llama
from lazulite.train.tables import predictor

TESTS = Path(__file__).parents[1]
RELEASES = sorted(Path(__file__).with_name("saved").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def expected(request, tmp_path, monkeypatch):
    """Work in a copy of a release's folder."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "saved"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize(
    ("name", "adapter"),
    [("dense", None), ("q4", None), ("q4.gguf", None), ("bfloat16.npz", None), ("q4", "run")],
)
def test_a_language_model_gives_the_logits_that_it_gave(name, adapter, expected, choose_bits):
    choose_bits(16)
    model, tokenizer = lazulite.load(name, adapter_path=adapter, dtype="float32")
    assert tokenizer.encode(expected["text"]) == expected["tokens"]
    logits = model(mx.array([expected["tokens"]]))[0, -1, -8:].tolist()
    assert logits == pytest.approx(expected["last_logits"][adapter or name], abs=1e-3)


def test_pickled_arrays_modules_and_compiled_functions_open(expected):
    """A pickle names functions and classes by their modules, so those must not move."""
    objects = pickle.loads(Path("objects.pickle").read_bytes())
    model = objects["model"]  # relu(x @ [1, -2] + 4), with the relu compiled
    assert model(mx.array([[1.0, 1.0], [0.0, 3.0]])).tolist() == [[3], [0]]
    assert (model.layers[0].weight.dtype, objects["dtype"]) == (mx.bfloat16, mx.int8)
    assert objects["optimizer"].state["bias"]["m"].item() == pytest.approx(0.4)


def test_a_fine_tuning_run_goes_on_as_it_would_have(expected, choose_bits):
    choose_bits(16)
    lora = {"model": "q4", "lora_rank": 2, "lora_targets": "q_proj,down_proj"}
    settings = {"schedule": "constant", "learning_rate": 0.02, "batch_size": 2, "log_every": 1}
    summary = train_llama("answers.jsonl", "run", steps=8, resume=True, **lora, **settings)
    assert summary["resumed_from_step"] == 4
    assert summary["train_loss"] == pytest.approx(expected["loss_at_step_8"], rel=1e-3)


@pytest.mark.parametrize(
    ("module", "samples"),
    [
        (adapters, "interface/saved/*/run/adapter_config.json"),
        (checkpoints, "interface/saved/*/run/checkpoint.safetensors"),
        (predictor, "tables/saved/*/config.json"),
    ],
)
def test_each_version_of_each_format_has_a_sample(module, samples):
    def header(path):
        is_json = path.suffix == ".json"
        return (
            json.loads(path.read_text("utf-8"))
            if is_json
            else mx.load(path, return_metadata=True)[1]
        )

    versions = {int(header(path)["format_version"]) for path in TESTS.glob(samples)}
    assert versions == set(range(1, module.FORMAT_VERSION + 1))
