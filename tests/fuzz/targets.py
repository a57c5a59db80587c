"""For each parser, how to make a damaged file and how to read all that is in it.

A target is made once, in a folder of its own. `files` then gives an input, by file name, and `read`
parses it. A slow target has a `share` of the inputs, and one that keeps no arrays `may_be_mapped`.
"""

import gzip
import io
import json
import pickletools
import struct
from base64 import b64encode

import numpy as np
from fuzz import torch_files
from fuzz.mutations import (
    NUMBERS,
    encoded,
    in_bytes,
    in_json,
    in_text,
    in_tree,
    in_zip_records,
    repeatedly,
    zipped,
)
from generation import tiny
from tables import samples
from training import toy

import lazulite
import lazulite.core as mx
from lazulite.convert import convert, inspect
from lazulite.core.io import gguf
from lazulite.core.ops.block_types import BLOCK_TYPES_BY_CODE
from lazulite.files.errors import FileFormatError
from lazulite.files.source import open_source
from lazulite.formats import adapters, read_tokenizer
from lazulite.formats.pytorch import read_pytorch
from lazulite.text import read_prompts
from lazulite.text.messages import read_messages
from lazulite.train import RunSettings, predict, train_mlp
from lazulite.train.language.documents import Documents
from lazulite.train.loop import Loop
from lazulite.train.tables.dataset import Dataset
from lazulite.train.tables.sources import read_rows
from lazulite.train.tables.table import Notation

ARRAYS = {
    "a": mx.arange(6.0).reshape(2, 3),
    "b": mx.array([True, False]),
    "c": mx.array(1.5, mx.bfloat16),
    "d": mx.zeros((0, 2), mx.int64),
}
SAFETENSORS_WORDS = ["BOOL", "U8", "I64", "F16", "F64", "C64", "F8_E4M3", "__metadata__", "shape"]
MODEL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 272}
MODEL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
MODEL |= {"max_position_embeddings": 64}


def saved(save, *arguments):
    file = io.BytesIO()
    save(file, *arguments)
    return file.getvalue()


def use(arrays):
    """Reads every byte, so that a view outside its memory would show."""
    for array in arrays:
        bytes(mx.contiguous(array.reshape(array.size)))


def split_safetensors(data):
    size = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + size]), data[8 + size :]


def damaged_safetensors(draw, header, body):
    text = in_json(draw, header, SAFETENSORS_WORDS)
    return struct.pack("<Q", len(text)) + text + body


def damaged_npy(draw, data):
    if draw.random() < 0.25:
        return repeatedly(draw, in_bytes, data)
    words = ["<f4", ">f8", ">c16", "<c8", "|b1", ">V2", "|O", "<U3", "<", "3L", "0x" + "f" * 5000]
    end = data.index(b"\n") + 1
    text = data[10:end].decode().strip()
    if draw.random() < 0.7:
        fields = eval(text) | {"fortran_order": draw.random() < 0.3}
        text = repr(repeatedly(draw, in_tree, fields, words))
    else:
        text = in_text(draw, text, [*words, *"()[]{},'-\\"])
    version, width = draw.choice([(1, 2), (2, 4), (3, 4)])
    header = encoded(text)[:60_000]
    opening = b"\x93NUMPY" + bytes([version, 0]) + len(header).to_bytes(width, "little")
    return opening + header + data[end:] + bytes(draw.choice([0, 64]))


def damaged_archive(draw, members, damage_member):
    members = dict(members)
    name = draw.choice(list(members))
    match draw.randrange(10):
        case 0:
            return repeatedly(draw, in_bytes, zipped(draw, members))
        case 1 | 2 | 3:
            return repeatedly(draw, in_zip_records, zipped(draw, members))
        case 4:
            members[in_text(draw, name)] = members.pop(name)
        case _:
            members |= damage_member(name)
    return zipped(draw, members)


def damaged_gguf(draw, metadata, table, body, words=()):
    """Changes the values that the header is packed from, or else its bytes."""
    plain = {k: v.tolist() if isinstance(v, mx.array) else v for k, v in metadata.items()}
    metadata, table, way = dict(metadata), list(table), draw.randrange(3)
    if way == 0:
        changed = in_tree(draw, plain, words)
        changed = changed if isinstance(changed, dict) else {}
        metadata = {
            key: metadata[key] if value is plain.get(key, KeyError) else gguf_value(value)
            for key, value in changed.items()
        }
    elif way == 1:
        at = draw.randrange(len(table))
        shape = [draw.choice([n, n, *draw.sample(NUMBERS, 2)]) for n in table[at].shape]
        changes = [
            {"type_code": draw.randrange(42)},
            {"shape": (*shape, 1, 1)[: draw.randrange(len(shape) + 3)]},
            {"shape": table[at].shape[::-1]},
            {"name": draw.choice([in_text(draw, table[at].name), draw.choice(table).name])},
            {"size": 0},
        ]
        table[at] = table[at]._replace(**draw.choice(changes))
    try:
        header = gguf.pack_header(table, metadata)
    except (FileFormatError, UnicodeEncodeError):  # Our writer refuses some of the damage.
        header, way = gguf.pack_header([], {}), 2
    return (repeatedly(draw, in_bytes, header) if way == 2 else header) + body


def gguf_value(value):
    items = value if isinstance(value, list) else [value]
    if all(isinstance(item, str) for item in items):
        return value
    kinds = {type(item) for item in items}
    if kinds == {int} and all(abs(item) < 2**63 for item in items):
        return mx.array(value, mx.int64)
    return mx.array(value) if kinds in ({float}, {bool}) else "other"


class Npy:
    may_be_mapped = True

    def __init__(self, folder):
        self.samples = [saved(mx.save, array) for array in ARRAYS.values()]

    def files(self, draw):
        return {"input.npy": damaged_npy(draw, draw.choice(self.samples))}

    def read(self, folder):
        use([mx.load(folder / "input.npy")])


class Npz:
    may_be_mapped = True

    def __init__(self, folder):
        self.members = {f"{name}.npy": saved(mx.save, ARRAYS[name]) for name in "ab"}

    def files(self, draw):
        def damage(name):
            return {name: damaged_npy(draw, self.members[name])}

        return {"input.npz": damaged_archive(draw, self.members, damage)}

    def read(self, folder):
        use(mx.load(folder / "input.npz").values())


class Safetensors:
    may_be_mapped = True

    def __init__(self, folder):
        self.sample = saved(mx.save_safetensors, ARRAYS, {"step": "1"})

    def files(self, draw):
        if draw.random() < 0.2:
            return {"input.safetensors": repeatedly(draw, in_bytes, self.sample)}
        return {"input.safetensors": damaged_safetensors(draw, *split_safetensors(self.sample))}

    def read(self, folder):
        use(mx.load(folder / "input.safetensors").values())


class Gguf:
    may_be_mapped = True

    def __init__(self, folder):
        self.metadata = {"name": "x", "words": ["a", "é"], "sizes": mx.array([1, 2])}
        self.metadata |= {"general.alignment": mx.array(32, mx.uint32), "rate": mx.array(0.5)}
        self.body = np.random.default_rng(0).bytes(1024)

    def files(self, draw):
        code, kind = draw.choice(list(BLOCK_TYPES_BY_CODE.items()))
        table = [gguf.Stored("a", 0, (2, 3), 24), gguf.Stored("b", 30, (), 2)]
        table.append(gguf.Stored("c.weight", code, (2, kind.group_size), 2 * kind.size))
        return {"input.gguf": damaged_gguf(draw, self.metadata, table, self.body)}

    def read(self, folder):
        use(mx.load(folder / "input.gguf").values())


class Pytorch:
    may_be_mapped = True

    def __init__(self, folder):
        self.instructions = {}
        for protocol in (2, 4):
            data = torch_files.pickled(torch_files.STATE, protocol)
            starts = [at for _, _, at in pickletools.genops(data)]
            ends = [*starts[1:], len(data)]
            self.instructions[protocol] = [data[a:b] for a, b in zip(starts, ends, strict=True)]

    def pickle(self, draw):
        protocol = draw.choice([2, 2, 4])
        if draw.random() < 0.5:
            words = [*torch_files.NAMES, "storage", "state_dict", "0", "1"]
            state = repeatedly(draw, in_tree, torch_files.STATE, words)
            return torch_files.pickled(state, protocol)
        pieces = list(self.instructions[protocol])
        at, other = draw.randrange(len(pieces)), draw.choice(pieces)
        stray = draw.choice(pickletools.opcodes).code.encode("latin-1")
        operand = draw.choice(NUMBERS).to_bytes(8, "little")[: draw.choice([0, 1, 4, 8])]
        choices = [b"", other, other + pieces[at], stray + operand, stray + operand + pieces[at]]
        pieces[at] = draw.choice([*choices, in_bytes(draw, pieces[at])])
        return b"".join(pieces)

    def files(self, draw):
        whole = b"".join(self.instructions[2])
        if draw.random() < 0.1:
            return {"input.pth": repeatedly(draw, in_bytes, torch_files.legacy(whole))}
        if draw.random() < 0.3:
            return {"input.pth": torch_files.legacy(self.pickle(draw))}
        members = torch_files.members(whole)

        def damage(name):
            if draw.random() < 0.1:
                return {name: in_bytes(draw, members[name])}
            return torch_files.members(self.pickle(draw))

        return {"input.pth": damaged_archive(draw, members, damage)}

    def read(self, folder):
        use(read_pytorch(open_source(str(folder / "input.pth"), mapped=True)).values())


class Idx:
    def __init__(self, folder):
        pass

    def files(self, draw):
        files = {}
        broken = draw.choice(["images", "images", "labels"])
        for role, shape in {"images": [4, 2, 3], "labels": [4]}.items():
            code, width = draw.choice([(8, 1), (9, 1), (11, 2), (12, 4), (13, 4), (14, 8)])
            if role == broken and draw.random() < 0.6:
                shape = [draw.choice([n, n, n, 0, 1, draw.choice(NUMBERS) % 2**32]) for n in shape]
                shape = (shape + [1] * 255)[: draw.choice([0, 1, 2, 3, 3, 3, 4, 64, 65, 255])]
            data = struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape)
            data += draw.randbytes(int(min(np.prod(shape, dtype=float) * width, 400)))
            for step in ("inside", "zip", "outside"):
                if step == "zip" and draw.random() < 0.3:
                    data = gzip.compress(data, 1, mtime=0)
                elif step != "zip" and role == broken and draw.random() < 0.3:
                    data = in_bytes(draw, data)
            files[f"train-{role}-idx3-ubyte"] = data
        return files

    def read(self, folder):
        use([read_rows(folder, "train", Notation()).features])


class Tables:
    WORDS = (
        *('"', '""', ",", ";", "\t", "|", "\n", "\r", "\n\n", "#", "sep=;\n", "Total", "(m)", "NA"),
        *("1,5", "1.234", "1,234.5", "1 000", "(3)", "$4", "5%", "1e999", "1e-999", "-inf", "1_0"),
        *("²", "1²", "①", "\uff11", "٣.٣", "1e", "+-1", ".", "0" * 70, "1e150", "-1e150", "\ufeff"),
        *("01/02/2024", "13/02/24", "31 Feb 2024", "0000-01-01", "9999-12-31 23:59 -99", "2024-05"),
        *("0001-01-01T00:00+23:59", "1.2.2024 13:00 pm", "id", "price", "big", "Unnamed: 0"),
    )

    def __init__(self, folder):
        self.rows = [[str(cell) for cell in row] for row in samples.houses(5)]

    def files(self, draw):
        columns = [*draw.sample(range(5), draw.choice([1, 2])), draw.choice([5, 6])]
        rows = [[row[i] for i in columns] for row in self.rows]
        rows[0][-1] = "target"
        if draw.random() < 0.3:
            column = draw.randrange(len(columns))
            for row in rows[1:]:
                row[column] = draw.choice(self.WORDS)
        text = samples.as_csv(rows, draw.choice(",,;\t|"))
        text = repeatedly(draw, in_text, text, self.WORDS)
        data = text.encode(draw.choice(["utf-8"] * 6 + ["utf-16", "cp1252"]), "replace")
        data = gzip.compress(data, 1, mtime=0) if draw.random() < 0.05 else data
        return {"input.csv": in_bytes(draw, data) if draw.random() < 0.15 else data}

    def read(self, folder):
        dataset = Dataset.read(folder / "input.csv", {}, seed=0, linear=True)
        dataset.identity()


class Rows:
    """JSON Lines to train on."""

    ROWS = (
        {"text": "a"},
        {"prompt": "b", "completion": "c"},
        {"messages": [{"role": "user", "content": [{"text": "d"}]}], "tools": [{"name": "e"}]},
    )

    def __init__(self, folder):
        pass

    def files(self, draw):
        words = ["text", "messages", "assistant", "tool_calls", "\n"]
        lines = [json.dumps(row).encode() for row in self.ROWS]
        at = draw.randrange(len(lines))
        lines[at] = in_json(draw, self.ROWS[at], words)
        data = draw.choice([b"\n".join(lines), b"[%s]" % b",\n".join(lines)])
        return {"input.jsonl": in_bytes(draw, data) if draw.random() < 0.15 else data}

    def read(self, folder):
        list(Documents(folder / "input.jsonl").rows())


class Prompts:
    """A file of prompts or of messages, in any encoding."""

    MESSAGES = ({"role": "system", "content": "é"}, {"role": "user", "content": [{"text": "a"}]})

    def __init__(self, folder):
        pass

    def files(self, draw):
        messages = list(self.MESSAGES)
        self.reader, tree = draw.choice(
            [
                (read_messages, {"messages": messages}),
                (read_prompts, ["a", {"prompt": "b"}, {"messages": messages}, messages]),
            ]
        )
        data = in_json(draw, tree, ["prompts", "messages", "assistant", "tool_calls", "\n"])
        if draw.random() < 0.3:
            encoding = draw.choice(["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
            data = in_bytes(draw, data.decode(errors="replace").encode(encoding, "replace"))
        return {"input": data}

    def read(self, folder):
        self.reader(folder / "input")


class Adapters:
    """A LoRA adapter in mlx-lm's layout or in peft's."""

    share = 0.2
    WORDS = ("dora", "LORA", "use_rslora", "lm_head", "(", "a*", "[", "model.embed_tokens.lora_a")

    def __init__(self, folder):
        def weights(first, second):
            factors = {f"q_proj.{first}": mx.ones((2, 2)), f"q_proj.{second}": mx.ones((2, 2))}
            return saved(mx.save_safetensors, factors)

        mlx = {"format_version": 1, "fine_tune_type": "lora", "model": "base"}
        mlx["lora_parameters"] = {"scale": 2.0, "dropout": 0.1}
        peft = {"peft_type": "LORA", "lora_alpha": 4, "lora_dropout": 0.1, "use_rslora": True}
        peft |= {"alpha_pattern": {"[qk]_pro.": 2}, "init_lora_weights": True}
        self.samples = [
            (mlx, adapters.WEIGHTS, weights("lora_a", "lora_b")),
            (peft, adapters.PEFT_WEIGHTS, weights("lora_A.weight", "lora_B.weight")),
        ]

    def files(self, draw):
        config, name, weights = draw.choice(self.samples)
        files = {name: weights for _, name, weights in self.samples}
        if draw.random() < 0.7:
            return files | {adapters.CONFIG: in_json(draw, config, self.WORDS)}
        files[name] = damaged_safetensors(draw, *split_safetensors(weights))
        return files | {adapters.CONFIG: json.dumps(config).encode()}

    def read(self, folder):
        adapters.trained_on(folder)
        adapter = adapters.read_adapter(folder)
        for path in adapter.updates:
            adapter.factors(path)


class Tiktoken:
    """LLaMA 3's tokenizer.model."""

    share = 0.2

    def __init__(self, folder):
        tokens = [*(bytes([byte]) for byte in range(256)), b"ab", b"abc"]
        self.lines = [f"{b64encode(token).decode()} {rank}" for rank, token in enumerate(tokens)]

    def files(self, draw):
        lines, at = list(self.lines), draw.choice([0, -1, draw.randrange(256)])
        lines[at] = in_text(draw, lines[at], ["YWI=", "YWJjZA==", "=", "\n"])
        data = encoded("\n".join(lines) + "\n")
        return {"tokenizer.model": in_bytes(draw, data) if draw.random() < 0.2 else data}

    def read(self, folder):
        read_tokenizer(folder)


class Checkpoints:
    """A run's checkpoint, from which the loop takes a step and records it."""

    def __init__(self, folder):
        options = {"schedule": "constant", "warmup_steps": 0, "steps": 6, "eval_every": 1}
        toy.fit(folder, {"losses": [3, 1, 2, 2, 2, 2]}, **options)
        self.sample = (folder / "checkpoint.safetensors").read_bytes()
        self.header, self.body = split_safetensors(self.sample)
        settings = RunSettings(batch_size=8, learning_rate=0.02).updated(**options | {"steps": 9})
        self.loop = Loop(toy.Toy(), settings, folder, mx.distributed.init())
        self.loop._writes = False

    def files(self, draw):
        if draw.random() < 0.1:
            data = repeatedly(draw, in_bytes, self.sample)
        elif draw.random() < 0.3:
            data = damaged_safetensors(draw, self.header, self.body)
        else:
            metadata = dict(self.header["__metadata__"])
            key = draw.choice(["progress", "progress", "identity", "format_version"])
            metadata[key] = in_json(draw, json.loads(metadata[key])).decode(errors="replace")
            if draw.random() < 0.15:
                metadata = in_tree(draw, self.header["__metadata__"])
            text = json.dumps(self.header | {"__metadata__": metadata}).encode()
            data = struct.pack("<Q", len(text)) + text + self.body
        return {"checkpoint.safetensors": data}

    def validated(self, *_):
        """Stands in for the display."""

    def read(self, folder):
        self.loop._resume()
        self.loop._step(timed=True)
        self.loop._record(self)
        self.loop._finish()


def use_model(path):
    inspect(path)
    model, tokenizer = lazulite.load(path)
    tokenizer.decode(tokenizer.encode("Hi <s>é"))
    mx.eval(model(mx.array([[0]])))


class GgufModels:
    """A whole model with its tokenizer, up to its logits."""

    share = 0.2
    WORDS = ("llama", "qwen2", "qwen3", "gpt2", "yarn", "<s>", "<0x00>", "a b")

    def __init__(self, folder):
        self.samples = []
        for kind in ("json", "sentencepiece"):
            source = tiny.write_model(folder / kind, **MODEL | {"vocab_size": 320})
            if kind == "sentencepiece":
                (source / "tokenizer.json").unlink()
                (source / "tokenizer.model").write_bytes(tiny.sentencepiece_model())
            path = convert(source, folder / f"{kind}.gguf", quantize="q8").path
            stored = gguf.GGUFFile.open(path).tensors.values()
            table = [gguf.Stored(t.name, t.type_code, t.shape, t.data.size) for t in stored]
            metadata = mx.load(path, return_metadata=True)[1]
            body = path.read_bytes()[len(gguf.pack_header(table, metadata)) :]
            metadata["llama.rope.scaling.type"] = "yarn"
            metadata["llama.rope.scaling.factor"] = mx.array(2.0)
            self.samples.append((metadata, table, body))

    def files(self, draw):
        return {"input.gguf": damaged_gguf(draw, *draw.choice(self.samples), self.WORDS)}

    def read(self, folder):
        use_model(folder / "input.gguf")


class FolderModels:
    """A quantized model's folder, with a shard index, up to its logits."""

    share = 0.2
    WORDS = ("mistral", "qwen2", "qwen3", "yarn", "llama3", "linear", "sliding_window", "head_dim")

    def __init__(self, folder):
        source = tiny.write_model(folder / "source", **MODEL)
        model = convert(source, folder / "model", quantize="q4", q_group_size=32).path
        self.sample = {path.name: path.read_bytes() for path in sorted(model.iterdir())}
        self.sample["part.safetensors"] = self.sample.pop("model.safetensors")
        index = {"weight_map": {"model.norm.weight": "part.safetensors"}}
        self.sample["model.safetensors.index.json"] = json.dumps(index).encode()
        self.sample["generation_config.json"] = b'{"eos_token_id": [2], "top_k": 5}'
        rope = {"rope_type": "yarn", "factor": 2.0, "beta_fast": 32, "beta_slow": 1, "mscale": 1}
        config = json.loads(self.sample["config.json"]) | {"rope_scaling": rope}
        self.sample["config.json"] = json.dumps(config).encode()

    def files(self, draw):
        others = [name for name in self.sample if name.endswith(".json")]
        name = draw.choice([*others, "config.json", "config.json", "part.safetensors"])
        if name.endswith(".json"):
            data = in_json(draw, json.loads(self.sample[name]), self.WORDS)
        else:
            data = damaged_safetensors(draw, *split_safetensors(self.sample[name]))
        return self.sample | {name: data}

    def read(self, folder):
        use_model(folder)


class TableModels:
    """The config of a trained MLP, up to its predictions."""

    share = 0.2

    def __init__(self, folder):
        table, arrays = folder / "rows.csv", folder / "rows.npz"
        table.write_text(samples.as_csv(samples.houses(12)))
        mx.savez(arrays, x=mx.arange(48.0).reshape(12, 2, 2), y=mx.arange(12) % 2)
        self.samples = []
        for data, target in ((table, "price"), (table, "big"), (arrays, "y")):
            train_mlp(data, folder / target, target=target, hidden_dims=[2], steps=1)
            config = json.loads((folder / target / "config.json").read_text())
            self.samples.append(
                (data, config, (folder / target / "model.safetensors").read_bytes())
            )

    def files(self, draw):
        self.data, config, weights = draw.choice(self.samples)
        words = ["number", "date", "category", "values", "classes", "regression", "year", "dmy"]
        return {"config.json": in_json(draw, config, words), "model.safetensors": weights}

    def read(self, folder):
        predict(folder, self.data).to_csv()


TARGETS = {
    "npy": Npy,
    "npz": Npz,
    "safetensors": Safetensors,
    "gguf": Gguf,
    "pytorch": Pytorch,
    "idx": Idx,
    "tables": Tables,
    "rows": Rows,
    "prompts": Prompts,
    "adapters": Adapters,
    "tiktoken": Tiktoken,
    "checkpoints": Checkpoints,
    "gguf-models": GgufModels,
    "folder-models": FolderModels,
    "table-models": TableModels,
}
