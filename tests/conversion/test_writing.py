"""Each output format, read back by us and by the tools that it is for."""

import itertools
import shutil

import gguf
import numpy as np
import pytest
import safetensors.numpy
from conversion import samples
from conversion.samples import MESSAGES, TEXTS, TOKENS, logits, relative_error
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite import nn
from lazulite.convert import convert, inspect, save_model
from lazulite.engine import Sampling
from lazulite.formats import read_checkpoint, saving

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
RELATIVES = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama 3": ("llama", {"rope_parameters": samples.LLAMA3_ROPE | {"rope_theta": 5e4}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": YARN | {"attention_factor": 1.5}}),
    "sliding mistral": ("mistral", {"sliding_window": 4}),
    "sliding qwen2": (
        "qwen2",
        {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1},
    ),
}


def transformers_logits(reference, folder):
    torch = reference("torch")
    load = reference("transformers").AutoModelForCausalLM.from_pretrained
    model, notes = load(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(notes.values())
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0].numpy()


def gguf_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_unquantized_round_trips_keep_every_bit(dtype, tmp_path, caplog):
    source = samples.write_model(tmp_path / "model", rope_scaling=samples.LLAMA3_ROPE)
    tiny.edit_json(source / "tokenizer_config.json", chat_template=None)
    (source / "chat_template.jinja").write_text("é " + tiny.TEMPLATE, "utf-8")
    generation = {"eos_token_id": [5, 7, 9, 11], "temperature": 0.6, "top_p": 0.9}
    tiny.write_json(source / "generation_config.json", generation)
    first = path = convert(source, tmp_path / "first", dtype=dtype).path
    model, original = lazulite.load(first)

    for name in ("a.gguf", "b.npz", "c.gguf", "d", "e.npz", "last"):
        path = convert(path, tmp_path / name / name).path
        again, tokenizer = lazulite.load(path)
        assert again.config == model.config
        assert tokenizer.eos_token_ids == {2, 5, 7, 9, 11}
        assert tokenizer.default_sampling == Sampling(temp=0.6, top_p=0.9)
        assert tokenizer.chat_template == "é " + tiny.TEMPLATE
        assert list(map(tokenizer.encode, TEXTS)) == list(map(original.encode, TEXTS))
        assert np.array_equal(logits(path), logits(first))
    assert samples.stored(path) == samples.stored(first)
    assert {t.type for t in inspect(path).tensors} == {dtype}
    assert not caplog.text


def matrices(path):
    tensors = read_checkpoint(path).tensors.items()
    return {name: np.array(t.dense()) for name, t in tensors if len(t.shape) == 2}


@pytest.mark.parametrize("preset", ["q4", "q8"])
def test_quantized_round_trips_keep_the_logits(preset, folder, tmp_path, expected, choose_bits):
    choose_bits(16)
    for first in ("q", "q.gguf"):
        # GGUF gets back from a folder only the types that hold an affine matrix exactly.
        named = f"{preset}_0" if first == "q.gguf" else preset
        path = convert(folder, tmp_path / first, quantize=named).path
        quantized, values = logits(path), matrices(path)
        assert 1e-4 < relative_error(quantized, expected) < {"q4": 0.35, "q8": 0.03}[preset]
        for name in ("a.npz", "b", "c.gguf")[: 3 if first == "q.gguf" else 2]:
            path = convert(path, tmp_path / name, force=True).path
            np.testing.assert_equal(matrices(path), values)
            # An affine embedding rounds its rows to float16, which blocks do not.
            if name.endswith(".gguf") == first.endswith(".gguf"):
                assert np.array_equal(logits(path), quantized)
            assert relative_error(logits(path), quantized) < 2e-3
        convert(path, tmp_path / "dense", dequantize=True, force=True)
        assert "quantization" not in samples.read_json(tmp_path / "dense/config.json")
        assert relative_error(logits(tmp_path / "dense"), quantized) < 2e-3
    assert np.array_equal(logits(folder, quantize=preset), logits(tmp_path / "q"))


def test_each_heads_rows_are_interleaved_in_gguf(tmp_path):
    source = tiny.write_model(tmp_path / "model")
    weights = safetensors.numpy.load_file(source / "model.safetensors")
    reader = gguf.GGUFReader(convert(source, tmp_path / "a.gguf").path)
    found = {tensor.name: tensor.data for tensor in reader.tensors}
    for part, heads in (("q", 6), ("k", 2)):
        rows = [8 * head + row for head in range(heads) for row in (0, 4, 1, 5, 2, 6, 3, 7)]
        original = weights[f"model.layers.1.self_attn.{part}_proj.weight"]
        assert np.array_equal(found[f"blk.1.attn_{part}.weight"], original[rows])


def test_mlxs_traditional_rope_is_undone(folder, expected, tmp_path):
    tiny.write_model(folder, samples.in_meta_order(), **samples.CONFIG, rope_traditional=True)
    for name in ("out", "out.gguf"):
        assert relative_error(logits(convert(folder, tmp_path / name).path), expected) < 1e-5
    assert "rope_traditional" not in samples.read_json(tmp_path / "out/config.json")


@pytest.mark.parametrize("name", RELATIVES)
def test_relatives_agree_with_transformers_and_llama_cpp(name, tmp_path, reference):
    family, settings = RELATIVES[name]
    expected = samples.write_relative(reference, tmp_path / "model", family, **settings)
    model, _ = lazulite.load(tmp_path / "model")
    cache = model.make_cache()
    steps = [model(mx.array([part]), cache)[0] for part in (TOKENS[:7], TOKENS[7:8], TOKENS[8:])]
    assert relative_error(np.concatenate(steps), expected) < 1e-5

    tokens = TOKENS
    if name.startswith("sliding"):
        with pytest.raises(ValueError, match=r"sliding window.*max_position_embeddings to 4 "):
            convert(tmp_path / "model", tmp_path / "a.gguf")
        tiny.edit_json(tmp_path / "model/config.json", max_position_embeddings=4)
        tokens = TOKENS[:4]
    within = slice(len(tokens))
    path = convert(tmp_path / "model", tmp_path / "a.gguf").path
    assert relative_error(logits(path, tokens), expected[within]) < 1e-5
    back = transformers_logits(reference, convert(path, tmp_path / "back").path)
    assert relative_error(back[within], expected[within]) < 1e-5
    with samples.llama_cpp_model(reference, path) as peer:
        # Its cache is float16.
        assert relative_error(samples.llama_cpp_logits(peer)[within], expected[within]) < 3e-3


def test_llama_3s_settings_are_recovered_from_its_factors(folder, tmp_path):
    for original, high, theta in itertools.product((8, 100, 8192, 10**6), (1.1, 4, 50), (1e2, 5e5)):
        scaling = {"original_max_position_embeddings": original, "high_freq_factor": high}
        scaling = samples.LLAMA3_ROPE | scaling
        tiny.edit_json(folder / "config.json", rope_scaling=scaling, rope_theta=theta)
        path = convert(folder, tmp_path / "a.gguf", force=True).path
        ours, theirs = (lazulite.load(x)[0].config.rope.frequencies for x in (folder, path))
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "kind", "tolerance"),
    [
        ({"dtype": "float16"}, "F16", 3e-3),
        ({"dtype": "bfloat16"}, "BF16", 2e-2),
        # llama.cpp rounds the activations to 8 bits.
        ({"quantize": "q8"}, "Q8_0", 3e-2),
        ({"q_bits": 4}, "Q4_0", 3e-2),
        ({"quantize": "q5_1"}, "Q5_1", 3e-2),
    ],
)
def test_llama_cpp_runs_each_type(options, kind, tolerance, folder, tmp_path, reference):
    path = convert(folder, tmp_path / "a.gguf", **options).path
    types = gguf_types(path)
    assert {types[name] for name in types if "norm" in name} == {"F32"}
    assert {types[name] for name in types if "blk" in name and "norm" not in name} == {kind}
    with samples.llama_cpp_model(reference, path) as peer:
        assert int(peer.metadata["general.file_type"]) == gguf.LlamaFileType[f"MOSTLY_{kind}"]
        assert relative_error(samples.llama_cpp_logits(peer), logits(path)) < tolerance


@pytest.mark.parametrize(
    "kind", ["gpt-2", "smollm", "llama-bpe", "qwen2", "sentencepiece", "from sentencepiece"]
)
def test_other_tools_tokenize_as_we_do(kind, tmp_path, reference):
    load_theirs = reference("transformers").AutoTokenizer.from_pretrained
    source = samples.write_model(tmp_path / "model", kind.removeprefix("from "))
    tiny.write_json(source / "generation_config.json", {"eos_token_id": [0, 2]})
    if kind == "from sentencepiece":
        tiny.edit_json(
            source / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=True
        )
        load_theirs(source).backend_tokenizer.save(str(source / "tokenizer.json"))
        assert read_checkpoint(source).tokenizer.kind == "tokenizers"
    tokenizer = lazulite.load(source)[1]
    texts = [TEXTS[0], TEXTS[1].lstrip(), TEXTS[2]]
    expected = [tokenizer.encode(text, False) for text in texts]

    path = convert(source, tmp_path / "a.gguf").path
    assert [lazulite.load(path)[1].encode(text, False) for text in texts] == expected
    with samples.llama_cpp_model(reference, path) as peer:
        assert [samples.llama_cpp_tokens(peer, text, False) for text in texts] == expected
        assert samples.llama_cpp_tokens(peer, texts[0]) == tokenizer.encode(texts[0])
        assert peer.metadata["tokenizer.chat_template"] == tiny.TEMPLATE
        assert peer.metadata["tokenizer.ggml.pre"] == ("default" if "piece" in kind else kind)
        vocabulary = reference("llama_cpp").llama_model_get_vocab(peer.model)
        ends = [t for t in range(9) if reference("llama_cpp").llama_vocab_is_eog(vocabulary, t)]
        assert ends == [0, 2]

    theirs = load_theirs(convert(path, tmp_path / "back").path)
    assert [theirs.encode(text, add_special_tokens=False) for text in texts] == expected
    assert theirs.encode(texts[0]) == tokenizer.encode(texts[0])
    rendered = theirs.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert rendered == tokenizer.render_chat(MESSAGES)


def test_what_gguf_cannot_describe_is_refused(folder, tmp_path):
    def export():
        convert(folder, tmp_path / "a.gguf", force=True)

    tiny.edit_json(folder / "config.json", rope_scaling=YARN | {"beta_fast": 4})
    with pytest.raises(ValueError, match="GGUF cannot describe the yarn RoPE"):
        export()
    (folder / "tokenizer.json").unlink()
    with pytest.raises(FileNotFoundError, match="no tokenizer"):
        export()


def test_transformers_and_mlx_lm_load_our_shards(
    folder, tmp_path, expected, reference, monkeypatch, choose_bits
):
    choose_bits(16)
    mlx, mlx_lm = reference("mlx.core"), reference("mlx_lm")
    monkeypatch.setattr(saving, "SHARD_BYTES", 50_000)
    dense = convert(folder, tmp_path / "dense").path
    assert len(list(dense.glob("model-*-of-*.safetensors"))) > 3
    assert relative_error(transformers_logits(reference, dense), expected) < 1e-5

    convert(folder, tmp_path / "q4", quantize="q4")
    convert(folder, tmp_path / "q3", q_bits=3, q_group_size=128)
    convert(convert(folder, tmp_path / "a.gguf", quantize="q4").path, tmp_path / "from-gguf")
    for name in ("dense", "q4", "q3", "from-gguf"):
        theirs = mlx_lm.load(str(tmp_path / name))[0](mlx.array([TOKENS]))[0]
        assert relative_error(np.array(theirs), logits(tmp_path / name)) < 2e-3


@pytest.mark.parametrize("name", ["llama 3", "qwen2"])
def test_rope_parameters_reach_mlx_lm_and_transformers(name, tmp_path, reference):
    family, settings = RELATIVES[name]
    expected = samples.write_relative(reference, tmp_path / "model", family, **settings)
    assert "rope_theta" not in samples.read_json(tmp_path / "model/config.json")
    out = convert(tmp_path / "model", tmp_path / "out").path
    theirs = reference("mlx_lm").load(str(out))[0](reference("mlx.core").array([TOKENS]))[0]
    assert relative_error(np.array(theirs), expected) < 1e-5
    assert relative_error(transformers_logits(reference, out), expected) < 1e-5


def test_values_past_float16_are_kept_or_refused(folder, tmp_path):
    weights = {name: mx.array(w, mx.bfloat16) for name, w in samples.weights().items()}
    weights["lm_head.weight"][0, :2] = mx.array([1.5, 2**20])
    mx.save_safetensors(folder / "model.safetensors", weights)
    kept = read_checkpoint(convert(folder, tmp_path / "a.gguf").path).tensors["lm_head.weight"]
    assert kept[0, :2].tolist() == [1.5, 2**20]
    with pytest.raises(ValueError, match=r"lm_head\.weight has values too large for float16"):
        convert(folder, tmp_path / "out", dtype="float16")


@pytest.mark.real_model
def test_llama_cpp_answers_from_smollm2_as_we_do(tmp_path, reference):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    path = convert(name, tmp_path / "a.gguf", dtype="float32").path
    model, tokenizer = lazulite.load(path)
    original = lazulite.load(name)[1]
    with samples.llama_cpp_model(reference, path) as peer:
        for text in TEXTS:
            ids = original.encode(text)
            assert samples.llama_cpp_tokens(peer, text) == tokenizer.encode(text) == ids
        reply = peer.create_chat_completion(MESSAGES, temperature=0, max_tokens=12)
    ours = lazulite.generate(model, tokenizer, MESSAGES, max_tokens=12)
    assert reply["choices"][0]["message"]["content"] == ours


def test_numpy_and_mlx_load_our_npz(folder, tmp_path, reference):
    path = convert(folder, tmp_path / "a.npz").path
    for loaded in (dict(np.load(path)), reference("mlx.core").load(str(path))):
        assert all(np.array_equal(loaded[name], w) for name, w in samples.weights().items())


def test_a_width_that_no_group_divides_stays_dense_and_is_reported(tmp_path, caplog):
    source = samples.write_model(tmp_path / "model", intermediate_size=80)
    for name, dense in (("q", "float32"), ("q.gguf", "F32")):
        caplog.clear()
        path = convert(source, tmp_path / name, quantize="q8").path
        left = [t.name for t in inspect(path).tensors if t.type == dense and len(t.shape) == 2]
        assert len(left) == 2 and all("down" in name for name in left)
        assert left[0] in caplog.text or left[1] in caplog.text
        assert relative_error(logits(path), logits(source)) < 0.03


def test_a_model_in_memory_is_saved_and_moves_to_gguf(folder, tmp_path, caplog, choose_bits):
    choose_bits(16)
    model, _ = lazulite.load(folder, dtype="float16")
    nn.quantize(model, 32, 4, class_predicate=lambda path, _: path.endswith("_proj"))
    nn.quantize(model, 32, 6)
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    save_model(tmp_path / "run", model, read_checkpoint(folder))
    assert (tmp_path / "run/checkpoints").is_dir()
    shutil.rmtree(folder)
    tokens = mx.array([TOKENS])
    assert mx.array_equal(lazulite.load(tmp_path / "run")[0](tokens), model(tokens))

    path = convert(tmp_path / "run", tmp_path / "a.gguf").path
    assert set(gguf_types(path).values()) == {"F32", "Q4_1", "Q8_0"}
    assert "2 matrices were quantized again" in caplog.text
    assert relative_error(logits(path), logits(tmp_path / "run")) < 0.03
