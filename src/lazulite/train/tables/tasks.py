"""A regression or an MLP with its examples, as a task for the training loop."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import lazulite.core as mx
from lazulite import nn
from lazulite.models.mlp import MLP
from lazulite.models.regression import Regression
from lazulite.train.tables.dataset import Dataset
from lazulite.train.tables.encodings import Classes
from lazulite.train.tables.newton import GivenMoves, Logistic
from lazulite.train.tables.predictor import MOST_WEIGHTS, Predictor, as_logits, count_weights
from lazulite.train.tables.table import listing
from lazulite.train.tables.whitening import Nesterov, Whitened, whitening_basis
from lazulite.train.task import Batch, Task

if TYPE_CHECKING:
    from numpy.typing import NDArray

_LOGGER = logging.getLogger(__name__)
_MOST_FEATURES = 4096
_SOLVED = 1e-10  # A norm of the gradient at which more steps are a waste.


class _TableTask(Task):
    """Cross-entropy for classes, and for a number the squared error of its scaled value."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.size = dataset, len(dataset.training.targets)
        self.inputs, self.targets = dataset.training
        target, dtype = dataset.preprocessing.target, self.inputs.dtype
        self.classifies = isinstance(target, Classes)
        if isinstance(target, Classes):
            self.row_weights = mx.array(dataset.class_weights or [], dtype)[self.targets]
        else:
            with mx.stream(mx.cpu):
                self.targets = ((self.targets - target.mean) / target.scale).astype(dtype)
            self.row_weights = mx.ones((self.size,), dtype)
        mx.eval(self.targets, self.row_weights)

    def predictor(self) -> Predictor:
        """The model as it is now, in the form that is saved."""
        return Predictor(cast(MLP, self.model), self.dataset.preprocessing)

    def batch(self, indices: NDArray[Any], epoch: int) -> Batch:
        everything = (self.inputs, self.targets, self.row_weights)
        if len(indices) == self.size:
            return everything
        rows = mx.array(indices)
        return tuple(part[rows] for part in everything)

    def loss(self, *batch: mx.array) -> tuple[mx.array, mx.array]:
        inputs, targets, weights = batch
        outputs = self.model(inputs)
        if self.classifies:
            losses = nn.losses.cross_entropy(as_logits(outputs), targets)
        else:
            losses = mx.square(outputs[:, 0] - targets)
        return (losses * weights).sum(), weights.sum()

    def validate(self) -> dict[str, Any] | None:
        if self.dataset.validation is None:
            return None
        inputs, targets = self.dataset.validation
        predictor, target = self.predictor(), self.dataset.preprocessing.target
        outputs = predictor.outputs(inputs)
        scores = predictor.score(outputs, targets)
        with mx.stream(mx.cpu):
            if isinstance(target, Classes):
                weights = mx.array(self.dataset.class_weights or [], mx.float64)[targets]
                loss = (nn.losses.nll_loss(outputs, targets) * weights).sum() / weights.sum()
            else:
                loss = mx.square((outputs - targets) / target.scale).mean()
        return {"loss": float(loss), **scores}

    def save(self, folder: Path) -> None:
        self.predictor().save(folder)


class MLPTask(_TableTask):
    def __init__(self, dataset: Dataset, hidden_dims: Sequence[int], dropout: float) -> None:
        super().__init__(dataset)
        dims = [dataset.preprocessing.width, *hidden_dims, dataset.preprocessing.outputs]
        if (parameters := count_weights(dims)) > MOST_WEIGHTS:
            raise ValueError(
                f"These layers have {parameters:,} weights, which is over the limit of "
                f"{MOST_WEIGHTS:,}. Give smaller --hidden-dims."
            )
        self.model = MLP(dims[0], hidden_dims, dims[-1], dropout)
        settings = {"model": "mlp", "hidden_dims": list(hidden_dims), "dropout": float(dropout)}
        self.identity = settings | dataset.identity()


class _RegressionTask(_TableTask):
    _stops = False

    def __init__(self, dataset: Dataset, l2: float | None) -> None:
        super().__init__(dataset)
        preprocessing = dataset.preprocessing
        if preprocessing.width > _MOST_FEATURES:
            widest = max(preprocessing.inputs, key=lambda encoding: len(encoding.features()))
            raise ValueError(
                f"The data makes {preprocessing.width:,} features, {len(widest.features()):,} of "
                f"them from {widest.name!r}, and a regression takes up to {_MOST_FEATURES:,}. "
                "Leave columns out with --ignore, or use `train mlp`."
            )
        if l2 is None:
            # Without a penalty, classes that nearly separate get wild probabilities.
            penalised = self.classifies and dataset.version > 1
            l2 = 1 / (2 * self.size) if penalised else 0.0
        self.l2 = float(l2)
        self.identity = {"model": "regression", "l2": self.l2, **dataset.identity()}

    @abstractmethod
    def regression(self) -> Regression:
        """The model, with plain weights."""

    @abstractmethod
    def slope(self) -> float:
        """The norm of the gradient over all rows, which is 0 at the solution."""

    @abstractmethod
    def most_steps(self) -> int:
        """How many steps on all rows to allow."""

    def solve_exactly(self, stops: bool) -> None:
        """Use the optimizer for steps on all rows. With `stops`, a solution ends the run."""
        self._stops = stops

    def solved(self) -> bool:
        return self._stops and self.slope() < _SOLVED

    def predictor(self) -> Predictor:
        return Predictor(self.regression(), self.dataset.preprocessing)

    def loss(self, *batch: mx.array) -> tuple[mx.array, mx.array]:
        total, weight = super().loss(*batch)
        if self.l2:
            total = total + weight * self.l2 * mx.square(self.regression().weight).sum()
        return total, weight

    def makes_no_errors(self) -> bool:
        """Whether every training row gets its class."""
        return bool((as_logits(self.model(self.inputs)).argmax(1) == self.targets).all())

    def _basis(self, row_weights: mx.array) -> mx.array:
        preprocessing = self.dataset.preprocessing
        # The most that the loss of one row can curve, as a function of the outputs.
        curvature = (0.5 if preprocessing.outputs > 1 else 0.25) if self.classifies else 2.0
        basis, dependent = whitening_basis(self.inputs, row_weights, curvature, self.l2)
        if dependent:
            names = [feature.name for feature in preprocessing.features()]
            _LOGGER.warning(
                "Some of these columns follow from the others, so their coefficients are not "
                "unique, and the smallest that fit are given: %s.",
                listing([names[place] for place in dependent]),
            )
        return basis


class DescentTask(_RegressionTask):
    """A regression that follows the gradient, in coordinates that make its columns uncorrelated."""

    model: Whitened

    def __init__(self, dataset: Dataset, l2: float | None) -> None:
        super().__init__(dataset, l2)
        self.model = Whitened(self._basis(self.row_weights), dataset.preprocessing.outputs)

    def regression(self) -> Regression:
        return self.model.regression()

    def slope(self) -> float:
        differentiate = nn.value_and_grad(self.model, self.loss)
        (_, weight), gradients = differentiate(self.inputs, self.targets, self.row_weights)
        return float(mx.linalg.norm(gradients["coordinates"]) / weight)

    def most_steps(self) -> int:
        """Plenty for least squares; for classes more, as far as the size of the data allows."""
        if not self.classifies:
            return 10
        work = self.inputs.size * (4 + self.dataset.preprocessing.outputs)
        return min(max(round(2e10 / work), 300), 2000)

    def solve_exactly(self, stops: bool) -> None:
        super().solve_exactly(stops)
        self.optimizer = Nesterov(1.0)
        self.identity = {**self.identity, "method": "accelerated gradient descent"}


class NewtonTask(_RegressionTask):
    """Logistic regression by Newton's method."""

    model: Regression
    optimizer: GivenMoves

    def __init__(self, dataset: Dataset, l2: float | None) -> None:
        super().__init__(dataset, l2)
        self.model = Regression(dataset.preprocessing.width, dataset.preprocessing.outputs)
        self.model.set_dtype(mx.float64)
        self.optimizer, self.identity = GivenMoves(), {**self.identity, "method": "Newton's"}
        self._problem = Logistic(self.inputs, self.targets, self.row_weights, self.l2)
        self._span: mx.array | None = None
        if not self.l2:
            # Which columns follow from others does not depend on the size of a row.
            basis = self._basis(1 / (1 + mx.square(self.inputs).sum(1)))
            if basis.shape[1] < len(basis):
                self._span = basis / mx.linalg.norm(basis, axis=0)

    def regression(self) -> Regression:
        return self.model

    def slope(self) -> float:
        return float(mx.linalg.norm(self._problem.gradient(self._parameters())))

    def most_steps(self) -> int:
        """Ten or so are usual, and thirty with an outlier."""
        return 200

    def prepare_step(self) -> None:
        move = self._problem.move(self._parameters())
        if self._span is not None:
            move = move @ self._span @ self._span.T
        self.optimizer.state["weight"]["move"] = move[:, :-1]
        self.optimizer.state["bias"]["move"] = move[:, -1]

    def _parameters(self) -> mx.array:
        return mx.concatenate([self.model.weight, self.model.bias[:, None]], axis=1)
