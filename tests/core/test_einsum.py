import numpy as np
import pytest
from numpy.testing import assert_allclose

import lazulite.core as mx


def check(subscripts, operands):
    result = mx.einsum(subscripts, *(mx.array(x, mx.float64) for x in operands))
    expected = np.einsum(subscripts, *operands)
    assert result.shape == expected.shape, subscripts
    assert_allclose(result, expected, atol=1e-11, err_msg=subscripts)


def test_random_equations_match_numpy():
    rng = np.random.default_rng(0)
    for _ in range(800):
        sizes = dict(zip("abcXY", rng.choice([0, 1, 2, 2, 2, 3, 3, 3, 4, 4], 5), strict=True))
        terms, operands = [], []
        for _ in range(rng.integers(1, 5)):
            labels = "".join(rng.choice(list(sizes), rng.integers(4)))
            own = {label: 1 if rng.random() < 0.1 else size for label, size in sizes.items()}
            shape = [own[label] for label in labels]
            if rng.random() < 0.3:
                place = rng.integers(len(labels) + 1)
                labels = f"{labels[:place]}...{labels[place:]}"
                shape[place:place] = [(), (3,), (2, 1), (2, 3)][rng.integers(4)]
            terms.append(labels)
            operands.append(rng.standard_normal(shape))
        subscripts = ",".join(terms)
        if rng.random() < 0.7:
            used = [label for label in sizes if label in subscripts and rng.random() < 0.5]
            subscripts += "->" + "".join(rng.permutation([*used, "..."]))
        check(subscripts, operands)


def test_spaces_and_promotion():
    result = mx.einsum("i j , j -> i", mx.ones((2, 3), mx.int32), mx.ones(3, mx.float16))
    assert (result.dtype, result.tolist()) == (mx.float16, [3, 3])


def test_the_path_avoids_large_intermediates():
    tall, wide = mx.ones((100, 2)), mx.ones((2, 100))
    path, report = mx.einsum_path("ij,jk,kl", tall, wide, tall)
    assert path == [(1, 2), (0, 1)]
    assert "Optimized FLOP count:  1600" in report
    assert mx.einsum_path("ij,jk,kl", wide, tall, wide)[0] == [(0, 1), (0, 1)]


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("i,i", [(2,)]),
        ("ij", [(2,)]),
        ("i", [(2, 2)]),
        ("i->ii", [(2,)]),
        ("i->j", [(2,)]),
        ("i1", [(2, 2)]),
        ("..i", [(2, 2)]),
        ("...i...", [(2, 2)]),
        ("ii", [(1, 2)]),
        ("i,i", [(2,), (3,)]),
        ("...,...", [(2,), (3,)]),
        ("", []),
    ],
    ids=str,
)
def test_bad_equations_are_refused(subscripts, shapes):
    with pytest.raises(ValueError, match=r"\[einsum\]"):
        mx.einsum(subscripts, *map(mx.ones, shapes))
