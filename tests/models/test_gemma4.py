"""What Gemma 4's blocks hand each other, and the keys that they share."""

import json

import numpy as np
import pytest
from engine.test_engine import finish, recorded
from models import families, peers
from models.families import TOKENS, VARIANTS, assert_close, load, logits

import lazulite.core as mx
from lazulite import nn
from lazulite.engine import Engine
from lazulite.models import KVCache
from lazulite.train.language.loss import final_states
from lazulite.utils import tree_flatten

SHARING = VARIANTS["gemma4"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.write_model(tmp_path_factory.mktemp("gemma4"), SHARING)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)[0]


def test_shared_layers_store_nothing(model, tmp_path):
    cache = model.make_cache()
    logits(model, cache=cache)
    assert [bool(state.nbytes) for state in cache] == [True, True, False, False]

    first_two = {"num_hidden_layers": 2, "num_kv_shared_layers": 0}
    short = SHARING | first_two | {"layer_types": SHARING["layer_types"][:2]}
    engines = [Engine(each) for each in (model, load(families.write_model(tmp_path, short))[0])]
    for engine in engines:
        finish(engine, recorded(TOKENS))
    assert 0 < engines[0].nbytes == engines[1].nbytes


def test_plain_caches_serve_every_layer_and_go_back_freely(model):
    cache, whole = [KVCache() for _ in model.blocks], logits(model)
    logits(model, TOKENS[:30], cache)
    for state in cache:
        state.offset = 11
    assert_close(logits(model, TOKENS[11:], cache), whole[11:], 1e-4)


def test_recomputed_blocks_give_the_gradients_of_a_whole_pass(model):
    tokens = mx.array([TOKENS[:12], TOKENS[12:24]])

    def gradients(states):
        found = nn.value_and_grad(model, lambda: mx.sin(model.head(states())).sum())()[1]
        return dict(tree_flatten(found))

    whole = gradients(lambda: model.run_blocks(model.embed(tokens)))
    for name, gradient in gradients(lambda: final_states(model, tokens, recompute=True)).items():
        assert_close(np.array(gradient), np.array(whole[name]))


def test_the_unused_keys_of_published_files_are_passed_over(folder, model, tmp_path):
    weights = mx.load(str(folder / "model.safetensors"))
    unused = {
        name.replace("layers.0.", "layers.2."): weight
        for name, weight in weights.items()
        if name.startswith("model.layers.0.self_attn.") and name.split(".")[4][0] in "kv"
    }
    assert len(unused) == 3
    families.write_settings(tmp_path, SHARING)
    mx.save_safetensors(str(tmp_path / "model.safetensors"), weights | unused)
    np.testing.assert_array_equal(logits(load(tmp_path)[0]), logits(model))


@pytest.mark.parametrize(
    ("wrapper", "variant", "others"),
    [
        ("gemma3", "gemma", {"vision_config": {"num_hidden_layers": 1, "hidden_size": 24}}),
        ("gemma4", "gemma4", {}),
        ("gemma4_unified", "gemma4, unified", {}),
    ],
)
def test_the_text_model_loads_from_its_wrapper(wrapper, variant, others, reference, tmp_path):
    settings = {"model_type": wrapper, "text_config": VARIANTS[variant], **others}
    theirs = peers.random_model(reference, families.write_settings(tmp_path, settings))
    theirs.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == wrapper
    assert_close(logits(load(tmp_path)[0]), peers.their_logits(reference, theirs))
