"""Time text generation in Lazulite and in llama.cpp, taking turns on the same bfloat16 weights.

Needs the `benchmark` extra, which compiles llama.cpp for this CPU.
"""

import argparse
import json
import os
import platform
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

import lazulite
import lazulite.core as mx
from lazulite.formats import read_checkpoint
from lazulite.utils import tree_flatten

QUESTION = "Why is the sky blue?"
ANSWER_TOKENS = 96

# What a user of llama-cpp-python would write to get the same streamed answer.
PEER_PROGRAM = """
import sys, llama_cpp
path, threads, question, count = sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
model = llama_cpp.Llama(path, n_threads=threads, n_threads_batch=threads, verbose=False)
messages = [{"role": "user", "content": question}]
for chunk in model.create_chat_completion(messages, temperature=0, max_tokens=count, stream=True):
    print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)
from lazulite.commands.shared import peak_memory_mb
print(f"Peak memory: {peak_memory_mb():.0f} MB.", file=sys.stderr)
"""


def write_gguf(path: Path, model, tokenizer, vocabulary: dict) -> None:
    """The model as a BF16 GGUF file, with a tokenizer like SmolLM2's."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_context_length(model.context_length)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope.frequencies[1] ** (-config.head_dim / 2))

    ids = vocabulary["model"]["vocab"]
    special = {token["id"] for token in vocabulary["added_tokens"]}
    kinds = gguf.TokenType
    merges = vocabulary["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(
        [kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(ids))]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in tree_flatten(model.parameters()):
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring features, where we pair the two halves of a head.
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        name = names.get_name(name, try_suffixes=[".weight"])
        if weight.ndim == 1:
            writer.add_tensor(name, np.array(weight.astype(mx.float32)))
        else:
            bits = np.asarray(mx.view(weight, mx.uint16))
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_ours(model, tokenizer, prompt: list[int], count: int) -> tuple[float, float]:
    """Tokens a second for the prompt, and for `count` steps after it."""
    started = time.perf_counter()
    pieces = lazulite.stream_generate(
        model, tokenizer, prompt, max_tokens=count + 1, temp=0, ignore_eos=True
    )
    next(pieces)
    prompted = time.perf_counter()
    decoded = sum(1 for _ in pieces)
    return len(prompt) / (prompted - started), decoded / (time.perf_counter() - prompted)


def peer_logits(peer: llama_cpp.Llama, tokens: list[int]) -> np.ndarray:
    peer.eval(tokens)
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(peer.ctx, -1), (peer.n_vocab(),))


def time_peer(peer: llama_cpp.Llama, prompt: list[int], count: int) -> tuple[float, float]:
    peer.reset()
    started = time.perf_counter()
    token = int(peer_logits(peer, prompt).argmax())
    prompted = time.perf_counter()
    for _ in range(count):
        token = int(peer_logits(peer, [token]).argmax())
    return len(prompt) / (prompted - started), count / (time.perf_counter() - prompted)


def check_agreement(model, tokenizer, peer: llama_cpp.Llama) -> None:
    """A comparison means something only if both sides run the same model."""
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}])
    ours = np.array(model(mx.array([prompt]))[0, -1].astype(mx.float32))
    peer.reset()
    correlation = np.corrcoef(ours, peer_logits(peer, prompt))[0, 1]
    if not correlation > 0.999:
        sys.exit(f"The two sides disagree: their logits correlate at only {correlation:.4f}.")


def time_process(command: list[str]) -> tuple[float, float]:
    """Seconds from starting a process to its first output, and its peak memory in MB."""
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        os.read(process.stdout.fileno(), 1)
        seconds = time.perf_counter() - started
        errors = process.communicate()[1].decode()
    if process.returncode:
        sys.exit(errors)
    return seconds, float(re.search(r"Peak memory: (\d+) MB", errors)[1])


def in_turns(sides: dict, rounds: int) -> dict[str, tuple[float, ...]]:
    """The medians of each side's figures. The order rotates, so that none always goes first."""
    names = list(sides)
    results = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            time.sleep(0.1)  # Lets the other side's threads stop spinning.
            results[name].append(sides[name]())
    return {
        name: tuple(map(statistics.median, zip(*figures, strict=True)))
        for name, figures in results.items()
    }


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.machine()


def run(options: argparse.Namespace, gguf_path: Path) -> None:
    mx.set_num_threads(options.threads)
    model, tokenizer = lazulite.load(options.model, dtype="bfloat16")
    vocabulary = json.loads(read_checkpoint(options.model).tokenizer.serialized)
    write_gguf(gguf_path, model, tokenizer, vocabulary)

    sides = {"Lazulite": partial(time_ours, model, tokenizer)}
    for flash in (True, False):
        peer = llama_cpp.Llama(
            str(gguf_path),
            n_ctx=options.prompt_tokens + options.decode_tokens,
            n_threads=options.threads,
            n_threads_batch=options.threads,
            flash_attn=flash,
            verbose=False,
        )
        check_agreement(model, tokenizer, peer)
        sides[f"llama.cpp, flash attention {'on' if flash else 'off'}"] = partial(time_peer, peer)

    prompt = random.Random(0).choices(range(100, tokenizer.vocab_size), k=options.prompt_tokens)
    for side in sides.values():
        side(prompt[:64], 2)
    timed = {name: partial(side, prompt, options.decode_tokens) for name, side in sides.items()}
    rates = in_turns(timed, options.rounds)

    print(
        f"{options.model}, bfloat16, {options.threads} threads, median of {options.rounds}; "
        f"{processor_name()} ({mx.instruction_set()}); llama-cpp-python {llama_cpp.__version__}\n"
    )
    print(
        f"| Tokens a second | Prompt of {options.prompt_tokens} "
        f"| Next {options.decode_tokens} decoded |\n|---|---|---|"
    )
    for name, (prompt_rate, decode_rate) in rates.items():
        print(f"| {name} | {prompt_rate:.0f} | {decode_rate:.1f} |")
    ratios = [ours / max(theirs) for ours, *theirs in zip(*rates.values(), strict=True)]
    print(f"| Lazulite over the better llama.cpp | {ratios[0]:.2f}x | {ratios[1]:.2f}x |\n")

    threads, count = str(options.threads), str(ANSWER_TOKENS)
    ours = [sys.executable, "-m", "lazulite", "generate", "--model", options.model, "-p", QUESTION]
    commands = {
        "Lazulite": [*ours, "--threads", threads, "--max-tokens", count],
        "llama.cpp": [sys.executable, "-c", PEER_PROGRAM, str(gguf_path), threads, QUESTION, count],
    }
    starts = in_turns({name: partial(time_process, c) for name, c in commands.items()}, 3)
    weights = sum(weight.nbytes for _, weight in tree_flatten(model.parameters())) / 1e6
    print(f"| A new process | First token | Peak memory ({weights:.0f} MB of weights) |")
    print("|---|---|---|")
    for name, (seconds, megabytes) in starts.items():
        print(f"| {name} | {seconds:.2f} s | {megabytes:.0f} MB |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a SmolLM2 chat model"
    )
    parser.add_argument("--threads", type=int, default=2, help="for each side")
    parser.add_argument("--prompt-tokens", type=int, default=512, help="the prompt's length")
    parser.add_argument("--decode-tokens", type=int, default=96, help="steps after the prompt")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each side takes")
    with tempfile.TemporaryDirectory() as folder:
        run(parser.parse_args(), Path(folder, "model.gguf"))


if __name__ == "__main__":
    main()
