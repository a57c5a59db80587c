"""Past each limit of docs/limits.md, the refusal comes under a cap on memory and time."""

import contextlib
import gzip
import io
import itertools
import json
import math
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner
from fuzz import torch_files
from fuzz.caps import memory_cap, time_cap
from fuzz.targets import MODEL
from generation import tiny
from training import toy

import lazulite
import lazulite.core as mx
from lazulite.cli import main
from lazulite.core.io import gguf
from lazulite.files import limits
from lazulite.files.errors import abridged
from lazulite.files.source import open_source
from lazulite.files.text import parse_object
from lazulite.formats import Settings, pickles, read_checkpoint, read_tokenizer
from lazulite.formats.adapters import read_adapter
from lazulite.formats.pytorch import read_pytorch
from lazulite.models import Rope
from lazulite.train import predict, train_mlp
from lazulite.train.language.documents import Documents
from lazulite.train.order import Order
from lazulite.train.tables.encodings import Classes
from lazulite.train.tables.sources import read_rows
from lazulite.train.tables.table import Notation

INDEX = "model.safetensors.index.json"


@contextlib.contextmanager
def capped(megabytes=200):
    with memory_cap(megabytes), time_cap(10):
        yield


@contextlib.contextmanager
def refused(message, megabytes=200):
    with pytest.raises(ValueError, match=message), capped(megabytes):
        yield


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return path


def write_bomb(path, name, shape):
    """An npz file that promises bytes of this shape, from a thousandth as many."""
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    size = int(np.prod(shape))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        archive.writestr(f"{name}.npy", header.getvalue() + bytes(size // 1000))
        archive.filelist[0].file_size = header.tell() + size
    return path


def write_safetensors(path, header):
    path.write_bytes(struct.pack("<Q", len(header)) + header)
    return path


def torch_load(tmp_path, data):
    path = write_zip(tmp_path / "a.pth", torch_files.members(data))
    return read_pytorch(open_source(str(path), mapped=True))


@pytest.mark.parametrize(
    ("opening", "piece", "count", "message"),
    [
        (b"{", b'"data_offsets"', 1_000_001, "1,000,001 tensors"),
        (b'{"a":[', b"[],", 7_000_000, "limit of 12,000,000 commas"),
        (b'{"__metadata__":{"a":' + b"[" * 100, b"]" * 100 + b"}}", 1, "deeper than the limit"),
    ],
    ids=["tensors", "values", "nesting"],
)
def test_a_safetensors_header_is_counted_before_it_is_parsed(
    opening, piece, count, message, tmp_path
):
    path = write_safetensors(tmp_path / "a.safetensors", opening + piece * count)
    with refused(message):
        mx.load(path)


def test_commas_in_strings_do_not_count(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_MAX_JSON_MARKS", 10)
    mx.save_safetensors(tmp_path / "a", {}, {"table": '",' * 100})
    assert mx.load(tmp_path / "a.safetensors", return_metadata=True)[1] == {"table": '",' * 100}


def test_gguf_keys_and_shared_bytes(tmp_path):
    path = tmp_path / "a.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 1_000_001))
    with refused("1,000,000 keys and lists"):
        mx.load(path)
    table = [gguf.Stored(str(n), 0, (2**18,), 0) for n in range(1000)]
    path.write_bytes(gguf.pack_header(table, {}) + bytes(2**20))
    with refused("makes 1,049 MB of tensors from 1,0.. kB"):
        mx.load(path)


@pytest.mark.parametrize(
    ("directory", "size", "message"),
    [(b"PK\1\2" * 1_000_001, 4_000_004, "1,000,001 tensors"), (b"", 101_000_000, "is 100 MB")],
    ids=["entries", "size"],
)
def test_a_zip_directory_is_counted_before_it_is_parsed(directory, size, message, tmp_path):
    with (tmp_path / "a.npz").open("wb") as file:
        file.write(directory)
        file.seek(size)
        file.write(struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 1, 1, size, 0, 0))
    with refused(message):
        mx.load(tmp_path / "a.npz")


def test_archives_that_expand(tmp_path, monkeypatch):
    with refused("config.json in .* larger than the limit of 256 MB"):
        read_checkpoint(write_bomb(tmp_path / "a.npz", "config.json", (10**9,)))
    with refused("1,000,000,000 values, which is over the limit"):
        read_rows(write_bomb(tmp_path / "a.npz", "x", (10**8, 10)), "train", Notation())
    monkeypatch.setattr(limits, "_physical_memory", lambda: 10**8)
    with refused("unpacks to 1,000 MB, which is more than the memory here"):
        mx.load(tmp_path / "a.npz")
    mx.savez_compressed(tmp_path / "zeros", a=mx.zeros(10**6))
    assert not mx.load(tmp_path / "zeros.npz")["a"].any()


def test_a_gzipped_table_that_expands(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(bytes(10**6)) * 10_000)
    with refused("larger than the limit of 256 MB", megabytes=600):
        read_rows(tmp_path / "a.csv.gz", "train", Notation())


def test_pytorch_members_are_stored_or_deflated(tmp_path):
    members = torch_files.members(torch_files.pickled(torch_files.STATE))
    with refused("other than deflate"):
        read_checkpoint(write_zip(tmp_path / "a.pth", members, zipfile.ZIP_BZIP2))


DEEP_TUPLE = pickle.EMPTY_TUPLE + pickle.TUPLE1 * 200_000
# Each level holds the one before twice, so a walk of it never ends.
SHARED_TUPLE = pickle.EMPTY_TUPLE + (b"q\0h\0" + pickle.TUPLE2) * 200


@pytest.mark.parametrize(
    "extra",
    [
        pickle.NONE + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f" + pickle.NONE,
        DEEP_TUPLE + pickle.NONE,
        SHARED_TUPLE + pickle.NONE,
        pickle.NONE + pickle.EMPTY_SET + pickle.MARK + SHARED_TUPLE + pickle.ADDITEMS,
    ],
    ids=["far memo", "deep key", "shared key", "shared member"],
)
def test_entries_that_would_break_pythons_unpickler_are_passed_over(extra, tmp_path):
    data = torch_files.pickled(torch_files.STATE)[:-1] + extra + pickle.SETITEM + pickle.STOP
    with capped():
        assert torch_load(tmp_path, data)["a"].tolist() == [[1, 3], [2, 4]]


def test_pickles_past_the_limits(tmp_path, monkeypatch):
    with refused("not a whole one"):
        torch_load(tmp_path, pickle.BYTEARRAY8 + struct.pack("<Q", 2**34))
    repeated = torch_files.tensor("float", "0", 6, 0, (2**20, 2**20), (0, 0))
    with refused("makes 4,398 GB of tensors from 24 bytes"):
        torch_load(tmp_path, torch_files.pickled({"a": repeated}))
    marked = torch_files.pickled({"a": torch_files.tensor("float", "0", 6, 0, 77, (1,))})
    with refused("not a list of sizes"):
        torch_load(tmp_path, marked.replace(b"K\x4d", SHARED_TUPLE))
    backwards = torch_files.tensor("float", "0", 6, 0, (3,), (-1,))
    with refused("strides that no tensor can have"):
        torch_load(tmp_path, torch_files.pickled({"a": backwards}))
    monkeypatch.setattr(pickles, "MAX_INSTRUCTIONS", 1000)
    with refused("limit of 1,000 instructions"):
        torch_load(tmp_path, pickle.EMPTY_LIST * 10**7)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickles_of_plain_data_are_read_as_python_reads_them(protocol):
    shared = [1, 2]
    value = {"a": [None, True, -1, 300, 2**70, 0.5, "é" * 300], "b": (shared, shared, (), (1,) * 4)}
    unpickler = pickles.Unpickler(None, None, None)
    assert unpickler.load(io.BytesIO(pickle.dumps(value, protocol))) == value


def test_json_nesting_and_numbers(tmp_path):
    assert parse_object('{"a":' * 100 + "1" + "}" * 100, "It")
    for depth in (101, 100_000):
        with refused("It is not valid JSON: it is nested too deeply, past the limit of 100"):
            parse_object('{"a":' * depth + "1" + "}" * depth, "It")
    with refused("It is not valid JSON: a number is too long"):
        parse_object('{"a":' + "1" * 10_000 + "}", "It")
    for value, message in (("[" * 900 + "]" * 900, "nested too deeply"), ("1" * 9000, "too long")):
        (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"messages": ' + value + "}")
        with refused(f"a.jsonl is not valid JSON at line 2: .*{message}"):
            list(Documents(tmp_path / "a.jsonl").rows())


def test_short_rows_under_a_vast_header_and_a_vast_cell(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("a,b" + "," * 100_000 + "\n" + "1,2\n" * 100_000)
    with refused("has 2 fields, but the header in row 1 has 100002"):
        read_rows(path, "train", Notation())
    path.write_text("a,b\n1," + "2" * 200_000)
    with refused("row 2: a cell is longer than the limit of 131,072"):
        read_rows(path, "train", Notation())


def test_an_idx_file_of_too_many_axes(tmp_path):
    contents = struct.pack(">HBB65I", 0, 8, 65, *[1] * 65) + b"\0"
    (tmp_path / "train-images-idx3-ubyte").write_bytes(contents)
    with refused("ubyte gives its array 65 axes"):
        read_rows(tmp_path, "train", Notation())


@pytest.fixture
def sharded(tmp_path):
    folder = tiny.write_model(tmp_path / "model", **MODEL)
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    tiny.write_json(folder / INDEX, {"weight_map": {"w": "part.safetensors"}})
    return folder


@pytest.mark.parametrize("way", ["../", "{}/", "sub/../../", "sub/", "./", "..\\", "\0"])
def test_a_shard_index_cannot_point_outside_its_folder(way, sharded, tmp_path):
    (sharded / "sub").mkdir()
    for place in (tmp_path, sharded / "sub"):
        os.link(sharded / "part.safetensors", place / "part.safetensors")
    name = way.format(tmp_path) + "part.safetensors"
    tiny.write_json(sharded / INDEX, {"weight_map": {"w": name}})
    with refused("a shard must be a file of weights in the same folder"):
        read_checkpoint(sharded)


def test_the_links_of_the_hubs_cache_are_followed(sharded, tmp_path):
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(sharded.iterdir())):
        file.rename(tmp_path / f"blobs/{number}")
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    assert lazulite.load(snapshot)[0].config.hidden_size == MODEL["hidden_size"]


@pytest.mark.parametrize(
    "name", ["part.safetensors", INDEX, "config.json", "tokenizer.json", "chat_template.jinja"]
)
def test_a_models_file_cannot_be_a_device(name, sharded):
    (sharded / name).unlink(missing_ok=True)
    (sharded / name).symlink_to("/dev/zero")
    with refused(f"{name} is not a regular file"):
        read_checkpoint(sharded)


@pytest.mark.parametrize("fault", ["panic", "half a character", "vast id"])
def test_a_tokenizer_on_which_its_library_fails(fault, sharded):
    if fault == "panic":
        processor = json.loads((sharded / "tokenizer.json").read_text())["post_processor"]
        tiny.edit_json(
            sharded / "tokenizer.json", post_processor=processor | {"special_tokens": {}}
        )
    elif fault == "vast id":
        added = {str(2**40): {"content": "a"}}
        tiny.edit_json(sharded / "tokenizer_config.json", added_tokens_decoder=added)
    else:
        tiny.edit_json(sharded / "tokenizer_config.json", bos_token="\ud800")
    with pytest.raises(ValueError, match=r"tokenizer\w*\.json .*(not a valid|token id belongs)"):
        lazulite.load(sharded)


@pytest.mark.parametrize(
    ("kind", "usual"),
    [
        ("linear", {}),
        ("llama3", {"low_freq_factor": 1, "high_freq_factor": 4}),
        ("yarn", {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1}),
    ],
)
def test_extreme_rope_settings_give_finite_frequencies_or_are_refused(kind, usual):
    usual = usual | {"rope_type": kind, "factor": 2, "rope_theta": 10_000}
    extremes = [5e-324, 1e-300, 1e-30, 1 + 2**-52, 1e15]
    for names in itertools.combinations(sorted(usual.keys() - {"rope_type"}), 2):
        for values in itertools.product(extremes, repeat=2):
            scaling = usual | dict(zip(names, values, strict=True))
            try:
                rope = Rope.from_settings(Settings("config.json", {"rope_scaling": scaling}), 8)
            except ValueError as error:
                assert str(error).startswith("config.json"), scaling
            else:
                assert all(0 < frequency < math.inf for frequency in rope.frequencies), scaling


def test_classes_of_thousands_of_digits_stay_text():
    assert Classes("y", ["-1", "20"]).values() == [-1, 20]
    assert Classes("y", ["1", "9" * 5000]).values() == ["1", "9" * 5000]


def test_a_tiktoken_token_of_a_megabyte(tmp_path):
    (tmp_path / "tokenizer.model").write_text("QQ== 0\n" + "QUFB" * 300_000 + " 1\n")
    with refused("no token and rank on line 2"):
        read_tokenizer(tmp_path)


SLOW_PATTERNS = ["(.*)*x", ".*" * 20 + "x", "(.|.)" * 40, ".?" * 60 + "x"]
INVALID_PATTERNS = ["(", "[[q]", "q{99999999999}", "(" * 990 + ")" * 990]


@pytest.mark.parametrize("pattern", SLOW_PATTERNS + INVALID_PATTERNS, ids=lambda text: text[:14])
def test_an_adapters_pattern_must_be_valid_and_cannot_backtrack(pattern, tmp_path):
    layer = "model.layers.0.self_attn.q_proj"
    factors = {f"{layer}.lora_{part}.weight": mx.ones((2, 2)) for part in "AB"}
    mx.save_safetensors(tmp_path / "adapter_model", factors)
    config = tmp_path / "adapter_config.json"
    tiny.write_json(config, {"peft_type": "LORA", "alpha_pattern": {r"\d+\..*\.(q|k|v)_proj": 6}})
    assert read_adapter(tmp_path).updates[layer].scale == 3
    tiny.edit_json(config, alpha_pattern={pattern: 1})
    with refused("could take too long" if pattern in SLOW_PATTERNS else "is not valid"):
        read_adapter(tmp_path)


def test_a_table_model_that_claims_a_vast_input(tmp_path):
    mx.savez(tmp_path / "rows", x=mx.arange(48.0).reshape(12, 2, 2), y=mx.arange(12) % 2)
    train_mlp(tmp_path / "rows.npz", tmp_path / "run", hidden_dims=[2], steps=1)
    config = json.loads((tmp_path / "run/config.json").read_text())
    config["inputs"][0]["shape"] = [2**20, 2**20]
    tiny.write_json(tmp_path / "run/config.json", config)
    with refused("config.json"):
        predict(tmp_path / "run", tmp_path / "rows.npz")


@pytest.mark.parametrize(
    "change",
    [{"step": "3"}, {"position": -1}, {"seconds": None}, {"best_validation": {}}, "best weights"],
    ids=str,
)
def test_a_checkpoint_with_impossible_contents(change, tmp_path):
    toy.fit(tmp_path, steps=3)
    path = tmp_path / "checkpoint.safetensors"
    arrays, metadata = mx.load(path, return_metadata=True)
    if change == "best weights":
        arrays["best.layers.0.weight"] = mx.ones(3)
    else:
        metadata["progress"] = json.dumps(json.loads(metadata["progress"]) | change)
    mx.save_safetensors(path, arrays, metadata)
    with refused(r"checkpoint\.safetensors (is damaged|does not fit)"):
        toy.fit(tmp_path, steps=3, resume=True)


def test_a_step_may_span_thousands_of_passes():
    assert Order(2, 0, shuffle=False).take(1, 6001).tolist() == [1, 0] * 3000 + [1]


def test_a_message_quotes_neither_megabytes_nor_terminal_codes(tmp_path):
    header = json.dumps({"a" * 10**6: {}}).encode()
    with pytest.raises(ValueError, match="lacks a dtype") as caught:
        mx.load(write_safetensors(tmp_path / "a.safetensors", header))
    assert len(str(caught.value)) < 2100
    assert abridged("é\x1b[2J\ud800\n") == "é\\x1b[2J\\ud800\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("deep.yaml", "data: " + "[" * 2000 + "]" * 2000),
        ("deep.toml", "data = " + "[" * 2000 + "]" * 2000),
        (
            "aliases.yaml",
            "data: [&0 a" + "".join(f", &{n + 1} [*{n}, *{n}]" for n in range(60)) + "]",
        ),
    ],
    ids=["deep YAML", "deep TOML", "aliases"],
)
def test_a_config_file_of_nested_values(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with memory_cap(256), time_cap(5):
        result = CliRunner().invoke(main, ["train", "mlp", "--config", str(tmp_path / name)])
    assert result.exit_code == 2 and "nested" in result.stderr.splitlines()[-1]
