"""Models that compute from GGUF's blocks, against the same values in float32 and llama.cpp."""

import logging
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from conversion.samples import llama_cpp_model
from engine.test_engine import assert_same_bits_alone_and_in_a_crowd
from generation import tiny
from models import families
from models.families import TOKENS, VARIANTS, assert_close, error, logits
from quantization.random_blocks import MODES, random_blocks, write_quantized

import lazulite
import lazulite.core as mx
from lazulite.convert import convert, inspect, save_model
from lazulite.core.ops.block_types import BLOCK_TYPES
from lazulite.files import source
from lazulite.formats import Blocks, read_checkpoint
from lazulite.formats.gguf.writing import write_gguf
from lazulite.train import evaluate_llama, train_llama
from lazulite.train.checkpoints import CHECKPOINT, TrainingCheckpoint
from lazulite.utils import tree_flatten

WIDE = {"hidden_size": 256, "intermediate_size": 256}
FAMILIES = {
    "llama": VARIANTS["llama"] | WIDE | {"num_hidden_layers": 4, "attention_bias": True},
    "qwen3": VARIANTS["qwen3"] | WIDE | {"head_dim": 64},
    "gemma": VARIANTS["gemma"] | WIDE | {"head_dim": 64, "query_pre_attn_scalar": 64},
    "granite": VARIANTS["granitemoe"] | WIDE,
    "lfm2": VARIANTS["lfm2, untied and as wide as stated"] | WIDE,
}
READABLE = [mode for mode in MODES if mode in gguf.GGMLQuantizationType.__members__]
AFFINE = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K"]
TEXT = "\n".join(tiny.CORPUS * 7)


def write_dense(root, settings):
    convert(families.write_model(root / "model", settings), root / "dense.gguf")
    return root / "dense.gguf"


def logits_of(path, **options):
    return logits(lazulite.load(path, **options)[0])


def stored(path):
    """Each tensor's type and bytes, and the file's type, as the gguf package reads them."""
    reader = gguf.GGUFReader(path)
    tensors = {t.name: (t.tensor_type.name, t.data.tobytes()) for t in reader.tensors}
    return tensors, reader.get_field("general.file_type").contents()


class Subject:
    """A model whose matrices take the types in turn, and its twin in float32."""

    def __init__(self, root, name):
        # LLaMA has a matrix for every type, and each other family begins at another.
        start = 5 * list(FAMILIES).index(name)
        modes, dense = READABLE[start:] + READABLE[:start], write_dense(root, FAMILIES[name])
        self.file = write_quantized(dense, root / "blocks.gguf", modes)
        self.twin = write_quantized(dense, root / "twin.gguf", modes, expanded=True)
        self.logits = logits_of(self.twin)
        self.text = root / "text.txt"
        self.text.write_text(TEXT)


@pytest.fixture(scope="module", params=FAMILIES)
def subject(request, tmp_path_factory):
    return Subject(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_dense(tmp_path_factory.mktemp("plain"), VARIANTS["llama"] | WIDE)


def test_the_logits_are_those_of_the_values(subject, choose_bits):
    model, _ = lazulite.load(subject.file)
    rounded = logits(model)
    choose_bits(8)
    np.testing.assert_array_equal(logits(model), rounded)
    choose_bits(16)
    assert_close(logits(model), subject.logits, 3e-3)
    assert_close(families.logits_in_pieces(model), subject.logits, 3e-3)
    assert 1e-3 < error(rounded, subject.logits) < 0.15

    sizes = [weight.nbytes for _, weight in tree_flatten(model.parameters())]
    assert sum(sizes) == inspect(subject.file).bytes


def test_a_row_s_logits_have_the_same_bits_in_any_batch(subject):
    assert_same_bits_alone_and_in_a_crowd(lazulite.load(subject.file)[0])


def test_gguf_to_gguf_keeps_every_block(subject, tmp_path):
    convert(subject.file, tmp_path / "converted.gguf")
    model, _ = lazulite.load(subject.file)
    save_model(tmp_path / "saved.gguf", model, read_checkpoint(subject.file))
    expected, file_type = stored(subject.file)
    for name in ("converted.gguf", "saved.gguf"):
        found, found_type = stored(tmp_path / name)
        assert (found.keys(), found_type) == (expected.keys(), file_type)
        # Gemma's norms lose a bit, since GGUF stores them plus 1.
        assert [n for n in found if found[n] != expected[n] and "norm" not in n] == []
        assert_close(logits_of(tmp_path / name), logits(model), 1e-6)


def test_a_folder_gets_the_same_model(subject, tmp_path, choose_bits):
    choose_bits(16)
    convert(subject.file, tmp_path / "dense", dequantize=True)
    np.testing.assert_array_equal(logits_of(tmp_path / "dense"), subject.logits)
    convert(subject.file, tmp_path / "converted")
    converted = logits_of(tmp_path / "converted")
    assert error(converted, subject.logits) < 0.1
    save_model(tmp_path / "saved", lazulite.load(subject.file)[0], read_checkpoint(subject.file))
    np.testing.assert_array_equal(logits_of(tmp_path / "saved"), converted)


def test_lora_trains_as_on_the_values_and_then_loads_and_fuses(subject, tmp_path, choose_bits):
    def train(model, name):
        targets = "q_proj,v_proj,down_proj" if "lfm2" not in str(model) else "q_proj,in_proj"
        schedule = {"steps": 3, "optimizer": "sgd", "learning_rate": 0.3, "validation_fraction": 0}
        options = {"model": model, "lora_targets": targets, "context": 16, "batch_size": 2}
        train_llama(subject.text, tmp_path / name, **options, **schedule)
        return tmp_path / name

    choose_bits(16)
    adapter = train(subject.file, "on blocks")
    expected = logits_of(subject.twin, adapter_path=train(subject.twin, "on values"))
    effect = error(expected, subject.logits)
    assert effect > 0.02
    assert error(logits_of(subject.file, adapter_path=adapter), expected) < 0.02 * effect
    convert(subject.file, tmp_path / "fused.gguf", adapter_path=adapter)
    assert error(logits_of(tmp_path / "fused.gguf"), expected) < 0.2 * effect


def test_lora_lowers_the_loss_and_resumes_with_8_bit_activations(llama, tmp_path):
    file, text = write_quantized(llama, tmp_path / "a.gguf", MODES), tmp_path / "text.txt"
    text.write_text(TEXT)
    options = {"model": file, "lora": True, "context": 16, "validation_fraction": 0}
    options |= {"schedule": "constant", "learning_rate": 0.01, "log_every": 1}
    whole = train_llama(text, tmp_path / "whole", steps=6, **options)
    train_llama(text, tmp_path / "parts", steps=3, **options)
    parts = train_llama(text, tmp_path / "parts", steps=6, resume=True, **options)
    assert (parts["resumed_from_step"], parts["train_loss"]) == (3, whole["train_loss"])
    before, after = (
        evaluate_llama(file, text, adapter_path=path, context=16, max_tokens=200)["loss"]
        for path in (None, tmp_path / "whole")
    )
    assert after < before - 0.1
    with pytest.raises(ValueError, match="is quantized, so only an adapter"):
        train_llama(text, tmp_path / "full", model=file)


def test_a_run_that_began_on_the_affine_layout_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(
        shutil.copytree(Path(__file__).parents[1] / "interface/saved/0.1.0", tmp_path / "a")
    )
    options = {"model": "q4.gguf", "adapter_path": "run", "schedule": "constant", "batch_size": 2}
    train_llama("answers.jsonl", "out", steps=1, **options)
    path = Path("out", CHECKPOINT)
    checkpoint = TrainingCheckpoint.read(path)

    # What version 0.1.1 made of that file, alone and with the adapter.
    checkpoint.identity.update(model="sha256:926e0c26d8e90fd5", adapter="sha256:4213476dc4046511")
    checkpoint.write(path)
    for step in (1, 2):
        summary = train_llama("answers.jsonl", "out", steps=step + 1, resume=True, **options)
        assert summary["resumed_from_step"] == step
    checkpoint.identity.update(model="sha256:43e81eb326be9f33")
    checkpoint.write(path)
    with pytest.raises(ValueError, match="cannot be resumed: model was"):
        train_llama("answers.jsonl", "out", steps=3, resume=True, **options)


def test_a_mapped_file_s_matrices_are_never_copied(llama, tmp_path, monkeypatch, choose_bits):
    modes = ["Q4_K", "Q6_K", "IQ3_S", "F16", "Q4_0", "Q8_0", "Q5_K"]
    file = write_quantized(llama, tmp_path / "a.gguf", modes)
    twin = write_quantized(llama, tmp_path / "b.gguf", modes, expanded=True)
    expected = logits_of(twin)
    monkeypatch.setattr(source, "LARGE_FILE", 0)
    before = mx.get_active_memory()
    model, _ = lazulite.load(file)
    mx.eval(model.parameters())
    # The smallest matrix has 14 KB.
    assert mx.get_active_memory() - before < 10_000
    choose_bits(16)
    assert_close(logits(model), expected, 3e-3)


def test_affine_types_reach_a_folder_exactly_and_the_others_with_a_warning(llama, tmp_path, caplog):
    def values(path):
        tensors = read_checkpoint(path).tensors.items()
        return {name: np.array(t.dense()) for name, t in tensors if len(t.shape) > 1}

    with caplog.at_level(logging.WARNING):
        file = write_quantized(llama, tmp_path / "a.gguf", AFFINE)
        convert(file, tmp_path / "a")
        assert not caplog.text
        convert(write_quantized(llama, tmp_path / "b.gguf", ["IQ4_XS", "Q6_K"]), tmp_path / "b")
    assert (
        "8 matrices were quantized again, to 8 bits, because MLX has no layout for IQ4_XS"
        in caplog.text
    )
    assert "8 matrices were quantized again, to 8 bits, because MLX has no groups" in caplog.text
    for name, most in (("a", 1e-7), ("b", 0.01)):
        found, expected = values(tmp_path / name), values(tmp_path / f"{name}.gguf")
        assert max(error(found[key], expected[key]) for key in expected) < most


@pytest.mark.parametrize(
    ("mode", "options", "file_type"),
    [
        ("Q4_K", {}, "MOSTLY_Q4_K_S"),
        ("Q4_K", {"dtype": "float16"}, "MOSTLY_Q4_K_S"),
        ("Q4_K", {"quantize": "q8"}, "MOSTLY_Q8_0"),
        ("IQ4_NL", {"quantize": "q4"}, "MOSTLY_Q4_K_M"),
        ("Q4_K", {"dequantize": True}, "ALL_F32"),
    ],
)
def test_the_file_type_follows_the_tensors(mode, options, file_type, llama, tmp_path):
    file = write_quantized(llama, tmp_path / "a.gguf", [mode], file_type=14)
    convert(file, tmp_path / "b.gguf", **options)
    assert stored(tmp_path / "b.gguf")[1] == gguf.LlamaFileType[file_type]
    assert error(logits_of(tmp_path / "b.gguf"), logits_of(file)) < 0.5


def test_a_file_that_states_no_type_gets_that_of_most_values(tmp_path):
    for mode in READABLE:
        matrix = Blocks(mx.array(random_blocks(mode, 1, 256)), BLOCK_TYPES[mode])
        write_gguf(tmp_path / "a.gguf", {}, {"blk.0.a": (1, 256)}, [("blk.0.a", matrix)])
        name = gguf.LlamaFileType(stored(tmp_path / "a.gguf")[1]).name
        assert name.removesuffix("_MOE") in (f"MOSTLY_{mode}", f"MOSTLY_{mode}_M")


def loss(scores):
    shifted = scores[:-1] - scores[:-1].max(-1, keepdims=True)
    return np.mean(np.log(np.exp(shifted).sum(-1)) - shifted[range(len(shifted)), TOKENS[1:]])


@pytest.mark.parametrize("mode", MODES)
def test_llama_cpp_gives_the_same_logits_and_perplexity(
    mode, llama, reference, tmp_path, choose_bits
):
    file = write_quantized(llama, tmp_path / "a.gguf", [mode])
    with llama_cpp_model(reference, file) as peer:
        peer.eval(TOKENS)
        expected = np.array(peer.scores[: len(TOKENS)])
    # Rounding activations to 8 bits moves these logits by up to 5%, and the two sides' roundings
    # part at the first near tie. A mistake in a type would move them by about 100%.
    found = logits_of(file)
    assert error(found, expected) < 0.05
    assert np.exp(loss(found)) == pytest.approx(np.exp(loss(expected)), rel=0.02)
    choose_bits(16)
    exact = logits_of(file)
    assert error(found, exact) < 2 * error(expected, exact) < 0.12
