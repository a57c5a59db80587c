"""The usual mixture of experts: a softmax over a router's scores weighs the best few."""

import lazulite.core as mx
from lazulite import nn
from lazulite.models.layers.experts import Experts, Router, top_experts
from lazulite.models.layers.feed_forward import Activation


class Mixture(nn.Module):
    """A feed-forward layer in which each token takes `per_token` of the `experts`.

    If it is `normalized`, their weights add up to 1. Otherwise those of all the experts do.
    """

    def __init__(
        self,
        experts: int,
        per_token: int,
        dims: int,
        hidden_dims: int,
        *,
        activation: Activation = nn.silu,
        normalized: bool = True,
    ) -> None:
        super().__init__()
        self.per_token, self.normalized = per_token, normalized
        self.gate = Router(dims, experts)
        self.switch_mlp = Experts(experts, dims, hidden_dims, activation=activation)

    def __call__(self, x: mx.array) -> mx.array:
        scores = self.gate(x)
        chosen, best = top_experts(scores, self.per_token)  # (batch, length, per_token)
        if self.normalized:
            return self.switch_mlp(x, chosen, mx.softmax(best, axis=-1))
        weights = mx.take_along_axis(mx.softmax(scores, axis=-1), chosen, axis=-1)
        return self.switch_mlp(x, chosen, weights)
