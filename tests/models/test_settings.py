"""The settings that are refused, and those that float32 logits of transformers cannot check."""

import numpy as np
import pytest
from models.families import REFUSED
from models.variants.gemma3 import GEMMA
from models.variants.lfm2 import LFM2

import lazulite.core as mx
from lazulite.models import Settings, new_model
from lazulite.models.layers.feed_forward import read_activation


def build(settings):
    return new_model(Settings("config.json", settings))


@pytest.mark.parametrize(
    ("family", "name", "value"), REFUSED, ids=[f"{s['model_type']}-{n}" for s, n, _ in REFUSED]
)
def test_what_cannot_be_honoured_is_refused_by_name(family, name, value):
    with pytest.raises(ValueError, match=f"config.json sets {name} to "):
        build(family | {name: value})


def test_gemma_refuses_rope_parameters_that_name_no_kind_of_layer():
    with pytest.raises(ValueError, match="but it must be under full_attention"):
        build(GEMMA | {"rope_parameters": {"rope_theta": 5.0}})


def test_lfm2_does_not_round_its_width_if_the_multiplier_is_null():
    """As in transformers 4. Version 5 refuses the null."""
    settings = LFM2 | {"block_ff_dim": 100}
    assert build(settings).config.intermediate_size == 96
    assert build(settings | {"block_ffn_dim_multiplier": None}).config.intermediate_size == 66


def test_lfm2_s_theta_is_written_as_transformers_5_reads_it():
    model = build(LFM2 | {"theta": 50.0})
    assert model.config.rope == build(LFM2 | {"rope_theta": 50.0}).config.rope
    assert model.stored_settings()["rope_theta"] == 50


@pytest.mark.parametrize(("dtype", "scale"), [(mx.float32, 1152**0.5), (mx.bfloat16, 34)])
def test_gemma_rounds_the_scale_of_its_embeddings_to_its_type(dtype, scale):
    model = build(GEMMA | {"hidden_size": 1152})
    model.set_dtype(dtype)
    row = model.model.embed_tokens.weight[5].astype(mx.float32)
    assert mx.allclose(model.embed(mx.array([[5]])), row * scale, rtol=1e-6)


def test_gemma_s_norms_keep_a_gain_that_bfloat16_would_round_to_one():
    norm = build(GEMMA).model.norm
    norm.weight = mx.full((64,), 2**-10, mx.bfloat16)
    assert mx.allclose(norm(mx.full((64,), 100, mx.bfloat16)), mx.array(1 + 2**-10), rtol=1e-6)


def test_each_activation_is_that_of_transformers(reference):
    torch, theirs = reference("torch"), reference("transformers.activations").ACT2FN
    x = np.linspace(-12, 12, 97, dtype=np.float32)
    # These two have parameters.
    for name in theirs.keys() - {"prelu", "xielu"}:
        ours = read_activation(Settings("config.json", {"hidden_act": name}))
        expected = theirs[name](torch.tensor(x)).numpy()
        np.testing.assert_allclose(ours(mx.array(x)), expected, atol=1e-5, err_msg=name)


def test_a_family_that_is_lacking_is_refused_with_the_way_to_add_it():
    with pytest.raises(ValueError, match=r'model_type to "falcon", but .*gpt_neox.*--model-code'):
        build({"model_type": "falcon"})
