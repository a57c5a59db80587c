"""Attention. PyTorch's own covers the plain forms, and a formula FlashAttention's options."""

import itertools

import numpy as np

import lazulite.core as mx
from lazulite import ops
from ops.inputs import (
    Given,
    Input,
    Mask,
    X,
    between,
)
from ops.pytorch import KEY, F, exact, normwise, torch
from ops.rows import BadIndex, case

SMALL = between(-1.5, 1.5)


def sdpa(q, k, v, mask=None, causal=False, scale=None):
    return F.scaled_dot_product_attention(q, k, v, mask, 0, causal, scale=scale, enable_gqa=True)


def one_sequence(
    q, k, v, *, scale=None, causal=False, window=None, alibi_slopes=None, softcap=None, keep=1
):
    """For (heads, tokens, features). Returns the result and the log-sum-exp."""
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    keys = torch.arange(k.shape[1])
    queries = torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * (queries - keys).abs()
    before, after = (np.inf if side is None else side for side in window or (None, None))
    seen = (keys >= queries - before) & (keys <= queries + (0 if causal else after))
    weights = torch.exp(scores) * seen
    totals = weights.sum(-1, keepdim=True)
    divisors = totals.where(totals > 0, 1)
    return (weights * keep / divisors) @ v, divisors.log().where(totals > 0, -np.inf)[..., 0]


def formula(q, k, v, lengths=None, alibi_slopes=None, dropout=0, **options):
    shape = (*q.shape[:3], k.shape[2])
    keep = torch.from_numpy(np.array(mx.random.bernoulli(1.0 - dropout, shape, key=KEY)))
    results = [
        one_sequence(
            q[i],
            k[i, :, :length],
            v[i, :, :length],
            alibi_slopes=None if alibi_slopes is None else alibi_slopes.expand(shape[:2])[i],
            keep=keep[i, ..., :length] / (1 - dropout),
            **options,
        )
        for i, length in enumerate([k.shape[2]] * len(q) if lengths is None else lengths)
    ]
    return [torch.stack(each) for each in zip(*results, strict=True)]


def values_of_formula(*args, **options):
    return formula(*args, **options)[0]


def sequences(x, offsets):
    return [x[start:end].transpose(0, 1) for start, end in itertools.pairwise(offsets)]


def varlen(q, k, v, query_offsets, key_offsets, *_, **options):
    parts = sequences(q, query_offsets), sequences(k, key_offsets), sequences(v, key_offsets)
    results = [one_sequence(*each, **options)[0] for each in zip(*parts, strict=True)]
    return torch.cat(results, 1).transpose(0, 1)


def paged(q, key_cache, value_cache, table, lengths, query_offsets=None, max_queries=0, **options):
    def read(cache, i):
        places = range(lengths[i])
        tokens = [cache[table[i, t // cache.shape[1]], t % cache.shape[1]] for t in places]
        return torch.stack(tokens, 1)

    queries = q if query_offsets is None else sequences(q, query_offsets)
    results = [
        one_sequence(each, read(key_cache, i), read(value_cache, i), **options)[0]
        for i, each in enumerate(queries)
    ]
    return torch.stack(results) if query_offsets is None else torch.cat(results, 1).transpose(0, 1)


def written(cache, values, slots):
    cache = cache.clone()
    for value, slot in zip(values, slots.tolist(), strict=True):
        if slot >= 0:
            cache[divmod(slot, cache.shape[1])] = value
    return cache


def turned(x, cos, sin, interleaved=False):
    pairs = cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    z = torch.complex(x[..., first], x[..., second]) * torch.complex(cos, sin)
    result = x.clone()
    result[..., first], result[..., second] = z.real, z.imag
    return result


def attend(heads, kv_heads, queries, keys, width=8, **options):
    k = (2, kv_heads, keys, width)
    return case(X(2, heads, queries, width), X(*k), X(*k), **options)


def Slopes(*shape):
    return Input(shape, "float32", between(0.02, 0.5), operand=False)


def packed(query_lengths, key_lengths, *bounds, heads=4, **options):
    offsets = [np.cumsum([0, *lengths]) for lengths in (query_lengths, key_lengths)]
    q, k = X(sum(query_lengths), heads, 8), (sum(key_lengths), 2, 8)
    arguments = case(q, X(*k), X(*k), *map(Given, offsets), *bounds, **options)
    return arguments if bounds else arguments.eager()


TABLE, LENGTHS = Given([[3, 0, 5], [1, -1, 99], [4, 2, -1]]), Given([11, 3, 8])
CACHES = (X(6, 4, 2, 8), X(6, 4, 2, 8))
SLOTS = [Given(slots) for slots in ([7, 0, 13, 14, 2], [-1, 0, 9, -1, -1], [-1] * 5)]
UNIT = between(-1, 1)


def flash(checks, cases, call=ops.attention, reference=values_of_formula, **options):
    return normwise(checks, call, reference, cases, fill=SMALL, **options)


ROWS = [
    flash(
        "sdpa_legacy sdpa_legacy_backward sdpa_square_qk_even_mn sdpa_nonsquare_qk",
        [
            attend(4, 2, 7, 7),
            attend(2, 2, 16, 16, 16, causal=True),
            attend(2, 1, 3, 13, scale=0.2),
            attend(2, 2, 9, 5, mask=Mask(9, 5)),
            attend(2, 2, 5, 9, mask=X(2, 1, 5, 9)),
            attend(2, 1, 130, 130, 32, causal=True),
            attend(3, 2, 4, 4).raises(),
        ],
        reference=sdpa,
    ),
    flash(
        "flash_fwd_nonsquare_qk",
        [
            attend(2, 2, 3, 13, causal=True),
            attend(2, 2, 9, 4, causal=True),
            attend(4, 2, 3, 9, lengths=Given([9, 4]), causal=True),
            attend(4, 2, 3, 9, lengths=Given([0, 5])),
            attend(2, 2, 3, 9, lengths=Given([9])).raises(),
            attend(2, 2, 3, 9, lengths=Given([9, 10]), softcap=1.0).raises(BadIndex),
        ],
    ),
    flash(
        "flash_fwd_gqa_alibi_softcap",
        [
            attend(4, 2, 5, 9, alibi_slopes=Slopes(4), softcap=1.5, causal=True),
            attend(4, 1, 5, 9, alibi_slopes=Slopes(2, 4)),
            attend(4, 2, 5, 9, alibi_slopes=Slopes(4), causal=True, lengths=Given([6, 9])),
            attend(4, 2, 5, 9, softcap=0.7, lengths=Given([7, 2])),
            attend(4, 2, 5, 9, softcap=0).raises(),
            attend(4, 2, 5, 9, alibi_slopes=Slopes(2)).raises(),
        ],
    ),
    flash(
        "flash_fwd_swa",
        [
            *(
                attend(2, 1, 7, 11, window=window)
                for window in [(2, 0), (2, 2), (1, 3), (None, 1), (3, None)]
            ),
            attend(2, 1, 7, 11, window=(0, 0)).edge(),  # A lone key has a weight of 1.
            attend(2, 1, 7, 11, window=(2, 5), causal=True, lengths=Given([11, 8])),
            attend(2, 1, 7, 11, window=(2, 0), alibi_slopes=Slopes(2)),
            attend(2, 1, 7, 11, window=(2, 1), softcap=1.0),
            attend(2, 1, 7, 11, window=(-1, 0)).raises(),
        ],
    ),
    flash(
        "flash_fwd_dropout",
        [attend(4, 2, 5, 9, dropout=0.2), attend(2, 2, 7, 7, dropout=0.5, causal=True)],
        lambda q, k, v, **options: ops.attention(q, k, v, key=KEY, **options),
    ),
    flash(
        "flash_splitkv",
        [
            attend(4, 2, 2, 17),
            attend(2, 2, 5, 3, causal=True),
            attend(4, 1, 1, 1030, causal=True, lengths=Given([1030, 517]), softcap=5.0),
        ],
        ops.attention_with_lse,
        formula,
        out=(lambda dtype: dtype, lambda dtype: dtype if dtype == "float64" else "float32"),
    ),
    flash(
        "flash_attn_varlen_func flash_attn_varlen_func_swap_qg",
        [
            packed([3, 1, 5], [4, 9, 5], 5, 9, causal=True),
            packed([3, 0, 5, 2], [4, 2, 3, 0], causal=True),
            packed([1, 1, 1], [7, 2, 12], 4, 16, heads=8),
            packed([3, 6], [5, 6], 6, 6, window=(2, 0), softcap=1.0, alibi_slopes=Slopes(4)),
            packed([3, 6], [5, 6], 5, 6).raises(BadIndex),
            case(*(X(4, 2, 8) for _ in "qkv"), Given([0, 3]), Given([0, 4])).raises(),
        ],
        ops.varlen_attention,
        varlen,
    ),
    flash(
        "paged_attention",
        [
            case(X(3, 4, 1, 8), *CACHES, TABLE, LENGTHS),
            case(X(3, 4, 2, 8), *CACHES, TABLE, LENGTHS, window=(4, 0), softcap=2.0),
            case(
                X(9, 4, 8),
                *CACHES,
                TABLE,
                LENGTHS,
                query_offsets=Given([0, 1, 4, 9]),
                max_queries=5,
                causal=True,
            ),
            case(X(3, 4, 1, 8), *CACHES, TABLE, Given([11, 5, 8])).raises(BadIndex),
            case(X(3, 4, 1, 8), *CACHES, TABLE, Given([13, 3, 8])).raises(BadIndex),
        ],
        ops.paged_attention,
        paged,
        listed=False,
    ),
    flash(
        "flash_mla",
        [case(X(3, 4, 2, 12), X(6, 4, 1, 12), TABLE, LENGTHS, 8)],
        lambda q, cache, table, lengths, dv: ops.paged_attention(
            q, cache, cache[..., :dv], table, lengths, causal=True
        ),
        lambda q, cache, table, lengths, dv: paged(
            q, cache, cache[..., :dv], table, lengths, causal=True
        ),
    ),
    exact(
        "reshape_and_cache reshape_and_cache_flash",
        ops.write_pages,
        written,
        [
            *(case(X(4, 4, 2, 3), X(5, 2, 3), slots) for slots in SLOTS),
            case(X(4, 4, 2), X(1, 2), Given([16])).raises(BadIndex),
            case(X(4, 4, 2), X(1, 3), Given([0])).raises(),
        ],
    ),
    exact(
        "concat_and_cache_mla",
        lambda cache, latent, rope, slots: ops.write_pages(
            cache, ops.hstack([latent, rope]), slots
        ),
        lambda cache, latent, rope, slots: written(cache, torch.cat([latent, rope], 1), slots),
        [case(X(4, 4, 9), X(5, 6), X(5, 3), slots) for slots in SLOTS],
    ),
    normwise(
        "apply_rotary_pos_emb",
        ops.rotary_embedding,
        turned,
        [
            *(
                case(X(2, 5, 3, 8), *(X(*table, fill=UNIT) for _ in "cs"), interleaved=interleaved)
                for table in [(5, 1, 4), (2, 5, 1, 3)]
                for interleaved in (False, True)
            ),
            case(X(5, 8), X(5, 8), X(5, 8)).raises(),
        ],
    ),
]
