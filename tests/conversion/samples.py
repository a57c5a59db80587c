"""Tiny models with grouped heads, and what the formats' own writers make of them."""

import base64
import json
from contextlib import contextmanager

import gguf
import numpy as np
import safetensors.numpy
import sentencepiece
import tokenizers
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite.formats import read_checkpoint
from lazulite.models import build_model

CONFIG = tiny.CONFIG | {"hidden_size": 96, "intermediate_size": 128, "vocab_size": 384}
TOKENS = [1, 5, 80, 300, 17, 44, 256, 9, 120, 33, 210, 7]
TEXTS = [
    "The quick brown fox isn't lazy, it's 12345 times quicker.",
    "  two spaces,\ta tab\n\nand señor's 日本語 🦊 ",
    "<s>user: Why is the sky blue?</s>assistant: ",
]
MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def weights(config=CONFIG):
    return {name: w * 0.5 if w.ndim == 2 else w for name, w in tiny.random_weights(config).items()}


def trained_tokenizer(splitting="gpt-2"):
    """A byte-level BPE with merges, which splits words as the model family `splitting` does."""
    pre = tokenizers.pre_tokenizers
    plain = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    words = {"llama-bpe": LLAMA3_WORDS, "qwen2": LLAMA3_WORDS.replace("{1,3}", "")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=splitting == "llama-bpe"))
    if splitting in words:
        steps = [pre.Split(tokenizers.Regex(words[splitting]), "isolated"), plain]
    else:
        steps = [pre.Digits(True)] * (splitting == "smollm") + [pre.ByteLevel(False)]
    tokenizer.pre_tokenizer = pre.Sequence(steps)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=370,
        special_tokens=tiny.SPECIALS,
        initial_alphabet=pre.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(tiny.CORPUS + TEXTS[:1] * 3, trainer)
    return tokenizer


def write_model(folder, splitting="gpt-2", **changes):
    """A Hugging Face folder. The splitting "sentencepiece" gives it a tokenizer.model."""
    config = CONFIG | changes
    tiny.write_model(folder, weights(config), **config)
    if splitting == "sentencepiece":
        (folder / "tokenizer.json").unlink()
        (folder / "tokenizer.model").write_bytes(tiny.sentencepiece_model())
    else:
        trained_tokenizer(splitting).save(str(folder / "tokenizer.json"))
    return folder


def write_relative(reference, folder, family, **settings):
    """A model that transformers made and saved, and its logits."""
    torch, transformers = reference("torch"), reference("transformers")
    kept = {key: CONFIG[key] for key in CONFIG.keys() - {"model_type", "architectures"}}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **kept | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float("norm" in name), 0.1)
        expected = model.eval()(torch.tensor([TOKENS])).logits[0].numpy()
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    trained_tokenizer("qwen2").save(str(folder / "tokenizer.json"))
    return expected


def interleaved(matrix, head_dim):
    """Each head's rows as Meta and llama.cpp order them: 0, 4, 1, 5, ... for a head of 8."""
    order = [row for i in range(head_dim // 2) for row in (i, i + head_dim // 2)]
    return matrix.reshape(-1, head_dim, matrix.shape[1])[:, order].reshape(matrix.shape)


def renamed(name, table):
    for old, new in table.items():
        name = name.replace(old, new)
    return name


def in_meta_order(config=CONFIG):
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    return {
        name: interleaved(w, head_dim) if "q_proj" in name or "k_proj" in name else w
        for name, w in weights(config).items()
    }


def write_tiktoken(path, tokenizer):
    """The vocabulary of a byte-level BPE in the form of LLaMA 3's tokenizer.model."""
    byte_of = {tiny.spelled([byte]): byte for byte in range(256)}
    names = sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id)[len(tiny.SPECIALS) :]
    lines = [base64.b64encode(bytes(map(byte_of.get, name))) for name in names]
    path.write_bytes(b"".join(b"%s %d\n" % (line, rank) for rank, line in enumerate(lines)))
    return len(lines)


def write_gguf(path, config=CONFIG, edit=lambda writer: None, **options):
    """A float32 LLaMA with a sentencepiece vocabulary, from the gguf package."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    model = sentencepiece.SentencePieceProcessor(model_proto=tiny.sentencepiece_model())
    ids, padding = range(len(model)), range(len(model), config["vocab_size"])
    kinds = [2, 3, 3, *(6 if model.is_byte(token) else 1 for token in ids[3:])]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*map(model.id_to_piece, ids), *(f"[PAD{n}]" for n in padding)])
    writer.add_token_scores([*map(model.get_score, ids), *(0.0 for _ in padding)])
    writer.add_token_types([*kinds, *(5 for _ in padding)])
    writer.add_chat_template(tiny.TEMPLATE)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in in_meta_order(config).items():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
    edit(writer)
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def logits(source, tokens=TOKENS, **options):
    """Ours, in float32. A model with no options needs no tokenizer."""
    if options:
        model, _ = lazulite.load(source, dtype="float32", **options)
    else:
        model = build_model(read_checkpoint(source), "float32")
    return np.array(model(mx.array([tokens]))[0])


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def stored(folder):
    """Each tensor's type, shape and bytes, as the safetensors package reads them."""
    files = folder.glob("*.safetensors")
    return {name: t for file in files for name, t in safetensors.deserialize(file.read_bytes())}


def read_json(path):
    return json.loads(path.read_text())


@contextmanager
def llama_cpp_model(reference, path):
    options = {"n_ctx": 64, "n_threads": 1, "n_threads_batch": 1, "logits_all": True}
    model = reference("llama_cpp").Llama(str(path), verbose=False, **options)
    try:
        yield model
    finally:
        model.close()


def llama_cpp_logits(model):
    model.eval(TOKENS)
    return np.array(model.scores[: len(TOKENS)])


def llama_cpp_tokens(model, text, add_bos=True):
    return model.tokenize(text.encode(), add_bos=add_bos, special=True)
