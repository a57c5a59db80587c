"""Whole jobs on the GPU, against the same on the CPU."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from generation import tiny
from quantization.random_blocks import write_quantized

import lazulite
import lazulite.core as mx
from lazulite import _native
from lazulite.cli import main
from lazulite.convert import convert
from lazulite.train import train_llama, train_mlp
from metal.evidence import wholly_on_gpu

PROMPT = "The quick brown fox jumps over the lazy dog."
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    dense = tiny.write_model(folder / "dense", **SIZES)
    convert(dense, folder / "float16", dtype="float16")
    for preset in ("q4", "q8"):
        convert(dense, folder / preset, quantize=preset)
    convert(folder / "q4", folder / "q4 expanded", dequantize=True, dtype="float32")
    return folder


def on_both(job):
    """What `job(name)` gives on the GPU, and on the CPU."""
    before = mx.metal.counters()["dispatches"]
    with wholly_on_gpu():
        got = job("gpu")
    assert mx.metal.counters()["dispatches"] > before + 100
    return got, job("cpu")


@pytest.mark.parametrize("name", ["dense", "float16", "q4", "q8"])
def test_generation_gives_the_same_tokens(models, name, order):
    def job(_):
        model, tokenizer = lazulite.load(models / name)
        steps = lazulite.stream_generate(model, tokenizer, PROMPT, max_tokens=12, temp=0)
        return [step.token for step in steps]

    got, wanted = on_both(job)
    assert got == wanted
    assert len(set(got)) > 5


def test_a_gguf_file_generates_from_its_blocks(tmp_path):
    sizes = SIZES | {"hidden_size": 256, "intermediate_size": 256}
    dense = tmp_path / "dense.gguf"
    convert(tiny.write_model(tmp_path / "dense", **sizes), dense)
    for device, expanded in (("gpu", False), ("cpu", True)):
        write_quantized(dense, tmp_path / f"{device}.gguf", ["Q4_K", "IQ2_XXS"], expanded=expanded)

    def job(device):
        model, tokenizer = lazulite.load(tmp_path / f"{device}.gguf")
        steps = lazulite.stream_generate(model, tokenizer, PROMPT, max_tokens=6, temp=0, kv_bits=32)
        return [step.token for step in steps]

    before = _native.gpu_dispatches_by_kernel()
    got, wanted = on_both(job)
    assert got == wanted
    assert len(set(got)) > 2
    for kernel in ("expand_packed", "multiply_packed_tiles", "multiply_packed_row_along"):
        assert _native.gpu_dispatches_by_kernel()[kernel] > before[kernel]


def test_sampling_gives_the_same_text(models):
    options = {"temp": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 3}
    model, tokenizer = lazulite.load(models / "dense")
    got, wanted = on_both(
        lambda _: lazulite.generate(model, tokenizer, PROMPT, max_tokens=12, **options)
    )
    assert got == wanted != ""


def test_the_command_line_takes_the_gpu(models):
    def job(device):
        arguments = ["generate", "--model", str(models / "q4"), "--prompt", PROMPT]
        # By default the CPU would round activations to 8 bits.
        arguments += ["--activation-bits", "16"]
        done = CliRunner().invoke(
            main, [*arguments, "--max-tokens", "8", "--seed", "0", "--device", device]
        )
        assert done.exit_code == 0, done.stderr
        return done.stdout

    before = mx.metal.counters()["dispatches"]
    wanted = job("cpu")
    assert mx.metal.counters()["dispatches"] == before
    assert job("gpu") == wanted
    assert mx.metal.counters()["dispatches"] > before


def losses_in(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row["train_loss"] for row in rows if "train_loss" in row]


def assert_trained_alike(got, wanted):
    assert wanted[-1] < 0.95 * wanted[0]
    np.testing.assert_allclose(got, wanted, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dense", {}),
        ("dense", {"lora": True, "lora_dropout": 0.1, "checkpoint_activations": True}),
        ("q4", {"lora": True}),
    ],
    ids=["whole", "lora", "quantized lora"],
)
def test_llama_trains_to_the_same_loss(models, name, options, order, tmp_path):
    data = tmp_path / "answers.jsonl"
    rows = [{"prompt": f"{n}?", "completion": "ok" + "!" * (n % 3)} for n in range(16)]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def job(device):
        settings = {"steps": 6, "batch_size": 2, "learning_rate": 0.01, "log_every": 1}
        # The CPU's quantized products round their activations, which Adam's first step magnifies.
        model = "q4 expanded" if (name, device) == ("q4", "cpu") else name
        train_llama(data, tmp_path / device, model=models / model, **settings, **options)
        return losses_in(tmp_path / device)

    assert_trained_alike(*on_both(job))


def test_an_mlp_trains_to_the_same_loss(order, tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, (2, 120))
    data = {"a": x[0], "b": x[1], "y": np.where(x.prod(0) > 0, "same", "opposite")}

    def job(device):
        settings = {"steps": 40, "learning_rate": 0.03, "log_every": 5}
        train_mlp(data, tmp_path / device, hidden_dims=[16], **settings)
        return losses_in(tmp_path / device)

    assert_trained_alike(*on_both(job))
