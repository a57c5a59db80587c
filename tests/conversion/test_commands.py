"""`lazulite convert` and `lazulite inspect`, and what they do to the files around them."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from conversion import samples
from conversion.samples import logits, relative_error
from generation import tiny

import lazulite.core as mx
from lazulite.convert import convert, inspect
from lazulite.convert.presets import MIXTURES
from lazulite.files import staging
from lazulite.formats import read_checkpoint

PARAMETERS = sum(weight.size for weight in samples.weights().values())
DESTINATIONS = ["out", "out.gguf", "out.npz"]
# Runs the command line, which sends itself a signal or fills its disk after the fifth tensor.
INTERRUPTED = """
import os, resource, sys
from lazulite.cli import main
from lazulite.formats import Checkpoint

calls, number = [], int(sys.argv.pop(1))
def release(self):
    calls.append(1)
    if len(calls) == 5 and number:
        os.kill(os.getpid(), number)
    elif len(calls) == 5:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
Checkpoint.release = release
main()
"""


def contents(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


@pytest.mark.parametrize("name", DESTINATIONS)
def test_convert_inspect_and_generate(name, folder, tmp_path, run):
    dest = tmp_path / name
    result = json.loads(run("convert", folder, dest, "--quantize", "q8", "--json").stdout)
    weights = dest / "model.safetensors" if dest.is_dir() else dest
    assert (result["path"], result["bytes"]) == (str(dest), weights.stat().st_size)

    summary = json.loads(run("inspect", dest, "--json").stdout)
    assert (summary["architecture"], summary["parameters"]) == ("llama", PARAMETERS)
    assert len(summary["tensors"]) == len(samples.weights())
    assert summary["tensors"][0]["shape"] == [384, 96]
    assert 8.5 <= summary["bits_per_weight"] == result["bits_per_weight"] < 10.1
    assert f"parameters           {PARAMETERS:,}\n" in run("inspect", dest).stdout

    def tokens(*model):
        output = run("generate", "-p", "Hi", "-m", 4, "--json", "--model", *model).stdout
        return json.loads(output)["tokens"]

    assert tokens(dest) == tokens(convert(dest, tmp_path / "dense", dequantize=True).path)
    if name != "out.gguf":
        assert tokens(dest) == tokens(folder, "--quantize", "q8")


def test_inspect_takes_any_file_of_tensors(tmp_path):
    mx.save_safetensors(tmp_path / "a", {"w": mx.zeros((2, 3), mx.bfloat16)})
    summary = inspect(tmp_path / "a.safetensors")
    assert (summary.architecture, summary.parameters, summary.bytes) == (None, 6, 12)


def test_mlx_lms_spelling(folder, tmp_path, run):
    run("convert", "--hf-path", folder, "--mlx-path", tmp_path / "q", "-q", "--q-bits", 5)
    assert samples.read_json(tmp_path / "q/config.json")["quantization"]["bits"] == 5
    run("convert", tmp_path / "q", tmp_path / "dense", "-d", "--dtype", "float16")
    assert {tensor.type for tensor in inspect(tmp_path / "dense").tensors} == {"float16"}


def test_wrong_requests_write_nothing(folder, tmp_path, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    (tmp_path / "folder.gguf").mkdir()
    before = contents(tmp_path)
    for arguments, code, message in [
        ([], 2, "Give a MODEL to read and a DEST"),
        (["out", "--quantize", "q4", "--dequantize"], 2, "--dequantize cannot go with"),
        (["out", "--q-bits", 7], 2, "--q-bits"),
        (["out.gguf", "--q-bits", 3], 2, "only --q-bits 4 or 8"),
        (["out.safetensors"], 1, "Name a folder"),
        (["out", "--calibrate", "absent.txt"], 1, "absent.txt"),
        (["out", "--adapter-path", "absent"], 1, "absent"),
        (["file", "--force"], 1, "file exists and is not a folder"),
        (["folder.gguf", "--force"], 1, "is not a regular file"),
        (["file/out"], 1, "file"),
        ([folder], 1, "replace it with --force"),
    ]:
        result = run("convert", folder, *arguments)
        assert (result.exit_code, message in result.stderr) == (code, True), result.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("way", ["swapped", "renamed", "in place"])
def test_force_replaces_the_model_and_nothing_else(way, folder, tmp_path, monkeypatch):
    (folder / "notes.txt").write_text("mine")
    (folder / "model-00001-of-00002.safetensors").write_text("stale")
    (folder / "added_tokens.json").write_text("{}")
    if way == "in place":
        monkeypatch.chdir(folder)
    elif way == "renamed":
        monkeypatch.setattr(staging, "_swapped", lambda *_: False)
    expected = logits(folder, quantize="q8")
    convert(folder, folder, quantize="q8", force=True)
    assert np.array_equal(logits(folder), expected)
    assert set(contents(tmp_path)) == {"model"} | {
        f"model/{name}"
        for name in (
            *("notes.txt", "config.json", "model.safetensors"),
            *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
        )
    }


@pytest.mark.parametrize("way", ["swapped", "renamed", "in place", "out.gguf", "out.npz"])
def test_a_loaded_model_outlives_its_replacement(way, folder, tmp_path, monkeypatch):
    """Writing a shorter file in place would make a read of the mapped weights a SIGBUS."""
    monkeypatch.setattr("lazulite.files.source.LARGE_FILE", 1)
    path = convert(folder, tmp_path / way).path if "." in way else folder
    if way == "in place":
        monkeypatch.chdir(folder)
    elif way == "renamed":
        monkeypatch.setattr(staging, "_swapped", lambda *_: False)
    expected = {name: np.array(tensor) for name, tensor in read_checkpoint(path).tensors.items()}
    loaded = read_checkpoint(path)
    file = path / "model.safetensors" if path.is_dir() else path
    before = file.read_bytes()
    with file.open("rb") as former:
        convert(path, path, quantize="q4", force=True)
        assert file.stat().st_size < len(before) and former.read() == before
    assert all(np.array_equal(loaded.tensors[name], values) for name, values in expected.items())


class Killed(BaseException):
    """Stands for a kill: nothing catches it."""


def test_a_folder_with_subfolders_is_swapped_in_one_step(folder, monkeypatch):
    (folder / "runs/old").mkdir(parents=True)
    (folder / "runs/old/notes.txt").write_text("mine")
    (folder / "link").symlink_to("runs")
    exchange, seen, inode = staging._exchange, [], (folder / "runs").stat().st_ino

    def watched(*paths):
        seen.append(contents(folder))
        exchange(*paths)
        seen.append(contents(folder))

    before = contents(folder)
    monkeypatch.setattr(staging, "_exchange", watched)
    convert(folder, folder, quantize="q8", force=True)
    assert seen == [before, *[contents(folder)] * 3] and seen[0] != seen[1]
    assert seen[1]["runs/old/notes.txt"] == b"mine" and (folder / "link").is_symlink()
    assert (folder / "runs").stat().st_ino == inode


@pytest.mark.parametrize("renames", range(5))
def test_a_replacement_in_place_is_finished_by_the_next_reader(renames, folder, monkeypatch):
    expected, replace, left = logits(folder, quantize="q8"), os.replace, iter(range(renames))

    def dying(*paths):
        if next(left, None) is None:
            raise Killed
        replace(*paths)

    (folder / "model-00001-of-00002.safetensors").write_text("stale")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.chdir(folder)
        patch.setattr(os, "replace", dying)
        convert(folder, folder, quantize="q8", force=True)
    assert np.array_equal(logits(folder), expected)
    assert not [*folder.glob(".*"), *folder.glob("model-*")]


def test_what_appears_meanwhile_is_not_overwritten(folder, tmp_path):
    dest = tmp_path / "out.npz"
    with pytest.raises(FileExistsError):
        convert(folder, dest, progress=lambda done, total: dest.write_text("mine"))
    assert dest.read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "number", "code"),
    [
        ("out", 0, 1),
        ("out.gguf", 0, 1),
        ("out.npz", 0, 1),
        ("out.npz", signal.SIGINT, 130),
        ("out.gguf", signal.SIGTERM, 143),
        ("out", signal.SIGKILL, -9),
    ],
)
def test_a_full_disk_or_a_kill_harms_no_file(name, number, code, folder, tmp_path):
    dest = convert(folder, tmp_path / name, dtype="float16").path
    before = contents(tmp_path)
    command = [sys.executable, "-c", INTERRUPTED, str(int(number)), "convert", folder, dest, "-f"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == code
    if code == 1:
        assert result.stderr == f"Error: {dest}: File too large.\n"
    if number == signal.SIGKILL:
        assert contents(tmp_path).items() > before.items()
        convert(folder, dest, dtype="float16", force=True)
    assert contents(tmp_path) == before


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux's VmHWM")
def test_memory_does_not_grow_with_the_model(tmp_path):
    sizes = {"hidden_size": 768, "intermediate_size": 1024, "num_hidden_layers": 1}
    source = samples.write_model(tmp_path / "model", **sizes)
    layer = mx.load(source / "model.safetensors")

    def peak(*arguments):
        command = [sys.executable, "-m", "lazulite", "convert", *arguments, "--json", "--force"]
        return json.loads(subprocess.check_output(command))["peak_memory_mb"]

    small = peak(source, tmp_path / "out.gguf")
    deep = {name.replace(".0.", f".{n}."): w for n in range(10) for name, w in layer.items()}
    mx.save_safetensors(source / "model.safetensors", deep)
    tiny.edit_json(source / "config.json", num_hidden_layers=10)
    assert (source / "model.safetensors").stat().st_size > 150e6
    assert peak(source, tmp_path / "out.gguf") < small + 40
    assert peak(tmp_path / "out.gguf", tmp_path / "out", "--dtype", "float16") < small + 40


def test_an_adapter_is_fused_into_any_format(folder, tmp_path, expected):
    random, name = np.random.default_rng(0), "model.layers.1.self_attn.q_proj"
    a, b = (random.normal(0, 0.1, shape).astype(np.float32) for shape in ((96, 2), (2, 96)))
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    factors = {f"{name}.lora_a": mx.array(a), f"{name}.lora_b": mx.array(b)}
    mx.save_safetensors(adapter / "adapters.safetensors", factors)
    settings = {"num_layers": 1, "lora_parameters": {"rank": 2, "scale": 10.0, "dropout": 0.0}}
    tiny.write_json(adapter / "adapter_config.json", settings)
    weights = samples.weights()
    weights[f"{name}.weight"] += 10 * (a @ b).T
    adapted = tiny.numpy_logits(samples.CONFIG, weights, samples.TOKENS)
    assert relative_error(expected, adapted) > 0.1

    assert relative_error(logits(folder, adapter_path=adapter), adapted) < 1e-5
    quantized = convert(folder, tmp_path / "q8", quantize="q8").path
    for dest in DESTINATIONS:
        for source, tolerance in ((folder, 1e-5), (quantized, 0.03)):
            path = convert(source, tmp_path / dest, adapter_path=adapter, force=True).path
            assert relative_error(logits(path), adapted) < tolerance


def test_calibration_reaches_folders_and_gguf(folder, tmp_path, run):
    text = tmp_path / "text.txt"
    text.write_text("\r\n".join(tiny.CORPUS * 20), "utf-16")
    tokens = samples.trained_tokenizer().encode("\n".join(tiny.CORPUS)).ids
    expected = logits(folder, tokens)
    for name in ("out", "out.gguf"):
        plain = convert(folder, tmp_path / f"plain-{name}", quantize="q4").path
        assert run("convert", folder, tmp_path / name, "--calibrate", text).exit_code == 0
        assert inspect(tmp_path / name).bytes <= inspect(plain).bytes * 1.1
        errors = [
            relative_error(logits(path, tokens), expected) for path in (tmp_path / name, plain)
        ]
        assert errors[0] < errors[1]


def test_quantize_takes_every_preset_in_any_case(run, folder, tmp_path):
    refused = run("convert", folder, tmp_path / "a.gguf", "--quantize", "q7")
    assert refused.exit_code == 2
    assert all(f"'{name.lower()}'" in refused.output for name in MIXTURES)
    assert run("convert", folder, tmp_path / "a.gguf", "--quantize", "IQ4_nl").exit_code == 0
    assert "IQ4_NL" in {tensor.type for tensor in inspect(tmp_path / "a.gguf").tensors}
