"""Each input format, as its own writer makes it."""

import ctypes
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import gguf
import numpy as np
import pytest
import sentencepiece
from conversion import samples
from conversion.samples import CONFIG, TEXTS, logits, relative_error
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite import nn
from lazulite.convert import convert, inspect
from lazulite.formats import read_checkpoint, read_tokenizer
from lazulite.text import Tokenizer

PARAMS = {"dim": 96, "n_layers": 2, "n_heads": 6, "n_kv_heads": 2, "vocab_size": -1}
TUTORIAL_NAMES = {
    "model.embed_tokens": "embedding",
    "lm_head": "out_proj",
    "model.": "",
    "self_attn.q_proj": "attention.query_proj",
    "self_attn.k_proj": "attention.key_proj",
    "self_attn.v_proj": "attention.value_proj",
    "self_attn.o_proj": "attention.out_proj",
    "mlp.gate_proj": "linear1",
    "mlp.up_proj": "linear2",
    "mlp.down_proj": "linear3",
    "input_layernorm": "norm1",
    "post_attention_layernorm": "norm2",
}


def as_torch(torch, weights):
    return {name: torch.from_numpy(weight) for name, weight in weights.items()}


def write_meta(torch, folder, shards=1, embedding_axis=1, config=CONFIG, **params):
    folder.mkdir(parents=True)
    parts = [{"rope.freqs": torch.ones(8)} for _ in range(shards)]
    for name, whole in as_torch(torch, samples.in_meta_order(config)).items():
        axis = embedding_axis if "embed" in name else int("o_proj" in name or "down" in name)
        pieces = whole.chunk(shards, axis) if whole.ndim == 2 else [whole] * shards
        for part, piece in zip(parts, pieces, strict=True):
            part[samples.renamed(name, samples.META_NAMES)] = piece.clone()
    for number, part in enumerate(parts):
        torch.save(part, folder / f"consolidated.{number:02}.pth")
    tiny.write_json(folder / "params.json", PARAMS | params)
    return folder


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_files_whole_and_sharded(zipped, folder, expected, reference):
    torch = reference("torch")
    (folder / "model.safetensors").unlink()
    tensors = as_torch(torch, samples.weights())
    # A transposed view, a slice of a larger storage, and a parameter.
    head, norm = tensors["lm_head.weight"], tensors["model.norm.weight"]
    tensors["lm_head.weight"] = head.T.contiguous().T
    tensors["model.norm.weight"] = torch.cat([norm * 0, norm])[len(norm) :]
    tensors["model.embed_tokens.weight"] = torch.nn.Parameter(tensors["model.embed_tokens.weight"])
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert relative_error(logits(folder), expected) < 1e-5

    (folder / "pytorch_model.bin").unlink()
    places = {name: f"pytorch_model-0000{n % 2 + 1}-of-00002.bin" for n, name in enumerate(tensors)}
    for file in set(places.values()):
        part = {name: tensors[name] for name in tensors if places[name] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=zipped)
    tiny.write_json(folder / "pytorch_model.bin.index.json", {"weight_map": places})
    assert relative_error(logits(folder), expected) < 1e-5


def test_bfloat16_is_exact_and_pytorch_is_not_imported(folder, reference):
    torch = reference("torch")
    module = torch.nn.Linear(2, 1, bias=False, dtype=torch.bfloat16)
    module.weight.data[0] = torch.tensor([1.5, 2**20])
    torch.save({"epoch": 3, "seen": {1, 2}, "model": module.state_dict()}, folder / "saved.pth")
    # An archiver may have packed the file again, compressed.
    with (
        zipfile.ZipFile(folder / "saved.pth") as plain,
        zipfile.ZipFile(folder / "packed.pth", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    assert read_checkpoint(folder / "packed.pth").tensors["weight"].tolist() == [[1.5, 2**20]]
    program = (
        "import sys; from lazulite.formats import read_checkpoint;"
        "w = read_checkpoint(sys.argv[1]).tensors['weight'];"
        "print(w.dtype.name, w.tolist(), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, folder / "saved.pth"])
    assert output == b"bfloat16 [[1.5, 1048576.0]] False\n"


def test_a_pickle_runs_nothing_and_a_damaged_one_is_named(folder, reference):
    torch, file = reference("torch"), folder / "saved.pth"

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    for save in (torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))):
        save({"weight": MakesAFolder()}, file)
        with pytest.raises(ValueError, match=r"saved\.pth holds a \w+\.mkdir, and only tensors"):
            read_checkpoint(file)
    assert not (folder / "made").exists()

    torch.save(torch.nn.Linear(2, 2), file)
    with pytest.raises(ValueError, match=r"Linear.*state_dict"):
        read_checkpoint(file)
    torch.save([1, 2], file)
    with pytest.raises(ValueError, match="holds no dict of tensors"):
        read_checkpoint(file)
    for zipped in (True, False):
        torch.save({"weight": torch.ones(500)}, file, _use_new_zipfile_serialization=zipped)
        whole = file.read_bytes()
        for length in (0, 1, 40, 200, len(whole) - 30):
            file.write_bytes(whole[:length])
            with pytest.raises(ValueError, match=r"saved\.pth (is|ends)"):
                read_checkpoint(file)


@pytest.mark.parametrize(("shards", "embedding_axis"), [(1, 0), (2, 1), (2, 0)])
def test_meta_checkpoints(shards, embedding_axis, tmp_path, expected, reference):
    folder = write_meta(reference("torch"), tmp_path / "llama/7B", shards, embedding_axis)
    (tmp_path / "llama/tokenizer.model").write_bytes(tiny.sentencepiece_model())
    assert relative_error(logits(folder), expected) < 1e-5
    assert relative_error(logits(folder / "consolidated.00.pth"), expected) < 1e-5
    theirs = sentencepiece.SentencePieceProcessor(model_proto=tiny.sentencepiece_model())
    assert lazulite.load(folder)[1].encode(TEXTS[0]) == theirs.encode(TEXTS[0], add_bos=True)

    convert(folder, tmp_path / "out")
    tiny.write_model(tmp_path / "original", samples.weights(), **CONFIG)
    assert samples.stored(tmp_path / "out") == samples.stored(tmp_path / "original")
    if shards > 1:
        (folder / "consolidated.01.pth").unlink()
        with pytest.raises(ValueError, match="A shard may be missing"):
            lazulite.load(folder)


def test_llama_3_in_metas_form(tmp_path, reference):
    original = samples.trained_tokenizer("llama-bpe")
    config = CONFIG | {"vocab_size": 640, "rope_theta": 500_000.0}
    folder = write_meta(
        reference("torch"), tmp_path / "meta", config=config, rope_theta=5e5, use_scaled_rope=True
    )
    count = samples.write_tiktoken(folder / "tokenizer.model", original)
    model, tokenizer = lazulite.load(folder)
    for text in TEXTS[:2]:
        ranks = [token - len(tiny.SPECIALS) for token in original.encode(text).ids]
        assert tokenizer.encode(text) == [count, *ranks]
        assert tokenizer.decode(ranks) == text
    assert tokenizer.encode("<|start_header_id|><|eot_id|>", False) == [count + 6, count + 9]
    assert tokenizer.eos_token_ids == {count + 1, count + 8, count + 9}

    scaling = samples.LLAMA3_ROPE | {"original_max_position_embeddings": 8192}
    config |= {"rope_scaling": scaling, "max_position_embeddings": 131_072}
    assert model.config == lazulite.load(samples.write_model(tmp_path / "hf", **config))[0].config
    for name in ("out", "out.gguf"):
        again, exported = lazulite.load(convert(folder, tmp_path / name).path)
        assert again.config == model.config
        assert exported.eos_token_ids == tokenizer.eos_token_ids
    with samples.llama_cpp_model(reference, tmp_path / "out.gguf") as peer:
        assert all(samples.llama_cpp_tokens(peer, t) == tokenizer.encode(t) for t in TEXTS)

    for text, message in [
        ("IQ== 0\nIg", "no token and rank on line 2"),
        ("IQ== 0\n", "lacks some"),
    ]:
        (folder / "tokenizer.model").write_text(text)
        with pytest.raises(ValueError, match=message):
            lazulite.load(folder)


def test_npz_under_each_set_of_names(folder, tmp_path, expected):
    (folder / "model.safetensors").unlink()
    np.savez_compressed(folder / "weights.npz", **samples.weights())
    assert relative_error(logits(folder), expected) < 1e-5

    for table in (samples.META_NAMES, TUTORIAL_NAMES):
        named = {samples.renamed(name, table): w for name, w in samples.in_meta_order().items()}
        np.savez(folder / "weights.npz", **named)
        for config in (CONFIG, PARAMS):
            tiny.write_json(folder / "config.json", config)
            assert relative_error(logits(folder / "weights.npz"), expected) < 1e-5
    (folder / "config.json").unlink()
    with pytest.raises(ValueError, match=r"how many heads.*params\.json"):
        logits(folder / "weights.npz")


def test_the_tutorials_npz_needs_no_settings(tmp_path, run):
    config = CONFIG | {"hidden_size": 256, "num_attention_heads": 2, "num_hidden_layers": 1}
    named = {
        samples.renamed(n, TUTORIAL_NAMES): w for n, w in samples.in_meta_order(config).items()
    }
    np.savez(tmp_path / "llama.npz", **named)
    expected = tiny.numpy_logits(config, samples.weights(config), samples.TOKENS)
    assert relative_error(logits(tmp_path / "llama.npz"), expected) < 1e-5

    command = ["generate", "--model", tmp_path / "llama.npz", "-p", "Hi", "-m", 2]
    assert "Name one with --tokenizer" in run(*command).stderr
    (tmp_path / "vocabulary.model").write_bytes(tiny.sentencepiece_model())
    assert run(*command, "--tokenizer", tmp_path / "vocabulary.model").exit_code == 0


def test_mlx_folders_with_mixed_quantization(folder, tmp_path, reference, choose_bits):
    choose_bits(16)
    mlx, mlx_lm = reference("mlx.core"), reference("mlx_lm")

    def choice(path, *_):
        return {"bits": 6, "group_size": 64} if "down_proj" in path else "k_proj" not in path

    out = tmp_path / "mlx"
    mlx_lm.convert(str(folder), str(out), quantize=True, q_group_size=32, quant_predicate=choice)
    theirs = np.array(mlx_lm.load(str(out))[0](mlx.array([samples.TOKENS]))[0])
    dense = convert(out, tmp_path / "dense", dequantize=True).path
    assert relative_error(logits(dense), theirs) < 1e-5
    # Products with packed weights round the activations to 16 bits.
    assert relative_error(logits(out), theirs) < 3e-4
    layer = lazulite.load(out)[0].model.layers[0]
    assert (layer.mlp.down_proj.bits, layer.mlp.up_proj.bits) == (6, 4)
    assert type(layer.self_attn.k_proj) is nn.Linear

    for entry, message in [
        ({"bits": 8, "group_size": 32}, "does not have 8 bits in groups of 32"),
        ({"bits": 4, "group_size": 32, "mode": "mxfp6"}, 'mode to "mxfp6"'),
    ]:
        tiny.edit_json(out / "config.json", quantization=entry)
        with pytest.raises(ValueError, match=message):
            read_checkpoint(out)


def test_gguf_brings_its_tokenizer_and_template(tmp_path, expected, reference):
    path = samples.write_gguf(tmp_path / "a.gguf")
    assert relative_error(logits(path), expected) < 1e-5
    assert relative_error(logits(tmp_path), expected) < 1e-5
    tokenizer = lazulite.load(path)[1]
    assert (tokenizer.chat_template, tokenizer.eos_token_ids) == (tiny.TEMPLATE, {tiny.EOS})
    assert Tokenizer(read_tokenizer(path)).vocab_size == 320
    assert tokenizer.decode(tokenizer.encode(TEXTS[1]), skip_special_tokens=True) == TEXTS[1]
    with samples.llama_cpp_model(reference, path) as peer:
        for text in TEXTS:
            assert tokenizer.encode(text, False) == samples.llama_cpp_tokens(peer, text, False)

    shutil.copy(path, tmp_path / "b.gguf")
    with pytest.raises(FileNotFoundError, match=r"2 GGUF models.*a\.gguf, b\.gguf"):
        read_checkpoint(tmp_path)


def test_gguf_split_into_files(tmp_path, expected):
    samples.write_gguf(tmp_path / "a.gguf", split_max_tensors=8)
    assert relative_error(logits(tmp_path / "a-00001-of-00003.gguf"), expected) < 1e-5
    (tmp_path / "a-00002-of-00003.gguf").unlink()
    with pytest.raises(FileNotFoundError, match="a-00002-of-00003"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("mixture", ["Q2_K", "Q4_K_M", "Q5_0"])
def test_what_llama_cpp_quantized_stays_quantized(
    mixture, tmp_path, reference, caplog, choose_bits
):
    choose_bits(16)
    llama_cpp = reference("llama_cpp")
    config = CONFIG | {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
    source, path = samples.write_gguf(tmp_path / "dense.gguf", config), tmp_path / "small.gguf"
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = gguf.LlamaFileType[f"MOSTLY_{mixture}"], 1
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)) == 0

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    decoded = {
        t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors
    }
    dense = {n: decoded[names.get_name(n, [".weight"])] for n in samples.weights(config)}
    for name in (name for name in dense if "q_proj" in name or "k_proj" in name):
        dense[name] = dense[name].reshape(-1, 32, 2, 256).swapaxes(1, 2).reshape(-1, 256)
    expected = tiny.numpy_logits(config, dense, samples.TOKENS)

    model, _ = lazulite.load(path)
    assert not any(type(layer) in (nn.Linear, nn.Embedding) for layer in model.modules())
    assert relative_error(np.array(model(mx.array([samples.TOKENS]))[0]), expected) < 1e-3
    convert(path, tmp_path / "dense", dequantize=True)
    assert relative_error(logits(tmp_path / "dense"), expected) < 1e-4
    assert not caplog.text

    convert(path, tmp_path / "mlx")
    assert "quantized again, to 8 bits, because MLX has no groups of 16" in caplog.text
    assert not any(tensor.type.endswith("/16") for tensor in inspect(tmp_path / "mlx").tensors)
    for name, found in read_checkpoint(tmp_path / "mlx").tensors.items():
        if len(found.shape) == 2:
            assert relative_error(np.array(found.dense()), dense[name]) < 0.08


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.add_string("general.architecture", "gemma"), '"gemma", but only .*llama'),
        (lambda w: w.add_expert_count(8), "lacks the setting llama.expert_used_count"),
        (lambda w: w.add_rope_dimension_count(8), "only the head size, 16"),
        (lambda w: w.add_string("llama.rope.scaling.type", "longrope"), '"longrope"'),
        (lambda w: w.add_tensor("rope_freqs.weight", np.float32([2, 1] * 4)), "not LLaMA 3's"),
        (lambda w: w.add_token_scores([0.0]), "an entry for each of the 384 tokens"),
        (lambda w: w.add_tokenizer_model("rwkv"), r'model to "rwkv".*--tokenizer'),
    ],
)
def test_a_gguf_that_cannot_run_is_refused_but_can_be_inspected(edit, message, tmp_path):
    path = samples.write_gguf(tmp_path / "a.gguf", edit=edit)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        lazulite.load(path)
    assert inspect(path).parameters == sum(w.size for w in samples.weights().values())
