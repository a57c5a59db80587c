import errno
import io
import json
import os
import struct
import subprocess
import sys
import zipfile

import gguf
import numpy as np
import pytest
import safetensors.numpy

import lazulite.core as mx
from lazulite.core.io.gguf import GGUFFile
from lazulite.files import source
from lazulite.files.atomic import atomic_write
from lazulite.files.errors import FileFormatError

FORMATS = ["npy", "npz", "safetensors", "gguf"]
GGUF_DTYPES = ["int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool_", "uint8", "uint16", "uint32", "uint64", "complex64", *GGUF_DTYPES]
NUMPY_DTYPES = [name for name in DTYPES if name != "bfloat16"]


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch):
    """Runs a test on both ways of reading, without the cost of large files."""
    if request.param == "large":
        monkeypatch.setattr(source, "LARGE_FILE", 1)


def samples(names, core=mx):
    arrays = {}
    for name in names:
        a = core.arange(30).reshape(2, 3, 5) * (1 + 2j if name == "complex64" else 1)
        a = a.astype(getattr(core, name))
        arrays |= {name: a, f"{name}.view": a.T[::-2], f"{name}/0-d": a[0, 0, 1]}
        arrays[f"{name} é"] = a[:, :0]
    return arrays


def described(arrays):
    return {
        name: (str(a.dtype).split(".")[-1], tuple(a.shape), a.tolist())
        for name, a in arrays.items()
    }


def save(file, format, arrays, core=mx):
    if format == "npy":
        core.save(file, arrays["a"])
    elif format == "npz":
        core.savez(file, **arrays)
    else:
        getattr(core, f"save_{format}")(file, arrays)


def load(file, format=None):
    loaded = mx.load(file, format)
    return loaded if isinstance(loaded, dict) else {"a": loaded}


def saved_bytes(format, arrays):
    file = io.BytesIO()
    save(file, format, arrays)
    return file.getvalue()


@pytest.mark.parametrize("format", FORMATS)
def test_every_dtype_and_layout_survives(tmp_path, either_size, format):
    arrays = samples(GGUF_DTYPES if format == "gguf" else DTYPES)
    for group in [{"a": a} for a in arrays.values()] if format == "npy" else [arrays, {}]:
        contents = saved_bytes(format, group)
        assert described(load(io.BytesIO(contents))) == described(group)
        (tmp_path / "file").unlink(missing_ok=True)
        (tmp_path / "file").write_bytes(contents)
        loaded = load(tmp_path / "file", format)
        assert list(loaded) == list(group)
        assert described(loaded) == described(group)


@pytest.mark.parametrize("format", FORMATS)
def test_paths_gain_their_extension_and_open_files_work(tmp_path, format):
    save(str(tmp_path / "model.v2"), format, {"a": mx.arange(3)})
    (path,) = tmp_path.iterdir()
    assert path.name == f"model.v2.{format}"
    with path.open("rb") as file:
        loaded = load(file)
    with path.open("wb") as file:
        save(file, format, {"a": loaded["a"] + 1})
    assert load(path)["a"].tolist() == [1, 2, 3]


def test_a_pipe_can_carry_several_arrays():
    reading, writing = os.pipe()
    with open(writing, "wb") as file:
        mx.save(file, mx.arange(3))
        mx.savez(file, mx.ones(1), b=mx.zeros(1))
    with open(reading, "rb") as file:
        assert mx.load(file, "npy").tolist() == [0, 1, 2]
        assert {k: v.tolist() for k, v in mx.load(file, "npz").items()} == {"arr_0": [1], "b": [0]}


def test_numpy_and_we_read_each_other(tmp_path, either_size):
    ours = samples(NUMPY_DTYPES)
    theirs = {name: np.array(a) for name, a in ours.items()}
    for name in ("savez", "savez_compressed"):
        getattr(mx, name)(tmp_path / "ours.npz", **ours)
        with np.load(tmp_path / "ours.npz") as archive:
            assert described(archive) == described(ours)
        getattr(np, name)(tmp_path / f"{name}.npz", **theirs)
        assert described(mx.load(tmp_path / f"{name}.npz")) == described(ours)
    mx.savez_compressed(tmp_path / "zeros", mx.zeros(100_000))
    assert (tmp_path / "zeros.npz").stat().st_size < 2000


def test_npy_orders_and_versions():
    for code in (">i2", ">u8", ">f2", ">f4", ">f8", ">c8", "<c16", ">c16", "<f4"):
        for order, version in (("C", (1, 0)), ("F", (2, 0)), ("F", (3, 0))):
            a = np.arange(24).reshape(2, 3, 4) * (1 + 2j if "c" in code else 1)
            file = io.BytesIO()
            np.lib.format.write_array(file, a.astype(code, order), version)
            assert mx.load(io.BytesIO(file.getvalue())).tolist() == a.tolist()


def test_an_archivers_own_files_are_ignored(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("a.npy", saved_bytes("npy", {"a": mx.ones(1)}))
        archive.writestr("__MACOSX/._a.npy", "resource fork")
    assert list(mx.load(tmp_path / "a.npz")) == ["a"]


def test_safetensors_and_we_read_each_other(tmp_path, either_size):
    ours, metadata = samples(NUMPY_DTYPES), {"format": "mlx", "é": "\n"}
    mx.save_safetensors(tmp_path / "ours.safetensors", ours, metadata)
    with safetensors.safe_open(tmp_path / "ours.safetensors", "np") as file:
        assert file.metadata() == metadata
    assert described(safetensors.numpy.load_file(tmp_path / "ours.safetensors")) == described(ours)
    theirs = {name: np.array(a, order="C") for name, a in ours.items()}
    safetensors.numpy.save_file(theirs, tmp_path / "theirs.safetensors", metadata)
    loaded, found = mx.load(tmp_path / "theirs.safetensors", return_metadata=True)
    assert (described(loaded), found) == (described(ours), metadata)


@pytest.mark.parametrize("format", ["npz", "safetensors", "gguf"])
def test_mlx_and_we_read_each_other(reference, tmp_path, either_size, format):
    mlx = reference("mlx.core")
    names = {
        "npz": DTYPES,
        "safetensors": [name for name in DTYPES if name != "float64"],
        "gguf": ["int8", "int16", "int32", "float16", "float32"],
    }[format]
    expected = described(samples(names))
    save(str(tmp_path / "ours"), format, samples(names))
    assert described(mlx.load(str(tmp_path / f"ours.{format}"))) == expected
    save(str(tmp_path / "theirs"), format, samples(names, mlx), mlx)
    assert described(mx.load(tmp_path / f"theirs.{format}")) == expected


def test_the_gguf_package_reads_our_files(tmp_path):
    metadata = {
        "general.alignment": mx.array(64, mx.uint32),
        "name": "é",
        "tokens": ["a", "", "▁b"],
        "flag": mx.array(True),
        "scores": mx.array([0.5, -1], mx.float64),
    }
    arrays = {"a": mx.arange(6.0).reshape(2, 3).T, "b": mx.arange(5, dtype=mx.int8)}
    mx.save_gguf(tmp_path / "a.gguf", arrays, metadata)
    reader = gguf.GGUFReader(tmp_path / "a.gguf")
    assert described({t.name: t.data for t in reader.tensors}) == described(arrays)
    found = mx.load(tmp_path / "a.gguf", return_metadata=True)[1]
    for key, value in metadata.items():
        if isinstance(value, mx.array):
            assert described({key: found[key]}) == described({key: value})
            value = value.tolist()
        else:
            assert found[key] == value
        assert reader.fields[key].contents() == value


def write_gguf(path, fill, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_we_read_the_gguf_packages_files(tmp_path, either_size):
    weights = np.random.default_rng(0).normal(size=(2, 3, 64)).astype(np.float32)
    kinds = [gguf.GGMLQuantizationType[name] for name in ("F16", "BF16", "Q8_0", "Q4_0", "Q5_1")]
    tokens = [f"token {i}" * 300 for i in range(1000)]

    def fill(writer):
        writer.add_token_list(tokens)
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_block_count(30)
        for kind in kinds:
            writer.add_tensor(kind.name, gguf.quantize(weights, kind), raw_dtype=kind)

    write_gguf(tmp_path / "a.gguf", fill)
    file, loaded = GGUFFile.open(tmp_path / "a.gguf"), mx.load(tmp_path / "a.gguf")
    assert file.metadata == {
        "general.architecture": "llama",
        "tokenizer.ggml.tokens": tokens,
        "nested": [[1, 2], [3]],
        "llama.block_count": 30,
    }
    for kind in kinds:
        tensor, stored = file.tensors[kind.name], gguf.quantize(weights, kind)
        assert (tensor.type_name, bytes(memoryview(tensor.data))) == (kind.name, stored.tobytes())
        expected = gguf.dequantize(stored, kind)
        assert tensor.dense().tolist() == expected.tolist()
        assert (f"{kind.name}.scales" in loaded) == kind.name.startswith("Q")


def test_big_endian_gguf(tmp_path):
    def fill(writer):
        writer.add_block_count(30)
        writer.add_tensor("a", np.array([[1, 2.5]], np.float32))

    write_gguf(tmp_path / "a.gguf", fill, endianess=gguf.GGUFEndian.BIG)
    arrays, metadata = mx.load(tmp_path / "a.gguf", return_metadata=True)
    assert (arrays["a"].tolist(), metadata["llama.block_count"].item()) == ([[1, 2.5]], 30)


@pytest.mark.parametrize("format", FORMATS)
def test_saving_over_the_source_keeps_the_values(tmp_path, either_size, format):
    path = tmp_path / f"a.{format}"
    save(path, format, {"a": mx.arange(5000)})
    first, second = load(path), load(path)
    save(path, format, {"a": first["a"][:2] + 1})
    assert load(path)["a"].tolist() == [1, 2]
    path.unlink()
    assert first["a"].tolist() == second["a"].tolist() == list(range(5000))


@pytest.mark.parametrize("format", FORMATS)
def test_a_small_file_may_be_overwritten_in_place(tmp_path, format):
    path = tmp_path / f"a.{format}"
    save(path, format, {"a": mx.arange(5000)})
    loaded = load(path)
    path.write_bytes(b"")
    assert loaded["a"].tolist() == list(range(5000))


@pytest.mark.parametrize("format", ["npy", "npz"])
def test_a_large_numpy_file_that_is_overwritten_in_place_is_noticed(tmp_path, monkeypatch, format):
    monkeypatch.setattr(source, "LARGE_FILE", 1)
    path = tmp_path / f"a.{format}"
    save(path, format, {"a": mx.arange(5000)})
    evaluated, pending = load(path), load(path)
    mx.eval(evaluated)
    path.write_bytes(saved_bytes(format, {"a": mx.arange(6000)[::-1]}))
    assert evaluated["a"].tolist() == list(range(5000))
    with pytest.raises(FileFormatError, match="overwritten"):
        mx.eval(pending)


@pytest.mark.parametrize("format", FORMATS)
def test_large_files_load_lazily_and_are_never_written_through(tmp_path, format):
    path, size = tmp_path / f"a.{format}", source.LARGE_FILE
    save(path, format, {"a": mx.ones(size, mx.int8)})
    before, descriptors = mx.get_active_memory(), len(os.listdir("/dev/fd"))
    a = load(path)["a"]
    assert mx.get_active_memory() - before < size / 100
    mx.eval(a)
    is_mapped = format in ("safetensors", "gguf")
    assert len(os.listdir("/dev/fd")) <= descriptors + is_mapped
    if is_mapped:
        assert mx.get_active_memory() - before < size / 100
    np.asarray(a)[0] = 7
    a += 1
    assert a[:2].tolist() == [8, 2]
    assert load(path)["a"][:2].tolist() == [1, 1]


def test_model_files_need_no_numpy(tmp_path):
    script = """
import sys, lazulite.core as mx
mx.save_safetensors("a", {"a": mx.ones(2)})
mx.save_gguf("a", mx.load("a.safetensors"))
print(mx.load("a.gguf")["a"].tolist(), "numpy" in sys.modules)
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
        == b"[1.0, 1.0] False\n"
    )


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "a.npy"
    path.write_bytes(b"old")
    with pytest.raises(IndexError):
        mx.save(path, mx.ones(3)[mx.array([5])])
    with pytest.raises(OSError, match=r"a\.npy'$"), atomic_write(path) as file:
        file.write(b"new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [b"old"]
    with pytest.raises(FileNotFoundError, match=r"missing/a\.npy"):
        mx.save(tmp_path / "missing" / "a", mx.ones(1))


def test_saving_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "target.npy", tmp_path / "link.npy"
    target.touch(0o600)
    link.symlink_to(target)
    mx.save(link, mx.ones(1))
    assert link.is_symlink()
    assert (np.load(target).tolist(), target.stat().st_mode & 0o777) == ([1], 0o600)


def test_pickles_are_refused():
    file = io.BytesIO()
    np.save(file, np.array([{}]), allow_pickle=True)
    with pytest.raises(FileFormatError, match="pickled"):
        mx.load(io.BytesIO(file.getvalue()))


def safetensors_with(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def gguf_with(tensors, values, rest=b"", version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, values) + rest


UNNAMED = struct.pack("<Q", 0)
BAD_FILES = [
    ("safetensors", b"", "is empty"),
    ("safetensors", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ("safetensors", b"<html>Not found</html>", "not a safetensors file"),
    ("safetensors", struct.pack("<Q", 2**63) + b"{}", "limit is 100 MB"),
    ("safetensors", safetensors_with(b'{"a":' + b"[" * 100_000), "not valid JSON"),
    ("safetensors", safetensors_with({"a": {"dtype": "F32"}}), "lacks"),
    ("safetensors", safetensors_with({"a": entry(dtype="F4")}), "'a' as F4"),
    ("safetensors", safetensors_with({"a": entry((3,))}), "take 12 bytes"),
    ("safetensors", safetensors_with({"a": entry((-1, -2))}), "not a list of sizes"),
    ("safetensors", safetensors_with({"a": entry((1,) * 65)}), "65 axes"),
    ("safetensors", safetensors_with({"a": entry((2**62, 4, 0), (0, 0))}), "too large"),
    ("safetensors", safetensors_with({"a": entry(), "b": entry()}), "same bytes"),
    (
        "safetensors",
        safetensors_with({"a": entry((67_250_000,), (0, 269_000_000))}, bytes(134_000)),
        "ends after 134 kB, but its header promises 269 MB",
    ),
    ("npy", b"\x93NUMPY\x02\x00\xff\xff\xff\x7f", "limit is 10,000"),
    ("npy", b"\x93NUMPY\x01\x00\x06\x00exit()", "damaged"),
    ("npz", b"PK\3\4", "not an npz archive"),
    ("gguf", gguf_with(0, 0, version=1), "version 1"),
    ("gguf", gguf_with(2**60, 0), "limit is 1,000,000"),
    ("gguf", gguf_with(0, 1, struct.pack("<Q", 2**60)), "limit is 100 MB"),
    ("gguf", gguf_with(0, 1, UNNAMED + struct.pack("<IIQ", 9, 8, 2**40)), "more metadata"),
    ("gguf", gguf_with(0, 1, UNNAMED + b"\t\0\0\0" + struct.pack("<IQ", 9, 1) * 20), "nests"),
    ("gguf", gguf_with(1, 0, UNNAMED + struct.pack("<IQIQ", 1, 32, 999, 0)), "unknown type 999"),
    ("gguf", gguf_with(1, 0, UNNAMED + struct.pack("<IQIQ", 1, 33, 8, 0)), "blocks of 32"),
]


@pytest.mark.parametrize(
    ("format", "contents", "message"), BAD_FILES, ids=[c[2] for c in BAD_FILES]
)
def test_bad_files_are_named_with_their_fault(tmp_path, format, contents, message):
    (tmp_path / f"bad.{format}").write_bytes(contents)
    with pytest.raises(FileFormatError, match=rf"^\[load\] .*bad\.{format} .*{message}"):
        mx.load(tmp_path / f"bad.{format}")


@pytest.mark.filterwarnings("ignore:invalid")  # Python's parser remarks on damaged npy headers.
@pytest.mark.parametrize("format", FORMATS)
def test_cut_files_are_refused_and_damaged_ones_do_no_harm(format):
    contents = saved_bytes(format, {"a": mx.arange(16).reshape(2, 8)})
    for length in range(len(contents)):
        with pytest.raises(FileFormatError):
            load(io.BytesIO(contents[:length]), format)
    rng, refused = np.random.default_rng(0), 0
    for _ in range(500):
        damaged = bytearray(contents)
        damaged[rng.integers(len(damaged))] = rng.integers(256)
        try:
            mx.eval(load(io.BytesIO(damaged), format))
        except FileFormatError:
            refused += 1
    assert 0 < refused < 500


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: mx.load("missing.npy"), FileNotFoundError, "missing.npy"),
        (lambda a: mx.load("model.bin"), ValueError, "no known extension"),
        (lambda a: mx.load("a.npy", "pickle"), ValueError, "must be one of"),
        (lambda a: mx.load("a.npz", return_metadata=True), ValueError, "no metadata"),
        (lambda a: mx.load(io.StringIO()), ValueError, "binary mode"),
        (lambda a: mx.save("a", [1]), TypeError, "Expected an array"),
        (lambda a: mx.savez("a", a, arr_0=a), ValueError, "arr_0"),
        (lambda a: mx.save_safetensors("a", {"b": {"c": a}}), ValueError, "tree_flatten"),
        (lambda a: mx.save_safetensors("a", {"a": a}, {"step": 1}), ValueError, "strings"),
        (lambda a: mx.save_gguf("a", {"a": a > 0}), ValueError, "'a' is bool"),
        (lambda a: mx.save_gguf("a", {}, {"step": 1}), ValueError, "Give numbers a type"),
        (lambda a: mx.save_gguf("a", {}, {"table": a}), ValueError, "scalars and lists"),
    ],
)
def test_bad_arguments_touch_no_file(tmp_path, monkeypatch, call, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        call(mx.ones((2, 2)))
    assert not list(tmp_path.iterdir())
