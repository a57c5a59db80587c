"""A task that takes no time. As a program: toy.py FOLDER OPTIONS_JSON [EVENT STEP RANK]."""

import json
import os
import signal
import sys

import numpy as np
import safetensors.numpy

import lazulite.core as mx
from lazulite import nn
from lazulite.train import Run, RunSettings, Task

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(50, 4)).astype(np.float32)
Y = X @ np.array([1, -2, 3, 0], np.float32)
WEIGHTS = RANDOM.uniform(0.2, 3, 50).astype(np.float32)


class Toy(Task):
    def __init__(self, dropout=0.2, losses=None, before_batch=None):
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))
        self.size, self.identity = len(X), {"dropout": dropout}
        self.losses, self.before_batch, self.seen = losses, before_batch, []

    def batch(self, indices, epoch):
        self.seen.append(indices.tolist())
        arrays = mx.array(X[indices]), mx.array(Y[indices]), mx.array(WEIGHTS[indices])
        return (self.before_batch and self.before_batch(len(self.seen), *arrays)) or arrays

    def loss(self, x, y, weights):
        return (weights * (self.model(x)[:, 0] - y) ** 2).sum(), weights.sum()

    def validate(self):
        if self.losses is not None:
            return {"loss": self.losses.pop(0)}
        return {"loss": self.loss(mx.array(X), mx.array(Y), mx.ones(50))[0].item() / 50}

    def save(self, folder):
        self.model.save_weights(folder / "model.safetensors")


def fit(folder, task=None, **options):
    """The summary, with the task under "task"."""
    defaults = RunSettings(steps=12, batch_size=8, learning_rate=0.02, eval_every=3, log_every=1)
    with Run(folder, defaults.updated(**options)) as run:
        toy = Toy(**task or {})
        return run.fit(toy) | {"task": toy}


def arrays(folder, name="model.safetensors"):
    return safetensors.numpy.load_file(folder / name)


def same_bits(first, second):
    return first.keys() == second.keys() and all(
        first[name].tobytes() == second[name].tobytes() for name in first
    )


def metrics(folder):
    """Without the clock's readings."""
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"seconds": None} for line in lines]


def main(folder, options, event=None, step=0, rank=0):
    def before_batch(count, *_):
        if count == int(step) and mx.distributed.init().rank() == int(rank):
            if event == "raise":
                raise RuntimeError("This rank has failed.")
            os.kill(os.getpid(), getattr(signal, event))

    signal.signal(signal.SIGINT, signal.default_int_handler)
    options = json.loads(options)
    task = {"before_batch": before_batch, "dropout": options.pop("dropout", 0.2)}
    model = fit(folder, task, **options)["task"].model
    model.save_weights(f"{folder}.rank{mx.distributed.init().rank()}.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
