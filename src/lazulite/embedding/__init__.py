"""Embeddings of texts, and scores of how well a text answers a query."""

from lazulite.embedding.inputs import Encoded, TooLong, read_texts
from lazulite.embedding.loading import embed, encoder_task, load_encoder, rerank
from lazulite.embedding.running import Embedder, Reranker

__all__ = [
    "Embedder",
    "Encoded",
    "Reranker",
    "TooLong",
    "embed",
    "encoder_task",
    "load_encoder",
    "read_texts",
    "rerank",
]
