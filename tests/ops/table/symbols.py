"""Python's operators on arrays: plain, reflected and augmented."""

import operator
from dataclasses import replace

from ops.dtypes import INEXACT
from ops.table import binary, unary
from ops.table.binary import TWO
from ops.table.unary import ONE


def like(name, method, call, swap=False):
    """An operator has the row of its function, with the plain cases alone."""
    row = next(row for row in unary.ROWS + binary.ROWS if row.name == name)
    cases = [ONE[0]] if row.cases[0] is ONE[0] else [TWO[6]] if swap else [TWO[2], TWO[5]]
    return replace(
        row,
        name=f"array.{method}",
        cases=cases,
        call=call,
        refuses=(),
        aliases=(),
        counterparts=(),
    )


def in_place(name, method):
    def call(a, b):
        target = a[...]
        result = getattr(operator, method)(target, b)
        assert result is target
        return result

    row = like(name, method, call)
    dtypes = INEXACT if name == "divide" else tuple(d for d in row.dtypes if d != "bool_")
    return replace(row, cases=[TWO[0], TWO[5]], dtypes=dtypes)


ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
OTHERS = {
    "neg": "negative",
    "pos": "positive",
    "abs": "abs",
    "invert": "bitwise_invert",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}


ROWS = [
    *(
        like(name, f"__{short}__", getattr(operator, f"__{short}__"))
        for short, name in (ARITHMETIC | OTHERS).items()
    ),
    *(
        like(name, f"__r{short}__", getattr(operator, f"__{short}__"), swap=True)
        for short, name in ARITHMETIC.items()
    ),
    *(in_place(name, f"__i{short}__") for short, name in ARITHMETIC.items()),
]
