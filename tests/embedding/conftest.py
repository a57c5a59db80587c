from generation.conftest import run  # noqa: F401
