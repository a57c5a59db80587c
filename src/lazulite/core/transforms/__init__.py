"""Function transforms: each records a graph, and walks it with one rule for each primitive."""

from lazulite.core.transforms.autodiff import grad, jvp, stop_gradient, value_and_grad, vjp
from lazulite.core.transforms.compiling import compile, disable_compile, enable_compile
from lazulite.core.transforms.custom import checkpoint, custom_function, depends
from lazulite.core.transforms.vectorizing import vmap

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
