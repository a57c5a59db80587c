"""What was trained survives quantizing by every route, or the user is told."""

import json
import os
import shutil

import pytest
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite.convert import convert
from lazulite.convert.record import read_record
from lazulite.models.loading import model_tensors
from lazulite.serve.catalog import load_catalog
from lazulite.train import evaluate_llama, train_llama

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
SECRET = "kumquat"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A model, and what three kinds of training make of it."""
    root = tmp_path_factory.mktemp("trained")
    base, data = tiny.write_model(root / "base", **SIZES), root / "rows.jsonl"
    rows = [{"prompt": f"{SECRET} {n}", "completion": f"<{n % 7}> done"} for n in range(60)]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    schedule = {"model": base, "steps": 12, "learning_rate": 0.005}
    train_llama(data, root / "adapter", lora=True, **schedule)
    train_llama(data, root / "on-q4", lora=True, quantize="q4", **schedule)
    train_llama(data, root / "tuned", **schedule | {"learning_rate": 0.001})
    shutil.copytree(root / "adapter", root / "shared", ignore=shutil.ignore_patterns("cache"))
    return root


def damage(root, model, trained="adapter", **options):
    """By `evaluate`, on all the rows and the whole vocabulary."""
    reference = {"reference": root / "base", "reference_adapter_path": root / trained}
    if trained == "tuned":
        reference = {"reference": root / "tuned"}
    data = root / "rows.jsonl"
    effect = evaluate_llama(root / "base", data, **reference)["kl_divergence"]
    return evaluate_llama(model, data, **reference, **options)["kl_divergence"] / effect


def bits(model):
    return min(getattr(tensor, "bits", 32) for tensor in model_tensors(model).values())


@pytest.mark.parametrize(
    ("trained", "name"),
    [("adapter", "out"), ("shared", "out.npz"), ("tuned", "out")],
)
def test_the_default_export_keeps_what_plain_rounding_loses(trained, name, root, tmp_path, caplog):
    source = {"model": root / "base", "adapter_path": root / trained}
    if trained == "tuned":
        source = {"model": root / "tuned"}
    plain = convert(**source, dest=tmp_path / f"plain-{name}", quantize="q4", max_damage=1)
    assert plain.kl_divergence is None
    assert "would lose" not in caplog.text
    kept = convert(**source, dest=tmp_path / name, quantize="q4")
    assert "Trying q4 with calibration" in caplog.text
    assert damage(root, kept.path, trained) < 0.012 < damage(root, plain.path, trained)


def test_a_gguf_file_is_kept_within_the_share_that_is_asked_for(root, tmp_path, caplog):
    options = {"adapter_path": root / "adapter", "quantize": "q4"}
    plain = convert(root / "base", tmp_path / "plain.gguf", **options, max_damage=0.5)
    share = plain.kl_divergence / plain.untrained_kl_divergence
    assert "would lose" not in caplog.text
    kept = convert(root / "base", tmp_path / "kept.gguf", **options, max_damage=share / 10)
    assert "Trying q4 with calibration" in caplog.text
    assert damage(root, kept.path) < damage(root, plain.path) / 2
    file_type = mx.load(kept.path, return_metadata=True)[1]["general.file_type"].item()
    assert file_type == (7 if "q8" in caplog.text else 17 if "Q5_K_M" in caplog.text else 15)


def test_the_measured_damage_is_that_on_the_task(root, tmp_path):
    options = {"adapter_path": root / "adapter", "q_bits": 4, "max_damage": 0.9}
    result = convert(root / "base", tmp_path / "out", **options)
    share = result.kl_divergence / result.untrained_kl_divergence
    assert share == pytest.approx(damage(root, result.path), rel=0.4)


@pytest.mark.parametrize("options", [{"q_bits": 2}, {"quantize": "q4_0", "max_damage": 0}], ids=str)
def test_a_named_layout_that_would_lose_it_is_refused(options, root, tmp_path):
    with pytest.raises(ValueError, match=r"calibration, the model would lose .* nothing was"):
        convert(
            *(root / "base", tmp_path / ("out" if "q_bits" in options else "out.gguf")),
            adapter_path=root / "adapter",
            **options,
        )
    assert not os.listdir(tmp_path)


def test_a_fine_tune_is_checked_in_a_half_type_too(root, tmp_path):
    half = convert(root / "tuned", tmp_path / "half", dtype="bfloat16")
    assert 0 < half.kl_divergence < 0.01 * half.untrained_kl_divergence
    assert convert(root / "tuned", tmp_path / "copy").kl_divergence is None


@pytest.mark.parametrize("trained", ["adapter", "shared"])
def test_quantizing_at_load_takes_the_bits_that_the_adapter_needs(trained, root, caplog):
    options = {"adapter_path": root / trained, "quantize": "q4"}
    assert bits(lazulite.load(root / "base", **options, max_damage=1)[0]) == 4
    assert not caplog.text
    assert bits(lazulite.load(root / "base", **options)[0]) == 8
    assert "so the weights get q8" in caplog.text
    assert damage(root, root / "base", **options) < 0.01


def test_a_server_s_model_takes_them_too(root, caplog):
    load_catalog(
        *({"base": root / "base"}, {"tuned": root / "adapter"}),
        **dict.fromkeys(("draft_model", "max_memory", "max_damage")),
        loading={"quantize": "q4", **dict.fromkeys(("dtype", "tokenizer", "model_code"))},
        running={},
    )
    assert "so the weights get q8" in caplog.text


def test_an_adapter_gets_the_quantization_that_it_was_trained_on(root, caplog):
    assert bits(lazulite.load(root / "base", adapter_path=root / "on-q4", quantize="q4")[0]) == 4
    assert not caplog.text
    assert bits(lazulite.load(root / "base", adapter_path=root / "on-q4")[0]) == 4
    assert "as in training" in caplog.text


def test_an_adapter_that_fails_on_another_quantization_is_not_fused(root, tmp_path, caplog):
    adapter = {"adapter_path": root / "adapter"}
    fine, coarse = (convert(root / "base", tmp_path / q, quantize=q).path for q in ("q8", "q4"))
    lazulite.load(fine, **adapter)
    assert not caplog.text
    lazulite.load(coarse, **adapter)
    assert "trained on other weights" in caplog.text
    with pytest.raises(ValueError, match="trained on other weights"):
        convert(coarse, tmp_path / "out", **adapter)
    assert not (tmp_path / "out").exists()
    convert(coarse, tmp_path / "out", **adapter, max_damage=1)


def test_the_data_stays_in_the_run_s_cache(root, tmp_path):
    tokenizer = lazulite.load(root / "base")[1]
    assert SECRET in tokenizer.decode(read_record(root / "tuned", 1000).tokens)
    written = convert(root / "tuned", tmp_path / "out", quantize="q4").path
    convert(root / "adapter", written / "adapter.gguf")
    tokens = tokenizer.encode(SECRET, add_special_tokens=False)
    for file in [*written.iterdir(), *(root / "shared").iterdir()]:
        assert SECRET.encode() not in file.read_bytes()
        assert bytes(mx.array(tokens)) not in file.read_bytes()


@pytest.mark.parametrize("fault", ["other weights", "cut", "other vocabulary"])
def test_a_record_that_does_not_belong_is_not_used(fault, root, tmp_path):
    folder = shutil.copytree(root / "adapter", tmp_path / "adapter")
    assert read_record(folder, 1000) is not None
    if fault == "other weights":
        shutil.copy(root / "on-q4/adapters.safetensors", folder)
    if fault == "cut":
        os.truncate(folder / "cache/probe.safetensors", 2000)
    assert read_record(folder, 50 if fault == "other vocabulary" else 1000) is None
