"""Layers of experts, dense and quantized, against running every expert on every token."""

import numpy as np
import pytest

import lazulite.core as mx
from lazulite import nn
from lazulite.models.layers.experts import Experts, Router, top_experts
from lazulite.utils import tree_flatten


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = Router(64, 5, bias=True), Experts(5, 64, 32, bias=True)

    def __call__(self, x):
        chosen, scores = top_experts(self.router(x), 3)
        return self.experts(x, chosen, mx.softmax(scores, axis=-1))

    def unrouted(self, x):
        def product(layer, inputs):
            w = layer.weight
            if "scales" in layer:
                parts = w, layer.scales, layer.get("biases")
                w = mx.dequantize(*parts, layer.group_size, layer.bits, layer.mode)
            return (inputs[..., None, :] * w).sum(-1) + layer.bias

        scores, experts, each = self.router(x), self.experts, x[..., None, :]
        third = mx.sort(scores, axis=-1)[..., -3:-2]
        weights = mx.softmax(mx.where(scores >= third, scores, -mx.inf), axis=-1)
        hidden = nn.silu(product(experts.gate_proj, each)) * product(experts.up_proj, each)
        return (product(experts.down_proj, hidden) * weights[..., None]).sum(-2)


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (7, 1), (2, 3)])
@pytest.mark.parametrize("mode", [None, "affine", "mxfp4"])
def test_values_and_gradients(shape, mode):
    model, x = Mixture(), mx.random.normal((*shape, 64))
    if mode:
        nn.quantize(model, group_size=32, bits=4, mode=mode)
        assert "scales" in model.experts.up_proj and "scales" not in model.router

    def results(forward):
        def loss(parameters, x):
            model.update(parameters)
            return mx.sin(forward(x)).sum()

        parameters = model.trainable_parameters()
        gradients = mx.grad(loss, argnums=(0, 1))(parameters, x)
        model.update(parameters)
        return [mx.compile(forward)(x), *(gradient for _, gradient in tree_flatten(gradients))]

    for found, expected in zip(results(model.__call__), results(model.unrouted), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * float(mx.abs(expected).max()))
