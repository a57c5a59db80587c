"""Tiny encoders, with their tokenizers and the files of sentence-transformers."""

import io
import json
import string
from contextlib import closing
from functools import cache

import numpy as np
import sentencepiece
import tokenizers
from generation import tiny
from sentencepiece import sentencepiece_model_pb2

import lazulite.core as mx
from lazulite.models import Settings, new_model
from lazulite.models.loading import stored_tensors
from lazulite.utils import tree_flatten

SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 66,
}
BERT = {"model_type": "bert", "architectures": ["BertModel"], **SIZES}
CROSS = BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
TEXTS = [
    "The quick brown fox.",
    "Why is the sky BLUE?",
    "dog",
    "  Señor,  the air\nscatters 12345 ",
    "fox",
    "if n != 0 , return the value",
]


def _word_pieces():
    letters = string.ascii_letters + string.digits + ".,?!=;ñ"
    words = sorted({word for line in tiny.CORPUS for word in line.lower().split()} - set(letters))
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    return [*special, *letters, *(f"##{letter}" for letter in letters), "##ing", *words]


@cache
def _unigram():
    """A sentencepiece model with its usual normalizer."""
    model = io.BytesIO()
    options = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2}
    corpus = iter(tiny.CORPUS + TEXTS)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=corpus, model_writer=model, **options
    )
    return model.getvalue()


def write_tokenizer(folder, model_type):
    """As the family's first models were published: BERT's is only a list."""
    if model_type == "bert":
        return (folder / "vocab.txt").write_text("\n".join(_word_pieces()) + "\n", "utf-8")
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    if model_type == "roberta":
        names = [*special, *(tiny.spelled([byte]) for byte in range(256)), "he", "Ġt", "Ġthe"]
        merges = [("h", "e"), ("Ġ", "t"), ("Ġt", "he")]
        vocabulary = {name: token for token, name in enumerate(names)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
    else:
        (folder / "sentencepiece.bpe.model").write_bytes(_unigram())
        model = sentencepiece_model_pb2.ModelProto.FromString(_unigram())
        pieces = [(name, 0.0) for name in special] + [(p.piece, p.score) for p in model.pieces[3:]]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 3))
        table = model.normalizer_spec.precompiled_charsmap
        tokenizer.normalizer = tokenizers.normalizers.Precompiled(table)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens([*special, tokenizers.AddedToken("<mask>", lstrip=True)])
    tokenizer.save(str(folder / "tokenizer.json"))
    tiny.write_json(folder / "tokenizer_config.json", {"model_max_length": 512})


def write_settings(folder, settings):
    folder.mkdir(parents=True, exist_ok=True)
    tiny.write_json(folder / "config.json", settings)
    write_tokenizer(folder, settings["model_type"])
    return folder


def write_model(folder, settings=BERT):
    """A folder with random weights. It needs no reference."""
    model, random = new_model(Settings("the test", settings)), np.random.default_rng(0)
    weights = [
        (name, mx.array(random.normal(0, 0.15, w.shape), mx.float32) + (w if w.ndim < 2 else 0))
        for name, w in tree_flatten(model.parameters())
    ]
    write_settings(folder, settings)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(stored_tensors(model, weights)))
    return folder


def declare(folder, pooling=None, *steps, encoder=None, **model):
    """Adds a pipeline, in the older spelling. A step is a class, with any settings and weights."""
    pooling = {"word_embedding_dimension": 64, **(pooling or {"pooling_mode_mean_tokens": True})}
    modules = [("Transformer", None, None), ("Pooling", pooling, None)]
    modules += [(step, None, None) if isinstance(step, str) else step for step in steps]
    listed = []
    for place, (kind, settings, weights) in enumerate(modules):
        path, name = f"{place}_{kind}" * bool(place), f"sentence_transformers.models.{kind}"
        listed.append({"idx": place, "name": str(place), "path": path, "type": name})
        if settings is not None:
            (folder / path).mkdir(exist_ok=True)
            tiny.write_json(folder / path / "config.json", settings)
        if weights is not None:
            mx.save_safetensors(str(folder / path / "model.safetensors"), weights)
    tiny.write_json(folder / "modules.json", listed)
    if encoder:
        tiny.write_json(folder / "sentence_bert_config.json", encoder)
    if model:
        tiny.write_json(folder / "config_sentence_transformers.json", model)
    return folder


def dense(inputs, outputs, activation="Tanh", **more):
    name = f"torch.nn.modules.{'linear' if activation == 'Identity' else 'activation'}.{activation}"
    settings = {"in_features": inputs, "out_features": outputs, "activation_function": name, **more}
    weights = {"linear.weight": 0.2 * mx.random.normal((outputs, inputs))}
    if more.get("bias", True):
        weights["linear.bias"] = mx.random.normal((outputs,))
    if more.get("use_residual") and inputs != outputs:
        weights["residual.weight"] = 0.2 * mx.random.normal((outputs, inputs))
    return "Dense", settings, weights


def read_json(path):
    return json.loads(path.read_text())


def cosines(first, second):
    first, second = np.array(first, np.float64), np.array(second, np.float64)
    return (
        (first * second).sum(-1) / np.linalg.norm(first, axis=-1) / np.linalg.norm(second, axis=-1)
    )


def llama_cpp_embeddings(reference, file, texts):
    options = {"n_threads": 1, "n_threads_batch": 1, "verbose": False, "n_ctx": 64}
    with closing(reference("llama_cpp").Llama(str(file), embedding=True, **options)) as model:
        return np.array([model.embed(text) for text in texts])
