"""The presets' layouts, the search for grids, calibration, and the perplexity that judges them."""

import itertools
import math

import numpy as np
import pytest
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite import _native
from lazulite.convert import convert
from lazulite.convert.feedback import plan_feedback, round_with_feedback
from lazulite.convert.grids import Scheme, quantize_matrix
from lazulite.convert.quantization import choose_schemes
from lazulite.core.ops.block_types import BLOCK_TYPES
from lazulite.train.language.scoring import perplexity

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
# Small matrices keep attention soft, as in a trained model, so that errors do not compound wildly.
WEIGHTS = {
    name: w / 3 if w.ndim == 2 else w
    for name, w in tiny.random_weights(tiny.CONFIG | SIZES).items()
}


def llama_shapes(layers, hidden, inner, keys, vocabulary, tied):
    block = {f"self_attn.{kind}_proj": (hidden, hidden) for kind in "qo"}
    block |= {f"self_attn.{kind}_proj": (keys, hidden) for kind in "kv"}
    block |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden)}
    block |= {"mlp.down_proj": (hidden, inner)}
    shapes = {f"model.layers.{i}.{k}.weight": v for i in range(layers) for k, v in block.items()}
    return shapes | dict.fromkeys([EMBEDDING] if tied else [EMBEDDING, HEAD], (vocabulary, hidden))


SMALL = llama_shapes(30, 576, 1536, 192, 49152, tied=True)
LARGE = llama_shapes(32, 4096, 11008, 4096, 32000, tied=False)


def dense(packed):
    return np.array(packed.dense())


def squared(a):
    return np.square(a, dtype=np.float64).sum()


@pytest.mark.parametrize(("shapes", "output"), [(SMALL, EMBEDDING), (LARGE, HEAD)])
def test_q4_spends_a_tenth_more_than_q4_0(shapes, output):
    ours = choose_schemes(shapes, "q4", embedding=EMBEDDING, output=output)
    bits = sum(math.prod(shapes[name]) * (s.bits + 32 / s.group_size) for name, s in ours.items())
    q4_0 = sum(math.prod(shape) * (8.5 if n == output else 4.5) for n, shape in shapes.items())
    assert 1.05 < bits / q4_0 <= 1.1
    assert ours.keys() == shapes.keys()
    assert {ours[name].bits for name in shapes if "v_proj" in name or name == output} == {8}
    assert {ours[name].bits for name in shapes if "up_proj" in name} == {4}


def test_overrides_apply_to_every_matrix():
    assert set(choose_schemes(SMALL, "q8").values()) == {Scheme(8, 64)}
    assert set(choose_schemes(SMALL, "q4", output=EMBEDDING, bits=3).values()) == {Scheme(3, 64)}
    narrow = choose_schemes(SMALL, "q4", output=EMBEDDING, group_size=32)
    assert set(narrow.values()) == {Scheme(4, 32)}


def test_awkward_widths_get_smaller_groups_or_stay_dense(caplog):
    shapes = {"a": (8, 256), "b": (8, 192), "c": (8, 96), "d": (8, 48)}
    schemes = choose_schemes(shapes, "q4", group_size=128)
    assert {name: s.group_size for name, s in schemes.items()} == {"a": 128, "b": 64, "c": 32}
    assert "b and 1 more got smaller groups; d stayed dense" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "q5"}, "q5"),
        ({"preset": "q4", "bits": 0}, "not 0"),
        ({"preset": "q4", "group_size": 16}, "not 16"),
    ],
)
def test_bad_choices(options, message):
    with pytest.raises(ValueError, match=message):
        choose_schemes(SMALL, **options)


def test_the_search_loses_less_than_plain_quantize():
    values = np.random.default_rng(0).standard_t(6, (600, 256)) / 30
    dtypes = (mx.float32, mx.float16, mx.bfloat16)
    for bits, dtype, group in zip((2, 3, 4, 5, 6, 8), dtypes * 2, (32, 64, 128) * 2, strict=True):
        w, scheme = mx.array(values, dtype), Scheme(bits, group)
        searched, exact = quantize_matrix(w, scheme), np.array(w.astype(mx.float32))
        assert searched.scales.dtype is dtype and searched.biases.dtype is dtype
        plain = searched.with_parts(mx.quantize(w, group, bits))
        ours, theirs = (squared(dense(each) - exact) for each in (searched, plain))
        assert ours < 0.95 * theirs, bits


def test_constant_and_tiny_groups_survive():
    ramp = np.linspace(-1, 1, 32)
    w = np.array([0 * ramp, 0 * ramp + 3, 0 * ramp - 0.5, ramp * 1e-12, ramp + 1000], np.float32)
    for scheme in (Scheme(4, 32), Scheme(8, 32)):
        error = abs(dense(quantize_matrix(mx.array(w), scheme)) - w).max(1)
        assert (error <= np.ptp(w, axis=1) / (2**scheme.bits - 1)).all()


def correlated_inputs(rng, count, width):
    mixing = rng.normal(size=(width, width)) * 0.9 ** np.arange(width)[:, None]
    return (rng.normal(size=(count, width)) @ mixing * rng.lognormal(size=width)).astype(np.float32)


def test_feedback_is_optimal_brain_quantization():
    """Each column is rounded where least squares puts it, given the errors of those before it."""
    rng, scheme = np.random.default_rng(2), Scheme(3, 32)
    x, w = correlated_inputs(rng, 400, 96), rng.normal(size=(7, 96)).astype(np.float32)
    moments = (x.T @ x).astype(np.float64)
    feedback = plan_feedback(mx.array(x.T @ x), 400)
    packed = round_with_feedback(mx.array(w), feedback, scheme)
    scales, biases = (np.array(part).repeat(32, 1) for part in packed.parts[1:])
    energy, errors = moments.diagonal(), w - dense(packed)
    moments = moments + np.diag(energy * 96 / 400 + 0.01 * energy.mean())
    order = np.argsort(-energy)
    for step, column in enumerate(order):
        done, rest = order[:step], order[step:]
        shifts = np.linalg.solve(moments[rest][:, rest], moments[rest][:, done] @ errors[:, done].T)
        ideal = (w[:, column] + shifts[0] - biases[:, column]) / scales[:, column]
        codes = np.array(_native.unpack_bits(packed.weight, 3))[:, column]
        assert (abs(codes - ideal.clip(0, 7)) <= 0.501).all()


def test_feedback_lessens_the_error_on_other_inputs():
    rng = np.random.default_rng(3)
    seen, unseen = np.split(correlated_inputs(rng, 8000, 128), 2)
    seen[:, 5] = unseen[:, 5] = 0
    w = rng.normal(size=(16, 128)).astype(np.float32)
    feedback = plan_feedback(mx.array(seen.T @ seen), len(seen))
    for scheme in (Scheme(4, 64), *(BLOCK_TYPES[name] for name in ("Q4_0", "IQ4_NL", "Q8_0"))):
        calibrated = dense(round_with_feedback(mx.array(w), feedback, scheme))
        nearest = dense(quantize_matrix(mx.array(w), scheme))
        assert squared(unseen @ (calibrated - w).T) < 0.4 * squared(unseen @ (nearest - w).T)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), WEIGHTS, **SIZES)


def test_calibrated_models_stay_nearer_the_original(folder, tmp_path, caplog):
    rng = np.random.default_rng(4)
    seen, unseen = (" ".join(rng.choice(["ant", "bee", "cat", "eel"], n)) for n in (300, 60))
    (tmp_path / "text.txt").write_text(seen)
    model, tokenizer = lazulite.load(folder)
    tokens = mx.array([tokenizer.encode(unseen)])

    def error(name, **options):
        quantized, _ = lazulite.load(convert(folder, tmp_path / name, **options).path)
        return squared(np.array(quantized(tokens) - model(tokens)))

    for kind in ("", ".gguf"):
        calibrated = error(f"calibrated{kind}", quantize="q4", calibrate=tmp_path / "text.txt")
        assert calibrated < 0.6 * error(f"nearest{kind}", quantize="q4")
    assert "The calibration text has only" in caplog.text


def test_calibration_refuses_short_texts_and_overflow(folder, tmp_path):
    (text := tmp_path / "text.txt").write_text("ant bee")
    with pytest.raises(ValueError, match="tokens, but needs 512"):
        convert(folder, tmp_path / "out", calibrate=text)
    text.write_text("ant bee " * 300)
    name = "model.layers.1.input_layernorm.weight"
    broken = tiny.write_model(
        tmp_path / "broken", WEIGHTS | {name: WEIGHTS[name] * np.inf}, **SIZES
    )
    with pytest.raises(ValueError, match="layer 1 are not finite"):
        convert(broken, tmp_path / "out", calibrate=text)


def test_perplexity_scores_all_but_the_first_token_of_each_window(folder):
    model, _ = lazulite.load(folder)
    config, tokens = tiny.CONFIG | SIZES, np.random.default_rng(5).integers(0, 320, 540)
    for context, count in [(8, 20), (8, 17), (2, 5), (None, 520), (530, None)]:
        losses, reports = [], []
        cuts = [*range(0, count or 540, context or 512), count or 540]
        for start, end in itertools.pairwise(cuts):
            logits = tiny.numpy_logits(config, WEIGHTS, tokens[start:end])[:-1]
            chosen = logits[np.arange(len(logits)), tokens[start + 1 : end]]
            losses += list(np.log(np.exp(logits).sum(-1)) - chosen)
        found = perplexity(
            model, tokens.tolist(), context, count, lambda *a, r=reports: r.append(a)
        )
        assert found.tokens == len(losses)
        assert found.perplexity == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
        assert reports == [(cut, cuts[-1]) for cut in cuts[1:]]


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([1], {}, "the text has 1"),
        ([1, 2, 3], {"max_tokens": -1}, "max_tokens is -1"),
        ([1, 2, 3], {"context": 1}, "not 1"),
        ([1, 2, 3], {"context": 4096}, "2,048 tokens, not 4,096"),
    ],
)
def test_perplexity_refuses(folder, tokens, options, message):
    with pytest.raises(ValueError, match=message):
        perplexity(lazulite.load(folder)[0], tokens, **options)
