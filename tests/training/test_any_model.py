"""Conversion, LoRA and training on a model that is known only through the contract."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from generation import tiny
from training.toy import arrays, same_bits

import lazulite
import lazulite.core as mx
from lazulite.convert import convert, inspect
from lazulite.convert.calibration import Calibration, calibrate
from lazulite.convert.grids import Scheme, quantize_matrix
from lazulite.convert.quantization import choose_schemes
from lazulite.convert.streaming import StreamedModel
from lazulite.formats import Settings
from lazulite.formats.adapters import Adapter, LowRank, write_adapter
from lazulite.models.loading import model_tensors, new_model
from lazulite.train import evaluate_llama, train_llama

CODE = Path(__file__).with_name("tower.py")
CONFIG = {"model_type": "tower", "vocab_size": 320, "width": 64}
TOKENS = [1, 40, 7, 200, 31, 99]
WEIGHTS = "adapters.safetensors"


@pytest.fixture(scope="module")
def tower(tmp_path_factory):
    folder = tiny.write_tokenizer(tmp_path_factory.mktemp("tower"))
    tiny.write_json(folder / "config.json", CONFIG)
    mx.random.seed(0)
    new_model(Settings("tower", CONFIG), CODE).save_weights(folder / "model.safetensors")
    return folder


def load(folder, **options):
    return lazulite.load(folder, model_code=CODE, **options)[0]


def logits(folder, **options):
    return np.array(load(folder, **options)(mx.array([TOKENS])))


def test_only_the_matrices_of_layers_are_quantized(tower, tmp_path):
    path = convert(tower, tmp_path / "q8", quantize="q8", model_code=CODE).path
    quantized = {t.name.split(".")[-2] for t in inspect(path).tensors if t.type == "q8/64"}
    experts = {"gate_proj", "up_proj", "down_proj"}
    assert quantized == {"words", "speaker", "ask", "tell", "valve"} | experts
    np.testing.assert_allclose(logits(path), logits(tower), atol=0.03)
    np.testing.assert_array_equal(logits(tower, quantize="q8"), logits(path))

    path = convert(tower, tmp_path / "q4", quantize="q4", model_code=CODE).path
    bits = {t.name: t.type[:2] for t in inspect(path).tensors}
    assert (bits["speaker.weight"], bits["words.weight"]) == ("q8", "q4")


def test_q4_spends_its_allowance_on_layers_of_any_name():
    shapes = {"words.weight": (64, 64), "0.wide.weight": (8, 640, 64), "0.slim.weight": (64, 64)}
    schemes = choose_schemes(shapes, "q4", embedding="words.weight")
    assert [scheme.group_size for scheme in schemes.values()] == [64, 64, 32]


def test_each_expert_is_calibrated_on_its_own_inputs(tower):
    model, scheme = load(tower), Scheme(3, 32)
    floor, name = model.blocks[0], "floors.0.rooms.up_proj.weight"
    floor.usher.bias = mx.array([0, 0, 0, -1e4])  # The last expert is never chosen.
    tokens = np.random.default_rng(0).integers(0, 8, 1024).tolist()
    streamed = StreamedModel(model, model_tensors(model).__getitem__)
    streamed.model.blocks[0].usher.bias = floor.usher.bias
    packed = dict(calibrate(streamed, Calibration(tokens), {name: scheme}))[name]
    layer, heard = floor.rooms.up_proj, []
    nearest = quantize_matrix(layer.weight, scheme)

    floor.rooms["up_proj"] = lambda x, chosen: heard.extend([x, chosen]) or layer(x, chosen)
    floor(model.embed(mx.array([tokens])), floor.make_cache())
    x, chosen = np.array(heard[0])[0, :, 0], np.array(heard[1])[0]
    errors = [np.array(each.dense() - layer.weight) for each in (packed, nearest)]
    for expert in range(3):
        ours, plain = (np.square(x[(chosen == expert).any(1)] @ e[expert].T).sum() for e in errors)
        assert ours < 0.5 * plain
    np.testing.assert_array_equal(errors[0][3], errors[1][3])


def test_lora_leaves_out_experts_routers_and_gates_by_default(tower, answers, tmp_path):
    options = {"model": tower, "model_code": CODE, "steps": 1}
    train_llama(answers, tmp_path / "out", lora_layers=1, **options)
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (config["num_layers"], config["lora_parameters"]["keys"]) == (1, ["ask", "tell"])
    with pytest.raises(ValueError, match="has no 'usher' to adapt"):
        train_llama(answers, tmp_path / "router", lora_targets="usher", **options)


@pytest.mark.parametrize("quantize", [None, "q4"])
def test_an_adapter_of_experts_learns_and_fuses(quantize, tower, answers, tmp_path, choose_bits):
    choose_bits(16)
    base = convert(tower, tmp_path / "base", quantize=quantize, model_code=CODE).path
    out, options = tmp_path / "out", {"steps": 10, "learning_rate": 0.02, "lora_rank": 2}
    targets = "up_proj,down_proj,words"
    train_llama(answers, out, model=base, model_code=CODE, lora_targets=targets, **options)
    before, after = (
        evaluate_llama(base, answers, model_code=CODE, adapter_path=a)["loss"] for a in (None, out)
    )
    assert after < before - 0.5

    options = {"model_code": CODE, "dequantize": True, "dtype": "float32"}
    plain = arrays(convert(base, tmp_path / "plain", **options).path)
    fused = convert(base, tmp_path / "fused", adapter_path=out, **options).path
    layer, factors = "floors.1.rooms.up_proj", arrays(out, WEIGHTS)
    # mlx-lm's layout: (experts, outputs, rank) times (experts, rank, inputs).
    update = 2 * factors[f"{layer}.lora_b"] @ factors[f"{layer}.lora_a"]
    change = arrays(fused)[f"{layer}.weight"] - plain[f"{layer}.weight"]
    assert np.abs(update).max() > 0.01
    np.testing.assert_allclose(change, update, atol=1e-6)
    np.testing.assert_allclose(logits(base, adapter_path=out), logits(fused), atol=2e-3)


def test_a_small_update_of_quantized_experts_survives_their_preset(tower, tmp_path):
    layer, options = "floors.0.rooms.up_proj", {"quantize": "q4", "model_code": CODE}
    base = convert(tower, tmp_path / "base", **options).path
    a, b = mx.random.normal((4, 64, 2)), mx.random.normal((4, 2, 64))
    write_adapter(tmp_path, Adapter(tmp_path, {layer: LowRank(a, b, 1e-3)}), "base", [])
    fused = convert(base, tmp_path / "fused", adapter_path=tmp_path, **options).path
    before, after = (model_tensors(load(path))[f"{layer}.weight"] for path in (base, fused))
    assert mx.array_equal(before.scales, after.scales)
    change, update = after.dense() - before.dense(), 1e-3 * (a @ b).swapaxes(1, 2)
    assert float((change * update).sum() / (update * update).sum()) == pytest.approx(1, abs=0.1)


def test_a_router_that_another_program_quantized_is_expanded(tower, tmp_path):
    weights, theirs = mx.load(tower / "model.safetensors"), shutil.copytree(tower, tmp_path / "in")
    parts = mx.quantize(weights["floors.0.usher.weight"], 64, 8)
    names = [f"floors.0.usher.{part}" for part in ("weight", "scales", "biases")]
    mx.save_safetensors(
        theirs / "model.safetensors", weights | dict(zip(names, parts, strict=True))
    )
    tiny.edit_json(theirs / "config.json", quantization={"bits": 8, "group_size": 64})
    written = arrays(convert(theirs, tmp_path / "out", model_code=CODE).path)
    np.testing.assert_allclose(written[names[0]], mx.dequantize(*parts, 64, 8), atol=1e-7)


def test_an_adapter_may_use_the_names_of_files_and_adapt_a_router(tower, tmp_path):
    rng, weights, factors = np.random.default_rng(1), arrays(tower), {}
    for stored, own, outputs in [("query", "ask", 64), ("usher", "usher", 4)]:
        a, b = (rng.normal(0, 0.2, shape).astype(np.float32) for shape in [(64, 2), (2, outputs)])
        factors |= {f"floors.0.{stored}.lora_a": a, f"floors.0.{stored}.lora_b": b}
        weights[f"floors.0.{own}.weight"] = weights[f"floors.0.{own}.weight"] + (a @ b).T
    safetensors.numpy.save_file(factors, tmp_path / WEIGHTS)
    tiny.write_json(tmp_path / "adapter_config.json", {"lora_parameters": {"scale": 1}})
    merged = shutil.copytree(tower, tmp_path / "merged")
    safetensors.numpy.save_file(weights, merged / "model.safetensors")
    np.testing.assert_allclose(logits(tower, adapter_path=tmp_path), logits(merged), atol=1e-4)


def test_every_weight_trains_whether_or_not_blocks_are_recomputed(tower, answers, tmp_path):
    for recompute in (False, True):
        options = {"model_code": CODE, "checkpoint_activations": recompute, "weight_decay": 0}
        train_llama(answers, tmp_path / str(recompute), model=tower, steps=2, **options)
    trained = arrays(tmp_path / "True")
    assert same_bits(trained, arrays(tmp_path / "False"))
    assert not any(np.array_equal(trained[name], w) for name, w in arrays(tower).items())


def test_code_runs_only_when_the_command_line_names_it(tower, answers, run, tmp_path):
    code, mark, out = tmp_path / "code.py", tmp_path / "ran", tmp_path / "out"
    code.write_text(f"{CODE.read_text()}\nopen({str(mark)!r}, 'w').close()\n")
    train = ["train", "lm", "--model", tower, "--data", answers, "--out", out, "--steps", 1]
    assert f"--model-code {code} --prompt" in run(*train, "--model-code", code).stdout
    mark.unlink()

    shutil.copy(code, out)
    tiny.edit_json(out / "config.json", model_file="code.py", auto_map={"AutoModel": "code.Tower"})
    tiny.write_json(tmp_path / "flags.json", {"model_code": str(code)})
    assert "began with --model-code" in run(*train, "--resume", code=1).stderr
    assert "only the command line" in run(*train, "-c", tmp_path / "flags.json", code=2).stderr
    commands = [
        ["generate", "--model", out, "-p", "Hi", "-m", 2],
        ["chat", "--model", out],
        ["evaluate", "--model", out, "--data", answers],
        ["convert", out, tmp_path / "converted"],
    ]
    for command in commands:
        assert "--model-code" in run(*command, code=1).stderr
    assert "tower" in run("inspect", out).stdout
    assert not mark.exists()

    for command in [*commands, [*train, "--resume"]]:
        run(*command, "--model-code", code)
    assert "model_code was sha256" in run(*train, "--resume", "--model-code", CODE, code=1).stderr
    scratch = ["train", "lm", "--data", answers, "--out", tmp_path / "new", "--model-code", code]
    assert "of a --model" in run(*scratch, code=1).stderr


def test_a_tied_table_that_is_stored_twice_counts_once(tower, tmp_path):
    tied = shutil.copytree(tower, tmp_path / "tied")
    tiny.edit_json(tied / "config.json", tie_word_embeddings=True)
    assert inspect(tower).parameters - inspect(tied).parameters == 320 * 64
