"""Models over HTTP, in OpenAI's protocols and Anthropic's."""

from lazulite.serve.server import Server, serve

__all__ = ["Server", "serve"]
