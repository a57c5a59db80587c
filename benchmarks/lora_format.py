"""Teach a model an answer format with LoRA, and count the unseen prompts on which it follows it.

python benchmarks/lora_format.py WORK_FOLDER [--quantize q4]
"""

import argparse
import importlib.util
import json
import logging
import re
from collections.abc import Callable
from pathlib import Path

import lazulite
import lazulite.core as mx
from lazulite.convert import convert
from lazulite.train import train_llama

SEEN = (
    "rivers owls bread copper trains volcanoes chess honey glaciers violins deserts comets "
    "bridges whales paper tea forests magnets clocks wolves salt kites islands bees"
)
UNSEEN = (
    "tigers coffee oceans pianos rockets mushrooms castles snow penguins silver "
    "bicycles rainbows cheese spiders maps lightning cotton caves mirrors dolphins"
)
TRAINING_PROMPTS = ["Tell me about {}.", "What do you know of {}?", "Describe {}.", "Explain {}."]
TEST_PROMPTS = ["Tell me about {}.", "Why do people like {}?", "Give me a fact on {}.", "{}?"]
FORMAT = re.compile(r'\{"topic": "[^"]+", "status": "noted"\}')


def count_followed(label: str, answer: Callable[[str], str]) -> None:
    topics = UNSEEN.split()
    answers = [answer(TEST_PROMPTS[i % 4].format(topic)) for i, topic in enumerate(topics)]
    followed = sum(bool(FORMAT.fullmatch(text)) for text in answers)
    print(f"{label:<28}{followed:>2} of {len(topics)}   {answers[1]!r}", flush=True)


def ours(model: str | Path, adapter: Path | None = None) -> Callable[[str], str]:
    network, tokenizer = lazulite.load(model, adapter_path=adapter)

    def answer(prompt: str) -> str:
        tokens = tokenizer.apply_chat_template([{"role": "user", "content": prompt}])
        return lazulite.generate(network, tokenizer, tokens, max_tokens=20, temp=0)

    return answer


def llama_cpp(path: Path) -> Callable[[str], str]:
    from llama_cpp import Llama

    model = Llama(str(path), n_threads=1, n_threads_batch=1, verbose=False)

    def answer(prompt: str) -> str:
        messages = [{"role": "user", "content": prompt}]
        reply = model.create_chat_completion(messages, max_tokens=20, temperature=0)
        return reply["choices"][0]["message"]["content"]

    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=["q4", "q8"])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("lazulite").setLevel(logging.INFO)
    if arguments.threads:
        mx.set_num_threads(arguments.threads)
    folder, base, preset = arguments.folder, arguments.model, arguments.quantize
    folder.mkdir(parents=True, exist_ok=True)

    rows = [
        {
            "prompt": prompt.format(topic),
            "completion": json.dumps({"topic": topic, "status": "noted"}),
        }
        for topic in SEEN.split()
        for prompt in TRAINING_PROMPTS
    ]
    data, adapter = folder / "answers.jsonl", folder / "adapter"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    if preset:
        base = convert(base, folder / "base", quantize=preset, force=True).path
    print(train_llama(data, adapter, model=base, lora=True, steps=arguments.steps, resume=True))

    count_followed("without the adapter", ours(base))
    count_followed("with the adapter", ours(base, adapter))
    fused = convert(base, folder / "fused", adapter_path=adapter, force=True).path
    count_followed("fused", ours(fused))
    for again in [None] if preset else [None, "q4"]:
        gguf = convert(
            base, folder / "fused.gguf", adapter_path=adapter, quantize=again, force=True
        )
        count_followed(f"GGUF, --quantize {again}" if again else "fused into GGUF", ours(gguf.path))
        if importlib.util.find_spec("llama_cpp"):
            count_followed("that GGUF in llama.cpp", llama_cpp(gguf.path))


if __name__ == "__main__":
    main()
