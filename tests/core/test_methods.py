"""The array's Python protocols, and the module's names."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import lazulite.core as mx
from lazulite.core._dtypes import DTYPES


def test_every_member_of_the_mlx_array_is_there(reference):
    members = {name for name in dir(reference("mlx.core").array) if not name.startswith("_")}
    assert members <= set(dir(mx.array))


def test_methods_are_the_ops():
    a = mx.array([[0.5, 2.25], [1.75, 3.0]])
    plain = "abs all any argmax argmin conj cos cummax cummin cumprod cumsum diag diagonal exp "
    plain += "flatten log log10 log1p log2 logcumsumexp logsumexp max mean min prod reciprocal "
    plain += "round rsqrt sin sqrt square squeeze std sum var"
    calls = dict.fromkeys(plain.split(), ()) | {"moveaxis": (0, 1), "view": (mx.int16,)}
    for name, args in calls.items():
        result = getattr(a, name)(*args, stream=mx.cpu)
        assert result.tolist() == getattr(mx, name)(a, *args).tolist(), name
    assert [part.tolist() for part in a.split(2, axis=1)] == [[[0.5], [1.75]], [[2.25], [3]]]
    assert mx.zeros((2, 3, 4)).mT.shape == (2, 4, 3)
    assert (mx.array(1 + 2j).real.item(), mx.array(1 + 2j).imag.item()) == (1, 2)


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_pickles_keep_dtype_shape_and_values(protocol):
    for dtype in DTYPES.values():
        base = mx.arange(12).reshape(3, 4).astype(dtype)
        for a in (base, base.T, base[::-1, ::2], base[1, 2], base[:0], base[:, 1], base[1, 2:3]):
            restored = pickle.loads(pickle.dumps(a, protocol))
            assert (restored.dtype, restored.shape) == (dtype, a.shape)
            assert restored.tolist() == a.tolist()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies_do_not_see_updates(duplicate):
    a = mx.array([1, 2])
    b = duplicate(a)
    a[0] = 7
    b += 1
    assert (a.tolist(), b.tolist()) == ([7, 2], [2, 3])


def test_a_deep_copy_does_not_see_writes_through_numpy():
    a = mx.array([1, 2])
    b = copy.deepcopy(a)
    np.asarray(a)[0] = 7
    assert (a.tolist(), b.tolist()) == ([7, 2], [1, 2])


def test_iteration_yields_the_rows_as_they_were():
    a = mx.arange(4).reshape(2, 2)
    rows = iter(a)
    a[1] = 0
    assert [row.tolist() for row in rows] == [[0, 1], [2, 3]]
    assert list(mx.zeros((0, 2))) == []
    with pytest.raises(TypeError, match="0-d"):
        iter(mx.array(1))


def test_conversions_to_python():
    a = mx.array([[1, 2], [3, 4]], mx.uint8)
    assert bytes(a.T) == b"\1\3\2\4"
    assert bytes(a[0, 1]) == b"\2"
    assert complex(mx.array(1 + 2j)) == 1 + 2j
    assert 3 in a
    assert 5 not in a


def test_conversion_to_numpy():
    a = mx.array([1.0, 2.0])
    assert a.__array__(np.int8).dtype == np.int8
    assert np.shares_memory(a.__array__(), a.__array__(copy=False))
    assert not np.shares_memory(a.__array__(), a.__array__(copy=True))
    with pytest.raises(TypeError, match="bfloat16"):
        a.astype(mx.bfloat16).__array__()


def test_array_api_namespace():
    assert mx.zeros(1).__array_namespace__() is mx
    with pytest.raises(ValueError, match="version"):
        mx.zeros(1).__array_namespace__(api_version="2021.12")
    info = mx.__array_namespace_info__()
    assert info.dtypes(kind="real floating") == {"float32": mx.float32, "float64": mx.float64}
    assert info.default_device() in info.devices()


def test_config_looks_in_scope_then_process_then_environment(monkeypatch):
    name = "LAZULITE_TEST_SETTING"
    assert mx.config.get(name, 1) == 1
    monkeypatch.setenv(name, "2")
    assert mx.config.get(name, 1) == 2
    monkeypatch.setattr(mx.config, "_global", {})
    mx.config.update(name, 3)
    with mx.config.scoped_update(**{name: 4}):
        assert mx.config.get(name, 1) == 4
    assert mx.config.get(name, 1) == 3


def test_importing_the_core_leaves_numpy_out():
    program = (
        "import sys, lazulite.core as mx; repr(mx.ones(3)[[0]]); print('numpy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
