import numpy as np
import pytest
from tables.samples import columns

from lazulite.train import Predictor, evaluate_table, train_mlp, train_regression

SCALES, OFFSETS = np.array([1e-6, 1, 1e7, 3, 1]), np.array([0, 2000, 5e8, 1e6, 0])


@pytest.fixture
def fit(out):
    def train(inputs, targets, **options):
        return train_regression(columns(inputs, targets), out(), validation_fraction=0, **options)

    return train


def weights_of(summary):
    return np.array([*summary["coefficients"].values(), summary["intercept"]])


def problem(seed, rows=300, closeness=0.3):
    """Columns far apart in size, two of them correlated; and a signal that they all make."""
    draw = np.random.default_rng(seed)
    plain = draw.normal(size=(rows, 5))
    plain[:, 4] = plain[:, 1] + closeness * plain[:, 4]
    return plain * SCALES + OFFSETS, plain @ draw.normal(size=5), draw


def least_squares(inputs, targets):
    mean, scale = inputs.mean(0), inputs.std(0)
    weights = np.linalg.lstsq((inputs - mean) / scale, targets - targets.mean())[0] / scale
    return np.array([*weights, targets.mean() - weights @ mean])


@pytest.mark.parametrize("seed", range(4))
def test_least_squares_on_badly_scaled_and_correlated_columns(fit, seed):
    inputs, signal, draw = problem(seed, closeness=10.0**-seed)
    targets = 1e4 * (signal + draw.normal(size=len(signal))) + 7e6
    summary = fit(inputs, targets)
    assert summary["converged"]
    np.testing.assert_allclose(weights_of(summary), least_squares(inputs, targets), rtol=1e-8)


@pytest.mark.parametrize("options", [{"batch_size": 50}, {"optimizer": "sgd"}])
def test_other_optimizers_come_close(fit, options):
    inputs, signal, draw = problem(0)
    targets = signal + 0.01 * draw.normal(size=len(signal))
    found = weights_of(fit(inputs, targets, steps=600, **options))
    np.testing.assert_allclose(found, least_squares(inputs, targets), rtol=1e-2)


def test_l2_is_ridge_regression_on_the_scaled_columns(fit, reference):
    inputs, signal, _ = problem(1)
    scaled = (inputs - inputs.mean(0)) / inputs.std(0)
    ridge = reference("sklearn.linear_model").Ridge(alpha=0.2 * len(inputs)).fit(scaled, signal)
    found = weights_of(fit(inputs, signal, l2=0.2))[:-1]
    np.testing.assert_allclose(found, ridge.coef_ / inputs.std(0), rtol=1e-8)


@pytest.mark.parametrize(
    ("classes", "l2", "weights"),
    [(2, 0, None), (2, 0.01, "balanced"), (3, 0, None), (4, 0.001, {0: 3.0, 2: 0.5})],
)
def test_logistic_regression_agrees_with_scikit_learn(reference, out, classes, l2, weights):
    inputs, signal, draw = problem(classes)
    noisy = signal + draw.logistic(size=len(signal))
    labels = np.digitize(noisy, np.quantile(noisy, np.linspace(0.3, 0.8, classes - 1)))
    mean, scale = inputs.mean(0), inputs.std(0)
    total = sum(weights.get(c, 1) for c in labels) if isinstance(weights, dict) else len(labels)
    theirs = reference("sklearn.linear_model").LogisticRegression(
        C=1 / (2 * total * l2) if l2 else np.inf,
        class_weight=weights,
        solver="newton-cg",
        tol=1e-10,
    )
    theirs.fit((inputs - mean) / scale, labels)

    data, folder = columns(inputs, labels), out()
    summary = train_regression(data, folder, l2=l2, class_weights=weights, validation_fraction=0)
    assert summary["converged"] and summary["steps"] < 20
    slopes, intercepts = summary["coefficients"], summary["intercept"]
    if classes > 2:
        slopes, intercepts = list(slopes.values()), list(intercepts.values())
    slopes = [list(each.values()) for each in (slopes if classes > 2 else [slopes])]
    np.testing.assert_allclose(slopes, theirs.coef_ / scale, rtol=1e-5)
    np.testing.assert_allclose(intercepts, theirs.intercept_ - theirs.coef_ / scale @ mean, 1e-5)
    np.testing.assert_allclose(
        Predictor.load(folder).predict(data).probabilities,
        theirs.predict_proba((inputs - mean) / scale),
        atol=1e-6,
    )


def test_categories_and_dates_are_in_their_own_units(out):
    days = [1, 2, 3, 5, 8, 13, 21, 22, 23]
    towns = ["b", "a", "c"] * 3
    prices = [
        100 + 2 * day + {"a": 0, "b": 30, "c": -7}[t] for day, t in zip(days, towns, strict=True)
    ]
    data = {"town": towns, "sold": [f"1970-01-{day + 1:02}" for day in days], "y": prices}
    summary = train_regression(data, out())
    assert summary["intercept"] == pytest.approx(100)
    assert summary["coefficients"] == pytest.approx(
        {"town=b": 30, "town=c": -7, "sold (days since 1970)": 2}
    )


def test_dependent_columns_are_named_and_share_their_weight(fit, caplog):
    first, other = np.random.default_rng(0).normal(size=(2, 50))
    summary = fit(np.stack([first, other, first], 1), 4 * first + other)
    np.testing.assert_allclose(weights_of(summary), [2, 1, 2, 0], atol=1e-9)
    assert caplog.messages[-1].endswith("are given: x0, x2.")


def test_separable_classes_are_reported(fit, caplog):
    inputs = np.arange(20.0)[:, None]
    assert not fit(inputs, inputs[:, 0] > 9, l2=0)["converged"]
    assert "separate without error" in caplog.messages[-1]
    assert not fit(inputs, inputs[:, 0] > 9, steps=3, l2=0.001)["converged"]
    assert "--resume --steps 15" in caplog.messages[-1]
    assert fit(inputs, inputs[:, 0] > 9, steps=300, l2=0.001)["converged"]


def noisy_classes(classes, sharpness, rows=600, width=4):
    draw = np.random.default_rng(classes)
    inputs, weights = draw.normal(size=(rows, width)), draw.normal(size=(width, classes))
    logits = sharpness * inputs @ weights
    return inputs, (logits + draw.gumbel(size=logits.shape)).argmax(1), weights


@pytest.mark.parametrize("classes", [2, 3])
def test_the_default_penalty_is_scikit_learns(reference, out, classes):
    inputs, labels, _ = noisy_classes(classes, sharpness=5, width=12)
    (known, fresh), (answers, truth) = np.split(inputs, [80]), np.split(labels, [80])
    mean, scale = known.mean(0), known.std(0)
    theirs = reference("sklearn.linear_model").LogisticRegression(tol=1e-9, max_iter=1000)
    shares = theirs.fit((known - mean) / scale, answers).predict_proba((fresh - mean) / scale)
    summary = train_regression(columns(known, answers), out(), validation=columns(fresh, truth))
    assert summary["converged"]
    expected = reference("sklearn.metrics").log_loss(truth, shares)
    assert summary["val_log_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("classes", "agrees", "huge"),
    [(2, True, 1e9), (2, False, 1e6), (3, True, 3e38), (3, False, 1e9)],
)
def test_one_huge_value_does_not_stop_logistic_regression(reference, out, classes, agrees, huge):
    inputs, labels, weights = noisy_classes(classes, sharpness=2, rows=300)
    labels[0] = weights[0].argmax() if agrees else weights[0].argmin()
    inputs = (inputs - inputs[1:].mean(0)) / inputs[1:].std(0)
    # Their solver cannot go much further out, and from here on the solution hardly moves.
    inputs[0, 0] = 1e5
    theirs = reference("sklearn.linear_model").LogisticRegression(tol=1e-9, max_iter=5000)
    expected = theirs.fit(inputs, labels).predict_proba(inputs[1:])
    inputs[0, 0] = huge
    summary = train_regression(columns(inputs, labels), folder := out(), validation_fraction=0)
    assert summary["converged"] and summary["steps"] < 50
    found = Predictor.load(folder).predict(columns(inputs[1:], labels[1:])).probabilities
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_one_huge_value_does_not_hide_its_column(out, tmp_path):
    inputs = np.random.default_rng(0).normal(size=(200, 2))
    labels = (inputs[:, 0] > 0).astype(int)
    np.savez(clean := tmp_path / "clean.npz", x=inputs, y=labels)
    table, inputs[labels.argmax(), 0] = columns(inputs.copy(), labels), 1e12
    np.savez(wild := tmp_path / "wild.npz", x=inputs, y=labels)
    for data, test in ((columns(inputs, labels), table), (wild, clean)):
        train_mlp(data, mlp := out(), hidden_dims=[8], steps=60, learning_rate=0.03)
        train_regression(data, linear := out())
        assert min(evaluate_table(model, test)["accuracy"] for model in (mlp, linear)) > 0.95


def test_least_squares_with_one_huge_value(fit):
    inputs, signal, _ = problem(0)
    inputs[0, 1] = 1e12
    np.testing.assert_allclose(weights_of(fit(inputs, signal)), least_squares(inputs, signal), 1e-8)


def test_the_synthetic_problem(run_json, out):
    near = run_json("train", "regression", "--out", out())["distance_to_true_weights"]
    # 20 weights, each off by about the noise over the root of the rows.
    assert near == pytest.approx(0.01 * (20 / 900) ** 0.5, rel=0.5)
    assert (
        run_json("train", "regression", "--out", out(), "--l2", 1)["distance_to_true_weights"] > 1
    )


def test_a_longer_run_goes_on_to_the_same_bits(out):
    inputs, signal, draw = problem(0, rows=80)
    data = columns(inputs, signal + draw.logistic(size=80) > 0)
    broken, unbroken = out(), out()
    train_regression(data, broken, steps=7)
    assert train_regression(data, broken, steps=15, resume=True)["resumed_from_step"] == 7
    train_regression(data, unbroken, steps=15)
    for name in ("model.safetensors", "config.json"):
        assert (broken / name).read_bytes() == (unbroken / name).read_bytes()
    with pytest.raises(ValueError, match=r"l2 was 0\.00694+ and is now 0\.5"):
        train_regression(data, broken, steps=15, resume=True, l2=0.5)
    data["x0"][3:6] = 0
    with pytest.raises(ValueError, match="training data was"):
        train_regression(data, broken, steps=15, resume=True)


def test_a_run_ends_at_its_solution_unless_steps_are_given(out):
    inputs, signal, _ = problem(0)
    data, folder = columns(inputs, signal), out()
    assert train_regression(data, folder)["steps"] == 2
    assert train_regression(data, folder, resume=True)["steps"] == 2
    assert train_regression(data, folder, resume=True, steps=6)["steps"] == 6
