"""Trains a multilayer perceptron to tell three interleaved spirals apart."""

import math
from functools import partial

import lazulite.core as mx
from lazulite import nn, optimizers

CLASSES = 3


class MLP(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.hidden = [nn.Linear(inputs, width), nn.Linear(width, width)]
        self.output = nn.Linear(width, outputs)

    def __call__(self, x: mx.array) -> mx.array:
        for layer in self.hidden:
            x = nn.relu(layer(x))
        return self.output(x)


def spirals(count: int) -> tuple[mx.array, mx.array]:
    labels = mx.random.randint(0, CLASSES, (count,))
    radius = mx.random.uniform(0.2, 2, (count,))
    angle = labels * (math.tau / CLASSES) + 3 * radius + mx.random.normal((count,), scale=0.2)
    return mx.stack([radius * mx.cos(angle), radius * mx.sin(angle)], axis=1), labels


def main(steps: int = 500) -> float:
    mx.random.seed(0)
    model = MLP(2, 64, CLASSES)
    optimizer = optimizers.Adam(optimizers.cosine_decay(0.01, steps), bias_correction=True)

    def loss(x: mx.array, labels: mx.array) -> mx.array:
        return nn.losses.cross_entropy(model(x), labels, reduction="mean")

    state = [model.state, optimizer.state]  # What a step reads and writes besides its arguments.

    @partial(mx.compile, inputs=state, outputs=state)
    def step(x: mx.array, labels: mx.array) -> mx.array:
        value, gradients = nn.value_and_grad(model, loss)(x, labels)
        optimizer.update(model, gradients)
        return value

    for number in range(1, steps + 1):
        value = step(*spirals(128))
        mx.eval(state)
        if number % 100 == 0:
            print(f"Step {number}: loss {value.item():.4f}")

    x, labels = spirals(2000)
    accuracy = float(mx.mean(mx.argmax(model(x), axis=1) == labels))
    print(f"Accuracy on new points {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
