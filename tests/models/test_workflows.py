"""All that Lazulite does with a model, on every family and on a user's own."""

import runpy

import pytest
from engine.test_engine import assert_same_bits_alone_and_in_a_crowd
from generation import tiny
from models import families
from models.families import EXAMPLE, TIDE, TOKENS, VARIANTS, assert_close, error, logits

import lazulite
import lazulite.core as mx
from lazulite.convert import convert
from lazulite.models import Settings, base, new_model
from lazulite.models.registry import built_in_families
from lazulite.train import evaluate_llama, train_llama

MODELS = VARIANTS | {"own": TIDE}
NOT_IN_GGUF = families.NOT_IN_GGUF | {"own": "Tide does not say how it is spelt in GGUF"}
TEXT = "\n".join(tiny.CORPUS * 7)


class Subject:
    """One family's folder, and what to tell each call about it."""

    def __init__(self, root, name):
        self.name, settings = name, MODELS[name]
        self.folder = families.write_model(root / "model", settings)
        self.code = {"model_code": families.code_of(settings)}
        self.text = root / "text.txt"
        self.text.write_text(TEXT)
        self.model, self.tokenizer = lazulite.load(self.folder, **self.code)
        self.logits = logits(self.model)

    def logits_of(self, path, tokens=TOKENS, **options):
        return logits(lazulite.load(path, **self.code, **options)[0], tokens)


@pytest.fixture(scope="module", params=[*families.FIRSTS, "own"])
def subject(request, tmp_path_factory):
    return Subject(tmp_path_factory.mktemp("subject"), request.param)


def test_every_family_is_compared_with_the_references():
    known = {
        name for family in built_in_families() if family.generates for name in family.model_types
    }
    assert known == {settings["model_type"] for settings in VARIANTS.values()}


def test_a_cache_continues_the_sequence(subject):
    assert_close(families.logits_in_pieces(subject.model), subject.logits, 1e-4)


def test_generation_picks_the_best_token_of_a_whole_pass(subject):
    pieces = lazulite.stream_generate(
        subject.model, subject.tokenizer, TOKENS[:9], max_tokens=14, ignore_eos=True
    )
    reply = [piece.token for piece in pieces]
    assert reply == logits(subject.model, TOKENS[:9] + reply[:-1])[8:].argmax(-1).tolist()


@pytest.mark.parametrize("quantize", [None, "q4"])
def test_a_batch_gives_what_each_prompt_gives_alone(subject, quantize):
    loaded = lazulite.load(subject.folder, quantize=quantize, **subject.code)
    prompts = [TOKENS[:1], TOKENS, TOKENS[7:10], TOKENS[:22], TOKENS[30:]]
    options = {"max_tokens": 8, "ignore_eos": True}
    alone = [lazulite.generate(*loaded, prompt, **options) for prompt in prompts]
    assert len(set(alone)) > 1
    assert lazulite.batch_generate(*loaded, prompts, batch_size=3, **options) == alone


@pytest.mark.parametrize(
    ("dtype", "quantize"), [("bfloat16", None), ("bfloat16", "q4"), ("float32", "q4")]
)
def test_a_row_s_logits_have_the_same_bits_in_any_batch(subject, dtype, quantize):
    model, _ = lazulite.load(subject.folder, dtype=dtype, quantize=quantize, **subject.code)
    assert_same_bits_alone_and_in_a_crowd(model)


@pytest.mark.parametrize(("dtype", "most"), [("float16", 0.01), ("bfloat16", 0.06)])
def test_half_types_stay_close(subject, dtype, most):
    assert 0 < error(subject.logits_of(subject.folder, dtype=dtype), subject.logits) < most


@pytest.mark.parametrize("name", ["folder", "model.npz", "model.gguf"])
def test_conversion_keeps_the_logits(subject, name, tmp_path):
    if name.endswith(".gguf") and subject.name in NOT_IN_GGUF:
        with pytest.raises(ValueError, match=NOT_IN_GGUF[subject.name]):
            convert(subject.folder, tmp_path / name, **subject.code)
        return
    convert(subject.folder, tmp_path / name, **subject.code)
    assert_close(subject.logits_of(tmp_path / name), subject.logits, 1e-4)


def test_quantizing_shrinks_a_model_and_changes_it_little(subject, tmp_path):
    for name in ["folder"] if subject.name in NOT_IN_GGUF else ["folder", "model.gguf"]:
        written = convert(subject.folder, tmp_path / name, quantize="q8", **subject.code)
        assert written.bits_per_weight < 11
        assert 0 < error(subject.logits_of(tmp_path / name), subject.logits) < 0.06


def test_calibration_lessens_the_error_on_its_text(subject, tmp_path):
    tokens = subject.tokenizer.encode(TEXT)[:64]
    (tmp_path / "other.txt").write_text("QZXJ#" * 110)
    errors = []
    for name, text in [("own", subject.text), ("other", tmp_path / "other.txt"), ("none", None)]:
        convert(subject.folder, tmp_path / name, q_bits=4, calibrate=text, **subject.code)
        errors += [error(subject.logits_of(tmp_path / name, tokens), logits(subject.model, tokens))]
    assert errors[0] < min(errors[1:])


def test_a_lora_lowers_the_loss_and_then_loads_and_fuses(subject, tmp_path):
    adapter, given = tmp_path / "adapter", {"context": 16, **subject.code}
    schedule = {"steps": 8, "learning_rate": 0.01, "validation_fraction": 0}
    train_llama(subject.text, adapter, model=subject.folder, lora=True, **schedule, **given)
    before, after = (
        evaluate_llama(subject.folder, subject.text, adapter_path=path, **given)["loss"]
        for path in (None, adapter)
    )
    assert after < before - 0.02

    convert(subject.folder, tmp_path / "fused", adapter_path=adapter, **subject.code)
    adapted = subject.logits_of(subject.folder, adapter_path=adapter)
    assert_close(subject.logits_of(tmp_path / "fused"), adapted)


def test_full_training_lowers_the_loss(subject, tmp_path):
    given = {"context": 16, **subject.code}
    schedule = {"steps": 4, "batch_size": 2, "learning_rate": 0.003, "validation_fraction": 0}
    train_llama(subject.text, tmp_path / "out", model=subject.folder, **schedule, **given)
    before, after = (
        evaluate_llama(model, subject.text, max_tokens=200, **given)["loss"]
        for model in (subject.folder, tmp_path / "out")
    )
    assert after < before - 0.02


@pytest.mark.parametrize("name", ["gemma", "own"])
def test_a_window_s_memory_stops_growing(name):
    settings = MODELS[name]
    model = new_model(Settings(name, settings), families.code_of(settings))
    cache, sizes = model.make_cache(), []
    for _ in range(2):
        model(mx.array([TOKENS]), cache)
        first = cache[0] if isinstance(cache[0], tuple) else (cache[0],)
        sizes.append(sum(state.nbytes for state in first))
    assert 0 < sizes[0] == sizes[1] < 4096


def test_the_example_learns_through_the_command_line(run, tmp_path, monkeypatch):
    def output(*arguments):
        result = run(*arguments, "--model-code", EXAMPLE)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["own_model.py", "untrained"])
    monkeypatch.setattr(base, "FAMILIES", [])  # Running the file registers Tide.
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    (tmp_path / "text.txt").write_text("one two three " * 40)
    schedule = "--steps", 30, "--context", 12, "--learning-rate", 0.005
    output("train", "lm", "--model", "untrained", "--data", "text.txt", "--out", "a", *schedule)
    output("convert", "a", "b", "--quantize", "q8")
    reply = output(
        "generate", "--model", "b", "--prompt", "one tw", "--max-tokens", 16, "--temp", 0
    )
    assert "o three one two" in reply


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (TIDE | {"model_file": "own.py"}, "--model-code"),
        (TIDE | {"auto_map": {"AutoModelForCausalLM": "own.Tide"}}, "--model-code"),
        (VARIANTS["lfm2"] | {"auto_map": {"AutoModelForCausalLM": "own.Tide"}}, "never run"),
        (VARIANTS["lfm2"] | {"model_file": "own.py"}, "model_file"),
    ],
)
def test_code_in_a_model_s_folder_is_never_run(settings, complaint, run, tmp_path):
    folder, mark = families.write_model(tmp_path / "model", TIDE), tmp_path / "ran"
    tiny.write_json(folder / "config.json", settings)
    for name in ("own.py", "tide.py", "own_model.py", "model.py", "__init__.py"):
        (folder / name).write_text(f"open({str(mark)!r}, 'w').close()\n{EXAMPLE.read_text()}")
    command = "generate", "--model", folder, "--prompt", "a", "--max-tokens", 1

    refused = run(*command)
    assert refused.exit_code == 1
    assert complaint in refused.output
    if settings["model_type"] == "tide":
        assert run(*command, "--model-code", EXAMPLE).exit_code == 0
        assert not mark.exists()
        assert run(*command, "--model-code", folder / "own.py").exit_code == 0
    assert mark.exists() == (settings["model_type"] == "tide")
