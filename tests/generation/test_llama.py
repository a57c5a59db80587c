import numpy as np
import pytest
from generation import tiny

import lazulite
import lazulite.core as mx

TOKENS = np.random.default_rng(0).integers(0, 320, 70).tolist()
ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
VARIANTS = {
    "llama 1": {"num_key_value_heads": None, "rope_theta": None, "rms_norm_eps": 1e-6},
    "llama 2": {"num_key_value_heads": 6},
    "tinyllama": {"num_key_value_heads": 1},
    "smollm2": {"tie_word_embeddings": True, "rope_theta": 100_000},
    "llama 3.1": {"rope_theta": 500_000.0, "rope_scaling": LLAMA3 | ORIGINAL},
    "llama 3.2": {"head_dim": 16, "tie_word_embeddings": True, "rope_scaling": LLAMA3 | ORIGINAL},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "theta in rope_parameters": {
        "rope_theta": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 77.0},
    },
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "dynamic": {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "yarn": {"head_dim": 32, "rope_scaling": YARN},
    "yarn, tuned": {
        "head_dim": 32,
        "rope_scaling": YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
    },
    "yarn, own factor": {"rope_scaling": YARN | {"attention_factor": 0.8}},
    "yarn, mscale": {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
}


def logits_of(model, tokens, cache=None):
    return np.array(model(mx.array([tokens]), cache)[0].astype(mx.float32))


@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_transformers(variant, reference, tmp_path):
    torch, transformers = reference("torch"), reference("transformers")
    settings = {k: v for k, v in (tiny.CONFIG | VARIANTS[variant]).items() if v is not None}
    tiny.write_json(tiny.write_tokenizer(tmp_path) / "config.json", settings)
    torch.manual_seed(0)
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(tmp_path))
    with torch.no_grad():
        for name, parameter in theirs.named_parameters():
            parameter.normal_(1 if "norm" in name else 0, 0.2)
        expected = theirs(torch.tensor([TOKENS])).logits[0].numpy()

    theirs.save_pretrained(tmp_path, max_shard_size="100KB")
    np.testing.assert_allclose(logits_of(lazulite.load(tmp_path)[0], TOKENS), expected, atol=1e-4)
    # The settings again as published models spell them, rather than as transformers rewrote them.
    tiny.write_json(tmp_path / "config.json", settings)
    np.testing.assert_allclose(logits_of(lazulite.load(tmp_path)[0], TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize(
    "changes", [{}, {"tie_word_embeddings": True, "num_key_value_heads": 6, "head_dim": 10}]
)
def test_matches_numpy(changes, tmp_path, instruction_set):
    config = tiny.CONFIG | changes
    model, _ = lazulite.load(tiny.write_model(tmp_path, **changes))
    expected = tiny.numpy_logits(config, tiny.random_weights(config), TOKENS)
    np.testing.assert_allclose(logits_of(model, TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.005), ("bfloat16", 0.04)])
def test_half_precision_stays_close(dtype, tolerance, folder):
    model, _ = lazulite.load(folder, dtype=dtype)
    cache = model.make_cache()
    assert model(mx.array([TOKENS]), cache).dtype == mx.float32
    assert cache[0].state[0].dtype == getattr(mx, dtype)
    expected = tiny.numpy_logits(tiny.CONFIG, tiny.random_weights(tiny.CONFIG), TOKENS)
    assert np.linalg.norm(logits_of(model, TOKENS) - expected) < tolerance * np.linalg.norm(
        expected
    )


def test_the_cache_gives_the_same_logits_however_it_is_fed(loaded):
    model, _ = loaded
    random = np.random.default_rng(1)
    tokens = random.integers(0, 320, 600).tolist()
    expected = logits_of(model, tokens)
    cache, position = model.make_cache(), 0
    while position < len(tokens):
        end = position + int(random.choice([1, 1, 2, 7, 90]))
        got = logits_of(model, tokens[position:end], cache)
        np.testing.assert_allclose(got, expected[position:end], atol=2e-4)
        position = end - int(random.integers(0, min(3, end - position)))
        for layer in cache:
            layer.offset = position


def test_rows_of_a_batch_are_independent(loaded):
    model, _ = loaded
    rows, cache = mx.array([TOKENS[:20], TOKENS[20:40]]), model.make_cache()
    together = mx.concatenate([model(rows[:, :15], cache), model(rows[:, 15:], cache)], axis=1)
    np.testing.assert_allclose(np.array(together[1]), logits_of(model, TOKENS[20:40]), atol=1e-4)


def test_yarn_lengthens_the_context(tmp_path):
    folder = tiny.write_model(tmp_path, max_position_embeddings=512, rope_scaling=YARN)
    assert lazulite.load(folder)[0].context_length == 2048


def test_gradients_reach_every_parameter(loaded):
    from lazulite import nn
    from lazulite.utils import tree_flatten

    model, _ = loaded
    tokens = mx.array([TOKENS[:12]])

    def loss():
        return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")

    _, gradients = nn.value_and_grad(model, loss)()
    moved = {name for name, gradient in tree_flatten(gradients) if mx.any(gradient != 0)}
    assert moved == tiny.random_weights(tiny.CONFIG).keys()
