"""With LongRoPE, each token is predicted as by a whole pass over the sequence up to it."""

import random
from itertools import pairwise

import numpy as np
import pytest
from engine.test_engine import finish, recorded, staggered
from models import families, peers
from models.families import TOKENS, VARIANTS, assert_close, error, load, logits
from models.variants.phi3 import long_rope

from lazulite.convert import convert
from lazulite.engine import Engine

SHORT = 20
SWITCHING = {"original_max_position_embeddings": SHORT}
MODELS = {
    "phi3": VARIANTS["phi3, 4-mini"] | SWITCHING,
    "mistral": VARIANTS["mistral, window"]
    | {"rope_scaling": long_rope(16) | SWITCHING | {"factor": 4.0, "attention_factor": 1.3}},
}
# Their first layers keep a recurrent state, or have a RoPE of their own.
LONG = {"rope_scaling": long_rope(8) | SWITCHING | {"rope_type": "longrope", "factor": 4.0}}
MODELS["granite_hybrid"] = (
    VARIANTS["granite_hybrid, dense"]
    | LONG
    | {"position_embedding_type": "rope", "attention_multiplier": 1.0}
)
MODELS["olmo3"] = VARIANTS["olmo3"] | LONG


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return load(families.write_model(tmp_path_factory.mktemp("model"), MODELS[request.param]))[0]


def assert_whole_passes(model, request):
    text = request.prompt + request.tokens
    expected = [logits(model, text[:end])[-1] for end in range(len(request.prompt), len(text))]
    assert_close(np.array(request.logits), np.array(expected), 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_transformers_on_both_sides(name, reference, tmp_path):
    folder = families.write_settings(tmp_path / "theirs", MODELS[name])
    theirs = peers.random_model(reference, folder)
    theirs.save_pretrained(folder)
    model, _ = load(folder)
    again = peers.reloaded(reference, convert(folder, tmp_path / "ours").path)
    for tokens in (TOKENS[:SHORT], TOKENS[: SHORT + 1], TOKENS):
        expected = peers.their_logits(reference, theirs, tokens)
        assert_close(logits(model, tokens), expected)
        assert_close(peers.their_logits(reference, again, tokens), expected)


def test_transformers_finds_it_in_our_gemma(reference, tmp_path):
    scaling = long_rope(16) | SWITCHING | {"factor": 4.0}
    folder = families.write_model(tmp_path / "model", VARIANTS["gemma"] | {"rope_scaling": scaling})
    theirs = peers.reloaded(reference, convert(folder, tmp_path / "ours").path)
    assert_close(logits(load(folder)[0]), peers.their_logits(reference, theirs))


def test_both_sets_of_factors_pass_through_gguf(reference, tmp_path):
    folder = families.write_model(tmp_path / "model", MODELS["phi3"])
    expected, ours = logits(load(folder)[0]), convert(folder, tmp_path / "ours.gguf").path
    assert_close(peers.llama_cpp_logits(reference, ours), expected, 0.02)
    written = convert(folder, tmp_path / "written").path
    for file in (ours, peers.convert_with_llama_cpp(reference, written, tmp_path / "theirs.gguf")):
        assert_close(logits(load(file, tokenizer=folder)[0]), expected)


def test_other_families_cannot_have_it_in_gguf(tmp_path):
    folder = families.write_model(tmp_path / "model", MODELS["mistral"] | {"sliding_window": None})
    with pytest.raises(ValueError, match="GGUF cannot describe the longrope RoPE"):
        convert(folder, tmp_path / "model.gguf")


def test_a_hybrid_without_attention_has_nothing_to_read_again(tmp_path):
    settings = MODELS["granite_hybrid"] | {"layer_types": ["mamba"] * 2}
    model, _ = load(families.write_model(tmp_path, settings))
    assert_close(families.logits_in_pieces(model), logits(model), 1e-4)


@pytest.mark.parametrize("factors", [None, [1.0] * 5, [0] * 6, ["1"] * 6])
def test_bad_factors_are_refused(factors, tmp_path):
    settings = MODELS["phi3"] | {"rope_scaling": long_rope(6) | {"short_factor": factors}}
    with pytest.raises(ValueError, match=r"short_factor to .* a list of 6 numbers above 0"):
        families.write_model(tmp_path, settings)


def test_a_cache_is_filled_again_as_it_passes_the_original_context(model):
    assert error(logits(model)[:SHORT], logits(model, TOKENS[:SHORT])) > 0.1
    for cuts in ([0, 7, 19, 20, 21, 22, 40], [0, 13, 31, 40], [0, 25, 26]):
        cache = model.make_cache()
        for start, end in pairwise(cuts):
            expected = logits(model, TOKENS[:end])[start:]
            assert_close(logits(model, TOKENS[start:end], cache), expected, 1e-4)


def test_guesses_stop_at_the_original_context(model):
    request = recorded(TOKENS[: SHORT - 3], 8)
    engine = Engine(model, speculate="auto", draft_model=model)
    finish(engine, request)
    assert engine.counters.guessed_tokens
    assert_whole_passes(model, request)


@pytest.mark.parametrize("seed", range(3))
def test_rows_on_both_sides_share_steps_but_no_prefix(model, seed):
    lengths = [SHORT, SHORT + 1, *random.Random(seed).sample(range(12, 30), 4)]
    requests = [recorded(TOKENS[:length], 7) for length in lengths]
    engine = Engine(model, max_rows=4, step_tokens=9)
    staggered(engine, requests[:4])
    finish(engine, *requests[4:])
    for request in requests:
        assert_whole_passes(model, request)
