"""Fits a linear model to noisy data by gradient descent, with arrays and `mx.grad` alone."""

import lazulite.core as mx


def main(examples: int = 1000, features: int = 100, steps: int = 300) -> float:
    mx.random.seed(0)
    true_weights = mx.random.normal((features,))
    x = mx.random.normal((examples, features))
    y = x @ true_weights + mx.random.normal((examples,), scale=0.01)

    def loss(weights: mx.array) -> mx.array:
        return 0.5 * mx.mean(mx.square(x @ weights - y))

    gradient = mx.grad(loss)
    weights = mx.zeros((features,))
    for _ in range(steps):
        weights -= 0.1 * gradient(weights)
        mx.eval(weights)  # Nothing is computed until a result is asked for.

    distance = float(mx.linalg.norm(weights - true_weights))
    print(f"Loss {loss(weights).item():.5f}, distance to the true weights {distance:.4f}")
    return distance


if __name__ == "__main__":
    main()
