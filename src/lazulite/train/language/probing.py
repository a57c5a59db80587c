"""A sample of a run's examples, on which a quantization of its result can be checked."""

import numpy as np

from lazulite.convert.probe import Example
from lazulite.train.language.data import TARGET, TOKEN, Examples, Words

_EXAMPLES = 16
_TARGETS_OF_EACH = 64
_PADDED_TOKENS = 1536
_CALIBRATION_TOKENS = 6144


def probe_examples(examples: Examples) -> list[Example]:
    """The beginnings of some answers. Long prompts make way, but one example always stays."""
    count = min(len(examples), _EXAMPLES)
    spread = (examples.example(i * len(examples) // count, None) for i in range(count))
    chosen = sorted(map(_beginning, spread), key=lambda example: len(example.tokens))
    while len(chosen) > 1 and len(chosen) * len(chosen[-1].tokens) > _PADDED_TOKENS:
        chosen.pop()
    return chosen


def calibration_tokens(examples: Examples) -> list[int]:
    """Examples from all over the data, one after another."""
    tokens: list[int] = []
    count = min(len(examples), _CALIBRATION_TOKENS)
    for index in np.random.default_rng(0).choice(len(examples), count, replace=False).tolist():
        # An answer comes last, so a long example keeps its end.
        tokens += (examples.example(index, None)[-_CALIBRATION_TOKENS // 8 :] & TOKEN).tolist()
        if len(tokens) >= _CALIBRATION_TOKENS:
            break
    return tokens[:_CALIBRATION_TOKENS]


def _beginning(words: Words) -> Example:
    places = np.flatnonzero(words[1:] & TARGET)[:_TARGETS_OF_EACH].tolist()
    return Example((words[: places[-1] + 1] & TOKEN).tolist(), places)
