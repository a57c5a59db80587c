"""Adapters as GGUF files, of every family: ours in llama.cpp, and back."""

import pytest
from models import families, peers
from models.families import NOT_IN_GGUF, VARIANTS, assert_close, error, logits

import lazulite
import lazulite.core as mx
from lazulite.convert import convert
from lazulite.formats.adapters import Adapter, LowRank, write_adapter
from lazulite.models.loading import model_tensors
from lazulite.models.lora import _adaptable

FAMILIES = [name for name in families.FIRSTS if name not in NOT_IN_GGUF]


def write_updates(folder, base, wanted):
    """An adapter of several ranks and scales, on each layer whose path is `wanted`."""
    model = lazulite.load(base)[0]
    tensors, updates = model_tensors(model), {}
    mx.random.seed(0)
    for number, path in enumerate(filter(wanted, sorted(_adaptable(model)))):
        *experts, outputs, inputs = tensors[f"{path}.weight"].shape
        if path == model.paths().embedding:
            inputs, outputs = outputs, inputs
        rank = 2 + number % 2
        a, b = (mx.random.normal((*experts, *shape)) for shape in [(inputs, rank), (rank, outputs)])
        updates[path] = LowRank(0.1 * a, 0.1 * b, 1.5 + number % 3)
    folder.mkdir(exist_ok=True)
    write_adapter(folder, Adapter(folder, updates), str(base), [])
    return folder


def applied_by_llama_cpp(model):
    paths = model.paths()
    lost = ("wpe", "embed_tokens_per_layer", "per_layer_model_projection", "glu.down_proj")
    if paths.embedding == paths.output:
        lost += (paths.embedding,)
    if "deepseek" in model.settings.text("model_type"):
        return lambda path: ".mlp." in path or path.endswith("o_proj")
    return lambda path: not path.endswith(lost)


@pytest.fixture(scope="module", params=FAMILIES)
def files(request, tmp_path_factory):
    """A model and its adapter, each as a folder and as GGUF."""
    root = tmp_path_factory.mktemp("adapted")
    base = families.write_model(root / "base", VARIANTS[request.param])
    write_updates(root / "adapter", base, applied_by_llama_cpp(lazulite.load(base)[0]))
    convert(base, root / "base.gguf")
    convert(root / "adapter", root / "adapter.gguf")
    return root


def adapted(root, base="base", adapter="adapter"):
    return logits(lazulite.load(root / base, adapter_path=adapter and root / adapter)[0])


def test_an_adapter_comes_back_from_gguf(files):
    expected = adapted(files)
    assert error(adapted(files, adapter=None), expected) > 0.1
    for base in ("base", "base.gguf"):
        assert_close(adapted(files, base, "adapter.gguf"), expected)


def test_llama_cpp_applies_it_as_we_do(files, reference):
    found = peers.llama_cpp_logits(
        reference, files / "base.gguf", lora_path=str(files / "adapter.gguf")
    )
    assert error(found, adapted(files)) < 0.005


def llama(tmp_path, **settings):
    return families.write_model(tmp_path / "base", VARIANTS["llama"] | settings)


@pytest.mark.parametrize(("outtype", "most"), [("f32", 1e-4), ("bf16", 0.02)])
def test_the_file_of_llama_cpp_s_converter_is_read(outtype, most, reference, tmp_path):
    peft, torch = reference("peft"), reference("torch")
    base = llama(tmp_path, tie_word_embeddings=False, architectures=["LlamaForCausalLM"])
    targets = ["q_proj", "k_proj", "down_proj", "embed_tokens", "lm_head"]
    settings = peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets)
    model = peft.get_peft_model(peers.reloaded(reference, base), settings)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.normal_(0, 0.1)
    model.save_pretrained(tmp_path / "peft", save_embedding_layers=False)
    file = tmp_path / "adapter.gguf"
    options = "--base", base, "--outfile", file, "--outtype", outtype
    peers.run_llama_cpp_script("convert_lora_to_gguf.py", tmp_path / "peft", *options)
    assert error(adapted(tmp_path, adapter=file), peers.their_logits(reference, model)) < most


@pytest.mark.parametrize(
    ("name", "layer"), [("deepseek", "kv_a_proj_with_mqa"), ("gemma", "embed_tokens")]
)
def test_an_update_that_llama_cpp_would_not_apply_is_refused(name, layer, tmp_path):
    base = families.write_model(tmp_path / "base", VARIANTS[name])
    write_updates(tmp_path / "adapter", base, lambda path: path.endswith(layer))
    with pytest.raises(ValueError, match=f"{layer}, which llama.cpp cannot adapt"):
        convert(tmp_path / "adapter", tmp_path / "adapter.gguf")
    assert not (tmp_path / "adapter.gguf").exists()


def test_the_command_line_writes_reads_and_fuses_one(run, tmp_path, monkeypatch):
    def fails(*arguments):
        result = run(*arguments)
        assert result.exit_code == 1
        return result.output

    monkeypatch.chdir(tmp_path)
    write_updates(tmp_path / "adapter", llama(tmp_path), lambda path: path.endswith("proj"))
    (tmp_path / "base").rename(tmp_path / "moved")
    assert "Name that model with --base" in fails("convert", "adapter", "a.gguf")
    assert "only as a .gguf file" in fails("convert", "adapter", "folder", "--base", "moved")
    assert "unquantized" in fails("convert", "adapter", "a.gguf", "-q")
    assert (
        run("convert", "adapter", "a.gguf", "--base", "moved", "--dtype", "float16").exit_code == 0
    )
    assert run("convert", "moved", "fused.gguf", "--adapter-path", "a.gguf").exit_code == 0
    assert error(adapted(tmp_path, "fused.gguf", None), adapted(tmp_path, "moved")) < 0.005

    generate = "generate", "--prompt", "a", "--model"
    assert "is not an adapter" in fails(*generate, "moved", "--adapter-path", "fused.gguf")
    families.write_model(tmp_path / "other", VARIANTS["gemma"])
    assert "architecture 'llama'" in fails(*generate, "other", "--adapter-path", "a.gguf")


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"adapter.alora.invocation_tokens": mx.array([3], mx.uint32)}, {}, "only plain LoRA"),
        ({"adapter.type": "control"}, {}, "only lora"),
        ({}, {"blk.0.attn_norm.weight": mx.ones(4)}, "no LoRA matrix"),
        ({}, {"blk.0.attn_v.weight.lora_a": mx.ones((2, 4))}, "lacks two matrices"),
        ({}, {}, "adapts model.layers.0.self_attn.q_proj of shape"),
    ],
)
def test_a_file_that_cannot_be_honoured_is_refused(metadata, tensors, message, tmp_path):
    usual = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    factors = {f"blk.0.attn_q.weight.lora_{end}": mx.ones((2, 2)) for end in "ab"}
    mx.save_gguf(str(tmp_path / "a.gguf"), factors | tensors, usual | metadata)
    with pytest.raises(ValueError, match=message):
        lazulite.load(llama(tmp_path), adapter_path=tmp_path / "a.gguf")
