"""A program for three ranks, which checks each op against what the ranks are known to hold."""

import numpy as np
import pytest

import lazulite.core as mx
from lazulite import nn

dist = mx.distributed
world = dist.init(strict=True)
rank = world.rank()
assert world.size() == 3
EVERYONE = np.arange(36).reshape(3, 6, 2) % 7


def check(found, expected, dtype=None):
    assert dtype in (None, found.dtype)
    assert found.tolist() == np.asarray(expected).tolist(), (found, expected)


for dtype in (mx.uint8, mx.int32, mx.int64, mx.float16, mx.bfloat16, mx.float32, mx.float64):
    x = mx.array(EVERYONE[rank].T.copy()).astype(dtype).T
    check(dist.all_sum(x), EVERYONE.sum(0), dtype)
    check(dist.all_max(x), EVERYONE.max(0), dtype)
    check(dist.all_min(x), EVERYONE.min(0), dtype)
    check(dist.all_gather(x), np.concatenate(EVERYONE), dtype)
    check(dist.sum_scatter(x), EVERYONE.sum(0)[2 * rank : 2 * rank + 2], dtype)
    if rank == 0:
        check(dist.send(x, 2), EVERYONE[0], dtype)
    elif rank == 2:
        check(dist.recv((6, 2), dtype, 0), EVERYONE[0], dtype)
check(dist.all_sum(mx.array(rank == 1)), True, mx.bool_)
check(dist.all_sum(mx.array(1j * rank)), 3j)
check(dist.all_sum(mx.broadcast_to(mx.array(rank), (4,))), [3] * 4)
check(dist.all_gather(mx.array(rank)), [0, 1, 2])
check(dist.sum_scatter(mx.arange(3)), [3 * rank])
assert dist.all_gather(mx.zeros((0, 2))).tolist() == dist.all_sum(mx.zeros(0)).tolist() == []
assert mx.isnan(dist.all_max(mx.array(np.nan if rank == 1 else 1.0)))

pairs = world.split(rank % 2, key=2 - rank)
assert (pairs.rank(), pairs.size()) == [(1, 2), (0, 1), (0, 2)][rank]
check(dist.all_sum(mx.array(rank + 1), group=pairs), [4, 2, 4][rank])

# The gradients are those of the same function of all three inputs.
own, rows = mx.array([rank + 1.0, 3.0 - rank]), np.array([[1, 3], [2, 2], [3, 1]])
check(mx.grad(lambda x: (dist.all_sum(x) ** 2).sum())(own), [12, 12])
check(mx.grad(lambda x: dist.all_max(x).sum())(own), rows[rank] == 3)
check(mx.grad(lambda x: dist.all_gather(x) @ mx.arange(6.0))(own), [2 * rank, 2 * rank + 1])
check(mx.grad(lambda x: dist.sum_scatter(x).sum() * (rank + 1))(mx.ones(3)), [1, 2, 3])
check(mx.jvp(dist.all_sum, [own], [own])[1][0], [6, 6])
check(mx.vmap(dist.all_gather)(own[:, None]), rows.T)
check(mx.vmap(dist.sum_scatter)(own[:, None] * mx.arange(3)), [[6 * rank]] * 2)

summed = mx.compile(lambda x: dist.all_sum(2 * x) + 1)
received = mx.compile(lambda x: x + dist.recv((), mx.int32, 0) + dist.recv_like(x, 0) * 10)
for turn in range(3):
    check(summed(mx.array(rank + turn)), 7 + 6 * turn)
    if rank == 0:
        mx.eval(dist.send(mx.array(turn), 1), dist.send(mx.array(turn + 1), 1))
    elif rank == 1:
        check(received(mx.array(0)), 11 * turn + 10)

if rank == 0:
    mx.eval(dist.send(mx.ones(3), 1))
elif rank == 1:
    with pytest.raises(ValueError, match="takes 8 bytes, but rank 0 sent 12"):
        mx.eval(dist.recv_like(own, 0))
with pytest.raises(ValueError, match="does not divide among 3"):
    dist.sum_scatter(own)

tree = {"a": [own, {}, own.astype(mx.bfloat16)[None]], "b": mx.array(3.0 * rank)}
for size in (0, 10, 2**20):
    mean = nn.average_gradients(tree, all_reduce_size=size)
    check(mean["a"][0], [2, 2])
    check(mean["a"][2], [[2, 2]], mx.bfloat16)
    check(mean["b"], 3)
print("checked")
