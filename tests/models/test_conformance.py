"""Every family computes what transformers, llama.cpp and mlx-lm do, from each other's files.

The variants are data, in variants/. Each becomes a tiny model that transformers made and saved.
"""

import copy
import shutil

import numpy as np
import pytest
from engine.test_engine import recorded, staggered
from generation import tiny
from models import families, peers
from models.families import (
    CONVERTED,
    FIRSTS,
    IN_MLX_LM,
    NOT_IN_GGUF,
    TOKENS,
    VARIANTS,
    assert_close,
    load,
    logits,
)

import lazulite.core as mx
from lazulite import nn
from lazulite.convert import convert
from lazulite.engine import Engine
from lazulite.utils import tree_flatten


class Subject:
    """A variant in transformers, and its folder in two spellings."""

    def __init__(self, reference, root, name):
        self.name, self.reference = name, reference
        self.saved = families.write_settings(root / "saved", VARIANTS[name])
        self.theirs = peers.random_model(reference, self.saved)
        self.logits = self.their_logits()
        self.theirs.save_pretrained(self.saved)
        # The settings as they are published, rather than as transformers rewrote them.
        self.folder = shutil.copytree(self.saved, root / "published")
        architectures = {"architectures": [type(self.theirs).__name__]}
        tiny.write_json(self.folder / "config.json", architectures | VARIANTS[name])

    def their_logits(self, tokens=TOKENS):
        return peers.their_logits(self.reference, self.theirs, tokens)

    def assert_transformers_agrees(self, folder):
        model = peers.reloaded(self.reference, folder)
        assert_close(peers.their_logits(self.reference, model), self.logits)


@pytest.fixture(scope="module", params=VARIANTS)
def subject(request, reference, tmp_path_factory):
    return Subject(reference, tmp_path_factory.mktemp("subject"), request.param)


def test_logits_whole_and_in_pieces(subject):
    assert_close(logits(load(subject.saved)[0]), subject.logits)
    model, _ = load(subject.folder)
    assert_close(logits(model), subject.logits)
    assert_close(families.logits_in_pieces(model), subject.logits)
    assert model.context_length == subject.theirs.config.max_position_embeddings


def test_a_ragged_batch(subject):
    prompts = [TOKENS[:31], TOKENS[5:6], TOKENS[20:37], TOKENS[:18] + TOKENS[:3], TOKENS[9:12]]
    requests = [recorded(prompt, 3 + index) for index, prompt in enumerate(prompts)]
    staggered(Engine(load(subject.folder)[0], max_rows=4, step_tokens=13), requests)
    for request in requests:
        expected = subject.their_logits(request.prompt + request.tokens[:-1])
        assert_close(np.array(request.logits), expected[len(request.prompt) - 1 :])


def test_gradients(subject, reference, tmp_path):
    torch, rows = reference("torch"), [TOKENS[:20], TOKENS[20:]]
    theirs, batch = copy.deepcopy(subject.theirs), torch.tensor(rows)
    scores = theirs(batch[:, :-1], use_cache=False).logits
    torch.nn.functional.cross_entropy(scores.flatten(0, 1), batch[:, 1:].flatten()).backward()
    # As the weights of a folder, their gradients get our names and shapes.
    for tensor in theirs.state_dict(keep_vars=True).values():
        if tensor.is_floating_point():
            tensor.data = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
    theirs.save_pretrained(families.write_settings(tmp_path, {}))
    expected = {name: np.array(g) for name, g in tree_flatten(load(tmp_path)[0].parameters())}

    def loss(batch):
        return nn.losses.cross_entropy(model(batch[:, :-1]), batch[:, 1:], reduction="mean")

    model = load(subject.folder)[0].train()
    found = dict(tree_flatten(nn.value_and_grad(model, loss)(mx.array(rows))[1]))
    # Some are 0 but for rounding, such as that of a bias on keys.
    rounding = 1e-6 * max(map(np.linalg.norm, expected.values()))
    for name, gradient in expected.items():
        difference = np.linalg.norm(np.array(found.get(name, 0)) - gradient)
        assert difference <= 1e-3 * np.linalg.norm(gradient) + rounding, name


def test_transformers_reads_our_folder(subject, tmp_path):
    convert(subject.folder, tmp_path / "ours")
    subject.assert_transformers_agrees(tmp_path / "ours")


def test_we_read_the_names_that_transformers_has_in_memory(subject, tmp_path):
    subject.theirs.save_pretrained(
        families.write_settings(tmp_path, {}), save_original_format=False
    )
    assert_close(logits(load(tmp_path)[0]), subject.logits)


def test_llama_cpp_runs_our_gguf(subject, reference, tmp_path):
    file = tmp_path / "model.gguf"
    if subject.name in NOT_IN_GGUF:
        with pytest.raises(ValueError, match=NOT_IN_GGUF[subject.name]):
            convert(subject.folder, file)
        return
    convert(subject.folder, file)
    # llama.cpp looks up GELU in a table of float16.
    assert_close(peers.llama_cpp_logits(reference, file), subject.logits, 0.02)
    assert_close(logits(load(file)[0]), subject.logits)
    convert(file, tmp_path / "back")
    subject.assert_transformers_agrees(tmp_path / "back")


@pytest.mark.parametrize("name", CONVERTED)
def test_we_run_the_gguf_of_llama_cpp_s_converter(name, reference, tmp_path):
    subject = Subject(reference, tmp_path, name)
    # The converter has no defaults for some of the settings that a variant may leave out.
    folder = subject.folder if name in FIRSTS else subject.saved
    file = peers.convert_with_llama_cpp(reference, folder, tmp_path / "model.gguf")
    assert_close(logits(load(file, tokenizer=folder)[0]), subject.logits)


@pytest.mark.parametrize("name", IN_MLX_LM)
def test_mlx_lm_and_we_read_each_other_s_folders(name, reference, tmp_path, choose_bits):
    choose_bits(16)
    mlx, utils = reference("mlx.core"), reference("mlx_lm.utils")

    # At a later token two of Granite's experts tie, to within the activations' rounding.
    tokens = TOKENS[:32]

    def assert_agree(folder, theirs):
        assert_close(logits(load(folder)[0], tokens), np.array(theirs(mlx.array([tokens]))[0]))

    def assert_we_read(name, theirs, config):
        folder = families.write_settings(tmp_path / name, config)
        utils.save_model(folder, theirs)
        assert_agree(folder, theirs)

    folder = families.write_model(tmp_path / "model", VARIANTS[name])
    convert(folder, tmp_path / "ours", quantize="q4")
    assert_agree(tmp_path / "ours", utils.load_model(tmp_path / "ours")[0])
    convert(folder, tmp_path / "dense")
    theirs, config = utils.load_model(tmp_path / "dense")
    assert_agree(tmp_path / "dense", theirs)

    assert_we_read("theirs", theirs, config)
    assert_we_read("quantized", *utils.quantize_model(theirs, config, 32, 4))
