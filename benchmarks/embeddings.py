"""Sentences embedded each second, against PyTorch and ONNX Runtime at their best settings.

python benchmarks/embeddings.py [MODEL] [--sentences 1000] [--threads 2] [--dtype float32]

Every side tokenizes, runs the encoder, takes the mean and normalizes it. The peers get batches
sorted by length, of whichever size suits each. ONNX Runtime has no bfloat16 on a CPU.
"""

import argparse
import random
from collections.abc import Callable
from functools import partial

from speed.measuring import OURS, against_best, in_turns, limit_threads, rate, turns

WORDS = """
    the of and a to in is that for it as was with be by on not this are or from at which but have
    river market winter engine letter garden council harbour theory window doctor village signal
    carried opened measured follows explains repaired travelled decided quietly almost several
    ancient narrow electric unexpected photosynthesis observatory 1984 Lisbon 3.5% well-known
"""
BATCH_SIZES = (8, 16, 32, 64)
INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def sentences(count: int) -> list[str]:
    """Of 3 to 90 words, and mostly of about 18, as in prose."""
    rng, words = random.Random(0), WORDS.split()
    lengths = (min(max(round(rng.lognormvariate(2.9, 0.6)), 3), 90) for _ in range(count))
    return [" ".join(rng.choices(words, k=length)).capitalize() + "." for length in lengths]


def padded(name: str, run: Callable) -> Callable:
    """Embeds texts in sorted batches, with `run` to give the states of one."""
    import numpy as np
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name).backend_tokenizer
    tokenizer.no_padding()

    def embed(texts: list[str], size: int) -> np.ndarray:
        rows = [e.ids for e in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(row) for row in rows])
        sums = []
        for start in range(0, len(rows), size):
            batch = [rows[index] for index in order[start : start + size]]
            ids = np.array([row + [0] * (len(batch[-1]) - len(row)) for row in batch], np.int32)
            mask = (np.arange(ids.shape[1]) < np.array([[len(row)] for row in batch])).astype(
                np.int32
            )
            states = run(dict(zip(INPUTS, (ids, mask, np.zeros_like(ids)), strict=True)))
            sums.append(np.einsum("bt,btd->bd", mask.astype(np.float32), states))
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def pytorch(name: str, dtype: str) -> Callable:
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name, dtype=dtype, add_pooling_layer=False).eval()

    @torch.inference_mode()
    def run(inputs: dict):
        tensors = {key: torch.from_numpy(value) for key, value in inputs.items()}
        return model(**tensors).last_hidden_state.float().numpy()

    return padded(name, run)


def onnx_graph(name: str) -> bytes:
    """BERT in the fused operators that ONNX Runtime's optimizer aims at.

    That optimizer misses the attention in what transformers 5 exports, which then runs slower.
    """
    import numpy as np
    from onnx import TensorProto, helper, numpy_helper
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name, dtype="float32")
    config, tensors = model.config, {key: t.numpy() for key, t in model.state_dict().items()}
    nodes, constants = [], []

    def add(kind: str, *inputs: str | np.ndarray, outputs: int = 1, **attributes) -> str:
        names = [x if isinstance(x, str) else f"{len(nodes)}<{n}" for n, x in enumerate(inputs)]
        given = zip(inputs, names, strict=True)
        constants.extend(numpy_helper.from_array(x, n) for x, n in given if x is not n)
        results = [f"{len(nodes)}>{n}" for n in range(outputs)]
        domain = "" if kind == "MatMul" else "com.microsoft"
        nodes.append(helper.make_node(kind, names, results, domain=domain, **attributes))
        return results[0]

    def part(path: str) -> tuple[np.ndarray, np.ndarray]:
        return tensors[f"{path}.weight"].T, tensors[f"{path}.bias"]

    def closed(path: str, x: str, skipped: str) -> str:
        weight, bias = part(f"{path}.dense")
        inputs = add("MatMul", x, weight), skipped, *part(f"{path}.LayerNorm"), bias
        return add("SkipLayerNormalization", *inputs, epsilon=config.layer_norm_eps)

    tables = [
        tensors[f"embeddings.{x}_embeddings.weight"] for x in ("word", "position", "token_type")
    ]
    inputs = "input_ids", "token_type_ids", *tables, *part("embeddings.LayerNorm"), "attention_mask"
    x = add("EmbedLayerNormalization", *inputs, outputs=2, epsilon=config.layer_norm_eps)
    for layer in (f"encoder.layer.{n}" for n in range(config.num_hidden_layers)):
        parts = (part(f"{layer}.attention.self.{role}") for role in ("query", "key", "value"))
        joined = (np.concatenate(same, -1) for same in zip(*parts, strict=True))
        mixed = add("Attention", x, *joined, "0>1", num_heads=config.num_attention_heads)
        x = closed(f"{layer}.attention.output", mixed, x)
        weight, bias = part(f"{layer}.intermediate.dense")
        x = closed(f"{layer}.output", add("BiasGelu", add("MatMul", x, weight), bias), x)

    ends = [helper.make_tensor_value_info(key, TensorProto.INT32, ["b", "t"]) for key in INPUTS]
    states = helper.make_tensor_value_info(x, TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, name, ends, [states], constants)
    sets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=sets, ir_version=9).SerializeToString()


def onnx_runtime(name: str, threads: int) -> Callable:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(onnx_graph(name), options)
    return padded(name, lambda inputs: session.run(None, inputs)[0])


def lazulite_side(name: str, dtype: str, threads: int) -> Callable:
    import numpy as np

    import lazulite
    import lazulite.core as mx

    mx.set_num_threads(threads)
    model = lazulite.load_encoder(name, dtype=dtype, pooling="mean")
    return lambda texts: np.array(model.embed(texts, normalize=True))


def at_best_size(embed: Callable, texts: list[str]) -> tuple[int, Callable]:
    """The size of batch that is fastest on texts of middling length, and `embed` with it."""
    middle = sorted(texts, key=len)[len(texts) // 2 :][: max(BATCH_SIZES)]
    trials = {size: partial(rate, partial(embed, middle, size), 1) for size in BATCH_SIZES}
    rates = turns(trials, rounds=2, pause=0)
    best = max(rates, key=lambda size: max(rates[size]))
    return best, partial(embed, size=best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L12-v2")
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    options = parser.parse_args()
    limit_threads(options.threads)
    name, texts = options.model, sentences(options.sentences)

    peers = {"PyTorch": pytorch(name, options.dtype)}
    if options.dtype == "float32":
        peers["ONNX Runtime"] = onnx_runtime(name, options.threads)
    sides = {OURS: lazulite_side(name, options.dtype, options.threads)}
    for peer, embed in peers.items():
        size, sides[peer] = at_best_size(embed, texts)
        cosine = (sides[peer](texts[:16]) * sides[OURS](texts[:16])).sum(1).min()
        print(f"{peer} is fastest in batches of {size}. The least cosine with it is {cosine:.6f}.")

    timed = {side: partial(rate, partial(run, texts), len(texts)) for side, run in sides.items()}
    rates = in_turns(timed, options.rounds)
    for side, figure in rates.items():
        print(f"{side}: {figure:.0f} sentences/s")
    result = against_best("Embeddings", "sentences/s", rates)
    print(f"{name} in {options.dtype}: {result.ratio:.2f}x {result.peer}. The goal is 1.5x.")


if __name__ == "__main__":
    main()
