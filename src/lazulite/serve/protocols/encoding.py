"""/v1/embeddings, and /v1/rerank as Cohere and Jina have it."""

import base64
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BeforeValidator, Field

import lazulite.core as mx
from lazulite.embedding import Embedder, Encoded, Reranker, TooLong
from lazulite.serve import limits
from lazulite.serve.catalog import Catalog
from lazulite.serve.errors import ApiError
from lazulite.serve.protocols.fields import Body, Count, Fields, Json, Many, Texts
from lazulite.serve.wire import new_id

_Text = Annotated[str, Field(max_length=limits.TEXT_CHARACTERS)]


class Job(NamedTuple):
    """Texts to `run`, some at a time, and the `answer` for all their results."""

    texts: Sequence[Encoded]
    run: Callable[[Sequence[Encoded]], mx.array]
    answer: Callable[[NDArray[np.float32]], Json]


class EncodingBody(Body):
    harmless = ("user",)

    truncate: bool = False

    @abstractmethod
    def job(self, catalog: Catalog) -> Job: ...


class EmbeddingBody(EncodingBody):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    prompt_name: str | None = None

    def job(self, catalog: Catalog) -> Job:
        name, model = catalog.find(self.model, Embedder)
        if not all(0 < len(text) <= limits.TEXT_CHARACTERS for text in self.input):
            raise ValueError(f"An input must have 1 to {limits.TEXT_CHARACTERS:,} characters.")
        encode = partial(model.encode, prompt_name=self.prompt_name, truncate=self.truncate)
        texts = _encoded(partial(encode, self.input))

        def answer(vectors: NDArray[np.float32]) -> Json:
            data = [
                {"object": "embedding", "index": index, "embedding": self._written(vector)}
                for index, vector in enumerate(vectors)
            ]
            return {"object": "list", "model": name, "data": data, "usage": _usage(texts)}

        return Job(texts, partial(model.run, dimensions=self.dimensions), answer)

    def _written(self, vector: NDArray[np.float32]) -> object:
        if self.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()


class _Document(Fields):
    text: _Text


class RerankBody(EncodingBody):
    query: _Text
    documents: Many[
        Annotated[_Document, BeforeValidator(lambda d: {"text": d} if isinstance(d, str) else d)]
    ] = Field(
        min_length=1, max_length=limits.TEXTS, validation_alias=AliasChoices("documents", "texts")
    )
    top_n: Count | None = None
    return_documents: bool = True

    def job(self, catalog: Catalog) -> Job:
        name, model = catalog.find(self.model, Reranker)
        documents = [document.text for document in self.documents]
        texts = _encoded(partial(model.encode, self.query, documents, truncate=self.truncate))

        def answer(scores: NDArray[np.float32]) -> Json:
            if scores.ndim > 1:
                raise ValueError(f"{name} gives {scores.shape[1]} scores for a text, and not one.")
            results = [
                {"index": index, "relevance_score": float(scores[index])}
                | ({"document": {"text": documents[index]}} if self.return_documents else {})
                for index in np.argsort(-scores, kind="stable")[: self.top_n].tolist()
            ]
            return {
                "id": new_id("rerank-"),
                "model": name,
                "results": results,
                "usage": _usage(texts),
            }

        return Job(texts, model.run, answer)


def _encoded(encode: Callable[[], list[Encoded]]) -> list[Encoded]:
    try:
        return encode()
    except TooLong as error:
        message = (
            f"Text {error.index} has {error.length} tokens, but the model reads at most "
            f"{error.limit}. Shorten it, or set truncate to true."
        )
        raise ApiError(400, message, code="context_length_exceeded") from None


def _usage(texts: Sequence[Encoded]) -> Json:
    count = sum(len(text.tokens) for text in texts)
    return {"prompt_tokens": count, "total_tokens": count}
