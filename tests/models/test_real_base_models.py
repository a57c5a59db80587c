"""GPT-2 and Pythia, whose folders have no chat template, older spellings and stray buffers."""

import numpy as np
import pytest
from models import peers
from models.families import assert_close, logits

import lazulite
from lazulite.convert import convert
from lazulite.formats import read_checkpoint
from lazulite.train import evaluate_llama, train_llama

pytestmark = pytest.mark.real_model

TEXT = (
    "The river rises in the hills north of the town, and reaches the sea after 120 miles. "
    "In spring, when the snow melts, it's often too high for the ferry to cross."
)


@pytest.fixture(scope="module", params=["openai-community/gpt2", "EleutherAI/pythia-160m"])
def name(request):
    return request.param


def divergence(found, expected):
    """The mean KL divergence, in nats, of the predictions in `found` from those `expected`."""
    ours, theirs = (x - np.logaddexp.reduce(x, axis=-1, keepdims=True) for x in (found, expected))
    return (np.exp(theirs) * (theirs - ours)).sum(-1).mean()


def test_transformers_and_llama_cpp_agree(name, reference, tmp_path):
    folder, transformers = read_checkpoint(name).path, reference("transformers")
    model, tokenizer = lazulite.load(name, dtype="float32")
    tokens = tokenizer.encode(TEXT)
    assert tokens == transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    expected = peers.their_logits(reference, theirs, tokens)
    assert_close(logits(model, tokens), expected)

    file = convert(name, tmp_path / "model.gguf", quantize="q8").path
    model, tokenizer = lazulite.load(file)
    assert tokenizer.encode(TEXT) == tokens
    assert divergence(logits(model, tokens), expected) < 0.03
    assert divergence(peers.llama_cpp_logits(reference, file, tokens), expected) < 0.1


def test_the_command_continues_a_text(name, run):
    prompt = "Monday, Tuesday, Wednesday,"
    result = run("generate", "--model", name, "--prompt", prompt, "--max-tokens", 3, "--temp", 0)
    assert result.stdout.startswith(" Thursday")


def test_lora_learns_a_text(name, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    schedule = {"steps": 4, "batch_size": 1, "learning_rate": 5e-4, "validation_fraction": 0}
    train_llama(text, tmp_path / "adapter", model=name, lora=True, context=32, **schedule)
    before, after = (
        evaluate_llama(name, text, adapter_path=path, context=32)["loss"]
        for path in (None, tmp_path / "adapter")
    )
    assert after < before - 0.2
