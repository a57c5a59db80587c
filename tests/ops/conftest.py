import numpy as np
import pytest

from ops.table import ROWS


def pytest_generate_tests(metafunc):
    if "row" in metafunc.fixturenames:
        metafunc.parametrize("row", ROWS, ids=lambda row: row.name)


@pytest.fixture(autouse=True)
def quiet_numpy():
    """The references overflow and divide by zero on purpose."""
    with np.errstate(all="ignore"):
        yield
