import importlib
import os
import signal

import pytest

# They give the process a GPU, so they run only when they are named, as tests/metal/run does.
collect_ignore = ["metal"]


def pytest_addoption(parser):
    parser.addoption(
        "--real-models", action="store_true", help="also run the tests that download a model"
    )


def pytest_configure():
    # A background job ignores Ctrl-C, and so would the processes that tests interrupt.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "reference" in item.fixturenames:
            item.add_marker("reference")
    if not config.getoption("--real-models"):
        unwanted = [item for item in items if item.get_closest_marker("real_model")]
        items[:] = [item for item in items if not item.get_closest_marker("real_model")]
        config.hook.pytest_deselected(items=unwanted)


@pytest.fixture(scope="session")
def reference():
    """Import a package of the `reference` extra. Without it the test skips, or fails in CI."""

    def load(name):
        if os.environ.get("LAZULITE_REQUIRE_REFERENCES"):
            return importlib.import_module(name)
        return pytest.importorskip(name)

    return load


@pytest.fixture(autouse=True)
def seeded():
    """Whatever ran before it, a test draws the same random weights, on the CPU."""
    import lazulite.core as mx

    mx.random.seed(0)
    mx.set_default_device(mx.cpu)  # A Mac that has passed `doctor` would start on its GPU.


@pytest.fixture
def instruction_set(request):
    """Run the test once on each instruction set that this machine has."""
    from lazulite import _native

    former = _native.instruction_set()
    _native.set_instruction_set(request.param)
    yield request.param
    _native.set_instruction_set(former)


@pytest.fixture
def choose_bits():
    """`mx.set_quantized_activation_bits`, for the length of the test."""
    import lazulite.core as mx

    yield mx.set_quantized_activation_bits
    mx.set_quantized_activation_bits(None)


def pytest_generate_tests(metafunc):
    if "instruction_set" in metafunc.fixturenames:
        from lazulite import _native

        metafunc.parametrize("instruction_set", _native.instruction_sets(), indirect=True)
