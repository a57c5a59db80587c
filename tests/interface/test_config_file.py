"""`--config` gives a flag the value that the same text would on the command line."""

import click
import pytest

from lazulite.commands.train import train


def flags(path, text):
    path.write_text(text)
    arguments = ["--config", str(path), "--data", "rows.csv"]
    return train.commands["mlp"].make_context("mlp", arguments).params


@pytest.mark.parametrize("value", ["no", "On", "010", "1.10", "12:30", "0x1F", "1_0", "2026-1-05"])
def test_yaml_does_not_rewrite_a_name(value, tmp_path):
    found = flags(tmp_path / "run.yaml", f"out: {value}\ntarget: {value}\n")
    assert (found["out"], found["target"]) == (value, value)


def test_numbers_and_switches_are_read_as_typed(tmp_path):
    text = (
        "out: a\nsteps: 010\nbatch size: 20.0\nlr: 1e-4\nresume: yes\nkeep_best: false\nseed: ~\n"
    )
    found = flags(tmp_path / "run.yaml", text)
    names = ("steps", "batch_size", "learning_rate", "resume", "keep_best", "seed")
    assert [found[name] for name in names] == [10, 20, 1e-4, True, False, None]


@pytest.mark.parametrize("text", ["lr: 1\nlr: 2", "lr: 1\nlearning_rate: 2", "iters: 1\nSteps: 2"])
def test_a_setting_with_two_values_is_refused(text, tmp_path):
    with pytest.raises(click.BadParameter, match="twice"):
        flags(tmp_path / "run.yaml", f"out: a\n{text}\n")
