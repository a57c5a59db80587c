import gc
import weakref

import numpy as np
import pytest

import lazulite.core as mx

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "float32", "float64", "complex64"]
EXPORTS = [np.asarray, lambda a: np.from_dlpack(a, copy=False)]
VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[::-1, 1::2],
    lambda a: a[1, ..., None],
    lambda a: a[1, 2, 3, ...],
    lambda a: a[:, :0],
    lambda a: a.reshape((1,) * 9 + (2, 12)),
]


def our_dtype(name):
    return mx.bool_ if name == "bool" else getattr(mx, name)


@pytest.mark.parametrize("export", EXPORTS)
def test_numpy_sees_every_dtype_and_view(export):
    for name in DTYPES:
        ours, theirs = mx.arange(24).astype(our_dtype(name)), np.arange(24).astype(name)
        for view in VIEWS:
            got, expected = export(view(ours.reshape(2, 3, 4))), view(theirs.reshape(2, 3, 4))
            np.testing.assert_array_equal(got, expected, strict=True)
            assert np.shares_memory(got, export(ours)) or not got.size


@pytest.mark.parametrize("export", EXPORTS)
def test_exports_show_real_strides(export):
    a = mx.arange(24).reshape(2, 3, 4)
    assert export(a.T).strides == (4, 16, 48)
    assert export(a[::-1, :, ::2]).strides == (-48, 16, 8)
    vast = export(mx.broadcast_to(mx.arange(2), (2**32, 2)))
    assert (vast.strides, vast[2**32 - 1].tolist()) == ((0, 4), [0, 1])


@pytest.mark.parametrize("export", EXPORTS)
def test_a_write_through_an_export_reaches_the_array(export):
    for a in (mx.zeros(3), mx.array([0.0, 0, 0]), mx.arange(3.0) * 0):
        export(a)[1] = 5
        assert (a + 1).tolist() == [1, 6, 1]
    scalar = mx.array(1.0)
    export(scalar)[...] = 5
    assert (scalar.item(), (scalar + 1).item(), mx.array(1.0).item()) == (5, 6, 1)


@pytest.mark.parametrize("export", [*EXPORTS, memoryview])
def test_an_export_pins_its_memory(export):
    a = mx.arange(50_000)
    view = export(a)
    a += 1
    mx.eval(a)
    other = export(a)
    a[0] = -1
    mx.eval(a)
    del a
    mx.eval([mx.arange(50_000) * 7 for _ in range(4)])
    assert (view[0], view[49_999], other[0]) == (0, 49_999, 1)


def test_memory_is_freed_with_its_last_export():
    gc.collect()
    before = mx.get_active_memory()
    for export in (*EXPORTS, memoryview, lambda a: a.__dlpack__()):
        view = export(mx.arange(50_000))
        assert mx.get_active_memory() >= before + 200_000
        del view
        assert mx.get_active_memory() == before


def test_copies_are_independent():
    theirs = np.zeros(3, np.float32)
    copies = [mx.array(theirs), mx.asarray(theirs, copy=True), mx.from_dlpack(theirs, copy=True)]
    theirs += 1
    np.array(copies[0])[0] = 2
    np.from_dlpack(copies[1], copy=True)[0] = 2
    assert [a.tolist() for a in copies] == [[0, 0, 0]] * 3


def test_imports_share_every_dtype_and_view():
    for name in DTYPES:
        for view in VIEWS:
            theirs = view(np.arange(24).astype(name).reshape(2, 3, 4))
            ours = mx.from_dlpack(theirs, copy=False)
            assert (ours.dtype, ours.shape) == (our_dtype(name), theirs.shape)
            assert ours.tolist() == theirs.tolist()
            assert np.shares_memory(np.asarray(ours), theirs) or not theirs.size


def test_imported_memory_is_kept_alive_and_never_donated():
    theirs = np.zeros(50_000, np.float32)
    alive, ours = weakref.ref(theirs), mx.from_dlpack(theirs)
    for update in (lambda a: a.__iadd__(1), lambda a: a.__setitem__(0, 1)):
        updated = mx.from_dlpack(theirs)
        update(updated)
        assert updated[0].item() == 1
    assert not theirs.any()
    del theirs, updated
    assert alive() is not None
    del ours
    assert alive() is None


def test_what_cannot_be_shared_is_copied_or_refused():
    frozen = np.arange(3, dtype=np.float32)
    frozen.flags.writeable = False
    unaligned = np.frombuffer(bytearray(b"\0" + frozen.tobytes()), np.float32, offset=1)
    for theirs in (frozen, unaligned, frozen.astype(np.complex128), frozen.astype(">f4")):
        assert mx.asarray(theirs).tolist() == [0, 1, 2]
        with pytest.raises(ValueError):
            mx.asarray(theirs, copy=False)


def test_a_consumer_that_needs_plain_bytes_gets_them_in_order():
    a = mx.arange(6, dtype=mx.uint8).reshape(2, 3)
    assert bytes(a.T) == bytes([0, 3, 1, 4, 2, 5])


def test_pytorch_shares_memory_both_ways(reference):
    torch = reference("torch")
    for name in [*DTYPES, "bfloat16"]:
        ours = mx.arange(6).astype(our_dtype(name)).reshape(2, 3).T
        theirs = torch.from_dlpack(ours)
        assert (theirs.dtype, theirs.stride()) == (getattr(torch, name), (1, 3))
        assert theirs.tolist() == ours.tolist()
        back = mx.from_dlpack(theirs[1:])
        theirs[1, 0] = 0
        assert back.dtype is ours.dtype
        assert back.tolist() == ours[1:].tolist() == theirs[1:].tolist()
    assert mx.array(torch.tensor([1.5, 2**20], dtype=torch.bfloat16)).tolist() == [1.5, 2**20]


def test_a_reversed_array_is_copied_for_pytorch(reference):
    # PyTorch would abort the process on a negative stride.
    assert reference("torch").from_dlpack(mx.arange(3)[::-1]).tolist() == [2, 1, 0]


def test_jax_exchanges_values_and_its_arrays_stay_unchanged(reference):
    jnp = reference("jax.numpy")
    for name in ("bool", "int32", "bfloat16", "float32", "complex64"):
        ours = mx.arange(6).astype(our_dtype(name)).reshape(2, 3)
        theirs = jnp.from_dlpack(ours)
        assert (theirs.dtype.name, theirs.tolist()) == (name, ours.tolist())
        for back in (mx.from_dlpack(theirs), mx.array(theirs)):
            assert (back.dtype, back.tolist()) == (ours.dtype, ours.tolist())
            back[0, 1] = 0
            assert back.tolist() != theirs.tolist() == ours.tolist()
