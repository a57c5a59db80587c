"""How CPU time and peak memory grow when a job's input is ten times its usual size.

    python benchmarks/scaling.py [JOB ...]

The models are tiny, so that what is measured is the handling of the input. Each figure comes from a
fresh process on one thread, after the same job on a hundredth of the input has paid for imports.
"""

import json
import logging
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lazulite
import lazulite.core as mx
from lazulite.commands.reporting import peak_memory_mb
from lazulite.train import evaluate_llama, predict, train_llama, train_mlp, train_regression

TINY = {"hidden_size": 32, "layers": 2, "vocab_size": 512}
BRIEFLY = {"steps": 2, "batch_size": 2, "context": 64}
DRAW = random.Random(0)
WORDS = ["".join(DRAW.choices("etaoinshrdlu", k=DRAW.randint(2, 8))) for _ in range(3000)]


def text(words):
    return "".join(w + DRAW.choice("          \n") for w in DRAW.choices(WORDS, k=words))


def turns(count):
    return [{"role": ("user", "assistant")[n % 2], "content": text(10)} for n in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_table(path, rows, columns, places=2):
    with path.open("w") as file:
        print("id", *(f"x{n}" for n in range(columns)), "day", "town", "y", sep=",", file=file)
        for row in range(rows):
            numbers = (f"{DRAW.uniform(1, 100):.{places}f}" for _ in range(columns))
            day = f"20{DRAW.randint(10, 24)}-0{DRAW.randint(1, 9)}-{DRAW.randint(10, 28)}"
            print(row, *numbers, day, DRAW.choice(WORDS[:5]), DRAW.random(), sep=",", file=file)
    return path


# Each job makes its input, and returns the work to be measured.


def prompt(size, model, work):
    network, tokenizer = lazulite.load(model)
    tokens = tokenizer.encode(text(size))[:size]
    return lambda: lazulite.generate(network, tokenizer, tokens, max_tokens=1)


def reply(size, model, work):
    network, tokenizer = lazulite.load(model)
    return lambda: lazulite.generate(
        network, tokenizer, "a", max_tokens=size, ignore_eos=True, speculate="off"
    )


def conversation(size, model, work):
    tokenizer, messages = lazulite.load(model)[1], turns(size)
    return lambda: tokenizer.decode(tokenizer.apply_chat_template(messages))


def corpus(size, model, work):
    with (work / "text.txt").open("w") as file:
        file.writelines(text(size // 600) for _ in range(100))
    return lambda: train_llama(work / "text.txt", work / "run", **TINY, **BRIEFLY)


def scored_text(size, model, work):
    (work / "text.txt").write_text(text(size // 6))
    return lambda: evaluate_llama(model, work / "text.txt", context=128)


def chat_rows(size, model, work):
    data = write_rows(work / "rows.jsonl", ({"messages": turns(2)} for _ in range(size)))
    return lambda: train_llama(data, work / "run", model=model, lora=True, **BRIEFLY)


def chat_turns(size, model, work):
    rows = ({"messages": turns(max(size, 2))} for _ in range(10))
    data = write_rows(work / "rows.jsonl", rows)
    return lambda: evaluate_llama(model, data)


def table_rows(size, model, work):
    data = write_table(work / "rows.csv", size, 8)
    return lambda: (train_regression(data, work / "run"), predict(work / "run", data, work / "out"))


def table_columns(size, model, work):
    # 12.345 could also be a whole number, so each column asks the others.
    data = write_table(work / "rows.csv", 40, size, places=3)
    return lambda: (train_mlp(data, work / "run", steps=2), predict(work / "run", data))


JOBS = {
    prompt: (2_000, "tokens"),
    reply: (500, "tokens"),
    conversation: (1_000, "messages"),
    corpus: (1_000_000, "characters"),
    scored_text: (100_000, "characters"),
    chat_rows: (1_000, "rows"),
    chat_turns: (20, "turns in each of 10 rows"),
    table_rows: (20_000, "rows"),
    table_columns: (300, "columns"),
}


def measure(name, size, model):
    """Prints the seconds and the megabytes."""
    job = next(job for job in JOBS if job.__name__ == name)
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        job(JOBS[job][0] // 100, model, Path(small))()
        run = job(int(size), model, Path(large))
        started, memory = time.process_time(), peak_memory_mb()
        run()
        print(time.process_time() - started, peak_memory_mb() - memory)


def main(names):
    with tempfile.TemporaryDirectory() as place:
        data = write_rows(Path(place, "rows.jsonl"), ({"messages": turns(2)} for _ in range(200)))
        train_llama(data, model := f"{place}/model", **TINY, **BRIEFLY | {"context": 2**15})
        print("| Job | Usual size | CPU seconds | At ten times | Peak MB added | At ten times |")
        print("|---|---|---|---|---|---|")
        for job, (size, unit) in JOBS.items():
            if names and job.__name__ not in names:
                continue
            command = [sys.executable, __file__, "--measure", job.__name__]
            outputs = (
                subprocess.check_output([*command, str(n), model]) for n in (size, 10 * size)
            )
            (seconds, memory), (slower, more) = (map(float, line.split()) for line in outputs)
            print(
                f"| {job.__name__.replace('_', ' ')} | {size:,} {unit} | {seconds:.2f} "
                f"| {slower:.2f} | {memory:.0f} | {more:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    mx.set_num_threads(1)
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        main(sys.argv[1:])
