import numpy as np
import pytest

import lazulite.core as mx
from lazulite import optimizers

STEPS = np.arange(14)
SCHEDULES = {
    "exponential": (lambda o: o.exponential_decay(2, 0.5), 2 * 0.5**STEPS),
    "step": (lambda o: o.step_decay(2, 0.5, 4), 2 * 0.5 ** (STEPS // 4)),
    "cosine": (lambda o: o.cosine_decay(3, 10, 1), 2 + np.cos(np.pi * STEPS.clip(0, 10) / 10)),
    "linear": (lambda o: o.linear_schedule(0.3, 0, 7), np.interp(STEPS, [0, 7], [0.3, 0])),
    "joined": (
        lambda o: o.join_schedules(
            [o.linear_schedule(0, 1, 4), o.exponential_decay(1, 0.5), o.linear_schedule(5, 2, 3)],
            [4, 7],
        ),
        [0, 0.25, 0.5, 0.75, 1, 0.5, 0.25, 5, 4, 3, 2, 2, 2, 2],
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_rates_follow_the_formula_also_when_compiled(name):
    make, expected = SCHEDULES[name]
    schedule = make(optimizers)
    np.testing.assert_allclose([float(schedule(int(i))) for i in STEPS], expected, rtol=1e-6)

    optimizer = optimizers.SGD(schedule)
    assert optimizer.learning_rate.item() == pytest.approx(expected[0])
    step = mx.compile(
        lambda w: optimizer.apply_gradients({"w": mx.array(-1.0)}, {"w": w})["w"],
        inputs=optimizer.state,
        outputs=optimizer.state,
    )
    np.testing.assert_allclose([step(mx.array(0.0)).item() for _ in STEPS], expected, rtol=1e-6)


def test_rates_follow_mlx(reference):
    core, theirs = reference("mlx.core"), reference("mlx.optimizers")
    for make, _ in SCHEDULES.values():
        found = np.array(make(optimizers)(mx.array(STEPS, mx.uint64)))
        expected = np.array(make(theirs)(core.array(STEPS, core.uint64)))
        np.testing.assert_allclose(found, expected, 1e-6, 1e-7, strict=True)


def test_mistakes_are_named():
    for mistake, message in [
        (lambda: optimizers.cosine_decay(1, 0), "'decay_steps' must be positive"),
        (lambda: optimizers.step_decay(1, 0.5, 0), "'step_size' must be positive"),
        (lambda: optimizers.linear_schedule(1, 0, -1), "'steps' must be positive"),
        (lambda: optimizers.join_schedules([], []), "at least one schedule"),
        (lambda: optimizers.join_schedules([abs], [1]), "one boundary fewer"),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()
