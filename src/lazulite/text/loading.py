"""A checkpoint's tokenizer, with the stop tokens and the sampling that its model suggests."""

from dataclasses import replace

from lazulite.engine.sampling import Sampling
from lazulite.formats import Checkpoint, Settings, TokenizerData
from lazulite.text.library_errors import blaming
from lazulite.text.tokenizer import Tokenizer
from lazulite.text.vocabulary import open_vocabulary


def open_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """The tokenizer that `lazulite.load` gives for this checkpoint."""
    data = tokenizer_data(checkpoint)
    loaded = Tokenizer(_ending_as_texts_do(data) if checkpoint.pipeline else data)
    loaded.eos_token_ids |= _end_tokens(checkpoint)
    loaded.default_sampling = Sampling.from_settings(checkpoint.generation_config)
    return loaded


def tokenizer_data(checkpoint: Checkpoint) -> TokenizerData:
    """The checkpoint's tokenizer, or an error if it has none."""
    if checkpoint.tokenizer is None:
        lacking = "no tokenizer.json or tokenizer.model"
        if checkpoint.path.suffix.lower() == ".gguf":
            lacking = "no tokenizer that can be read"
        raise FileNotFoundError(f"{checkpoint.path} has {lacking}. Name one with --tokenizer.")
    return checkpoint.tokenizer


def _ending_as_texts_do(data: TokenizerData) -> TokenizerData:
    """An embedding model may keep a chat model's EOS, and end its texts with another token."""
    with blaming(data.path):
        vocabulary = open_vocabulary(data)
    if not vocabulary.trailing:
        return data
    values = {**data.config.values, "eos_token": vocabulary.name(vocabulary.trailing[-1])}
    return replace(data, config=Settings(data.config.origin, values))


def _end_tokens(checkpoint: Checkpoint) -> set[int]:
    config = checkpoint.generation_config
    if "eos_token_id" not in config:
        config = checkpoint.config
    listed = config.get("eos_token_id", [])
    tokens = listed if isinstance(listed, list) else [listed]
    if any(type(token) not in (int, float) or token % 1 != 0 for token in tokens):
        raise config.error("eos_token_id", "it must be a token id or a list of them")
    return set(map(int, tokens))
