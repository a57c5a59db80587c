"""Published models, downloaded by name, against sentence-transformers."""

import numpy as np
import pytest
from embedding.encoders import cosines, llama_cpp_embeddings

import lazulite
from lazulite.convert import convert

pytestmark = pytest.mark.real_model

TEXTS = [
    "A cat sleeps on the sofa.",
    "A kitten is napping on the couch.",
    "Interest rates rose again in March.",
    "  Señor Müller's café:  日本語 🦊 ",
    "",
]


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_embeddings(name, reference, tmp_path):
    ours = np.array(lazulite.embed(name, TEXTS))
    assert ours[0] @ ours[1] > ours[0] @ ours[2]
    theirs = reference("sentence_transformers").SentenceTransformer(name, device="cpu")
    np.testing.assert_allclose(ours, theirs.encode(TEXTS), atol=1e-5)
    file = convert(name, tmp_path / "a.gguf").path
    assert cosines(llama_cpp_embeddings(reference, file, TEXTS), ours).min() > 0.9999


def test_scores(reference):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What happened to interest rates?"
    ours = np.array(lazulite.rerank(name, query, TEXTS))
    assert ours.argmax() == 2
    theirs = reference("sentence_transformers").CrossEncoder(name, device="cpu")
    np.testing.assert_allclose(ours, theirs.predict([(query, text) for text in TEXTS]), atol=1e-4)
