"""Newton's method for logistic regression, which no scale, correlation or outlier slows much."""

from typing import Any

import lazulite.core as mx
from lazulite import optimizers

_ROWS_AT_ONCE = 4096
_MOST_ITERATIONS = 100
_MOST_HALVINGS = 60


class Logistic:
    """The mean cross-entropy plus `l2` times the squared weights, as a function of `parameters`.

    Those are (outputs, features + 1), with the bias last. One output is the log-odds of class 1.
    """

    def __init__(self, inputs: mx.array, targets: mx.array, weights: mx.array, l2: float) -> None:
        self._inputs, self._targets = inputs, targets[:, None]
        self._shares = (weights / weights.sum())[:, None]
        self._penalty = mx.array([2.0 * l2] * inputs.shape[1] + [0.0], inputs.dtype)

    def gradient(self, parameters: mx.array) -> mx.array:
        """It is 0 at the solution."""
        chances = mx.softmax(self._logits(parameters), axis=1)
        is_target = mx.arange(chances.shape[1]) == self._targets
        # One less a chance near 1 would round to 0, and an outlier multiplies it by a million.
        others = mx.where(is_target, 0, chances)
        errors = mx.where(is_target, -others.sum(1, keepdims=True), others)
        return self._gathered(errors, parameters)

    def move(self, parameters: mx.array) -> mx.array:
        """Newton's step, shortened until it lowers the loss."""
        gradient, logits = self.gradient(parameters), self._logits(parameters)
        move = self._solve(mx.softmax(logits, axis=1), -gradient)
        change, start = self._logits(move), self._loss(logits, parameters)
        promise = float((gradient * move).sum())
        for size in (0.5**n for n in range(_MOST_HALVINGS)):
            loss = self._loss(logits + size * change, parameters + size * move)
            if loss <= start * (1 + 1e-13) + 1e-4 * size * promise:
                return size * move
        return mx.zeros_like(move)

    def _solve(self, chances: mx.array, wanted: mx.array) -> mx.array:
        """The move that changes the gradient by `wanted`, by conjugate gradients."""
        likeliest = chances.argmax(1, keepdims=True)

        def curve(move: mx.array) -> mx.array:
            change = self._logits(move)
            change = change - mx.take_along_axis(change, likeliest, 1)
            return self._gathered(
                chances * (change - (chances * change).sum(1, keepdims=True)), move
            )

        others = mx.where(mx.arange(chances.shape[1]) == likeliest, 0, chances)
        variance = (others * (1 - others + chances.max(1, keepdims=True))).sum(1, keepdims=True)
        factor, sizes = self._factor(variance / max(2, chances.shape[1] - 1))

        def precondition(residual: mx.array) -> mx.array:
            half = mx.linalg.solve_triangular(factor, (_centred(residual) / sizes).T)
            return _centred(mx.linalg.solve_triangular(factor.T, half, upper=True).T / sizes)

        move, residual, direction = mx.zeros_like(wanted), wanted, precondition(wanted)
        first = left = float((residual * direction).sum())
        # Far from the solution, a rough step is as good as an exact one.
        enough = first * min(0.01, max(abs(first) ** 0.5, 1e-8))
        for _ in range(_MOST_ITERATIONS):
            curved = curve(direction)
            if not (bend := float((direction * curved).sum())) > 0:
                break
            move, residual = move + left / bend * direction, residual - left / bend * curved
            following, before = precondition(residual), left
            if not (left := float((residual * following).sum())) > enough:
                break
            direction = following + left / before * direction
        return move

    def _factor(self, curvatures: mx.array) -> tuple[mx.array, mx.array]:
        """Cholesky's of the Hessian with a unit diagonal, and the roots of its own diagonal.

        With more than two classes it is the mean of theirs.
        """
        hessian, weights = mx.diag(self._penalty), curvatures * self._shares
        for start in range(0, len(self._inputs), _ROWS_AT_ONCE):
            block = slice(start, start + _ROWS_AT_ONCE)
            rows = mx.pad(self._inputs[block], ((0, 0), (0, 1)), constant_values=1)
            hessian = hessian + (rows * weights[block]).T @ rows
            mx.eval(hessian)
        sizes = mx.sqrt(mx.diag(hessian))
        sizes = mx.where(sizes > 0, sizes, 1)
        ridge = 1e-14 * len(sizes) * mx.eye(len(sizes), dtype=sizes.dtype)
        return mx.linalg.cholesky(hessian / sizes / sizes[:, None] + ridge), sizes

    def _loss(self, logits: mx.array, parameters: mx.array) -> float:
        losses = mx.logsumexp(logits - mx.take_along_axis(logits, self._targets, 1), 1, True)
        return float((losses * self._shares).sum() + (self._penalty * parameters**2).sum() / 2)

    def _logits(self, parameters: mx.array) -> mx.array:
        outputs = self._inputs @ parameters[:, :-1].T + parameters[:, -1]
        return outputs if len(parameters) > 1 else mx.pad(outputs, ((0, 0), (1, 0)))

    def _gathered(self, errors: mx.array, parameters: mx.array) -> mx.array:
        """From the derivatives by the logits, those by the parameters."""
        errors = (errors * self._shares)[:, -len(parameters) :].T
        total = mx.concatenate([errors @ self._inputs, errors.sum(1, keepdims=True)], axis=1)
        return total + self._penalty * parameters


def _centred(parameters: mx.array) -> mx.array:
    """Without what all classes share, which changes no probability."""
    return parameters - parameters.mean(0) if len(parameters) > 1 else parameters


class GivenMoves(optimizers.Optimizer):
    """Makes the moves that are put into its state before each step."""

    def __init__(self) -> None:
        super().__init__()
        self.learning_rate = 1.0

    def init_single(self, parameter: mx.array, state: dict[str, Any]) -> None:
        state["move"] = mx.zeros_like(parameter)

    def apply_single(
        self, gradient: mx.array, parameter: mx.array, state: dict[str, Any]
    ) -> mx.array:
        move: mx.array = state["move"]
        return parameter + self.learning_rate * move
