"""What loading promises to the author of a model, in the package or in a file of their own."""

import json
import random

import gguf
import numpy as np
import pytest
import safetensors.numpy
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite.convert import convert, inspect, save_model
from lazulite.formats import Quantized, read_checkpoint
from lazulite.models import Changed, Joined, Llama, Renamed, Stacked
from lazulite.models.spelling import Interleaved, read_by, written_by

# "embedding" is also what the MLX tutorial calls LLaMA's.
CODE = """
from types import SimpleNamespace

import lazulite.core as mx
from lazulite import nn
from lazulite.models import Joined, LanguageModel


class Doubling(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(64, 64, bias=False), Doubling(64, 64, bias=False)

    def make_cache(self):
        return ()

    def __call__(self, x, cache):
        return x + mx.tanh(self.left(x)) * self.right(x)


class Own(LanguageModel):
    model_types = ("own",)
    harmless_settings = ("note_*",)
    neutral_settings = {"cap": 0}
    tied_weights = ("out", "embedding")
    context_length = 16

    def __init__(self, settings):
        super().__init__()
        self.config = SimpleNamespace(vocab_size=settings.integer("words"))
        self.embedding = nn.Embedding(self.config.vocab_size, 64)
        self.blocks = [Step()]
        if not settings.flag("tie_word_embeddings", False):
            self.out = nn.Linear(64, self.config.vocab_size, bias=False)

    def embed(self, tokens):
        return self.embedding(tokens)

    def head(self, x):
        return self.out(x) if "out" in self else self.embedding.as_linear(x)

    def spelling(self):
        return [Joined("both", ("left", "right"))]
"""
TOKENS = [3, 14, 15, 92]
SHAPES = {"embedding.weight": (320, 64), "blocks.0.both.weight": (128, 64), "out.weight": (320, 64)}
WEIGHTS = {
    name: np.random.default_rng(seed).normal(0, 0.2, shape).astype(np.float32)
    for seed, (name, shape) in enumerate(SHAPES.items())
}


def expected(weights=WEIGHTS):
    x = weights["embedding.weight"][TOKENS]
    left, right = np.split(x @ weights["blocks.0.both.weight"].T, 2, axis=-1)
    return (x + np.tanh(left) * 2 * right) @ weights.get(
        "out.weight", weights["embedding.weight"]
    ).T


def logits(source, code, **options):
    return np.array(lazulite.load(source, model_code=code, **options)[0](mx.array([TOKENS]))[0])


@pytest.fixture
def own(tmp_path):
    folder = tiny.write_tokenizer(tmp_path / "own")
    tiny.write_json(folder / "config.json", {"model_type": "own", "words": 320})
    safetensors.numpy.save_file(WEIGHTS, folder / "model.safetensors")
    return folder


@pytest.fixture
def code(tmp_path):
    (tmp_path / "own.py").write_text(CODE)
    return tmp_path / "own.py"


def test_a_users_model_is_loaded_and_written_in_its_files_spelling(own, code, tmp_path):
    np.testing.assert_allclose(logits(own, code), expected(), atol=1e-5)
    model, _ = lazulite.load(own, model_code=code)
    assert model.paths() == ("embedding", ("blocks.0",), "out")
    save_model(tmp_path / "saved", model, read_checkpoint(own))
    for folder in (tmp_path / "saved", convert(own, tmp_path / "a", model_code=code).path):
        found = safetensors.numpy.load_file(folder / "model.safetensors")
        np.testing.assert_equal(found, WEIGHTS)
    assert inspect(own).architecture == "own"
    with pytest.raises(ValueError, match="Own does not say how it is spelt in GGUF"):
        convert(own, tmp_path / "a.gguf", model_code=code)


@pytest.mark.parametrize("copy", [{}, {"out.weight": WEIGHTS["embedding.weight"]}])
def test_a_tied_matrix_may_be_stored_once_or_twice(copy, own, code):
    weights = {name: w for name, w in WEIGHTS.items() if name != "out.weight"}
    safetensors.numpy.save_file(weights | copy, own / "model.safetensors")
    tiny.edit_json(own / "config.json", tie_word_embeddings=True)
    assert lazulite.load(own, model_code=code)[0].paths().output == "embedding"
    np.testing.assert_allclose(logits(own, code), expected(weights), atol=1e-5)


def test_a_quantized_weight_is_expanded_for_a_layer_that_has_no_twin(own, code):
    matrix = Quantized(*mx.quantize(mx.array(WEIGHTS["blocks.0.both.weight"]), 32, 4), 32, 4)
    parts = {name: np.array(a) for name, a in matrix.named_parts("blocks.0.both.weight").items()}
    safetensors.numpy.save_file(WEIGHTS | parts, own / "model.safetensors")
    tiny.edit_json(own / "config.json", quantization={"group_size": 32, "bits": 4})
    block = lazulite.load(own, model_code=code)[0].blocks[0]
    assert (type(block.left).__name__, type(block.right).__name__) == (
        "QuantizedLinear",
        "Doubling",
    )
    wanted = expected(WEIGHTS | {"blocks.0.both.weight": np.array(matrix.dense())})
    assert np.linalg.norm(logits(own, code) - wanted) < 0.01 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 64}, "sets hidden_size to 64, but that setting is not supported"),
        ({"cap": 30}, "sets cap to 30, but only 0 is supported"),
        ({"model_type": "llama"}, "--model-code defines only own"),
    ],
)
def test_a_setting_that_the_model_did_not_ask_for_is_refused(changes, message, own, code):
    tiny.edit_json(own / "config.json", cap=0, note_to_self="a", attention_dropout=0.1)
    lazulite.load(own, model_code=code)
    tiny.edit_json(own / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        lazulite.load(own, model_code=code)


def test_only_the_named_file_is_run_and_only_for_that_call(own, code, tmp_path):
    (own / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{CODE}")
    pointers = {"auto_map": {"AutoModelForCausalLM": "modeling.Own"}, "model_file": "modeling.py"}
    tiny.edit_json(own / "config.json", **pointers)
    written = convert(own, tmp_path / "a", model_code=code).path
    assert not json.loads((written / "config.json").read_text()).keys() & pointers.keys()
    for folder in (own, written):
        with pytest.raises(ValueError, match=r'"own", but only .* with --model-code'):
            lazulite.load(folder)
    assert not (tmp_path / "ran").exists()
    assert not list(tmp_path.rglob("*.py[co]")) + list(written.glob("*.py"))


def test_a_users_file_may_take_over_a_built_in_type(folder, tmp_path):
    code = tmp_path / "negated.py"
    code.write_text(
        "from lazulite.models import Llama\n"
        "class Negated(Llama):\n"
        "    model_types = ('llama',)\n"
        "    def head(self, x): return -super().head(x)\n"
    )
    file = convert(folder, tmp_path / "a.gguf").path
    for source in (folder, file):
        assert np.array_equal(logits(source, code), -logits(source, None))
    with pytest.raises(ValueError, match="Negated does not say how it is spelt in GGUF"):
        convert(folder, tmp_path / "b.gguf", model_code=code)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ny = x / 0", r"own\.py failed at line 2: ZeroDivisionError"),
        ("def f(:", r"own\.py failed: SyntaxError.*line 1"),
        ("from lazulite.models import Llama", r"own\.py defines no model"),
        (CODE.replace('("own",)', '"own"'), r"Own\.model_types must be a tuple"),
        (CODE.replace("context_length", "context"), "Own has no context_length"),
        (CODE.replace("make_cache", "cache"), "Step has no make_cache"),
        (None, r"--model-code names .*own\.py, which is not"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_faulty_file_is_blamed(text, message, own, tmp_path):
    if text is not None:
        (tmp_path / "own.py").write_text(text)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        lazulite.load(own, model_code=tmp_path / "own.py")


RULES = [
    Renamed("moe", "mixture"),
    Stacked("experts.{}.w", "experts.both"),
    Joined("both", ("gate", "up")),
    Changed("norm.weight", lambda gain: gain - 1, lambda weight: weight + 1),
    Interleaved({"0.q": 4}),
]


def stored_tensors(seed):
    shapes = {f"0.moe.experts.{n}.w.weight": (6, 32) for n in range(11)}
    shapes |= {f"0.moe.experts.{n}.w.bias": (6,) for n in range(11)}
    shapes |= {"0.norm.weight": (3,), "0.q.weight": (8, 32), "0.moe_like.weight": (2,)}
    items = list(shapes.items())
    random.Random(seed).shuffle(items)
    draw = np.random.default_rng(seed)
    return {name: mx.array(draw.integers(-99, 99, shape), mx.float32) for name, shape in items}


def values(tensors):
    return {n: np.array(t.dense() if isinstance(t, Quantized) else t) for n, t in tensors}


@pytest.mark.parametrize("seed", range(3))
def test_writing_undoes_reading_in_any_order(seed):
    stored = stored_tensors(seed)
    read = list(read_by(RULES, stored.items()))
    given, found = values(stored.items()), values(read)
    assert np.array_equal(
        found["0.mixture.experts.up.weight"][10], given["0.moe.experts.10.w.weight"][3:]
    )
    assert np.array_equal(
        found["0.mixture.experts.gate.bias"][2], given["0.moe.experts.2.w.bias"][:3]
    )
    assert np.array_equal(found["0.q.weight"], given["0.q.weight"][[0, 2, 1, 3, 4, 6, 5, 7]])
    assert "0.moe_like.weight" in found
    random.Random(seed).shuffle(read)
    np.testing.assert_equal(values(written_by(RULES, read)), given)


def test_quantized_tensors_are_read_alike_and_written_so_as_to_be_read_again():
    stored = {
        name: Quantized(*mx.quantize(t, 32, 4), 32, 4) if t.ndim == 2 else t
        for name, t in stored_tensors(0).items()
    }
    read = dict(read_by(RULES, stored.items()))
    assert isinstance(read["0.mixture.experts.up.weight"], Quantized)
    dense = ((name, mx.array(t)) for name, t in values(stored.items()).items())
    np.testing.assert_equal(values(read.items()), values(read_by(RULES, dense)))
    again = read_by(RULES, written_by(RULES, read.items()))
    np.testing.assert_equal(values(again), values(read.items()))


def test_a_missing_expert_is_named():
    stored = stored_tensors(0)
    del stored["0.moe.experts.4.w.weight"]
    with pytest.raises(ValueError, match=r"lack expert 4 of 0\.mixture\.experts\.both\.weight"):
        list(read_by(RULES, stored.items()))


def test_llamas_names_are_those_of_the_gguf_package():
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 1)
    for ours, theirs in Llama.gguf.names.items():
        assert table.get_name(ours.format(0)) == theirs.format(0)
