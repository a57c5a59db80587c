"""What rows with a reference in PyTorch are written with. PyTorch loads when one is first run."""

import importlib
from functools import partial, reduce

import lazulite.core as mx
from ops.dtypes import FLOATS, floating
from ops.rows import Row

# The dtypes that PyTorch runs most ops in.
INTS = ("int16", "int32", "int64")
COMMON = FLOATS + INTS
KEY = mx.random.key(7)


class _Deferred:
    """A function of PyTorch's by its path, so that the table can be read without PyTorch."""

    def __init__(self, *path):
        self._path = path

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Deferred(*self._path, name)

    def __call__(self, *args, **kwargs):
        return reduce(getattr, self._path, importlib.import_module("torch"))(*args, **kwargs)


torch = _Deferred()
F = torch.nn.functional


def entry(checks, call, reference, cases, dtypes=FLOATS, *, exact=False, **options):
    """An op with no reference in NumPy. It errs relative to each element, unless `scale` is set."""
    row = Row(checks, None, (), out=floating, call=call)
    return row.in_pytorch(checks, reference, cases, dtypes, exact, **options)


# The correctly rounded result.
exact = partial(entry, exact=True)
# Terms of both signs are added, so the error goes by the sum of their magnitudes.
summing = partial(entry, scale="terms")
# Results share their intermediate values, or cancel, so the error goes by the largest of them.
normwise = partial(entry, scale="largest")


def channels_first(function):
    """A function of PyTorch's, for a first argument and a result whose channels are last."""
    return lambda x, *args, **kwargs: function(x.movedim(-1, 1), *args, **kwargs).movedim(1, -1)
