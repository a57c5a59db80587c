"""Print the size and the perplexity of a model under each preset, and under llama.cpp's Q4_0.

Every model is written to disk and read back. llama.cpp quantizes and scores its own, on the same
tokens. Needs the `benchmark` extra.
"""

import argparse
import ctypes
import math
import tempfile
import time
from functools import partial
from pathlib import Path

import llama_cpp
import numpy as np

import lazulite
import lazulite.core as mx
from lazulite.convert import convert
from lazulite.files.text import read_text
from lazulite.train.language.scoring import perplexity

ROWS = ("unquantized", "Q4_0", "q8", "q4", "calibrated")


def our_perplexity(path: Path, tokens: list[int], context: int) -> float:
    return perplexity(lazulite.load(path)[0], tokens, context).perplexity


def peer_perplexity(path: Path, tokens: list[int], context: int) -> float:
    threads = mx.get_num_threads()
    peer = llama_cpp.Llama(
        str(path),
        n_ctx=context,
        n_batch=context,
        n_threads=threads,
        n_threads_batch=threads,
        logits_all=True,
        verbose=False,
    )
    losses = []
    for start in range(0, len(tokens), context):
        window = tokens[start : start + context]
        peer.reset()
        peer.eval(window)
        logits = peer.scores[: len(window) - 1]
        logits = logits - logits.max(-1, keepdims=True)
        chosen = logits[np.arange(len(logits)), window[1:]]
        losses += (np.log(np.exp(logits).sum(-1)) - chosen).tolist()
    peer.close()
    return math.exp(sum(losses) / len(losses))


def peer_q4_0(model: str, folder: Path) -> Path:
    dense, quantized = convert(model, folder / "dense.gguf").path, folder / "Q4_0.gguf"
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, mx.get_num_threads()
    if llama_cpp.llama_model_quantize(bytes(dense), bytes(quantized), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp could not quantize {model}.")
    return quantized


def build(row: str, model: str, folder: Path, calibration: Path) -> tuple[Path, int]:
    """Where the row's model is, and the bytes of its weights' files."""
    if row == "Q4_0":
        path = peer_q4_0(model, folder)
        return path, path.stat().st_size
    converted = convert(
        model,
        folder / row,
        quantize={"unquantized": None, "calibrated": "q4"}.get(row, row),
        calibrate=calibration if row == "calibrated" else None,
    )
    return converted.path, converted.bytes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "text", type=Path, help="its start is scored, and its second half serves for calibration"
    )
    parser.add_argument("others", type=Path, nargs="*", help="texts that are only scored")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any model")
    parser.add_argument("--tokens", type=int, default=8192, help="how many of each text to score")
    parser.add_argument("--context", type=int, default=512, help="the length of a window")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="what to measure")
    parser.add_argument("--threads", type=int, default=mx.get_num_threads(), help="for each side")
    options = parser.parse_args()
    mx.set_num_threads(options.threads)
    llama_cpp.set_verbose(False)

    whole = read_text(options.text)
    half = len(whole) // 2
    texts = [(options.text, whole[:half]), *((path, read_text(path)) for path in options.others)]
    encode = lazulite.load(options.model)[1].encode
    samples = [encode(text)[: options.tokens] for _, text in texts]
    for (path, _), sample in zip(texts, samples, strict=True):
        if len(sample) < options.tokens:
            parser.error(f"{path} has only {len(sample):,} tokens to score. Lower --tokens.")

    show = partial(print, sep=" | ", end=" |\n", flush=True)
    show("| Weights", "MB", *(path.name for path, _ in texts), "Seconds to write", "CPU seconds")
    print("|---" * (len(texts) + 4) + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        calibration = folder / "calibration.txt"
        calibration.write_text(whole[half:], encoding="utf-8")
        unquantized = None
        for row in (row for row in ROWS if row in options.rows):
            wall, cpu = time.perf_counter(), time.process_time()
            path, size = build(row, options.model, folder, calibration)
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            score = peer_perplexity if row == "Q4_0" else our_perplexity
            scores = [score(path, sample, options.context) for sample in samples]
            cells = [f"{value:.2f}" for value in scores]
            if row == "unquantized":
                unquantized = scores
            elif unquantized:
                pairs = zip(scores, unquantized, strict=True)
                cells = [f"{value:.2f} ({value / base - 1:+.2%})" for value, base in pairs]
            show(f"| {row}", f"{size / 1e6:.1f}", *cells, f"{wall:.0f}", f"{cpu:.0f}")


if __name__ == "__main__":
    main()
