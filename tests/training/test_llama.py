import functools
import json
import math
import os
import pty
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from generation import tiny
from training.toy import arrays, metrics, same_bits

import lazulite
import lazulite.core as mx
from lazulite.train import evaluate_llama, settings, train_llama
from lazulite.train.language.data import TARGET, TOKEN
from lazulite.train.language.task import LanguageTask

SMALL = ["--hidden-size", 32, "--layers", 1, "--context", 32, "--batch-size", 4]


def test_fifty_steps_follow_pytorch(base, answers, reference, tmp_path, monkeypatch, request):
    torch, transformers = reference("torch"), reference("transformers")
    # On a busy machine its threads wait for each other far longer than this model computes.
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    batches, batch = [], LanguageTask.batch

    def recorded(task, indices, epoch):
        batches.append([task.training.example(index, epoch) for index in indices])
        return batch(task, indices, epoch)

    monkeypatch.setattr(LanguageTask, "batch", recorded)
    options = {"learning_rate": 3e-3, "warmup_steps": 4, "weight_decay": 0.1, "log_every": 1}
    train_llama(answers, tmp_path, model=base, steps=50, mask_prompt=False, **options)

    model = transformers.LlamaForCausalLM.from_pretrained(base)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in [(1, 0.0), (2, 0.1)]
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: (n + 1) / 5 if n < 4 else (1 + math.cos(math.pi * (n - 4) / 46)) / 2
    )
    losses = []
    for examples in batches:
        words = np.zeros((len(examples), max(map(len, examples))), np.int64)
        for row, example in zip(words, examples, strict=True):
            row[: len(example)] = example
        labels = np.where(words & TARGET, words & TOKEN, -100)
        loss = model(torch.tensor(words & TOKEN), labels=torch.tensor(labels)).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 3
    np.testing.assert_allclose(
        [line["train_loss"] for line in metrics(tmp_path)], losses, rtol=1e-4
    )


def test_a_model_from_scratch_learns_its_text(run, corpus, tmp_path):
    command = ["train", "llama", "--data", corpus, "--out", tmp_path, *SMALL, "--lr", 0.006]
    summary = run(*command, "--iters", 150, "--json").fields
    assert (summary["steps"], summary["resumed_from_step"]) == (150, 0)
    assert summary["val_bits_per_character"] < 0.7
    assert summary["tokens_per_second"] > 0 and summary["peak_memory_mb"] > 0
    written = run("generate", "--model", tmp_path, "-p", "red is", "-m", 12, "--temp", 0).stdout
    assert re.match(r" not \w+\.\n\w+ is not", written)
    assert run("evaluate", "--model", tmp_path, "--data", corpus, "--json").fields["perplexity"] < 4
    assert "Took 150 steps" in run(*command, "--iters", 150, "--resume").stdout


def test_a_model_from_scratch_learns_to_chat(tmp_path):
    turns = [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}]
    (tmp_path / "train.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 4)
    shutil.copy(tmp_path / "train.jsonl", tmp_path / "valid.jsonl")
    options = {"hidden_size": 32, "layers": 1, "steps": 60, "learning_rate": 0.006}
    summary = train_llama(tmp_path, tmp_path / "out", **options)
    assert summary["val_loss"] == pytest.approx(evaluate_llama(tmp_path / "out", tmp_path)["loss"])
    model, tokenizer = lazulite.load(tmp_path / "out")
    prompt = tokenizer.apply_chat_template(turns[:1])
    assert lazulite.generate(model, tokenizer, prompt, temp=0) == "pong"


def test_transformers_reads_a_model_from_scratch(corpus, reference, tmp_path):
    torch, transformers = reference("torch"), reference("transformers")
    train_llama(corpus, tmp_path, hidden_size=32, layers=1, heads=4, kv_heads=2, steps=2)
    model, tokenizer = lazulite.load(tmp_path)
    tokens = tokenizer.encode(text := "red is not blue.\n\n  gold 12 €")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text) == tokens
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([tokens]))
    np.testing.assert_allclose(model(mx.array([tokens])), theirs.logits.detach(), atol=1e-5)


def test_ctrl_c_on_a_terminal_saves_and_the_run_resumes(run, corpus, tmp_path):
    command = ["train", "llama", "--data", corpus, *SMALL, "--schedule", "constant", "--keep-last"]
    terminal, its_end = pty.openpty()
    process = subprocess.Popen(
        [
            sys.executable,
            "-m",
            "lazulite",
            *map(str, command),
            "--out",
            tmp_path / "a",
            "--steps=99999",
        ],
        stderr=its_end,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(its_end)
    shown = b""
    with open(terminal, "rb", buffering=0) as screen:
        while b"tokens/s" not in shown:
            shown += screen.read(4096)
        process.send_signal(signal.SIGINT)
        while b"--resume" not in shown:
            shown += screen.read(4096)
        assert process.wait() == 130
    assert "━".encode() in shown and b" left" in shown
    steps = arrays(tmp_path / "a", "checkpoint.safetensors")["optimizer.step"] + 2
    for name in "ab":
        run(*command, "--out", tmp_path / name, "--steps", steps, "--resume")
    assert same_bits(arrays(tmp_path / "a"), arrays(tmp_path / "b"))


def test_recomputing_activations_saves_memory(corpus, tmp_path):
    peaks = []
    for recompute in (False, True):
        mx.reset_peak_memory()
        held = mx.get_active_memory()
        sizes = {"hidden_size": 32, "layers": 8, "context": 128, "batch_size": 8, "steps": 1}
        train_llama(corpus, tmp_path / str(recompute), checkpoint_activations=recompute, **sizes)
        peaks.append(mx.get_peak_memory() - held)
    assert peaks[1] < peaks[0] / 2


def test_another_model_or_other_data_cannot_resume(run, base, answers, corpus, tmp_path):
    def train(model, data, *more, code=1):
        command = ["train", "llama", "--model", model, "--data", data, "--out", tmp_path / "out"]
        return run(*command, "--steps", 1, "--lora", "--resume", *more, code=code).stderr

    train(base, answers, code=0)
    train(shutil.copytree(base, tmp_path / "moved"), shutil.copy(answers, tmp_path), code=0)
    other = tiny.write_model(tmp_path / "other", tiny.random_weights(tiny.CONFIG, seed=1))
    assert "model was sha256:" in train(other, answers)
    assert "data was sha256:" in train(base, corpus)
    assert "lora_rank was 8 and is now 4" in train(base, answers, "--lora-rank", 4)


def test_settings_from_a_file(run, base, answers, tmp_path):
    files = {
        "a.yaml": "iters: 9\nlearning_rate: 1e-2\nfine_tune_type: lora\n"
        "lora_parameters:\n  keys: [self_attn.q_proj, v_proj]\n  rank: 2\n",
        "b.toml": 'steps = 9\nlearning-rate = 0.01\nlora-targets = "q_proj,v_proj"\nlora-rank = 2',
        "c.json": '{"epochs": 9, "LR": 0.01, "lora_targets": ["q_proj", "v_proj"], "lora_rank": 2}',
    }
    command = ["train", "llama", "--model", base, "--data", answers, "--steps", 2, "--json"]
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-16")
        summary = run(*command, "--config", tmp_path / name, "--out", tmp_path / name[0]).fields
        assert (summary["steps"], summary["trainable_parameters"]) == (2, 2 * 2 * (96 + 64))
        assert metrics(tmp_path / name[0])[0]["learning_rate"] == pytest.approx(0.01)
    for text, message in {
        "batchsize: 4": "Did you mean batch_size?",
        "batch_size: 1.5": "sets batch_size, but",
        "steps: [": "cannot be read",
        "- 1": "names and values",
    }.items():
        (tmp_path / "bad.yaml").write_text(text)
        assert message in run(*command, "-c", tmp_path / "bad.yaml", code=2).stderr


def test_mistakes_get_a_message(run, base, answers, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "table.csv").write_text("prompt,completion\n")
    for flags, message in [
        (["--lora"], "Name one with --model"),
        (["--model", base, "--layers", 2], "--lora-layers"),
        (["--model", base, "--lora-targets", "query"], "The targets are down_proj"),
        (["--model", base, "--lora-layers", 3], "3 layers of a model that has 2"),
        (["--model", base, "--lora-rank", 17], "rank of 17"),
        (["--model", base, "--quantize", "q4"], "under --lora"),
        (["--model", base, "--context", 4096], "longer than the model's 2,048"),
        (["--model", base, "--context", 4], "nothing to train on"),
        (["--hidden-size", 30, "--heads", 4], "4 heads"),
        (["--vocab-size", 262], "Give at least"),
        (["--validation-fraction", 0, "--patience", 1], "needs validation data"),
        (["--data", tmp_path / "empty.txt"], "no text"),
        (["--data", tmp_path / "table.csv"], "is a table"),
        (["--data", tmp_path], "has no train.jsonl"),
        (["--out", answers], "is a file"),
    ]:
        result = run("train", "llama", "--data", answers, "--out", tmp_path / "out", *flags, code=1)
        assert message in result.stderr


def test_the_flags_offer_what_the_library_has(run):
    shown = run("train", "llama", "--help").stdout
    assert "|".join(settings.OPTIMIZERS) in shown and "|".join(settings.SCHEDULES) in shown
    assert settings.RunOptions.__annotations__.keys() == settings.RunSettings.__annotations__.keys()
