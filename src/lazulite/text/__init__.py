"""Text in and out of language models: tokenizers, chat templates, and the calls that generate."""

from lazulite.text.batching import batch_generate, stream_batch
from lazulite.text.chat import Chat
from lazulite.text.generation import Piece, PromptCache, generate, stream_generate
from lazulite.text.messages import read_messages
from lazulite.text.prompts import read_prompts
from lazulite.text.reply import check_draft
from lazulite.text.tokenizer import Tokenizer

__all__ = [
    "Chat",
    "Piece",
    "PromptCache",
    "Tokenizer",
    "batch_generate",
    "check_draft",
    "generate",
    "read_messages",
    "read_prompts",
    "stream_batch",
    "stream_generate",
]
