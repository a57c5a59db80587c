"""Function transforms: each records a graph, and walks it with one rule for each primitive."""

from lazulite.core._transforms import rules as rules
from lazulite.core._transforms.autodiff import grad, jvp, stop_gradient, value_and_grad, vjp
from lazulite.core._transforms.compiling import compile, disable_compile, enable_compile
from lazulite.core._transforms.custom import checkpoint, custom_function, depends
from lazulite.core._transforms.vectorizing import vmap

__all__ = [
    "checkpoint",
    "compile",
    "custom_function",
    "depends",
    "disable_compile",
    "enable_compile",
    "grad",
    "jvp",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
]
