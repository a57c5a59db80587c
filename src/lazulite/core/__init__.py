"""Lazy arrays with the API of MLX: `import lazulite.core as mx`."""

# ruff: noqa: F403

from lazulite import __version__ as __version__
from lazulite._native import ArgumentError as ArgumentError
from lazulite._native import OutOfRangeError as OutOfRangeError
from lazulite._native import UnsupportedError as UnsupportedError
from lazulite._native import array as array
from lazulite.core import config as config
from lazulite.core import cuda as cuda
from lazulite.core import distributed as distributed
from lazulite.core import fast as fast
from lazulite.core import fft as fft
from lazulite.core import linalg as linalg
from lazulite.core import metal as metal
from lazulite.core import random as random
from lazulite.core._array_api import *
from lazulite.core._dtypes import *
from lazulite.core._methods import *
from lazulite.core._printing import *
from lazulite.core.io import *
from lazulite.core.ops.convolution import *
from lazulite.core.ops.creation import *
from lazulite.core.ops.einsum import *
from lazulite.core.ops.elementwise import *
from lazulite.core.ops.gather import *
from lazulite.core.ops.hadamard import *
from lazulite.core.ops.indexing import *
from lazulite.core.ops.joining import *
from lazulite.core.ops.math import *
from lazulite.core.ops.matrices import *
from lazulite.core.ops.minifloats import *
from lazulite.core.ops.products import *
from lazulite.core.ops.quantization import *
from lazulite.core.ops.reductions import *
from lazulite.core.ops.scans import *
from lazulite.core.ops.searching import *
from lazulite.core.ops.shapes import *
from lazulite.core.ops.sorting import *
from lazulite.core.ops.sparse_products import *
from lazulite.core.runtime.devices import *
from lazulite.core.runtime.graphviz import *
from lazulite.core.runtime.memory import *
from lazulite.core.runtime.profile import *
from lazulite.core.transforms import *

matrix_norm = linalg.norm

# Importing a subpackage binds its name here, but these are not part of MLX's namespace.
for _name in ("io", "kit", "ops", "runtime", "transforms"):
    del globals()[_name]
