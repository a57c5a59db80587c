"""How a model writes tool calls and reasoning: its prompts, its grammars and its replies."""

from lazulite.text.dialects.dialect import Dialect
from lazulite.text.dialects.formats import Expected, Stage
from lazulite.text.dialects.grammar import reply_grammar
from lazulite.text.dialects.prompt import ChatPrompt, write_prompt
from lazulite.text.dialects.reader import Delta, Reader

__all__ = [
    "ChatPrompt",
    "Delta",
    "Dialect",
    "Expected",
    "Reader",
    "Stage",
    "reply_grammar",
    "write_prompt",
]
