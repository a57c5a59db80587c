import json
import math
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from training import toy
from training.toy import arrays, fit, metrics, same_bits

import lazulite.core as mx
from lazulite.train import Run, RunSettings
from lazulite.train.settings import OPTIMIZERS

CHECKPOINT = "checkpoint.safetensors"


class Killed(BaseException):
    """Stands for a kill: nothing catches it."""


def kill_at(step):
    def before_batch(count, *_):
        if count == step:
            raise Killed

    return {"before_batch": before_batch}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    fit(folder)
    return folder


def assert_same_run(folder, unbroken):
    assert same_bits(arrays(folder), arrays(unbroken))
    assert same_bits(arrays(folder, CHECKPOINT), arrays(unbroken, CHECKPOINT))
    assert metrics(folder) == metrics(unbroken)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_learns_and_resumes(tmp_path, optimizer):
    options = {"optimizer": optimizer, "steps": 30, "save_every": 4, "resume": True}
    fit(tmp_path / "whole", **options)
    losses = [line["val_loss"] for line in metrics(tmp_path / "whole") if "val_loss" in line]
    assert losses[-1] < losses[0]
    with pytest.raises(Killed):
        fit(tmp_path / "broken", kill_at(11), **options)
    assert fit(tmp_path / "broken", **options)["resumed_from_step"] == 8
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_each_pass_takes_every_example_once_in_a_new_order(tmp_path):
    seen = fit(tmp_path / "a", epochs=2)["task"].seen
    assert [len(batch) for batch in seen] == [8] * 13
    first, second = np.concatenate(seen)[:100].reshape(2, 50).tolist()
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert fit(tmp_path / "b", seed=1)["task"].seen[0] != seen[0]
    assert sorted(fit(tmp_path / "c", batch_size=999)["task"].seen[5]) == list(range(50))


def test_three_steps_and_three_more_are_six(tmp_path):
    options = {"decay_steps": 6, "warmup_steps": 1, "resume": True}
    whole = fit(tmp_path / "whole", steps=6, **options)
    halves = [fit(tmp_path / "halves", steps=steps, **options) for steps in (3, 6)]
    assert halves[0]["task"].seen + halves[1]["task"].seen == whole["task"].seen
    assert_same_run(tmp_path / "halves", tmp_path / "whole")


def test_a_kill_at_any_write_changes_nothing(tmp_path, unbroken, monkeypatch):
    replace = os.replace
    for doomed in range(6):  # The metrics, three checkpoints on the way, the last, and the model.
        writes = iter(range(99))

        def dying(*paths, writes=writes, doomed=doomed):
            if next(writes) == doomed:
                raise Killed
            replace(*paths)

        folder = tmp_path / str(doomed)
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(os, "replace", dying)
            patch.setattr(os, "unlink", lambda _: None)
            fit(folder, save_every=3)
        assert list(folder.glob(".*.tmp"))
        with (folder / "metrics.jsonl").open("a") as file:
            file.write('{"step": 1, "train_l')
        fit(folder, resume=True)
        assert_same_run(folder, unbroken)
        assert not list(folder.glob(".*"))


@pytest.mark.parametrize(("name", "saved"), [("SIGINT", 7), ("SIGTERM", 7), ("SIGKILL", 5)])
def test_signals(tmp_path, unbroken, name, saved):
    command = [sys.executable, toy.__file__, tmp_path / "run", '{"save_every": 5}', name, "7"]
    assert subprocess.run(command, capture_output=True).returncode == -getattr(signal, name)
    assert not (tmp_path / "run/model.safetensors").exists()
    assert fit(tmp_path / "run", resume=True)["resumed_from_step"] == saved
    assert_same_run(tmp_path / "run", unbroken)


def test_resuming_a_finished_run_repeats_its_summary(tmp_path):
    first, again = fit(tmp_path, resume=True), fit(tmp_path, resume=True)
    assert (first["resumed_from_step"], again["resumed_from_step"]) == (0, 12)
    assert again["task"].seen == []
    assert all(first[name] == again[name] for name in ("steps", "train_loss", "val_loss"))


def test_accumulation_weighs_examples_as_one_batch_does(tmp_path):
    options = {"task": {"dropout": 0}, "optimizer": "sgd"}
    fit(tmp_path / "one", batch_size=8, **options)
    fit(tmp_path / "four", batch_size=2, accumulation_steps=4, **options)
    for name, weight in arrays(tmp_path / "one").items():
        np.testing.assert_allclose(arrays(tmp_path / "four")[name], weight, atol=1e-5)


def test_one_token_at_loss_6_and_three_at_loss_2_are_3(tmp_path):
    class Fixed(toy.Toy):
        def batch(self, indices, epoch):
            self.seen.append(indices)
            return (mx.array([6.0] if len(self.seen) == 1 else [2.0] * 3),)

        def loss(self, losses):
            return losses.sum(), mx.array(losses.size)

        def validate(self):
            return None

    with Run(tmp_path, RunSettings(steps=1, accumulation_steps=2)) as run:
        assert run.fit(Fixed())["train_loss"] == 3


def test_schedules(tmp_path):
    falls = {
        "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
        "linear": lambda done: 1 - done,
        "constant": lambda done: 1,
    }
    for name, fall in falls.items():
        fit(tmp_path / name, schedule=name, warmup_steps=3, learning_rate=0.04)
        expected = [0.01, 0.02, 0.03] + [0.04 * fall(step / 9) for step in range(9)]
        rates = [line["learning_rate"] for line in metrics(tmp_path / name)]
        assert rates == pytest.approx(expected, rel=1e-5)


def test_clipping_bounds_a_step(tmp_path):
    mx.random.seed(0)
    toy.Toy().save(tmp_path)
    fit(tmp_path / "run", steps=1, optimizer="sgd", learning_rate=1.0, clip_norm=0.25)
    moved = [arrays(tmp_path / "run")[name] - first for name, first in arrays(tmp_path).items()]
    assert math.hypot(*map(np.linalg.norm, moved)) == pytest.approx(0.25, rel=1e-4)


def test_early_stopping_keeps_the_best_weights_across_a_resume(tmp_path):
    options = {"steps": 30, "patience": 2, "save_every": 1, "resume": True, "schedule": "constant"}
    with pytest.raises(Killed):
        fit(tmp_path / "run", kill_at(11) | {"losses": [3.0, 1.0, 2.0]}, **options)
    summary = fit(tmp_path / "run", {"losses": [1.5]}, **options)
    assert summary["stopped_early"]
    assert (summary["steps"], summary["saved_step"], summary["val_loss"]) == (12, 6, 1.0)
    fit(tmp_path / "six", steps=6, schedule="constant", keep_best=False)
    assert same_bits(arrays(tmp_path / "run"), arrays(tmp_path / "six"))
    last = fit(tmp_path / "run", keep_best=False, **options)
    assert (last["steps"], last["saved_step"], last["val_loss"]) == (12, 12, 1.5)


def test_a_solved_task_ends_its_run_for_good(tmp_path, monkeypatch):
    monkeypatch.setattr(toy.Toy, "solved", lambda _: True)
    for first_step in (0, 3):
        summary = fit(tmp_path, resume=True)
        assert (summary["resumed_from_step"], summary["steps"]) == (first_step, 3)


def test_a_loss_that_is_not_finite_keeps_the_last_checkpoint(tmp_path, unbroken):
    def poison(count, x, y, weights):
        return (x, y * math.nan, weights) if count == 8 else None

    with pytest.raises(ValueError, match=r"loss is not finite at step 8.*still holds step 6"):
        fit(tmp_path, {"before_batch": poison}, save_every=2)
    assert not (tmp_path / "model.safetensors").exists()
    fit(tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken)


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    with pytest.raises(ValueError, match=r"not finite at step 1\b.*No checkpoint"):
        fit(tmp_path, optimizer="sgd", learning_rate=3e38, save_every=1)
    assert not (tmp_path / CHECKPOINT).exists()


def test_refusals_name_the_difference(tmp_path):
    fit(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for options, message in [
        ({}, "holds a run already.*--resume"),
        ({"resume": True, "learning_rate": 0.5}, "learning_rate was 0.02 and is now 0.5"),
        ({"resume": True, "task": {"dropout": 0}}, "dropout was 0.2 and is now 0"),
        ({"resume": True, "steps": 15}, r"decay_steps was 12 and is now 15[\s\S]*--schedule const"),
        ({"resume": True, "steps": 6, "decay_steps": 12}, "has taken 12 steps"),
    ]:
        with pytest.raises((ValueError, FileExistsError), match=message):
            fit(tmp_path, **options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    tensors, header = mx.load(tmp_path / CHECKPOINT, return_metadata=True)
    for kept, changed, message in [
        (tensors, header | {"format_version": "2"}, "format version 2.*Upgrade"),
        (tensors, {}, "is not a checkpoint"),
        ({"random": tensors["random"]}, header, "does not fit this run: model.layers.0.bias"),
    ]:
        mx.save_safetensors(tmp_path / CHECKPOINT, kept, changed)
        with pytest.raises(ValueError, match=message):
            fit(tmp_path, resume=True)
    (tmp_path / CHECKPOINT).unlink()
    with pytest.raises(FileExistsError, match="holds a model already"):
        fit(tmp_path, resume=True)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with Run(tmp_path, RunSettings()), pytest.raises(ValueError, match="Another run"):
        fit(tmp_path, resume=True)
    fit(tmp_path)


def test_bad_settings_are_refused_before_any_work(tmp_path):
    for options in [
        {"steps": 0},
        {"batch_size": 2.5},
        {"learning_rate": math.nan},
        {"clip_norm": -1},
        {"optimizer": "adan"},
        {"steps": 1, "epochs": 1},
        {"plot": tmp_path / "curves.txt"},
    ]:
        with pytest.raises(ValueError, match=next(iter(options))):
            fit(tmp_path / "run", **options)
        assert not (tmp_path / "run").exists(), json.dumps(options, default=str)


def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    summary = fit(tmp_path / "run", plot=tmp_path / "new/curves.svg")
    drawn = (tmp_path / "new/curves.svg").read_text()
    for label in ("training", "validation", "Learning rate", f"kept: step {summary['saved_step']}"):
        assert label in drawn
