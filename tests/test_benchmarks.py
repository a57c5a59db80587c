"""The parts of the benchmarks that could give a wrong figure unseen."""

import importlib.util
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from conversion import samples

import lazulite
from lazulite.convert import convert
from lazulite.train.language.scoring import perplexity

SPEED = Path(__file__).parents[1] / "benchmarks/speed"
ONE_WIDE_LAYER = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
}


def imported(name):
    """It stays loaded, since llama.cpp keeps a callback into it."""
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, SPEED / f"{name}.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    samples.write_model(folder / "model", **ONE_WIDE_LAYER)
    return convert(folder / "model", folder / "model.gguf").path


@pytest.fixture
def llama_peer(reference):
    reference("llama_cpp")
    return imported("llama_peer")


@pytest.mark.parametrize("kind", ["Q4_1", "Q2_K", "IQ1_M", "MXFP4"])
def test_random_blocks_replace_only_the_layers_matrices(file, tmp_path, kind):
    imported("random_blocks").write_like(file, tmp_path / "random.gguf", kind)
    before, after = (gguf.GGUFReader(path).tensors for path in (file, tmp_path / "random.gguf"))
    assert sum(new.tensor_type.name == kind for new in after) == 7
    for old, new in zip(before, after, strict=True):
        assert (old.name, list(old.shape)) == (new.name, list(new.shape))
        if new.tensor_type.name == kind:
            assert 0.01 < gguf.dequantize(new.data, new.tensor_type).std() < 0.06
        else:
            assert np.array_equal(old.data, new.data)


@pytest.mark.parametrize("flash", [False, True])
def test_a_repeated_cache_is_that_of_repeated_tokens(file, llama_peer, flash):
    # In the first layer, keys and values depend only on a token and its position.
    read, copied = (
        llama_peer.Peer(file, 1, llama_peer.Setup(flash), 256, repeatable=True) for _ in range(2)
    )
    history, prompt = samples.TOKENS[:8], samples.TOKENS[8:]
    read.read([history * 12 + history[:3]])
    copied.read([history])
    copied.repeat(99)
    assert samples.relative_error(copied.read([prompt]), read.read([prompt])) < 0.01


def test_both_sides_score_the_same_tokens(file, llama_peer):
    losses = llama_peer.Peer(file, 1, llama_peer.Setup(), 256).losses(samples.TOKENS)
    ours = perplexity(lazulite.load(file)[0], samples.TOKENS)
    assert (len(losses), losses.mean()) == (ours.tokens, pytest.approx(ours.loss, rel=0.005))
