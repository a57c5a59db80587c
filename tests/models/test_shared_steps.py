"""The families with the most unusual layers, under guesses, adapters and a memory limit."""

from pathlib import Path

import numpy as np
import pytest
from engine.test_speculation import Dictation
from engine.toys import finish, recorded
from models import families
from models.families import FIRSTS, TOKENS, VARIANTS

import lazulite.core as mx
from lazulite import nn
from lazulite.engine import Engine
from lazulite.models.layers.experts import ExpertLinear
from lazulite.models.lora import adapter_of, add_lora
from lazulite.utils import tree_map

UNUSUAL = ("qwen3_5_moe", "qwen4", "gemma4", "deepseek")


@pytest.mark.parametrize("name", [name for name in FIRSTS if name.startswith(UNUSUAL)])
def test_each_row_gets_the_logits_of_its_own_model(name, tmp_path):
    folder = families.write_model(tmp_path, VARIANTS[name])
    model, adapted = (families.load(folder)[0] for _ in range(2))
    kinds = (nn.Linear, nn.Embedding, ExpertLinear)
    targets = [path for path, layer in model.named_modules() if type(layer) in kinds]
    add_lora(adapted, rank=1, scale=1.0, targets=targets)
    mx.random.seed(0)
    nudged = tree_map(lambda a: 0.1 * mx.random.normal(a.shape), adapted.trainable_parameters())
    adapted.update(nudged)

    engine = Engine(model, adapters={"a": adapter_of(adapted, Path("a"), 0.0)}, max_memory=10**7)
    prompt, reply = TOKENS[:20], TOKENS[:14] + TOKENS[15:20]
    requests = [recorded(prompt, 19, mask=Dictation(reply), adapter=a) for a in ("a", None)]
    finish(engine, *requests)
    for request, own in zip(requests, (adapted, model), strict=True):
        expected = families.logits(own, prompt + reply[:-1])[len(prompt) - 1 :]
        families.assert_close(np.array(request.logits), expected)
    assert engine.counters.guessed_tokens > engine.counters.accepted_tokens > 0
