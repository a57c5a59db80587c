"""What a folder declares: against sentence-transformers, and what is refused."""

import numpy as np
import pytest
from embedding import encoders
from embedding.encoders import CROSS, TEXTS, cosines, declare, dense
from generation import tiny
from models import families

import lazulite
import lazulite.core as mx
from lazulite.convert import convert
from lazulite.formats.pipeline import POOLINGS, files_among

PROMPTS = {"prompts": {"query": "why is: ", "passage": "the "}, "default_prompt_name": "query"}
ALL_WAYS = dict.fromkeys(POOLINGS.values(), True)


def layer_norm(dims):
    weights = {f"norm.{name}": mx.random.normal((dims,)) for name in ("weight", "bias")}
    return "LayerNorm", {"dimension": dims}, weights


PIPELINES = {
    "first token": lambda f: declare(f, {"pooling_mode_cls_token": True}, "Normalize"),
    "every pooling": lambda f: declare(f, ALL_WAYS, **PROMPTS),
    "without the prompt": lambda f: declare(f, ALL_WAYS | {"include_prompt": False}, **PROMPTS),
    "listed poolings": lambda f: declare(f, {"pooling_mode": ["mean", "cls"]}, truncate_dim=70),
    "dense": lambda f: declare(
        *(f, None, dense(64, 24), ("Dropout", {"dropout": 0.5}, None), layer_norm(24)),
        *(dense(24, 24, "Identity", bias=False, use_residual=True), "Normalize"),
        dense(24, 8, "GELU", use_residual=True),
    ),
    "short": lambda f: declare(f, encoder={"max_seq_length": 7, "do_lower_case": True}),
}


@pytest.fixture
def folder(tmp_path):
    return encoders.write_model(tmp_path / "model")


def embed(path, **options):
    return np.array(lazulite.embed(path, TEXTS, truncate=True, **options))


@pytest.mark.parametrize("name", PIPELINES)
def test_old_and_new_folders_give_what_sentence_transformers_does(name, folder, reference):
    tiny.write_json(folder / "tokenizer_config.json", {"do_lower_case": False})
    library = reference("sentence_transformers")
    theirs = library.SentenceTransformer(str(PIPELINES[name](folder)), device="cpu")
    expected = theirs.encode(TEXTS)
    theirs.save(str(folder.parent / "new"), create_model_card=False)
    converted = convert(folder, folder.parent / "converted").path
    for path in (folder, folder.parent / "new", convert(folder, folder.parent / "a.npz").path):
        np.testing.assert_allclose(embed(path), expected, atol=1e-4)
    again = library.SentenceTransformer(str(converted), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(again, expected, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
        {"id2label": {"0": "no", "1": "yes"}},
    ],
)
def test_a_cross_encoder_scores_and_cuts_as_in_sentence_transformers(settings, tmp_path, reference):
    folder = encoders.write_model(tmp_path / "model", CROSS | settings)
    tiny.write_json(folder / "tokenizer_config.json", {"model_max_length": 18})
    theirs = reference("sentence_transformers").CrossEncoder(str(folder), device="cpu")
    theirs.save(str(tmp_path / "new"), create_model_card=False)
    paths = folder, tmp_path / "new", convert(folder, tmp_path / "a.gguf").path
    for query in ("dog", TEXTS[3], TEXTS[-1] * 2):
        expected = theirs.predict([(query, text) for text in TEXTS])
        for path in paths:
            ours = lazulite.rerank(path, query, TEXTS, truncate=True)
            np.testing.assert_allclose(np.array(ours), expected, atol=1e-4)


def bare_decoder(folder):
    """As Qwen3-Embedding is published: without a head, and with an ending that is not its EOS."""
    settings = {**tiny.CONFIG, "model_type": "qwen3", "architectures": ["Qwen3Model"]}
    sizes = {"hidden_size": 64, "head_dim": 16, "num_attention_heads": 4, "vocab_size": 384}
    families.write_model(folder, settings | sizes | {"architectures": None})
    tiny.write_json(folder / "config.json", settings | sizes)
    tensors = mx.load(str(folder / "model.safetensors"))
    inner = {name[6:]: tensor for name, tensor in tensors.items() if name.startswith("model.")}
    mx.save_safetensors(str(folder / "model.safetensors"), inner)
    ending = {"SpecialToken": {"id": "<unk>", "type_id": 0}}
    single = [{"Sequence": {"id": "A", "type_id": 0}}, ending]
    tokens = {"<unk>": {"id": "<unk>", "ids": [0], "tokens": ["<unk>"]}}
    processor = {"type": "TemplateProcessing", "single": single, "pair": single}
    tiny.edit_json(folder / "tokenizer.json", post_processor=processor | {"special_tokens": tokens})
    return declare(folder, {"pooling_mode_lasttoken": True}, "Normalize")


def test_a_decoder_that_declares_pooling_embeds(tmp_path, reference):
    torch, folder = reference("torch"), bare_decoder(tmp_path / "model")
    theirs = reference("transformers").AutoModel.from_pretrained(folder)
    with torch.no_grad():
        rows = [torch.tensor([text.tokens]) for text in lazulite.load_encoder(folder).encode(TEXTS)]
        expected = np.array([theirs(row)[0][0, -1].numpy() for row in rows])
    assert all(row[0, -1] == 0 for row in rows)
    file = convert(folder, tmp_path / "a.gguf").path
    for path in (folder, file, convert(folder, tmp_path / "out").path):
        assert cosines(embed(path), expected).min() > 0.999999
    assert cosines(encoders.llama_cpp_embeddings(reference, file, TEXTS), expected).min() > 0.9999
    for path in (folder, file):
        with pytest.raises(ValueError, match=r"is an embedding model.*lazulite embed"):
            lazulite.load(path)


def test_an_adapter_from_peft_applies(folder, tmp_path, reference):
    torch, peft = reference("torch"), reference("peft")
    settings = peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False)
    plain = reference("transformers").AutoModel.from_pretrained(folder)
    adapted = peft.get_peft_model(plain, settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        expected = adapted(torch.tensor([[2, 9, 30, 3]]))[0].mean(1).numpy()
    ours = lazulite.load_encoder(folder, adapter_path=tmp_path / "adapter").embed([[2, 9, 30, 3]])
    np.testing.assert_allclose(np.array(ours), expected, atol=1e-4)


def test_gguf_keeps_prompts_length_and_normalization(folder, tmp_path):
    declare(folder, {"pooling_mode": "cls"}, encoder={"max_seq_length": 9}, **PROMPTS)
    file = convert(folder, tmp_path / "a.gguf").path
    for path in (file, convert(file, tmp_path / "back").path):
        for name in (None, "passage"):
            expected = embed(folder, prompt_name=name)
            np.testing.assert_allclose(embed(path, prompt_name=name), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("every pooling", "pooling by cls and max"),
        ("dense", "a Dense module"),
        ("short", "do_lower_case"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(name, message, folder, tmp_path):
    tiny.write_json(folder / "tokenizer_config.json", {"do_lower_case": False})
    with pytest.raises(ValueError, match=f"GGUF cannot hold {message}"):
        convert(PIPELINES[name](folder), tmp_path / "a.gguf")


def test_a_model_in_a_folder_of_its_own_is_found(tmp_path):
    inner = encoders.write_model(tmp_path / "old/0_Transformer")
    tiny.write_json(inner / "sentence_bert_config.json", {"max_seq_length": 6})
    modules = encoders.read_json(declare(inner.parent) / "modules.json")
    tiny.write_json(inner.parent / "modules.json", [modules[0] | {"path": inner.name}, modules[1]])
    for path in (inner.parent, convert(inner.parent, tmp_path / "out").path):
        assert lazulite.load_encoder(path).max_length == 6


def test_replacing_a_model_removes_its_pipeline(folder, tmp_path):
    out = convert(PIPELINES["dense"](folder), tmp_path / "out").path
    convert(encoders.write_model(tmp_path / "plain"), out, force=True)
    assert not [path.name for path in out.iterdir() if path.is_dir() or "modules" in path.name]


def test_a_download_takes_the_pipeline_and_one_copy_of_its_weights():
    wanted = ["config_sentence_transformers.json", "modules.json", "sentence_bert_config.json"]
    wanted += ["1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"]
    others = ["2_Dense/pytorch_model.bin", "onnx/config.json", "README.md", "config.json"]
    assert files_among(others + wanted[::-1]) == wanted
    assert files_among(others + wanted[2:]) == []


def module(kind, path="", library="sentence_transformers.models"):
    return {"path": path, "type": f"{library}.{kind}"}


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("modules.json", {}, "must hold a list of modules"),
        ("modules.json", [module("Transformer"), module("CNN")], "lists .*CNN, but only"),
        ("modules.json", [module("Transformer", library="custom")], "lists custom.Transformer"),
        ("modules.json", [module("Transformer"), module("Pooling", "../a")], "path to .*a folder"),
        ("modules.json", [module("Transformer"), module("Pooling", "a")], "config.json is missing"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode to"),
        ("1_Pooling/config.json", {"pooling_mode_attention": True}, "pooling_mode_attention to"),
        ("2_Dense/config.json", {"in_features": 32, "out_features": 8}, "before it gives 64"),
        ("2_Dense/config.json", {"in_features": 64, "out_features": 9}, "lack linear.weight"),
        ("2_Dense/config.json", dense(64, 8, "Hardswish")[1], "activation_function to"),
        ("2_Dense/config.json", dense(64, 8, module_input_name="a")[1], "module_input_name to"),
        ("sentence_bert_config.json", {"max_seq_length": 0}, "max_seq_length to"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length to"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task to"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type to"),
        ("config_sentence_transformers.json", {"default_prompt_name": "a"}, "default_prompt_name"),
        *(
            ("config.json", encoders.BERT | {name: value}, f"{name} to")
            for name, value in {
                "position_embedding_type": "relative_key",
                "is_decoder": True,
                "add_cross_attention": True,
                "architectures": ["BertForTokenClassification"],
                "auto_map": {"AutoModel": "own.Model"},
                "num_attention_heads": 5,
                "hidden_act": "geglu",
            }.items()
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(file, contents, message, folder):
    tiny.write_json(declare(folder, None, dense(64, 8)) / file, contents)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        lazulite.load_encoder(folder)
