"""A run changes no file that it did not write."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
from training.toy import fit, metrics

import lazulite
from lazulite.formats.adapters import read_adapter
from lazulite.train import Run, RunSettings
from lazulite.train.language import train_llama
from lazulite.train.tables import Predictor

NAMES = [
    *("params.json", "config.json", "generation_config.json", "adapter_config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", "additional_chat_templates/mine.jinja"),
    *("model.safetensors.index.json", "metrics.jsonl"),
]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("name", [*NAMES, "model.safetensors", "adapters.safetensors"])
@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_with_the_users_file_is_refused_before_the_data_is_read(name, resume, tmp_path):
    write(tmp_path / name, '{"step": 1, "loss": 0.5}\n')
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=f"holds.*{name.split('/')[0]}"):
        train_llama("absent.txt", tmp_path, resume=resume)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", NAMES[:1] + NAMES[4:])
def test_a_file_added_to_an_unfinished_run_is_refused(name, tmp_path):
    fit(tmp_path)
    write(tmp_path / name, "mine")
    with pytest.raises(FileExistsError, match="did not write"):
        fit(tmp_path, resume=True)


def test_a_finished_run_keeps_what_was_added_and_edited(base, answers, tmp_path):
    options = {"model": base, "schedule": "constant", "resume": True}
    train_llama(answers, tmp_path, steps=1, **options)
    for name in ("chat_template.jinja", "tokenizer.model", "params.json", "added_tokens.json"):
        write(tmp_path / name, "{}")
    before = contents(tmp_path)
    train_llama(answers, tmp_path, steps=2, **options)
    changed = {path.name for path, data in before.items() if path.read_bytes() != data}
    rewritten = {f"{name}.safetensors" for name in ("model", "checkpoint", "probe")}
    assert changed == {*rewritten, "metrics.jsonl"}


@pytest.mark.parametrize("kept", [0, 4, 30, -10, None])
def test_a_run_that_died_before_its_first_checkpoint_starts_again(kept, tmp_path):
    fit(tmp_path / "whole")
    write(tmp_path / "run/metrics.jsonl", (tmp_path / "whole/metrics.jsonl").read_text()[:kept])
    write(tmp_path / "run/notes.txt", "mine")
    fit(tmp_path / "run")
    assert metrics(tmp_path / "run") == metrics(tmp_path / "whole")
    assert (tmp_path / "run/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("kind", ["png", "svg", "pdf", "jpg"])
def test_a_plot_replaces_only_a_plot(kind, tmp_path):
    plot = tmp_path / f"curves.{kind}"
    plot.write_text("a photo")
    with pytest.raises(FileExistsError, match="not the plot of a run"):
        fit(tmp_path / "run", plot=plot)
    assert plot.read_text() == "a photo"
    plot.unlink()
    fit(tmp_path / "run", plot=plot)
    with Run(tmp_path / "next", RunSettings(plot=plot)):
        assert plot.stat().st_size > 1000


@pytest.mark.parametrize("read", [lazulite.load, read_adapter, Predictor.load])
def test_only_a_runs_checkpoint_is_called_an_unfinished_run(read, tmp_path):
    fit(tmp_path / "run")
    folder = tmp_path / "folder"
    folder.mkdir()
    checkpoint = folder / "checkpoint.safetensors"
    shutil.copy(tmp_path / "run/checkpoint.safetensors", checkpoint)
    with pytest.raises(FileNotFoundError, match="is not finished"):
        read(folder)
    safetensors.numpy.save_file({"weight": np.ones(2)}, checkpoint)
    with pytest.raises(FileNotFoundError, match=r"has no \w*config\.json"):
        read(folder)
    with pytest.raises(FileExistsError, match=r"checkpoint\.safetensors, which this run did not"):
        fit(folder)
