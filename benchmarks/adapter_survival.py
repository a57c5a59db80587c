"""Teach a model a task in a few steps, and count its exact answers after each way of quantizing it.

python benchmarks/adapter_survival.py WORK_FOLDER [--tasks tickets] [--routes gguf folder]
"""

import argparse
import importlib.util
import json
import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from adapter_tasks import TASKS, Row, rows

import lazulite
import lazulite.core as mx
from lazulite.convert import convert
from lazulite.train import train_llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = {"tickets": 16, "trips": 20}
TRAINING_ROWS, TEST_ROWS, MOST_TOKENS = 200, 48, 36


@dataclass
class Trial:
    """One task. What it trains stays in `folder`, and is used again."""

    task: str
    folder: Path
    model: str = MODEL

    def trained(self, name: str, **options: Any) -> Path:
        out, data = self.folder / name, self.folder / "train.jsonl"
        if not (out / "cache/probe.safetensors").exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            lines = (json.dumps(row) + "\n" for row in rows(self.task, TRAINING_ROWS, seed=0))
            data.write_text("".join(lines))
            schedule = {"steps": STEPS[self.task], "validation_fraction": 0, "resume": True}
            train_llama(data, out, **{"model": self.model, **schedule, **options})
        return out

    @cached_property
    def adapter(self) -> Path:
        return self.trained("adapter", lora=True)

    @cached_property
    def shared_adapter(self) -> Path:
        """As others get it: without the run's record."""
        only_adapter = shutil.ignore_patterns("cache", "checkpoint*", "metrics*")
        copy = self.folder / "shared"
        return shutil.copytree(self.adapter, copy, ignore=only_adapter, dirs_exist_ok=True)

    @cached_property
    def q4(self) -> Path:
        return convert(self.model, self.folder / "q4", quantize="q4", force=True).path

    @cached_property
    def test(self) -> list[Row]:
        return rows(self.task, TEST_ROWS, seed=1)

    def right(self, model: str | Path, **options: Any) -> int:
        prompts = [[{"role": "user", "content": row["prompt"]}] for row in self.test]
        loaded = lazulite.load(model, **options)
        return self._matches(
            lazulite.batch_generate(*loaded, prompts, batch_size=48, max_tokens=MOST_TOKENS, temp=0)
        )

    def right_in_llama_cpp(self, path: Path) -> int:
        from llama_cpp import Llama

        model = Llama(str(path), n_threads=1, n_threads_batch=1, verbose=False)
        replies = (
            model.create_chat_completion(
                [{"role": "user", "content": row["prompt"]}], max_tokens=MOST_TOKENS, temperature=0
            )
            for row in self.test
        )
        return self._matches([reply["choices"][0]["message"]["content"] for reply in replies])

    def exported(self, model: str | Path, name: str, **options: Any) -> str:
        """The score of the default 4-bit export, with its size and its measured damage."""
        try:
            result = convert(model, self.folder / name, quantize="q4", force=True, **options)
        except ValueError as error:
            return f"refused: {error}"
        text = f"{self.right(result.path)}, {result.bits_per_weight:.2f} bits a weight"
        if result.kl_divergence is not None and result.untrained_kl_divergence:
            text += f", damage {result.kl_divergence / result.untrained_kl_divergence:.2%}"
        if name == "fused.gguf" and importlib.util.find_spec("llama_cpp"):
            text += f"; {self.right_in_llama_cpp(result.path)} in llama.cpp"
        return text

    def _matches(self, answers: list[str]) -> int:
        return sum(a == row["completion"] for a, row in zip(answers, self.test, strict=True))


def quantized_base(trial: Trial) -> str:
    adapter = trial.trained("q4-adapter", model=trial.q4, lora=True)
    before = trial.right(trial.q4, adapter_path=adapter)
    return f"{before} -> {trial.exported(trial.q4, 'again.gguf', adapter_path=adapter)}"


def full_fine_tune(trial: Trial) -> str:
    tuned = trial.trained("tuned", learning_rate=1e-4)
    return f"{trial.right(tuned)} -> {trial.exported(tuned, 'tuned-q4')}"


ROUTES: dict[str, Callable[[Trial], object]] = {
    "adapter": lambda t: t.right(t.model, adapter_path=t.adapter),
    "unchecked": lambda t: t.exported(t.model, "plain", adapter_path=t.adapter, max_damage=1),
    "folder": lambda t: t.exported(t.model, "fused", adapter_path=t.adapter),
    "gguf": lambda t: t.exported(t.model, "fused.gguf", adapter_path=t.adapter),
    "no-record": lambda t: t.exported(t.model, "shared-q4", adapter_path=t.shared_adapter),
    "apart": lambda t: t.right(t.model, adapter_path=t.adapter, quantize="q4"),
    "other-base": lambda t: t.right(t.q4, adapter_path=t.adapter),
    "quantized-base": quantized_base,
    "full": full_fine_tune,
}


def score(cache: Path, threads: int) -> float:
    """The least share of an adapter's score that the default 4-bit GGUF file keeps."""
    mx.set_num_threads(threads)
    shares = []
    for task in TASKS:
        trial = Trial(task, cache / task)
        options = {"adapter_path": trial.adapter, "quantize": "q4", "force": True}
        fused = convert(MODEL, trial.folder / "fused.gguf", **options).path
        shares.append(trial.right(fused) / trial.right(MODEL, adapter_path=trial.adapter))
    return min(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    logging.basicConfig(format="  %(message)s")
    if arguments.threads:
        mx.set_num_threads(arguments.threads)
    print(f"Exact answers of {TEST_ROWS}")
    for task in arguments.tasks:
        trial = Trial(task, arguments.folder / task, arguments.model)
        for route in arguments.routes:
            print(f"{task:<9}{route:<16}{ROUTES[route](trial)}", flush=True)


if __name__ == "__main__":
    main()
