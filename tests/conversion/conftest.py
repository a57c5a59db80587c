import pytest
from conversion import samples
from generation.conftest import run  # noqa: F401


@pytest.fixture
def folder(tmp_path):
    """A tiny random model that the test may change."""
    return samples.write_model(tmp_path / "model")


@pytest.fixture(scope="session")
def expected():
    """Its logits, from NumPy."""
    return samples.tiny.numpy_logits(samples.CONFIG, samples.weights(), samples.TOKENS)
