"""Text in and out of language models: tokenizers, chat templates, sampling and generation."""

from lazulite.text.chat import Chat
from lazulite.text.generation import Piece, PromptCache, generate, stream_generate
from lazulite.text.messages import read_messages
from lazulite.text.sampling import Sampling
from lazulite.text.tokenizer import Tokenizer

__all__ = [
    "Chat",
    "Piece",
    "PromptCache",
    "Sampling",
    "Tokenizer",
    "generate",
    "read_messages",
    "stream_generate",
]
