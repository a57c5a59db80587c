"""A model and its tokenizer in one call."""

import lazulite.core as mx
from lazulite.formats import Checkpoint, read_checkpoint, read_tokenizer
from lazulite.formats.sources import Source
from lazulite.models import Llama, build_model
from lazulite.text.sampling import Sampling
from lazulite.text.tokenizer import Tokenizer


def load(
    model: Source, *, tokenizer: Source | None = None, dtype: mx.Dtype | str | None = None
) -> tuple[Llama, Tokenizer]:
    """Load a model and its tokenizer from a Hugging Face name, a folder or a file.

    Args:
        model: Where the model is. A name is downloaded once, and then needs no network.
        tokenizer: Where to take the tokenizer from, if not from the model.
        dtype: float32, float16 or bfloat16. By default the weights are used as they are stored,
            straight from their files.
    """
    checkpoint = read_checkpoint(model)
    network = build_model(checkpoint, dtype)
    data = checkpoint.tokenizer if tokenizer is None else read_tokenizer(tokenizer)
    if data is None:
        raise FileNotFoundError(
            f"{checkpoint.path} has no tokenizer.json or tokenizer.model. "
            "Add one, or name another tokenizer."
        )
    loaded = Tokenizer(data)
    loaded.eos_token_ids |= _end_tokens(checkpoint)
    loaded.default_sampling = Sampling.from_settings(checkpoint.generation_config)
    return network, loaded


def _end_tokens(checkpoint: Checkpoint) -> set[int]:
    config = checkpoint.generation_config
    if "eos_token_id" not in config:
        config = checkpoint.config
    listed = config.get("eos_token_id", [])
    tokens = listed if isinstance(listed, list) else [listed]
    if any(type(token) not in (int, float) or token % 1 != 0 for token in tokens):
        raise config.error("eos_token_id", "it must be a token id or a list of them")
    return set(map(int, tokens))
