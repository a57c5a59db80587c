"""Any bytes may be viewed as bool. They keep their bits, and every byte but 0 is true."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest

import lazulite.core as mx

WORDS = np.random.default_rng(0).integers(-(2**31), 2**31, (6, 4), np.int32) & 0x7F00FE03
BYTES = WORDS.view(np.uint8)

SOURCES = {
    "view": lambda: mx.array(WORDS).view(mx.bool_),
    "copied": lambda: mx.array(WORDS.view(bool)),
    "shared": lambda: mx.from_dlpack(WORDS.view(bool)),
}


def assigned(_, a):
    a[1:3] = a[3:5]
    return a


MOVES = [
    lambda _, a: a,
    lambda _, a: a.T.reshape(6, 16)[::-1],
    lambda xp, a: xp.concatenate([a, a]),
    lambda xp, a: a[xp.array([2, 0])],
    lambda xp, a: xp.array(a),
    lambda _, a: copy.deepcopy(a),
    lambda _, a: pickle.loads(pickle.dumps(a)),
    assigned,
]


@pytest.mark.parametrize("source", SOURCES)
def test_moving_them_keeps_their_bits(source):
    for move in MOVES:
        moved, wanted = move(mx, SOURCES[source]()), move(np, BYTES.copy())
        mx.eval(moved)
        assert moved.view(mx.uint8).tolist() == wanted.tolist()
        assert moved.sum().item() == np.count_nonzero(wanted)
    assert SOURCES[source]().view(mx.int32).tolist() == WORDS.tolist()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_ops_take_every_byte_but_zero_for_true(source, compiled):
    for function in (
        lambda _, a: a,
        lambda _, a: ~a,
        lambda _, a: a == a[::-1],
        lambda _, a: a & a[:, ::-1],
        lambda _, a: a * 3 + 1,
        lambda _, a: a.all(0),
        lambda xp, a: xp.where(a, 1, 2),
        lambda xp, a: xp.argmax(a, 1),
        lambda xp, a: xp.sort(a, 1),
        lambda xp, a: xp.cumsum(a, 1),
    ):
        ours = partial(function, mx)
        ours = mx.compile(ours) if compiled else ours
        assert ours(SOURCES[source]()).tolist() == function(np, BYTES != 0).tolist()


def test_numpys_bools_are_converted_by_their_truth():
    assert mx.array(WORDS.view(bool), mx.float32).tolist() == (BYTES != 0).tolist()
