import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from generation import tiny
from training import toy
from training.toy import arrays, same_bits

import lazulite
import lazulite.core as mx
from lazulite.convert import convert, inspect
from lazulite.formats import Settings
from lazulite.models.loading import new_model
from lazulite.train import evaluate_llama, train_llama

VERSION_1 = Path(__file__).with_name("version1")
TOKENS = [1, 40, 7, 200, 31, 99]
WEIGHTS = "adapters.safetensors"


def logits(model, adapter=None):
    return np.array(lazulite.load(model, adapter_path=adapter)[0](mx.array([TOKENS]))[0])


def merged_logits(folder, config=tiny.CONFIG):
    """From the definition of mlx-lm's layout, in NumPy."""
    scale = json.loads((folder / "adapter_config.json").read_text())["lora_parameters"]["scale"]
    factors, weights = arrays(folder, WEIGHTS), tiny.random_weights(config)
    for layer in {name.rpartition(".")[0] for name in factors}:
        update = scale * factors[f"{layer}.lora_a"] @ factors[f"{layer}.lora_b"]
        weights[f"{layer}.weight"] += update if "embed" in layer else update.T
    return tiny.numpy_logits(config, weights, TOKENS)


@pytest.fixture(scope="module")
def adapter(base, answers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    settings = {"lora_targets": "v_proj,mlp.down_proj,lm_head,embed_tokens", "lora_layers": 1}
    train_llama(answers, folder, model=base, steps=8, learning_rate=0.01, lora_rank=3, **settings)
    assert np.abs(logits(base, folder) - logits(base)).max() > 0.5
    return folder


def test_applied_and_fused_adapters_are_the_merged_model(base, adapter, tmp_path):
    layers = ["lm_head", "model.embed_tokens"]
    layers += ["model.layers.1.mlp.down_proj", "model.layers.1.self_attn.v_proj"]
    assert sorted(arrays(adapter, WEIGHTS)) == [f"{n}.lora_{f}" for n in layers for f in "ab"]
    expected = merged_logits(adapter)
    np.testing.assert_allclose(logits(base, adapter), expected, atol=1e-4)
    for name in ("fused", "fused.gguf"):
        fused = convert(base, tmp_path / name, adapter_path=adapter, dtype="float32")
        np.testing.assert_allclose(logits(fused.path), expected, atol=1e-4)


def test_a_tied_table_is_adapted_at_both_ends(answers, tmp_path):
    base = tiny.write_model(tmp_path / "tied", tie_word_embeddings=True)
    options = {"lora_targets": ["embed_tokens"], "learning_rate": 0.01}
    train_llama(answers, tmp_path / "out", model=base, steps=2, **options)
    expected = merged_logits(tmp_path / "out", tiny.CONFIG | {"tie_word_embeddings": True})
    np.testing.assert_allclose(logits(base, tmp_path / "out"), expected, atol=1e-4)


def test_lora_learns_on_a_quantized_base(answers, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    base = convert(
        tiny.write_model(tmp_path / "dense", **sizes), tmp_path / "q4", quantize="q4"
    ).path
    train_llama(answers, tmp_path / "out", model=base, lora=True, steps=25, learning_rate=0.01)
    before, after = (
        evaluate_llama(base, answers, adapter_path=a) for a in (None, tmp_path / "out")
    )
    assert after["loss"] < before["loss"] / 3
    with pytest.raises(ValueError, match="quantized, so only an adapter"):
        train_llama(answers, tmp_path / "full", model=base)


def test_training_goes_on_from_an_adapter(base, answers, adapter, tmp_path):
    options = {"model": base, "adapter_path": adapter / WEIGHTS, "validation_fraction": 0}
    summary = train_llama(answers, tmp_path / "more", steps=1, batch_size=40, **options)
    start = evaluate_llama(base, answers, adapter_path=adapter)
    assert summary["train_loss"] == pytest.approx(start["loss"], rel=1e-5)
    assert arrays(tmp_path / "more", WEIGHTS).keys() == arrays(adapter, WEIGHTS).keys()
    with pytest.raises(ValueError, match="has its own --lora-rank"):
        train_llama(answers, tmp_path / "other", lora_rank=4, **options)


def test_mlx_lm_and_we_read_each_other(base, adapter, reference, tmp_path):
    theirs, utils = reference("mlx.core"), reference("mlx_lm.utils")
    tuner = reference("mlx_lm.tuner.utils")
    model = tuner.load_adapters(utils.load_model(base)[0], str(adapter))
    found = np.array(model(theirs.array([TOKENS]))[0])
    np.testing.assert_allclose(found, logits(base, adapter), atol=1e-4)

    model, parameters = utils.load_model(base)[0], {"rank": 2, "scale": 20.0, "dropout": 0.0}
    model.freeze()
    tuner.linear_to_lora_layers(model, 1, parameters)
    shapes = reference("mlx.utils").tree_flatten(model.trainable_parameters())
    factors = {name: 0.03 * theirs.random.normal(factor.shape) for name, factor in shapes}
    model.load_weights(list(factors.items()), strict=False)
    theirs.save_safetensors(str(tmp_path / WEIGHTS), factors)
    config = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": parameters}
    tiny.write_json(tmp_path / "adapter_config.json", config)
    found = np.array(model(theirs.array([TOKENS]))[0])
    np.testing.assert_allclose(logits(base, tmp_path), found, atol=1e-4)


def test_mlx_lm_and_we_read_each_others_adapters_of_experts(answers, reference, tmp_path):
    theirs, utils = reference("mlx.core"), reference("mlx_lm.utils")
    tuner, base = reference("mlx_lm.tuner.utils"), tiny.write_tokenizer(tmp_path / "base")
    config = tiny.CONFIG | {"model_type": "granitemoe", "architectures": ["GraniteMoeForCausalLM"]}
    tiny.write_json(base / "config.json", config)
    new_model(Settings("", config)).save_weights(base / "model.safetensors")
    base, ours = convert(base, tmp_path / "stated").path, tmp_path / "ours"
    train_llama(answers, ours, model=base, steps=3, learning_rate=0.02, lora_targets="up_proj")
    assert np.abs(logits(base, ours) - logits(base)).max() > 0.01
    model = tuner.load_adapters(utils.load_model(base)[0], str(ours))
    np.testing.assert_allclose(model(theirs.array([TOKENS]))[0], logits(base, ours), atol=1e-4)

    # By default it adapts the routers too.
    model, parameters = utils.load_model(base)[0], {"rank": 2, "scale": 20.0, "dropout": 0.0}
    model.freeze()
    tuner.linear_to_lora_layers(model, 1, parameters)
    shapes = reference("mlx.utils").tree_flatten(model.trainable_parameters())
    factors = {name: 0.03 * theirs.random.normal(factor.shape) for name, factor in shapes}
    assert any("router" in name for name in factors)
    model.load_weights(list(factors.items()), strict=False)
    theirs.save_safetensors(str(tmp_path / WEIGHTS), factors)
    tiny.write_json(tmp_path / "adapter_config.json", {"lora_parameters": parameters})
    np.testing.assert_allclose(logits(base, tmp_path), model(theirs.array([TOKENS]))[0], atol=1e-4)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_we_read_peft(base, reference, tmp_path):
    torch, transformers, peft = map(reference, ("torch", "transformers", "peft"))
    patterns = {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 1}}
    targets = ["q_proj", "k_proj", "up_proj", "embed_tokens", "lm_head"]
    for index, more in enumerate([{}, {"use_rslora": True, **patterns}]):
        torch.manual_seed(index)
        config = peft.LoraConfig(r=4, lora_alpha=3, target_modules=targets, **more)
        model = peft.get_peft_model(transformers.LlamaForCausalLM.from_pretrained(base), config)
        with torch.no_grad():
            for parameter in filter(lambda p: p.requires_grad, model.parameters()):
                parameter.normal_(0, 0.1)
            expected = model(torch.tensor([TOKENS])).logits[0]
        model.save_pretrained(tmp_path / str(index))
        np.testing.assert_allclose(logits(base, tmp_path / str(index)), expected, atol=1e-4)


def write_peft(folder, more_tensors=(), **settings):
    """An adapter of the embedding, in peft's layout."""
    layer = "base_model.model.model.embed_tokens"
    factors = {"lora_embedding_A": np.ones((2, 320)), "lora_embedding_B": np.ones((48, 2)) / 99}
    tensors = {f"{layer}.{name}": value for name, value in (factors | dict(more_tensors)).items()}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    tiny.write_json(folder / "adapter_config.json", {"peft_type": "LORA"} | settings)
    return folder


@pytest.mark.parametrize(
    "setting",
    [
        *({"init_lora_weights": way} for way in ("pissa_niter_4", "astra", "OLoRA", "invented")),
        *({name: True} for name in ("use_dora", "lora_bias", "invented_next_year")),
        {"kasa_config": {"beta": 0.1}},
        {"target_parameters": ["mlp.up_proj.weight"]},
    ],
    ids=str,
)
def test_a_variant_of_peft_is_refused_by_name(setting, base, tmp_path):
    with pytest.raises(ValueError, match=f"sets {next(iter(setting))} to .*Merge it with peft"):
        lazulite.load(base, adapter_path=write_peft(tmp_path, **setting))


def test_the_options_that_peft_and_mlx_lm_always_write_are_known(base, reference, tmp_path):
    config = reference("peft").LoraConfig(init_lora_weights="gaussian", task_type="CAUSAL_LM")
    config.save_pretrained(write_peft(tmp_path))
    assert not np.allclose(logits(base, tmp_path), logits(base))

    options = reference("mlx_lm.lora").CONFIG_DEFAULTS
    tiny.write_json(tmp_path / "adapter_config.json", {k: v or 1 for k, v in options.items()})
    shutil.copy(VERSION_1 / "adapter" / WEIGHTS, tmp_path)
    assert not np.allclose(logits(base, tmp_path), logits(base))


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}])
def test_pefts_copy_of_a_layer_must_be_the_models(options, base, tmp_path):
    table = tiny.random_weights(tiny.CONFIG)["model.embed_tokens.weight"]
    lazulite.load(base, adapter_path=write_peft(tmp_path, {"base_layer.weight": table}), **options)
    table[-1] += 0.1
    write_peft(tmp_path, {"base_layer.weight": table})
    for use in (lazulite.load, lambda model, **more: convert(model, tmp_path / "out", **more)):
        with pytest.raises(ValueError, match=r"its own model\.embed_tokens\.weight, which differs"):
            use(base, adapter_path=tmp_path, **options)


def test_adapters_of_a_model_with_traditional_rope_are_mlx_lms(answers, reference, tmp_path):
    theirs, utils = reference("mlx.core"), reference("mlx_lm.utils")
    base, ours = tiny.write_model(tmp_path / "base", rope_traditional=True), tmp_path / "ours"
    options = {"lora_targets": "q_proj,k_proj", "learning_rate": 0.02}
    train_llama(answers, ours, model=base, steps=3, **options)
    model = reference("mlx_lm.tuner.utils").load_adapters(utils.load_model(base)[0], str(ours))
    expected = np.array(model(theirs.array([TOKENS]))[0])
    assert np.abs(expected - logits(base)).max() > 0.1

    # As mlx-lm would have written it.
    foreign = shutil.copytree(ours, tmp_path / "foreign")
    config = json.loads((ours / "adapter_config.json").read_text())
    del config["format_version"], config["rope_traditional"]
    tiny.write_json(foreign / "adapter_config.json", config)
    for adapter in (ours, foreign):
        np.testing.assert_allclose(logits(base, adapter), expected, atol=1e-4)
        fused = convert(base, tmp_path / "fused", adapter_path=adapter, force=True).path
        np.testing.assert_allclose(logits(fused), expected, atol=1e-4)
    converted = convert(base, tmp_path / "converted").path
    np.testing.assert_allclose(logits(converted, ours), expected, atol=1e-4)

    # Those of Lazulite 0.1.0 are in the order that the model has once loaded.
    tiny.edit_json(foreign / "adapter_config.json", format_version=1)
    np.testing.assert_allclose(logits(base, foreign), logits(converted, foreign), atol=1e-4)
    assert np.abs(logits(base, foreign) - expected).max() > 0.01


def test_adapters_that_would_be_misread_are_refused(base, adapter, tmp_path):
    factors, name = arrays(adapter, WEIGHTS), "model.layers.1.self_attn.v_proj"
    for config, changed, message in [
        ({"fine_tune_type": "dora"}, {}, "only lora"),
        ({"format_version": 2}, {}, "Upgrade"),
        ({"use_rslora": True}, {}, "sets use_rslora"),
        ({"lora_parameters": {"scale": 2, "gate": 0.5}}, {}, "sets gate"),
        ({}, {f"{name}.m": np.ones(4)}, "no LoRA matrix"),
        ({}, {f"{name}.lora_a": np.ones((48, 2))}, "two matrices of one rank"),
        ({}, {f"{name}.lora_a": np.full((48, 3), np.nan)}, "NaN"),
        ({}, {f"{name}.lora_a": np.ones((64, 3))}, r"\(16, 64\), but the model's is \(16, 48\)"),
    ]:
        shutil.copy(adapter / "adapter_config.json", tmp_path)
        tiny.edit_json(tmp_path / "adapter_config.json", **config)
        safetensors.numpy.save_file(factors | changed, tmp_path / WEIGHTS)
        with pytest.raises(ValueError, match=message):
            lazulite.load(base, adapter_path=tmp_path / WEIGHTS)


def test_an_adapter_of_version_1_loads(base):
    folder = VERSION_1 / "adapter"
    np.testing.assert_allclose(logits(base, folder), merged_logits(folder), atol=1e-4)


def test_a_checkpoint_of_version_1_resumes(tmp_path):
    shutil.copy(VERSION_1 / "checkpoint.safetensors", tmp_path)
    assert toy.fit(tmp_path, resume=True)["resumed_from_step"] == 7
    toy.fit(tmp_path / "whole")
    # Not the same bits: the file may come from another kind of processor.
    for name, weight in arrays(tmp_path / "whole").items():
        np.testing.assert_allclose(arrays(tmp_path)[name], weight, atol=1e-5)


def test_recomputing_activations_changes_no_bit(base, answers, tmp_path):
    for recompute in (False, True):
        options = {"lora_dropout": 0.3, "checkpoint_activations": recompute}
        train_llama(answers, tmp_path / str(recompute), model=base, steps=3, **options)
    assert same_bits(arrays(tmp_path / "False", WEIGHTS), arrays(tmp_path / "True", WEIGHTS))


def test_an_adapter_given_as_a_model_is_named_and_can_be_inspected(base, adapter, run):
    for given in (adapter, adapter / WEIGHTS):
        error = run("generate", "--model", given, "-p", "Hi", code=1).stderr
        assert error.endswith(f": --model {base} --adapter-path {adapter}\n")
    summary = inspect(adapter)
    assert {tensor.name for tensor in summary.tensors} == set(arrays(adapter, WEIGHTS))
    assert summary.architecture == "lora"


def test_other_folders_in_the_wrong_place_are_named(base, adapter, answers, tmp_path, run):
    shutil.copy(adapter / "checkpoint.safetensors", tmp_path)
    for arguments, cause in [
        (["generate", "-p", "Hi", "--model", tmp_path], "is not finished"),
        (["generate", "-p", "Hi", "--model", base, "--adapter-path", tmp_path], "is not finished"),
        (["generate", "-p", "Hi", "--model", base, "--adapter-path", base], "a whole model"),
        (["predict", "--data", answers, "--model", adapter], "`train mlp` wrote"),
    ]:
        assert cause in run(*arguments, code=1).stderr
