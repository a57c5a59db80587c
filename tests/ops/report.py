"""The matrix as text."""

from collections import Counter

from ops.measuring import NOT_MEASURED, TRANSFORMS
from ops.rows import PYTORCH_ULPS
from ops.spellings import form_of, spelling

SHOWN = ("float64", "float32", "float16", "bfloat16")

LEGEND = """\
Errors are the worst, forward/backward, in units of the last place; complex64 counts as float32.
Allowed: {allowed}, and twice that backward. Exact operators are allowed none forward.
yes: ran and was right. no: refused, as its shape depends on values, or for Metal, fell back to the
CPU. some: both, by its arguments. -: nothing to differentiate or to map.\
""".format(allowed=", ".join(f"{PYTORCH_ULPS[dtype]} in {dtype}" for dtype in SHOWN))


def _errors(measurements, dtype):
    dtypes = (dtype, "complex64") if dtype == "float32" else (dtype,)
    worst = [
        [m.worst[key] for m in measurements for key in m.worst if key in [(way, d) for d in dtypes]]
        for way in ("forward", "backward")
    ]
    return "/".join(f"{max(errors):.1f}".removesuffix(".0") if errors else "-" for errors in worst)


def _counts(measurements):
    return [
        sum(m.passed for m in measurements),
        sum(len(m.failures.errors) for m in measurements),
        sum(m.skips.total() for m in measurements),
        *(_errors(measurements, dtype) for dtype in SHOWN),
    ]


def _share(measurements, transform):
    verdicts = Counter(m.has[transform] for m in measurements)
    if verdicts[NOT_MEASURED]:
        return NOT_MEASURED
    return f"{verdicts['yes'] + verdicts['some']}/{verdicts.total() - verdicts['-']}"


def _table(lines):
    lines = [[str(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def matrix(families):
    """`families` maps each name to a dict from operators to their measurements."""
    columns = ["passed", "failed", "skipped", *SHOWN, *TRANSFORMS]
    rows = {row: m for family in families.values() for row, m in family.items()}
    each = [[row.name, *_counts([m]), *map(m.has.get, TRANSFORMS)] for row, m in rows.items()]
    totals = [
        [name, len(family), sum(len(row.checks) for row in family), *_counts(family.values())]
        + [_share(family.values(), transform) for transform in TRANSFORMS]
        for name, family in (families | {"all": rows}).items()
    ]
    notes = [
        f"FAILED {row.name}: {failure}" for row, m in rows.items() for failure in m.failures.lines()
    ]
    notes += [
        f"Skipped {count} of {row.name}: {reason}."
        for row, m in rows.items()
        for reason, count in m.skips.items()
    ]
    if any(m.has["Metal"] == NOT_MEASURED for m in rows.values()):
        notes.append("The Metal column was not measured: there is no Metal device.")
    parts = [
        _table([["operator", *columns], *each]),
        _table([["family", "operators", "checks", *columns], *totals]),
        LEGEND,
        "\n".join(notes),
    ]
    return "\n\n".join(filter(None, parts))


def spellings(operators, not_applicable):
    """Each check, with what to write for it and sample arguments, or why it does not apply."""
    lines = [
        (check, f"{spelling(row, form_of(check))}  # as in {row.valid_cases[0]}")
        for row in operators
        for check in row.checks or [row.name]
    ]
    lines += [(check, f"Does not apply. {reason}") for check, reason in not_applicable.items()]
    return _table([("check", "spelling"), *sorted(lines)])
