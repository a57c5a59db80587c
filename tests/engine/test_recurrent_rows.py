"""How a step's rows meet a recurrence, and what becomes of their states."""

import pytest

import lazulite.core as mx
from lazulite.engine.views import Batch, RecurrentRows
from lazulite.models import RecurrentState


def rows_of(lengths, states):
    unused = mx.zeros((sum(lengths),), mx.int32)
    like = RecurrentState(states[0].shape[1:])
    return RecurrentRows(like, Batch(lengths, unused, unused, 0, 0), [(s,) for s in states])


def delta_rule(state, x):
    return mx.fast.gated_delta_update(x, x, x, x[..., 0], x[..., 1], state)


@pytest.mark.parametrize("size", [4, 128])
def test_each_row_gets_what_it_would_alone(size):
    lengths = (1, 1, 3, 1, 70)
    states = [mx.random.normal((1, 1, size, size)) for _ in lengths]
    pieces = [mx.random.uniform(0, 0.1, (1, length, 1, size)) for length in lengths]
    rows = rows_of(lengths, states)
    together = rows.scan(delta_rule, mx.concatenate(pieces, axis=1).swapaxes(0, 1))
    outputs, last = zip(*map(delta_rule, states, pieces), strict=True)
    assert mx.array_equal(together.swapaxes(0, 1), mx.concatenate(outputs, axis=1))
    assert all(mx.array_equal(own, state) for (own,), state in zip(rows.owned, last, strict=True))


def test_a_step_does_not_copy_large_states():
    lengths, x = (1, 1, 3), mx.random.uniform(0, 0.1, (5, 1, 1, 128))
    states = [delta_rule(None, x[row : row + 1])[1] for row in range(3)]
    mx.eval(states, x)
    rows = rows_of(lengths, states)
    with mx.profile() as profile:
        mx.eval(rows.scan(delta_rule, x), rows.owned)
    del profile.costs["recurrence"]
    assert sum(cost.bytes for cost in profile.costs.values()) < states[0].nbytes


def test_a_state_does_not_keep_a_long_input_alive():
    mx.eval(state := mx.zeros((1, 1, 64)))
    resting = mx.get_active_memory()
    rows = rows_of((4096,), [state])
    mx.eval(rows.scan(lambda _, x: (x, x[:, -1:]), mx.random.normal((1, 4096, 64))), rows.owned)
    assert mx.get_active_memory() - resting < 16 * state.nbytes
