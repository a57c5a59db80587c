"""Narrowing a schema where llguidance allows a value that a validator would reject.

llguidance reads numbers as exact decimals and patterns as JavaScript does. Validators round
numbers to floats, and Python's counts the digits and letters of all scripts.
"""

import math
import re
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

_EXCLUSIVE = {"exclusiveMinimum": ("minimum", 1), "exclusiveMaximum": ("maximum", -1)}
_DIGITS = 15  # With more, llguidance may round a bound as it reads it.
_NEAR_ZERO = 1e-30

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_NOT_LEAP_DAY = "(0[13-9]-|1|02-([01]|2[0-8]))"
_REAL_DAY = f"^({_YEAR}-{_NOT_LEAP_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"

_ALL_SCRIPTS = {"d": r"\p{Nd}", "w": r"\p{L}\p{N}_"}
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]?", re.DOTALL)
_ESCAPE = re.compile(r"\\.", re.DOTALL)


def narrow(schema: dict[str, Any]) -> None:
    """Change a schema's own keywords so, or raise ValueError if no change would do."""
    _check_step(schema.get("multipleOf"))
    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = _ESCAPE_OR_CLASS.sub(lambda found: _narrowed(found[0]), pattern)
    added: list[dict[str, Any]] = []
    if schema.get("type") != "integer" and "multipleOf" not in schema:
        bounded = [key for key in _EXCLUSIVE if type(schema.get(key)) in (int, float)]
        added += [_off_bound(schema[key], *_EXCLUSIVE[key]) for key in bounded]
    if schema.get("format") in ("date", "date-time"):
        added.append({"pattern": _REAL_DAY})
    if added and isinstance(others := schema.get("allOf", []), list):
        schema["allOf"] = [*others, *added]


def _check_step(step: object) -> None:
    if isinstance(step, float) and math.isfinite(step) and Fraction(step) != Fraction(repr(step)):
        raise ValueError(
            f"The JSON schema cannot be enforced: multipleOf {step} is not exact as a float, so "
            "validators reject some of its multiples. Use whole numbers of a smaller unit."
        )


def _off_bound(bound: float, inclusive: str, sign: int) -> dict[str, Any]:
    """0.99999999999999999 is below 1 as a decimal, and is 1 as a float."""
    nearest = Context(_DIGITS).next_toward(Decimal(repr(bound)), sign * Decimal("inf"))
    inside = {inclusive: float(nearest) if bound else sign * _NEAR_ZERO}
    if bound * sign >= 0 or not math.isfinite(bound):
        return inside
    # llguidance leaves out the numbers that a bound's digits begin with, such as 0.9.
    starts = {math.trunc(nearest.scaleb(places)) / 10**places for places in range(1, 5)}
    return {"anyOf": [inside, {"enum": sorted(starts)}]}


def _narrowed(atom: str) -> str:
    """An escape or a class that rules out digits or letters, made to do so for all scripts."""
    if re.match(r"\[.*\[:\^?[a-z]+:\]", atom):
        raise ValueError(
            f"The JSON schema cannot be enforced: validators do not agree on {atom:.40} in a "
            "pattern. List the characters, as in [a-z]."
        )
    escapes, is_negated = set(_ESCAPE.findall(atom)), atom.startswith("[^")

    def widened(found: re.Match[str]) -> str:
        letter = found[0][1]
        members = _ALL_SCRIPTS.get(letter.lower())
        # [\w\W] is any character under either reading.
        if members is None or found[0].swapcase() in escapes or letter.islower() != is_negated:
            return found[0]
        return members if is_negated else f"[^{members}]"

    return _ESCAPE.sub(widened, atom)
