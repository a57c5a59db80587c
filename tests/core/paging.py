"""Inputs and a float64 reference for paged attention, on either device."""

from dataclasses import dataclass

import numpy as np

import lazulite.core as mx

SCALE = 0.3
NO_PAGE = 10**9


@dataclass(frozen=True)
class Sizes:
    heads: int = 6
    key_heads: int = 2
    width: int = 64
    value_width: int = 64
    page_size: int = 16
    softcap: float = 0
    # Whether a value is the end of its key, which as codes is then two runs.
    is_latent: bool = False


class Sequences:
    """Random queries, keys and values for rows of these lengths, which `attend` lays out anew.

    `dtype` may be a pair: that of the queries, and that of the keys and values.
    """

    def __init__(self, lengths, sizes, dtype=mx.float32, window=-1, has_sinks=False):
        self.rng = np.random.default_rng(sum(lengths))
        self.sizes, self.window = sizes, window
        self.dtype, self.stored = dtype if isinstance(dtype, tuple) else (dtype, dtype)
        self.q = [self.normal(n, sizes.heads, sizes.width) for n in lengths]
        self.k = [self.heads(n, sizes.width) for n in lengths]
        self.v = [self.heads(n, sizes.value_width) for n in lengths]
        if sizes.is_latent:
            leads = (self.heads(n, sizes.width - sizes.value_width) for n in lengths)
            self.k = [np.concatenate(both, -1) for both in zip(leads, self.v, strict=True)]
        self.sinks = self.normal(sizes.heads) if has_sinks else None

    def normal(self, *shape):
        return wide(mx.array(self.rng.standard_normal(shape), self.dtype))

    def heads(self, length, width):
        shape = self.sizes.key_heads, length
        if self.stored is not mx.uint8:
            return wide(mx.array(self.rng.standard_normal((*shape, width)), self.stored))
        terms = self.rng.uniform([0.005, -2], [0.015, -1], (*shape, 2)).astype(np.float32)
        upper_halves = terms.view(np.uint8)[..., [2, 3, 6, 7]]
        return np.concatenate([self.rng.integers(0, 256, (*shape, width)), upper_halves], -1)

    def meaning(self, heads):
        if self.stored is not mx.uint8:
            return heads
        if self.sizes.is_latent and heads.shape[-1] == self.sizes.width + 8:
            runs = np.split(heads, [-self.sizes.value_width - 4], -1)
            return np.concatenate([self.meaning(run) for run in runs], -1)
        terms = np.ascontiguousarray(heads[..., -4:], np.uint8).view(np.uint16)
        terms = (terms.astype(np.uint32) << 16).view(np.float32)
        return heads[..., :-4] * terms[..., :1] + terms[..., 1:]

    def seen(self, position):
        return np.arange(0 if self.window < 0 else max(0, position - self.window + 1), position + 1)

    def operands(self, tokens):
        """Shuffled pages, with NaN in every slot and garbage in every entry that no token sees."""
        sizes, page_size = self.sizes, self.sizes.page_size
        per_row = -(-max(map(len, self.q)) // page_size)
        order = self.rng.permutation(len(self.q) * per_row).reshape(len(self.q), per_row)
        pages = np.full_like(order, NO_PAGE)
        nan = 255 if self.stored is mx.uint8 else np.nan
        k = np.full((sizes.key_heads, order.size * page_size, self.k[0].shape[2]), nan)
        v = np.full((*k.shape[:2], self.v[0].shape[2]), nan)
        for row in {row for row, _ in tokens}:
            seen = np.unique(np.concatenate([self.seen(p) for r, p in tokens if r == row]))
            pages[row, seen // page_size] = order[row, seen // page_size]
            slots = pages[row, seen // page_size] * page_size + seen % page_size
            k[:, slots], v[:, slots] = self.k[row][:, seen], self.v[row][:, seen]
        q = np.stack([self.q[row][position] for row, position in tokens])
        floats = [mx.array(q, self.dtype), mx.array(k, self.stored), mx.array(v, self.stored)]
        if sizes.is_latent:
            floats[2] = floats[1][..., -v.shape[2] :]
        return floats + [mx.array(a, mx.int32) for a in (pages, *np.transpose(tokens))]

    def options(self):
        sinks = None if self.sinks is None else mx.array(self.sinks, self.dtype)
        scoring = {"scale": SCALE, "softcap": self.sizes.softcap}
        return {**scoring, "window_size": self.window, "sinks": sinks}

    def apply(self, *operands):
        return mx.fast.paged_attention(*operands, page_size=self.sizes.page_size, **self.options())

    def attend(self, tokens):
        return wide(self.apply(*self.operands(tokens)))

    def expected(self, row, position):
        group, seen = self.sizes.heads // self.sizes.key_heads, self.seen(position)
        k, v = (np.repeat(self.meaning(a[row][:, seen]), group, axis=0) for a in (self.k, self.v))
        scores, cap = SCALE * np.einsum("hd,hkd->hk", self.q[row][position], k), self.sizes.softcap
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
        total = weights.sum(-1) + (0 if self.sinks is None else np.exp(self.sinks))
        return np.einsum("hk,hkd->hd", weights, v) / total[:, None]


def wide(a):
    return np.array(a.astype(mx.float64, stream=mx.cpu))


def piece(row, begin, end):
    return [(row, position) for position in range(begin, end)]


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual.view(np.uint64), expected.view(np.uint64))


def small(**changes):
    pool = mx.ones((1, 8, 4))
    arguments = {"q": mx.ones((1, 2, 4)), "k": pool, "v": pool, "pages": mx.array([[1, 0]])}
    arguments |= {"rows": mx.array([0]), "positions": mx.array([5]), "scale": 1.0, "page_size": 4}
    return mx.fast.paged_attention(**arguments | changes)
