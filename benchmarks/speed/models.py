"""The models that the rows run. Converted ones are kept in a folder from one run to the next."""

import sys
from pathlib import Path

import lazulite
import lazulite.core as mx
from lazulite.convert import convert
from lazulite.convert.quantization import choose_schemes
from lazulite.formats import Settings
from lazulite.models import Llama, LlamaConfig
from lazulite.nn.layers.quantized import with_packed_weight
from lazulite.text import Tokenizer
from lazulite.utils import tree_flatten, tree_unflatten

GGUF_TYPES = {"q4": "Q4_0", "q8": "Q8_0", "bfloat16": "BF16"}
_LLAMA_7B = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def hub_name(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def load(size: str, kind: str, cache: Path) -> tuple[Llama, Tokenizer]:
    """The published bfloat16 weights, or what a preset makes of them."""
    if kind == "bfloat16":
        return lazulite.load(hub_name(size))
    folder = cache / f"{size}-{kind}"
    if is_missing(folder):
        convert(hub_name(size), folder, quantize=kind)
    return lazulite.load(folder)


def gguf_file(size: str, kind: str, cache: Path) -> Path:
    """The same weights as a BF16 file, or what llama.cpp's own quantizer makes of that.

    `kind` is llama.cpp's name for the file, or the preset of ours that it is raced against.
    """
    name = GGUF_TYPES.get(kind, kind)
    path = cache / f"{size}-{name}.gguf"
    if is_missing(path):
        if name == "BF16":
            convert(hub_name(size), path, dtype="bfloat16")
        else:
            import llama_peer

            llama_peer.quantize(gguf_file(size, "BF16", cache), path, name)
    return path


def random_7b() -> Llama:
    """LLaMA-7B's shapes in the `q4` preset. Its matrices are alike, but each has its own memory."""
    model = Llama(LlamaConfig.from_settings(Settings("LLaMA-7B", _LLAMA_7B)))
    model.set_dtype(mx.bfloat16)
    shapes = {name: w.shape for name, w in tree_flatten(model.parameters()) if w.ndim == 2}
    layers = dict(model.named_modules())
    most_words = max(rows * width for rows, width in shapes.values()) // 4
    noise = mx.random.randint(0, 2**32 - 1, (most_words,), mx.uint32)
    packed = {}
    ends = {"embedding": "model.embed_tokens.weight", "output": "lm_head.weight"}
    for index, (name, scheme) in enumerate(choose_schemes(shapes, "q4", **ends).items()):
        (rows, width), path = shapes[name], name.removesuffix(".weight")
        words = noise[: rows * width * scheme.bits // 32].reshape(rows, -1) ^ index
        groups, step = (rows, width // scheme.group_size), 2 ** (-4 - scheme.bits)
        scales = mx.full(groups, step, mx.bfloat16)
        biases = mx.full(groups, step * (1 - 2**scheme.bits) / 2, mx.bfloat16)
        packed[path] = with_packed_weight(
            layers[path], words, scales, biases, scheme.group_size, scheme.bits
        )
    model.update_modules(tree_unflatten(packed)).eval()
    mx.eval(model.parameters())
    return model


def bytes_per_token(model: Llama) -> int:
    """The weights that a decoding step reads: all but an embedding that is only looked up."""
    skipped = () if model.config.tie_word_embeddings else ("model.embed_tokens.",)
    weights = tree_flatten(model.parameters())
    return sum(weight.nbytes for name, weight in weights if not name.startswith(skipped))


def is_missing(path: Path) -> bool:
    if path.exists():
        return False
    print(f"Making {path}", file=sys.stderr)
    path.parent.mkdir(parents=True, exist_ok=True)
    return True
