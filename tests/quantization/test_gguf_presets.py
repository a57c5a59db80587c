"""Writing GGUF's types: the blocks, llama.cpp's mixtures, importance, budgets and resuming."""

import ctypes
import struct

import gguf
import numpy as np
import pytest
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite.convert import convert
from lazulite.convert.block_types import WRITABLE
from lazulite.convert.feedback import plan_feedback, round_with_feedback
from lazulite.convert.grids import quantize_matrix
from lazulite.convert.presets import MIXTURES
from lazulite.core.ops.block_types import BLOCK_TYPES

# The feed-forward layer's width is no multiple of 256.
SIZES = {"hidden_size": 256, "intermediate_size": 96, "num_attention_heads": 4}
WEIGHTS = {
    name: w / 6 if w.ndim == 2 else w
    for name, w in tiny.random_weights(tiny.CONFIG | SIZES).items()
}
QUERIES = "blk.0.attn_q.weight"


def decoded(matrix):
    return gguf.dequantize(np.array(matrix.data), gguf.GGMLQuantizationType[matrix.type_name])


def squared(a):
    return np.square(a, dtype=np.float64).sum()


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def types_of(path):
    return {name: tensor.tensor_type.name for name, tensor in tensors_of(path).items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), WEIGHTS, **SIZES)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    words = np.random.default_rng(0).choice(["ant", "bee", "cat", "eel"], 200)
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(" ".join(words))
    return path


@pytest.mark.parametrize("name", WRITABLE)
def test_blocks_decode_to_the_weights(name):
    w = np.random.default_rng(1).normal(size=(21, 512)).astype(np.float32) / 40
    w[0], w[1], w[2], w[3, :256] = 0, 0.25, -0.25, abs(w[3, :256])
    errors = decoded(quantize_matrix(mx.array(w), BLOCK_TYPES[name])) - w
    assert not errors[0].any() and abs(errors[1:3]).max() < 0.005
    # An even grid of b bits leaves about 2 / 4**b of a normal distribution's energy.
    assert squared(errors[3:]) < 2.2 / 4 ** int(name.lstrip("IQ")[0]) * squared(w[3:])


def test_weights_that_no_scale_holds_are_refused():
    for value in (np.nan, np.inf, 1e12):
        w = np.ones((2, 256), np.float32)
        w[1, 7] = value
        with pytest.raises(ValueError, match="not finite, or are too large"):
            quantize_matrix(mx.array(w), BLOCK_TYPES["Q4_K"])


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "Q4_K", "Q6_K", "IQ4_XS"])
def test_importance_and_feedback_each_lessen_the_error_of_the_outputs(name):
    rng, kind = np.random.default_rng(2), BLOCK_TYPES[name]
    x = rng.normal(size=(3000, 40)) @ rng.normal(size=(40, 512)) + rng.normal(size=(3000, 512))
    seen, unseen = np.split((x * rng.lognormal(size=512)).astype(np.float32), [2800])
    w, moments = mx.array(rng.normal(size=(19, 512)), mx.float32), mx.array(seen.T @ seen)
    plain, weighted, fed = (
        squared(unseen @ (decoded(matrix) - np.array(w)).T)
        for matrix in (
            quantize_matrix(w, kind),
            quantize_matrix(w, kind, moments.diagonal()),
            round_with_feedback(w, plan_feedback(moments, len(seen)), kind),
        )
    )
    assert weighted < 0.8 * plain and fed < 0.5 * weighted


def test_presets_are_llama_quantizes_mixtures_with_less_error(folder, tmp_path, reference):
    api = reference("llama_cpp")
    dense, theirs = convert(folder, tmp_path / "dense.gguf").path, tmp_path / "theirs.gguf"
    exact = tensors_of(dense)

    def error(path):
        pairs = ((t, exact[name].data) for name, t in tensors_of(path).items())
        return sum(squared(gguf.dequantize(t.data, t.tensor_type) - w) for t, w in pairs)

    for name, (number, _) in MIXTURES.items():
        options = api.llama_model_quantize_default_params()
        options.ftype, options.nthread = getattr(api, f"LLAMA_FTYPE_MOSTLY_{name}"), 1
        assert api.llama_model_quantize(bytes(dense), bytes(theirs), ctypes.byref(options)) == 0
        ours = convert(folder, tmp_path / "ours.gguf", quantize=name.lower(), force=True).path
        assert types_of(ours) == types_of(theirs), name
        assert (
            gguf.GGUFReader(ours).fields["general.file_type"].contents() == options.ftype == number
        )
        assert error(ours) < error(theirs), name


def test_q4_is_q4_k_m_and_names_need_gguf(folder, tmp_path):
    plain, named = (convert(folder, tmp_path / f"{q}.gguf", quantize=q) for q in ("q4", "Q4_k_M"))
    assert types_of(plain.path) == types_of(named.path)
    assert types_of(plain.path)[QUERIES] == "Q4_K"
    stored = tensors_of(plain.path).values()
    bits = 8 * sum(t.n_bytes for t in stored) / sum(t.n_elements for t in stored)
    assert plain.bits_per_weight == pytest.approx(bits, abs=1e-3)
    for dest, options, message in [
        ("a", {"quantize": "q4_k_m"}, "only a .gguf file"),
        ("a.gguf", {"quantize": "q7_k"}, "no preset 'q7_k'"),
        ("a.gguf", {"quantize": "q5_k_m", "q_bits": 4}, "sets the bits"),
        ("a.gguf", {"q_bits": 6}, "only to 4 or 8"),
        ("a.gguf", {"quantize": "q4", "bits_per_weight": 4}, "or else a preset"),
        ("a.gguf", {"bits_per_weight": 2}, r"at least 2\.\d+ bits"),
        ("a.gguf", {"bits_per_weight": float("nan")}, "positive number"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert(folder, tmp_path / dest, **options)
        assert not (tmp_path / dest).exists()


def write_dat(path, name, means):
    head = struct.pack(f"<ii{len(name)}sii", 1, len(name), name.encode(), 4, len(means))
    path.write_bytes(head + (4 * means).tobytes())
    return path


def test_importance_matrices_of_both_formats(folder, tmp_path):
    means = np.where(np.arange(256) % 16, 1, 1024).astype(np.float32)
    writer = gguf.GGUFWriter(tmp_path / "new.imatrix", "imatrix")
    writer.add_tensor(f"{QUERIES}.in_sum2", 8 * means[None])
    writer.add_tensor(f"{QUERIES}.counts", np.full((1, 1), 8, np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()

    def queries(**options):
        tensor = tensors_of(convert(folder, tmp_path / "a.gguf", force=True, **options).path)[
            QUERIES
        ]
        return np.array(gguf.dequantize(tensor.data, tensor.tensor_type))

    exact, plain = queries(), queries(quantize="q4")
    guided = queries(imatrix=tmp_path / "new.imatrix")
    assert squared((guided - exact)[:, ::16]) < 0.3 * squared((plain - exact)[:, ::16])
    old = write_dat(tmp_path / "old.dat", QUERIES, means)
    np.testing.assert_array_equal(queries(imatrix=old), guided)

    (tmp_path / "cut.dat").write_bytes(old.read_bytes()[:-9])
    for path, message in [
        (tmp_path / "cut.dat", "cut short"),
        (tmp_path / "a.gguf", "not an importance matrix"),
        (write_dat(tmp_path / "narrow.dat", QUERIES, means[:128]), "has 128 numbers"),
        (write_dat(tmp_path / "other.dat", "blk.9.x", means), "names no matrix"),
        (write_dat(tmp_path / "negative.dat", QUERIES, -means), "negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            queries(imatrix=path)


@pytest.mark.parametrize("dest", ["folder", "file.gguf"])
def test_a_budget_is_kept_and_spent_where_errors_matter(tmp_path, dest):
    # Nothing that the second block's feed-forward layer computes reaches the output.
    idle = "model.layers.1.mlp.down_proj.weight"
    source = tiny.write_model(tmp_path / "source", WEIGHTS | {idle: 0 * WEIGHTS[idle]}, **SIZES)
    result = convert(source, tmp_path / dest, bits_per_weight=5.1)
    assert 5 < result.bits_per_weight <= 5.1
    first, second = (block.mlp.up_proj for block in lazulite.load(result.path)[0].blocks[:2])
    assert first.weight.nbytes > 1.4 * second.weight.nbytes


@pytest.mark.parametrize("dest", ["folder", "file.gguf"])
def test_a_stopped_calibration_resumes_with_the_same_result(folder, text, tmp_path, caplog, dest):
    def stop(done, total):
        if done:
            raise KeyboardInterrupt

    def contents(**options):
        path = convert(folder, tmp_path / dest, calibrate=text, force=True, **options).path
        assert [entry.name for entry in tmp_path.iterdir()] == [dest]
        return (path / "model.safetensors" if path.is_dir() else path).read_bytes()

    whole = contents()
    for stopped, is_resumed in [("q8", False), ("q4", True)]:
        with pytest.raises(KeyboardInterrupt):
            contents(quantize=stopped, progress=stop)
        assert contents() == whole
        assert ("Resuming the calibration after block 1" in caplog.text) == is_resumed
