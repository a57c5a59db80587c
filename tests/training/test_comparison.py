"""`evaluate --reference`, against the definitions in NumPy."""

import json

import numpy as np
import pytest
from generation import tiny
from models import families

import lazulite
from lazulite.convert import convert
from lazulite.train import evaluate_llama, train_llama


def log_probabilities(model, tokens):
    logits = families.logits(model, tokens).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def assert_as_defined(scores, model, reference, scored):
    """`scored` has each sequence, with the number of its last tokens that count."""
    own, wanted = (
        np.concatenate([log_probabilities(each, tokens[:-1])[-count:] for tokens, count in scored])
        for each in (model, reference)
    )
    assert scores["tokens"] == len(own)
    divergence = (np.exp(wanted) * (wanted - own)).sum(-1).mean()
    assert scores["kl_divergence"] == pytest.approx(divergence, rel=1e-3)
    assert scores["top1_agreement"] == pytest.approx((own.argmax(-1) == wanted.argmax(-1)).mean())
    assert 0 < scores["top1_agreement"] < 1


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"), hidden_size=64, intermediate_size=64)


@pytest.fixture(scope="module")
def coarse(base, tmp_path_factory):
    """Dense, so that its logits are the same in any batch."""
    folder = tmp_path_factory.mktemp("coarse")
    return convert(convert(base, folder / "q4", q_bits=4).path, folder / "a", dequantize=True).path


def test_a_text_is_compared_window_by_window(base, coarse, corpus, run):
    flags = "--data", corpus, "--context", 100, "--max-tokens", 230
    scores = run("evaluate", "--model", coarse, "--reference", base, *flags, "--json").fields
    (model, tokenizer), reference = lazulite.load(coarse), lazulite.load(base)[0]
    tokens = tokenizer.encode(corpus.read_text())[:230]
    windows = [tokens[start : start + 100] for start in range(0, 230, 100)]
    assert_as_defined(scores, model, reference, [(w, len(w) - 1) for w in windows])
    for path, field in [(coarse, "perplexity"), (base, "reference_perplexity")]:
        alone = evaluate_llama(path, corpus, context=100, max_tokens=230)
        assert scores[field] == pytest.approx(alone["perplexity"], rel=1e-5)
    assert "KL divergence" in run("evaluate", "--model", coarse, "--reference", base, *flags).stdout


def test_rows_are_compared_on_their_answers(base, coarse, answers):
    (model, tokenizer), reference = lazulite.load(coarse), lazulite.load(base)[0]
    scored = []
    for row in map(json.loads, answers.read_text().splitlines()):
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": row["prompt"]}])
        # The end token is a target, and never an input.
        reply = [*tokenizer.encode(row["completion"], add_special_tokens=False), 0]
        scored.append((prompt + reply, len(reply)))
    assert_as_defined(evaluate_llama(coarse, answers, reference=base), model, reference, scored)


def test_the_reference_has_its_own_adapter_and_is_never_quantized(base, answers, tmp_path):
    train_llama(answers, tmp_path, model=base, lora=True, steps=3, learning_rate=0.01)
    adapted = {"reference": base, "adapter_path": tmp_path}
    same = evaluate_llama(base, answers, reference_adapter_path=tmp_path, **adapted)
    assert (same["kl_divergence"], same["top1_agreement"]) == (0, 1)
    assert evaluate_llama(base, answers, **adapted)["kl_divergence"] > 0.01
    assert evaluate_llama(base, answers, reference=base, quantize="q4")["kl_divergence"] > 1e-4
    with pytest.raises(ValueError, match="is for a --reference"):
        evaluate_llama(base, answers, reference_adapter_path=tmp_path)


def test_a_reference_must_have_the_same_vocabulary(base, corpus, tmp_path):
    other = families.write_model(tmp_path / "other", families.VARIANTS["llama"])
    with pytest.raises(ValueError, match="has another vocabulary"):
        evaluate_llama(base, corpus, reference=other)
    padded = tiny.write_model(tmp_path / "padded", vocab_size=512)
    as_gguf = convert(padded, tmp_path / "padded.gguf").path
    assert evaluate_llama(padded, corpus, reference=as_gguf, max_tokens=50)["kl_divergence"] < 1e-6
    assert evaluate_llama(base, corpus, reference=padded, max_tokens=50)["kl_divergence"] > 0.01
