"""Programs written for MLX find the same names, in the same modules, with the same parameters."""

import importlib
import inspect
import re

import pytest

# Sharded layers and quantized activations are not part of the library.
ABSENT = re.compile(r"shard|qqlinear", re.IGNORECASE)
MODULES = ["nn", "nn.layers", "nn.init", "nn.losses", "nn.utils", "optimizers", "utils"]


def parameters(function, is_method=False):
    def default(value):
        if type(value).__name__ == "Dtype":
            return repr(value).rpartition(".")[2]
        return "a function" if callable(value) and value is not inspect.Parameter.empty else value

    listed = list(inspect.signature(function).parameters.values())[is_method:]
    return [(p.name, p.kind, default(p.default)) for p in listed]


def public_members(module):
    for name, value in vars(module).items():
        home = getattr(value, "__module__", None) or ""
        if home.startswith("mlx.") and not name.startswith("_") and not ABSENT.search(name):
            yield name, value, home.replace("mlx", "lazulite", 1)


@pytest.mark.parametrize("path", MODULES)
def test_names_and_signatures(reference, path):
    members = list(public_members(reference(f"mlx.{path}")))
    assert members
    for name, theirs, home in members:
        ours = getattr(importlib.import_module(home), name)
        if home.startswith(f"lazulite.{path}"):
            assert getattr(importlib.import_module(f"lazulite.{path}"), name) is ours
        assert parameters(ours) == parameters(theirs), name
        assert ours.__doc__, name
        if not isinstance(theirs, type):
            continue
        for attribute in dir(theirs):
            hidden = attribute.startswith("_") and attribute != "__call__"
            if hidden or ABSENT.search(attribute):
                continue
            member = inspect.getattr_static(theirs, attribute)
            if isinstance(member, property):
                assert bool(getattr(ours, attribute).fset) == bool(member.fset), (name, attribute)
            elif inspect.isfunction(getattr(theirs, attribute)):
                is_method = not isinstance(member, staticmethod)
                expected = parameters(getattr(theirs, attribute), is_method)
                if [p[0] for p in expected] != ["args", "kwargs"]:
                    found = parameters(getattr(ours, attribute), is_method)
                    assert found == expected, (name, attribute)


def test_initializers_take_the_same_arguments(reference):
    from lazulite.nn import init

    theirs = reference("mlx.nn.init")
    for name in init.__all__:
        args = (0.5,) if name in ("constant", "sparse") else ()
        assert parameters(getattr(init, name)(*args)) == parameters(getattr(theirs, name)(*args))
