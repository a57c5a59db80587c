"""Learns which side of a hidden plane a point lies on, with a compiled step."""

import lazulite.core as mx


def loss(weights: mx.array, x: mx.array, labels: mx.array) -> mx.array:
    logits = x @ weights
    return mx.mean(mx.logaddexp(0, logits) - labels * logits)


@mx.compile
def step(weights: mx.array, x: mx.array, labels: mx.array) -> mx.array:
    gradient: mx.array = mx.grad(loss)(weights, x, labels)
    return weights - gradient


def main(examples: int = 2000, features: int = 20, steps: int = 300) -> float:
    mx.random.seed(0)
    plane = mx.random.normal((features,))
    x, test_x = mx.random.normal((2, examples, features))
    labels = x @ plane > 0

    weights = mx.zeros((features,))
    for _ in range(steps):
        weights = step(weights, x, labels)
        mx.eval(weights)

    accuracy = float(mx.mean((test_x @ weights > 0) == (test_x @ plane > 0)))
    print(f"Accuracy on new points {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
