import numpy as np
import pytest

import lazulite.core as mx
from lazulite import nn, optimizers
from lazulite.nn.layers.quantized import with_packed_weight
from lazulite.utils import tree_flatten


def network(nn):
    return nn.Sequential(
        nn.Embedding(10, 64), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 5, bias=False)
    )


def kinds(model):
    return [type(layer).__name__ for layer in model.layers]


def test_layers_compute_with_their_dequantized_weights():
    mx.random.seed(0)
    x, ids = mx.random.normal((2, 3, 96)), mx.array([[1, 6], [0, 1]])
    linear, table = nn.Linear(96, 7), nn.Embedding(7, 96)
    layer = linear.to_quantized(32, 6)
    dense = mx.dequantize(*mx.quantize(linear.weight, 32, 6), 32, 6)
    np.testing.assert_allclose(layer(x), x @ dense.T + linear.bias, atol=2e-4)
    assert layer(x[0, 0].astype(mx.float16)).dtype is mx.float32

    layer = table.to_quantized(32, 3)
    dense = mx.dequantize(*mx.quantize(table.weight, 32, 3), 32, 3)
    assert mx.array_equal(layer(ids), dense[ids]) and mx.array_equal(layer(ids[0, 1]), dense[6])
    np.testing.assert_allclose(layer.as_linear(x), x @ dense.T, atol=5e-4)
    assert (layer.num_embeddings, layer.dims) == (7, 96)


def test_models_match_those_of_mlx(reference, tmp_path):
    mlx, their_nn = reference("mlx.core"), reference("mlx.nn")
    ours, theirs = network(nn), network(their_nn)
    ours.save_weights(tmp_path / "dense.safetensors")
    theirs.load_weights(str(tmp_path / "dense.safetensors"))
    nn.quantize(ours, 32, 5)
    their_nn.quantize(theirs, 32, 5)
    assert repr(ours) == repr(theirs)
    expected = dict(reference("mlx.utils").tree_flatten(theirs.parameters()))
    found = dict(tree_flatten(ours.parameters()))
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name], expected[name]) for name in found)
    np.testing.assert_allclose(ours(mx.array([1, 9])), theirs(mlx.array([1, 9])), atol=1e-4)
    for name in ("QuantizedLinear", "QuantizedEmbedding"):
        assert repr(getattr(nn, name)(64, 128)) == repr(getattr(their_nn, name)(64, 128))


def test_a_predicate_picks_layers_and_their_layout():
    model = network(nn)
    choices = {"layers.0": True, "layers.3": {"group_size": 32, "bits": 8}}
    nn.quantize(model, bits=2, class_predicate=lambda path, _: choices.get(path, False))
    assert kinds(model) == ["QuantizedEmbedding", "Linear", "ReLU", "QuantizedLinear"]
    assert [(model.layers[i].group_size, model.layers[i].bits) for i in (0, 3)] == [
        (64, 2),
        (32, 8),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "64 does not divide.*layers.3"),
        ({"class_predicate": lambda path, _: True}, "layers.2 is a ReLU"),
        ({"quantize_input": True}, "quantize_input"),
        ({"mode": "fp6"}, "fp6"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, message):
    model = network(nn)
    with pytest.raises(ValueError, match=message):
        nn.quantize(model, **options)
    assert kinds(model) == kinds(network(nn))


def test_scales_and_biases_train_once_unfrozen():
    mx.random.seed(0)
    model, ids, targets = network(nn), mx.arange(10), mx.arange(10) % 5
    nn.quantize(model, 32)
    assert not tree_flatten(model.trainable_parameters())
    model.unfreeze()
    assert model.layers[1].trainable_parameters().keys() == {"scales", "biases", "bias"}
    step = nn.value_and_grad(model, lambda: nn.losses.cross_entropy(model(ids), targets).mean())
    optimizer, first = optimizers.Adam(2e-3), step()[0].item()
    for _ in range(60):
        loss, gradients = step()
        optimizer.update(model, gradients)
        mx.eval(model.parameters())
    assert loss.item() < first / 2


def test_packed_weights_from_a_file_keep_the_dtype_of_the_activations():
    words = mx.full((3, 8), 0x76543210, mx.uint32)
    scales, biases = mx.array([[1, 2]] * 3, mx.float16), mx.full((3, 2), -1, mx.float16)
    row = np.concatenate([np.tile(np.arange(8), 4) * scale - 1 for scale in (1, 2)])
    linear = nn.Linear(64, 3)
    linear.bias = mx.full((3,), 4, mx.bfloat16)
    found = with_packed_weight(linear, words, scales, biases, 32, 4)(mx.ones(64, mx.bfloat16))
    assert found.dtype is mx.bfloat16 and found.tolist() == [row.sum() + 4] * 3
    table = with_packed_weight(nn.Embedding(3, 64), words, scales, biases, 32, 4)
    assert table(mx.array([2])).tolist() == [row.tolist()]
    with pytest.raises(ValueError, match="do not match"):
        with_packed_weight(linear, words, scales, biases, 64, 4)
