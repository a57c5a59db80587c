"""The samples on which we differ from MLX on purpose. docs/mlx.md has a line for each title."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ops.dtypes import EXACT, HALVES, SIGNED, widened
from ops.inputs import Input, Scalar
from ops.rows import LARGE, BadIndex, leaves


@dataclass(frozen=True)
class Difference:
    title: str
    rows: str  # a regular expression for their names
    when: Callable = lambda sample: True
    in_values_only: bool = False  # dtypes, shapes and errors are still compared


def values(title, rows, when):
    return Difference(title, rows, when, in_values_only=True)


def differences(sample, known=None):
    return [
        each
        for each in known or DIFFERENCES
        if re.fullmatch(each.rows, sample.row.name) and each.when(sample)
    ]


def has_special_values(sample):
    return not all(np.isfinite(each).all() for each in sample.values)


def has_large_or_tiny_values(sample):
    sizes = np.abs(sample.values[0])
    return sizes.size and (sizes.min() > 256 or sizes.max() < 1e-20)


def has_mask(sample):
    return any(spec.dtype == "bool_" for spec in sample.case.inputs)


def is_empty(sample):
    return sample.case.size == 0


def reduces_nothing(sample):
    return sample.case.kwargs.get("axis") == () or not sample.values[0].shape


def index_data_is_out_of_range(sample):
    return sample.case.error is BadIndex and any(not spec.operand for spec in sample.case.inputs)


def has_int_apart_from_array(sample):
    index = leaves(sample.case.args[1])
    return [type(entry) for entry in index] == [int, slice, Input]


OTHER_REALS = ("float64", *HALVES)
WRITES = r"array\.(__setitem__|at\..*)"
DIFFERENCES = [
    Difference(
        "Indices out of range", r"take.*|put_.*|slice.*|fast\..*|.*_mm", index_data_is_out_of_range
    ),
    Difference("Indices out of range", r"array\..*", lambda s: s.case.error is BadIndex),
    Difference("Indices out of range", "as_strided", lambda s: s.case.error),
    Difference("Boolean masks", r"array\.(__getitem__|at\..*)", has_mask),
    Difference("Boolean masks", "nonzero|where", lambda s: s.case.is_eager),
    Difference("An int apart from an index array", WRITES, has_int_apart_from_array),
    Difference(
        "Sums over no axis",
        "sum|prod",
        lambda s: reduces_nothing(s) and widened(s.dtype) != s.dtype,
    ),
    Difference(
        "Complex norms", r"linalg\.norm", lambda s: s.dtype == "complex64" and len(s.case.args) > 1
    ),
    Difference(
        "float64", r"nan_to_num|conv(.d|_.*)|fast\.cross_entropy", lambda s: s.dtype == "float64"
    ),
    Difference(
        "Division",
        "floor_divide|remainder|divmod",
        lambda s: s.dtype in EXACT and s.case.is_edge,
    ),
    Difference("A slice step of 0", r"array\..*", lambda s: slice(None, None, 0) in s.case.args),
    values("Division", "floor_divide|divmod", has_special_values),
    values("Accuracy", r"linalg\.norm|fast\.cross_entropy", has_large_or_tiny_values),
    Difference("More inputs", r"rint|array\.__r(and|or|xor|lshift|rshift)__"),
    Difference("More inputs", "expm1|sigmoid", lambda s: s.dtype == "complex64"),
    Difference(
        "More inputs", "argmax|argmin|logsumexp", lambda s: is_empty(s) and not s.case.error
    ),
    Difference("More inputs", "median", lambda s: s.case.kwargs.get("axis") == ()),
    Difference("More inputs", "vecdot", lambda s: s.values[0].ndim != s.values[1].ndim),
    Difference("More inputs", "conv3d", lambda s: "groups" in s.case.kwargs),
    Difference("More inputs", "(gather|block_masked)_mm", lambda s: s.dtype in OTHER_REALS),
    Difference("More inputs", "(gather_)?qqmm", lambda s: not s.case.error),
    Difference("More inputs", "hadamard_transform", lambda s: s.dtype in ("float64", "complex64")),
    Difference("Recurrences", r"fast\.(selective_scan|causal_conv1d)"),
    Difference(
        "Recurrences", r"fast\.gated.*", lambda s: s.dtype == "complex64" or not s.values[0].size
    ),
    Difference("Attention", r"fast\.scaled.*", lambda s: "length" in s.case.kwargs),
    Difference("Attention", r"fast\.scaled.*", lambda s: "softcap" in s.case.kwargs),
    Difference("Attention", r"fast\.paged_attention"),
    values("Attention", r"fast\.scaled.*", lambda s: has_mask(s) and not s.values[3].any(-1).all()),
    values(
        "Special values",
        r"sign|exp|erfinv|sigmoid|logaddexp|array\.at\.m..imum",
        has_special_values,
    ),
    values("Accuracy", "erf", lambda s: s.dtype not in EXACT),
    values("Accuracy", "sum|var|std|softmax|cumsum", lambda s: s.case.size >= 20 * LARGE),
    values("Half precision", "softmax|cumsum", lambda s: s.dtype in HALVES and s.case.size > 500),
    values("`arange`", "arange", lambda s: max(s.case.args) > 2048),
    values("Integer powers", "power", lambda s: s.dtype in SIGNED),
    values("Integers as reals", "isclose|allclose|logsumexp", lambda s: s.dtype in EXACT),
    values("Complex eigenvectors", r"linalg\.eig", lambda s: s.dtype == "complex64"),
]


def may_repeat_an_index(sample):
    pairs = zip(sample.case.inputs, sample.values, strict=True)
    given = [x for spec, x in pairs if spec.dtype != "bool_" and not spec.operand]
    index = sample.case.args[1]
    lists = [x for x in (index if isinstance(index, tuple) else [index]) if isinstance(x, list)]
    return any(x.size > 1 for x in given) or any(len(set(leaves(x))) < len(x) for x in lists)


def is_complex(sample):
    return sample.dtype == "complex64"


def has_scalar(sample):
    return any(isinstance(each, Scalar) for each in sample.case.args)


def has_new_axis(sample):
    return any(entry is None for entry in leaves(sample.case.args[1]))


def has_one_value(sample):
    return sample.reference()[0].size == sample.case.size


RULE_DIFFERENCES = {
    "vjp": [
        Difference("Wrong rules", "full|full_like"),
        Difference("Wrong rules", r"cumprod|array\.at\.(multiply|divide)", is_complex),
        Difference("Complex `sign`", "sign", is_complex),
        Difference("Gradients of sparse products", "block_masked_mm", lambda s: len(s.values) > 3),
        Difference(
            "`a[i] = u` with repeated indices",
            r"array\.__setitem__|put_along_axis",
            may_repeat_an_index,
        ),
        Difference(
            "Tied updates in `at[i].maximum` and `minimum`",
            r"array\.at\.m..imum",
            lambda s: may_repeat_an_index(s) and s.values[-1].size == 1,
        ),
        Difference("Wrong rules", "minmax", reduces_nothing),
        Difference("Rules at singular points", "std", has_one_value),
    ],
    "jvp": [
        Difference("Complex `sign`", "sign", is_complex),
        Difference("Wrong rules", "addmm", lambda s: len(s.case.args) > 3 or s.case.kwargs),
        Difference("Wrong rules", r"fft\.irfft", lambda s: s.case.kwargs.get("n", 0) % 2),
        Difference("Rules at singular points", "std", has_one_value),
    ],
    "vmap": [
        Difference("Wrong rules", "not_equal|logical_xor|bitwise_.*|.*_shift", has_scalar),
        Difference("Wrong rules", "minmax", reduces_nothing),
        Difference("Wrong rules", r"array\.__getitem__", has_new_axis),
    ],
}
