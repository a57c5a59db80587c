"""A checkpoint's tokenizer, with the stop tokens and the sampling that its model suggests."""

from lazulite.engine.sampling import Sampling
from lazulite.formats import Checkpoint
from lazulite.text.tokenizer import Tokenizer


def open_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """The tokenizer that `lazulite.load` gives for this checkpoint."""
    if checkpoint.tokenizer is None:
        lacking = "no tokenizer.json or tokenizer.model"
        if checkpoint.path.suffix.lower() == ".gguf":
            lacking = "no tokenizer that can be read"
        raise FileNotFoundError(f"{checkpoint.path} has {lacking}. Name one with --tokenizer.")
    loaded = Tokenizer(checkpoint.tokenizer)
    loaded.eos_token_ids |= _end_tokens(checkpoint)
    loaded.default_sampling = Sampling.from_settings(checkpoint.generation_config)
    return loaded


def _end_tokens(checkpoint: Checkpoint) -> set[int]:
    config = checkpoint.generation_config
    if "eos_token_id" not in config:
        config = checkpoint.config
    listed = config.get("eos_token_id", [])
    tokens = listed if isinstance(listed, list) else [listed]
    if any(type(token) not in (int, float) or token % 1 != 0 for token in tokens):
        raise config.error("eos_token_id", "it must be a token id or a list of them")
    return set(map(int, tokens))
