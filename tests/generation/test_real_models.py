import json
import subprocess
import sys

import numpy as np
import pytest

import lazulite
import lazulite.core as mx
from lazulite.formats import read_checkpoint

pytestmark = pytest.mark.real_model

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a string."]


@pytest.mark.parametrize("name", [SMALL, LARGER])
def test_matches_transformers(name, reference):
    torch, transformers = reference("torch"), reference("transformers")
    folder = read_checkpoint(name).path
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, tokenizer = lazulite.load(name)
    exact, _ = lazulite.load(name, dtype="float32")

    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages)
        encoded = their_tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        assert prompt == encoded["input_ids"]

        pieces = list(lazulite.stream_generate(model, tokenizer, prompt, max_tokens=64))
        reply = [piece.token for piece in pieces]
        text = "".join(piece.text for piece in pieces)
        assert text == their_tokenizer.decode(reply, skip_special_tokens=True)

        tokens = [prompt + reply[:-1]]
        with torch.no_grad():
            expected = theirs(torch.tensor(tokens)).logits[0].numpy()
        assert np.abs(np.array(exact(mx.array(tokens))[0]) - expected).max() <= 1e-3
        choices = expected[len(prompt) - 1 :]
        assert (choices.max(-1) - choices[range(len(reply)), reply]).max() <= 0.25


def test_the_command_answers_within_its_memory():
    weights_mb = (read_checkpoint(SMALL).path / "model.safetensors").stat().st_size / 1e6
    prompt = "It is a fine day. " * 100 + "What is the capital of France?"
    command = [sys.executable, "-m", "lazulite", "generate", "--model", SMALL, "-p", prompt]
    report = json.loads(subprocess.check_output([*command, "--max-tokens", "32", "--json"]))
    assert "Paris" in report["text"]
    assert weights_mb < report["peak_memory_mb"] <= weights_mb + 200
