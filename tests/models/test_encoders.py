"""The conformance test for encoders: against transformers, llama.cpp and its converter."""

import ctypes
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from embedding import encoders
from embedding.encoders import BERT, CROSS, SIZES, TEXTS, cosines
from models import peers
from models.families import assert_close

import lazulite
import lazulite.core as mx
from lazulite import nn
from lazulite.convert import convert
from lazulite.models.encoder import Group
from lazulite.models.registry import built_in_families
from lazulite.utils import tree_flatten

ROBERTA = {**SIZES, "model_type": "roberta", "type_vocab_size": 1, "layer_norm_eps": 1e-5}
XLM = ROBERTA | {"model_type": "xlm-roberta", "pad_token_id": 1}
VARIANTS = {
    "bert": BERT | {"position_embedding_type": "absolute", "gradient_checkpointing": False},
    "bert-pretraining": BERT
    | {"architectures": ["BertForPreTraining"], "hidden_act": "gelu_new", "type_vocab_size": 3}
    | {"layer_norm_eps": 0.1, "pad_token_id": 5, "num_attention_heads": 1}
    | {"directionality": "bidi", "pooler_type": "first_token_transform"},
    "bert-odd": BERT
    | {"architectures": ["BertForMaskedLM"], "hidden_act": "relu", "tie_word_embeddings": False}
    | {"hidden_size": 35, "num_attention_heads": 5, "intermediate_size": 19, "pad_token_id": None},
    "bert-cross": CROSS | {"classifier_dropout": 0.2},
    "bert-labels": CROSS
    | {"id2label": {"0": "no", "1": "maybe", "2": "yes"}, "hidden_act": "silu"},
    "roberta": ROBERTA | {"architectures": ["RobertaModel"]},
    "roberta-cross": ROBERTA | {"architectures": ["RobertaForSequenceClassification"]},
    "xlm": XLM | {"architectures": ["XLMRobertaForMaskedLM"], "output_past": True},
    "xlm-pad": XLM
    | {"architectures": ["XLMRobertaModel"], "pad_token_id": 3, "type_vocab_size": 2},
    "xlm-cross": XLM | {"architectures": ["XLMRobertaForSequenceClassification"], "num_labels": 1},
}
NOT_IN_GGUF = ("bert-odd", "bert-labels")
QUERY = "Why is the fox quick?"


@pytest.fixture(scope="module", params=VARIANTS)
def case(request, reference, tmp_path_factory):
    """A folder that transformers saved, with no weight left at 0 or 1."""
    torch, transformers = reference("torch"), reference("transformers")
    settings = VARIANTS[request.param]
    folder = encoders.write_settings(tmp_path_factory.mktemp("encoder"), settings)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder, attn_implementation="eager")
    model = getattr(transformers, settings["architectures"][0])(config).eval()
    for tensor in model.state_dict().values():
        tensor.copy_(0.15 * torch.randn_like(tensor) + (tensor if tensor.ndim < 2 else 0))
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    is_cross = "Classification" in settings["architectures"][0]
    if not is_cross:
        encoders.declare(folder)
    found = SimpleNamespace(name=request.param, folder=folder, is_cross=is_cross, theirs=model)
    found.expected = their_results(torch, model, tokenizer, is_cross)
    return found


def their_results(torch, model, tokenizer, is_cross):
    """The mean of each text's states, or the logits of each pair."""
    texts = ([QUERY] * len(TEXTS), TEXTS) if is_cross else (TEXTS,)
    rows = [tokenizer(*row, return_tensors="pt") for row in zip(*texts, strict=True)]
    with torch.no_grad():
        if is_cross:
            return torch.cat([model(**row).logits for row in rows]).squeeze(1).numpy()
        return torch.cat([model.base_model(**row)[0].mean(1) for row in rows]).numpy()


def our_results(case, path):
    if case.is_cross:
        return np.array(lazulite.rerank(path, QUERY, TEXTS, raw=True))
    return np.array(lazulite.embed(path, TEXTS, normalize=False))


def inputs(case):
    """As long as the model allows, with padding tokens among them."""
    config, random = case.theirs.config, np.random.default_rng(0)
    length = lazulite.load_encoder(case.folder).model.context_length
    tokens = random.integers(0, 12, (2, length))
    tokens[1] = random.integers(12, config.vocab_size, length)
    return tokens, random.integers(0, config.type_vocab_size, tokens.shape)


def test_every_encoder_is_compared():
    known = {name for f in built_in_families() if not f.generates for name in f.model_types}
    assert known == {settings["model_type"] for settings in VARIANTS.values()}


def test_states_match_whole_and_in_a_ragged_batch(case, reference):
    torch, model = reference("torch"), lazulite.load_encoder(case.folder).model
    tokens, types = inputs(case)
    groups = [(tokens[:n, :end], types[:n, :end]) for n, end in ((2, None), (1, 1), (2, 17))]
    packed = model.packed([Group(mx.array(ids), mx.array(kinds)) for ids, kinds in groups])
    for (ids, kinds), states in zip(groups, packed, strict=True):
        with torch.no_grad():
            expected = case.theirs.base_model(torch.tensor(ids), token_type_ids=torch.tensor(kinds))
        assert_close(np.array(states), expected[0].numpy(), 1e-4)
        assert_close(np.array(model(mx.array(ids), mx.array(kinds))), expected[0].numpy(), 1e-4)


def test_texts_give_the_same_results(case):
    assert_close(our_results(case, case.folder), case.expected)


def test_gradients_match(case, reference):
    torch, model = reference("torch"), lazulite.load_encoder(case.folder).model.train()
    tokens, types = inputs(case)
    theirs = case.theirs if case.is_cross else case.theirs.base_model
    output = theirs(torch.tensor(tokens), token_type_ids=torch.tensor(types))[0]
    weights = torch.randn_like(output)
    (output * weights).sum().backward()

    def loss():
        states = model(mx.array(tokens), mx.array(types))
        return ((model.head(states[:, 0]) if case.is_cross else states) * mx.array(weights)).sum()

    ours = dict(tree_flatten(nn.value_and_grad(model, loss)()[1]))
    named = ((name, p.grad) for name, p in theirs.named_parameters() if p.grad is not None)
    expected = {name.removeprefix(f"{theirs.base_model_prefix}."): g.numpy() for name, g in named}
    assert ours.keys() == expected.keys()
    # A key's bias moves all of a query's scores alike, so its gradient is only rounding.
    floor = 1e-6 * max(np.abs(gradient).max() for gradient in expected.values())
    for name, gradient in expected.items():
        tolerance = 1e-3 * np.abs(gradient).max() + floor
        np.testing.assert_allclose(np.array(ours[name]), gradient, 0, tolerance, err_msg=name)


def test_transformers_reads_our_folder(case, reference, tmp_path):
    torch, transformers = reference("torch"), reference("transformers")
    folder = convert(case.folder, tmp_path / "out").path
    kind = getattr(transformers, encoders.read_json(folder / "config.json")["architectures"][0])
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["unexpected_keys"]
    assert all(name.startswith("pooler.") and not case.is_cross for name in report["missing_keys"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert_close(their_results(torch, model, tokenizer, case.is_cross), case.expected)


def llama_cpp_results(case, reference, file):
    if not case.is_cross:
        return encoders.llama_cpp_embeddings(reference, file, TEXTS)
    library, scores = reference("llama_cpp"), []
    options = {"n_threads": 1, "n_threads_batch": 1, "verbose": False, "n_ctx": 64}
    with closing(library.Llama(str(file), embedding=True, **options)) as model:
        for pair in lazulite.load_encoder(case.folder).encode(QUERY, TEXTS):
            tokens = (ctypes.c_int32 * len(pair.tokens))(*pair.tokens)
            assert not library.llama_decode(
                model.ctx, library.llama_batch_get_one(tokens, len(tokens))
            )
            scores.append(library.llama_get_embeddings_seq(model.ctx, 0)[: case.expected[0].size])
    return np.array(scores).reshape(case.expected.shape)


def test_llama_cpp_runs_our_gguf_and_so_do_we(case, reference, tmp_path, caplog):
    if case.name in NOT_IN_GGUF:
        with pytest.raises(ValueError, match=r"hidden_act.*would use GELU"):
            convert(case.folder, tmp_path / "a.gguf")
        return
    file = convert(case.folder, tmp_path / "a.gguf").path
    assert_close(
        our_results(case, file), case.expected, 1e-2 if "pretraining" in case.name else 1e-3
    )
    assert_close(our_results(case, convert(file, tmp_path / "back").path), our_results(case, file))
    if case.name == "bert-cross":
        assert "does not tell the two texts of a pair apart" in caplog.text
    elif case.is_cross:
        # llama.cpp looks GELU up in a table of float16.
        np.testing.assert_allclose(llama_cpp_results(case, reference, file), case.expected, 0, 5e-3)
    else:
        assert cosines(llama_cpp_results(case, reference, file), case.expected).min() > 0.9999


@pytest.mark.parametrize(
    "case", ["bert", "bert-cross", "roberta", "xlm-pad", "xlm-cross"], indirect=True
)
def test_we_run_the_converters_gguf(case, reference, tmp_path):
    file = tmp_path / "a.gguf"
    if case.name == "bert":  # Only a tokenizer.json tells it which tokens surround a text.
        tokenizer = reference("transformers").AutoTokenizer.from_pretrained(case.folder)
        tokenizer.save_pretrained(case.folder)
    peers.convert_with_llama_cpp(reference, case.folder, file, with_tokenizer=True)
    if case.name == "bert-cross":
        with pytest.raises(ValueError, match=r"lacks cls\.weight.*scores would be wrong"):
            our_results(case, file)
    else:
        assert_close(our_results(case, file), case.expected)
