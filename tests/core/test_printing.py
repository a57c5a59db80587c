import numpy as np
import pytest

import lazulite.core as mx
from lazulite.core._dtypes import DTYPES


def test_long_axes_are_abridged():
    assert repr(mx.arange(14).reshape(2, 7)) == (
        "array([[0, 1, 2, ..., 4, 5, 6],\n       [7, 8, 9, ..., 11, 12, 13]], dtype=int32)"
    )
    assert str(mx.broadcast_to(0.5, (2**33,))) == (
        "array([0.5, 0.5, 0.5, ..., 0.5, 0.5, 0.5], dtype=float32)"
    )


def test_special_values():
    values = mx.array([-mx.nan, -mx.inf, -0.0, 1234567.0, 1e-7])
    assert repr(values) == "array([nan, -inf, -0, 1.23457e+06, 1e-07], dtype=float32)"
    assert repr(mx.array([1 - 0.5j, 2j])) == "array([1-0.5j, 0+2j], dtype=complex64)"


@pytest.mark.parametrize("precision", [-1, 0, 3])
def test_text_matches_mlx(reference, precision):
    mlx = reference("mlx.core")
    rng = np.random.default_rng(0)
    for shape in [(), (0,), (3, 0), (0, 3), (6,), (7,), (8, 2), (2, 7, 8), (7, 1, 1, 2)]:
        for name, dtype in DTYPES.items():
            values = np.array(rng.random(shape) * 100, np.float32)
            if dtype.kind in "fc":
                values = np.array((values - 50) * 10.0 ** rng.integers(-7, 3, shape), np.float32)
            if dtype.kind == "c":
                values = np.array(values * (1 - 2j), np.complex64)
            theirs = mlx.array(values).astype(getattr(mlx, name.replace("bool", "bool_")))
            with mx.printoptions(precision=precision), mlx.printoptions(precision=precision):
                assert repr(mx.array(values).astype(dtype)) == repr(theirs)


def test_print_options_are_restored():
    third = mx.array(1 / 3)
    with pytest.raises(KeyError), mx.printoptions(precision=2):
        assert mx.get_printoptions().precision == 2
        assert repr(third) == "array(0.33, dtype=float32)"
        mx.set_printoptions(precision=1)
        assert repr(third) == "array(0.3, dtype=float32)"
        raise KeyError
    assert repr(third) == "array(0.333333, dtype=float32)"


def test_format_treats_a_scalar_as_its_number():
    assert f"{mx.array(2.5):.2f} {mx.array(3)} {mx.array(3):>3}" == "2.50 3   3"
    assert f"{mx.array([1])}" == "array([1], dtype=int32)"
    with pytest.raises(TypeError, match="0-d"):
        format(mx.ones(2), ".2f")
