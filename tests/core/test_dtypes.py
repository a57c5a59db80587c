import copy
import itertools
import pickle

import numpy as np
import pytest

import lazulite.core as mx
from lazulite.core._dtypes import DTYPES

NAMES = [name.replace("bool", "bool_") for name in DTYPES]


def short_name(dtype):
    return str(dtype).rpartition(".")[2]


def test_promotion_matches_mlx(reference):
    mlx = reference("mlx.core")

    def outcomes(core, first, second):
        a, b = getattr(core, first), getattr(core, second)
        x, y = core.ones(1, a), core.ones(1, b)
        results = [x + y, x / y, core.concatenate([x, y]), *(x * s for s in (True, 2, 0.5, 1j))]
        dtypes = [core.result_type(x, b), *(result.dtype for result in results)]
        return [*map(short_name, dtypes), core.can_cast(a, b)]

    for pair in itertools.product(NAMES, repeat=2):
        assert outcomes(mx, *pair) == outcomes(mlx, *pair), pair


def test_categories_match_mlx(reference):
    mlx = reference("mlx.core")
    names = NAMES + [category.name for category in mlx.DtypeCategory]
    for first, second in itertools.product(names, repeat=2):
        ours, theirs = (m.issubdtype(getattr(m, first), getattr(m, second)) for m in (mx, mlx))
        assert ours == theirs, (first, second)


def test_isdtype_matches_numpy():
    kinds = ["bool", "signed integer", "unsigned integer", "integral", "real floating", "numeric"]
    for name in set(NAMES) - {"bfloat16"}:
        for kind in [*kinds, ("complex floating", "bool")]:
            assert mx.isdtype(getattr(mx, name), kind) == np.isdtype(np.dtype(name), kind)
    assert mx.isdtype(mx.int8, (mx.int8, "bool"))
    assert not mx.isdtype(mx.int8, mx.int16)


def test_limits_match_numpy():
    for name in ["float16", "float32", "float64", "complex64"]:
        for field in ["bits", "min", "max", "eps", "smallest_normal"]:
            assert getattr(mx.finfo(DTYPES[name]), field) == getattr(np.finfo(name), field)
    for name in [name for name in DTYPES if "int" in name]:
        ours, theirs = mx.iinfo(mx.zeros(1, DTYPES[name])), np.iinfo(name)
        assert (ours.bits, ours.min, ours.max) == (theirs.bits, theirs.min, theirs.max)


def test_bfloat16_limits_are_its_extreme_bit_patterns():
    limits = mx.finfo(mx.bfloat16)
    patterns = mx.array([0x7F7F, 0x0080, 0x3F81], mx.uint16).view(mx.bfloat16)
    assert patterns.tolist() == [limits.max, limits.smallest_normal, 1 + limits.eps]


def test_wrong_arguments_are_refused():
    for call in [
        lambda: mx.finfo(mx.int8),
        lambda: mx.iinfo(mx.bool_),
        lambda: mx.result_type(),
        lambda: mx.result_type(1.0),
        lambda: mx.isdtype(mx.int8, "whole"),
        lambda: mx.issubdtype(float, mx.floating),
    ]:
        with pytest.raises(ValueError, match="Expected"):
            call()


def test_a_copied_dtype_is_the_same_object():
    for dtype in DTYPES.values():
        assert pickle.loads(pickle.dumps(dtype)) is dtype
        assert copy.deepcopy(dtype) is dtype
