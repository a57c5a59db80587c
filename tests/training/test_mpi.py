import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from training import toy
from training.toy import arrays, same_bits

import lazulite.core as mx
from lazulite import nn


@pytest.fixture
def mpirun():
    pytest.importorskip("mpi4py")
    launcher = shutil.which("mpirun", path=Path(sys.executable).parent) or shutil.which("mpirun")
    if launcher is None:
        pytest.skip("needs mpirun")

    def launch(ranks, *arguments):
        command = [launcher, "-n", str(ranks), sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
        )

    return launch


def test_a_process_alone_is_a_group_of_one():
    dist, x = mx.distributed, mx.arange(3.0)
    assert (dist.init().rank(), dist.init().size()) == (0, 1)
    for op in (dist.all_sum, dist.all_max, dist.all_min, dist.all_gather, dist.sum_scatter):
        assert op(x).tolist() == [0, 1, 2]
        assert op(x[1]).shape == ()
    assert nn.average_gradients({"x": x})["x"].tolist() == [0, 1, 2]
    assert not dist.is_available("nccl")
    with pytest.raises(ValueError, match="another process"):
        dist.send(x, 0)
    with pytest.raises(RuntimeError, match="mpirun"):
        dist.init(strict=True)


def test_a_launch_without_mpi4py_is_an_error_and_not_many_lone_runs():
    program = "import sys, lazulite.core as mx; sys.modules['mpi4py'] = None; mx.distributed.init()"
    environment = os.environ | {"PMI_SIZE": "2"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert b"pip install mpi4py" in result.stderr


def test_ops_and_their_transforms(mpirun):
    result = mpirun(3, Path(__file__).with_name("collectives.py"))
    assert result.stdout.count("checked") == 3, result.stderr
    assert mx.distributed.is_available()


def test_sharded_layers_compute_what_whole_ones_do(mpirun):
    result = mpirun(2, Path(__file__).with_name("sharding.py"))
    assert result.stdout.count("checked") == 2, result.stderr


def test_two_ranks_match_one_process(mpirun, run, base, answers, tmp_path):
    command = ["train", "llama", "--model", base, "--data", answers, "--steps", 10, "--json"]
    command += ["--batch-size", 5, "--accumulation-steps", 2, "--lora", "--out"]
    alone = run(*command, tmp_path / "one").fields
    result = mpirun(2, "-m", "lazulite", *command, tmp_path / "two")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("parameters on") == 1
    for name in ("train_loss", "val_loss"):
        assert json.loads(result.stdout)[name] == pytest.approx(alone[name], abs=1e-5)
    together = arrays(tmp_path / "two", "adapters.safetensors")
    for name, weight in arrays(tmp_path / "one", "adapters.safetensors").items():
        np.testing.assert_allclose(together[name], weight, rtol=0, atol=1e-5)


def test_ranks_hold_the_same_bits_and_end_together(mpirun, tmp_path):
    def train(name, *event):
        options = '{"save_every": 2, "resume": true}'
        return mpirun(2, toy.__file__, tmp_path / name, options, *event)

    def saved_step():
        return arrays(tmp_path / "broken", "checkpoint.safetensors")["optimizer.step"]

    assert train("whole").returncode == 0
    whole = arrays(tmp_path, "whole.rank0.safetensors")
    assert same_bits(whole, arrays(tmp_path, "whole.rank1.safetensors"))
    # A rank dies one step after a save, since until that step the other may still be writing it.
    for event, batch, step in [("SIGKILL", 4, 2), ("raise", 4, 4), ("SIGINT", 3, 7)]:
        assert train("broken", event, batch, 1).returncode != 0
        assert saved_step() == step
    assert train("broken").returncode == 0
    assert same_bits(whole, arrays(tmp_path, "broken.rank1.safetensors"))
