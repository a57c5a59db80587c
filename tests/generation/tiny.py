"""Tiny models and tokenizers, written by the formats' own libraries."""

import io
import json

import numpy as np
import safetensors.numpy
import sentencepiece
import tokenizers

CORPUS = [
    "The quick brown fox jumps over the lazy dog.",
    "Why is the sky blue? Because the air scatters blue light the most.",
    "if n != 0 , return the value ; else go on to the next one",
    "user assistant system hello world, 12345 67890",
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 320,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
UNK, BOS, EOS = 0, 1, 2
SPECIALS = ["<unk>", "<s>", "</s>"]


def write_json(path, value):
    path.write_text(json.dumps(value))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def spelled(data):
    """Bytes as a byte-level vocabulary writes them."""
    kept = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    moved = sorted(set(range(256)) - kept)
    return "".join(chr(byte if byte in kept else 256 + moved.index(byte)) for byte in data)


def byte_level_tokenizer(extra=()):
    """The special tokens, then one token for each byte, then the `extra` byte strings."""
    names = [*SPECIALS, *(spelled([byte]) for byte in range(256)), *map(spelled, extra)]
    vocabulary = {name: token for token, name in enumerate(dict.fromkeys(names))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


def sentencepiece_model():
    """A tokenizer.model trained with LLaMA 2's options."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def write_tokenizer(folder, extra=(), **config):
    folder.mkdir(exist_ok=True)
    byte_level_tokenizer(extra).save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", names | config)
    return folder


def random_weights(config, seed=0):
    random = np.random.default_rng(seed)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    queries = head_dim * config["num_attention_heads"]
    keys = head_dim * config["num_key_value_heads"]
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (config["vocab_size"], hidden)
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {
        f"{name}.weight": (
            random.normal(1, 0.2, shape) if len(shape) == 1 else random.normal(0, 0.2, shape)
        ).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_model(folder, weights=None, **changes):
    config = CONFIG | changes
    write_tokenizer(folder)
    write_json(folder / "config.json", config)
    safetensors.numpy.save_file(weights or random_weights(config), folder / "model.safetensors")
    return folder


def write_scripted_model(folder, script, **changes):
    """A model that answers any prompt with `script`, a list of distinct byte strings or ids.

    Its layers do nothing, so each token is a function of the one before. Returns the script's ids.
    """
    extra = [step for step in script if isinstance(step, bytes)]
    find = byte_level_tokenizer(extra).token_to_id
    tokens = [find(spelled(step)) if isinstance(step, bytes) else step for step in script]
    config = CONFIG | {"num_hidden_layers": 1}
    weights = {name: np.zeros_like(value) for name, value in random_weights(config).items()}
    states = np.zeros(config["vocab_size"], int)
    states[tokens] = range(1, len(tokens) + 1)
    weights["model.embed_tokens.weight"][range(len(states)), states] = 1
    weights["model.norm.weight"][:] = 1
    weights["lm_head.weight"][[*tokens, tokens[0]], range(len(tokens) + 1)] = 1
    write_model(folder, weights, num_hidden_layers=1, **changes)
    write_tokenizer(folder, extra)
    return tokens


def numpy_logits(config, weights, tokens):
    """LLaMA in float64, for one sequence, with unscaled RoPE."""
    weights = {name.removesuffix(".weight"): w.astype(np.float64) for name, w in weights.items()}
    heads, length = config["num_attention_heads"], len(tokens)
    head_dim = config.get("head_dim", config["hidden_size"] // heads)
    rates = config["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
    turns = np.exp(1j * np.arange(length)[:, None, None] * rates)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[name]

    def by_head(x, name):
        x = (x @ weights[name].T).reshape(length, -1, head_dim)
        return np.repeat(x, heads // x.shape[1], axis=1)

    def rotated(x):
        z = (x[..., : head_dim // 2] + 1j * x[..., head_dim // 2 :]) * turns
        return np.concatenate([z.real, z.imag], -1)

    x = weights["model.embed_tokens"][tokens]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}."
        h = norm(x, layer + "input_layernorm")
        q, k, v = (by_head(h, f"{layer}self_attn.{part}_proj") for part in "qkv")
        scores = np.einsum("qhd,khd->hqk", rotated(q), rotated(k)) / np.sqrt(head_dim)
        shares = np.tril(np.exp(scores))
        attended = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
        x = x + attended.reshape(length, -1) @ weights[layer + "self_attn.o_proj"].T
        h = norm(x, layer + "post_attention_layernorm")
        gate, up = (h @ weights[f"{layer}mlp.{part}_proj"].T for part in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[layer + "mlp.down_proj"].T
    return norm(x, "model.norm") @ weights.get("lm_head", weights["model.embed_tokens"]).T
