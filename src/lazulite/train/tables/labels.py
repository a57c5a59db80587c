"""Which of a column's cells are one label, and which stand for none."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from lazulite.train.tables.numerals import is_number
from lazulite.train.tables.table import Column, fold, is_missing

_TRUTHS = {
    **dict.fromkeys(("yes", "y", "true", "t", "1", "ja", "oui", "si", "sí", "wahr", "vrai"), True),
    **dict.fromkeys(("no", "n", "false", "f", "0", "nein", "non", "falsch", "faux"), False),
}
# Short labels whose case people vary at will.
_SHORT_WORDS = {*_TRUTHS, "m", "w", "ok", "on", "up", "in", "mr", "ms", "dr"}
_REGIONS = {"eu", "emea", "apac", "latam", "asia"}
_SLIPS = 0.2  # A spelling this much rarer than another is taken for a slip.


def label_keys(column: Column, version: int) -> list[str]:
    """For each distinct cell, what the spellings of its label share; "" if it is missing.

    In format `version` 1, case never mattered and no mark for a missing cell was a label.
    """
    if version == 1:
        return ["" if is_missing(text) else _loose(text) for text in column.texts]
    keys = [_loose(text) for text in column.texts]
    if any(map(is_missing, column.texts)):
        others = {text for text in column.texts if not is_missing(text)}
        for code, text in enumerate(column.texts):
            if text not in others and not _is_label(text, others):
                keys[code] = ""
    if len(labels := set(keys)) == len(keys):
        return keys

    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for code, count in Counter(column.codes).items():
        spellings[keys[code]][_exact(column.texts[code])] += count
    cased = {
        key
        for key, counts in spellings.items()
        if key and len(counts) > 1 and (len(labels) == 1 or _case_matters(key, counts))
    }
    return [
        f"{key}\0{_exact(text)}" if key in cased else key
        for key, text in zip(keys, column.texts, strict=True)
    ]


def count_labels(column: Column, rows: Sequence[int], version: int) -> dict[str, int]:
    """How many of `rows` have each label, under its usual spelling.

    The labels are in order, of number if they all are numbers, with "" for missing cells last.
    """
    keys, spellings = label_keys(column, version), {"": ""}
    counts: Counter[str] = Counter()
    for code, count in Counter(map(column.codes.__getitem__, rows)).most_common():
        spellings.setdefault(keys[code], column.texts[code])
        counts[keys[code]] += count
    ordered = sorted(filter(None, counts))
    if all(map(is_number, ordered)):
        ordered.sort(key=_magnitude)
    return {spellings[key]: counts[key] for key in (*ordered, "") if counts[key]}


def find_labels(texts: Sequence[str], labels: Sequence[str], as_input: bool = False) -> list[int]:
    """The place of each text among a model's `labels`, or -1.

    A text finds the label that is spelt so, or else the only one that differs in case. `as_input`
    also lets 7 find 007, and TRUE find yes, as a spreadsheet may have rewritten them.
    """
    spellers = [_exact, _loose]
    if as_input:
        spellers.append(_unpadded)
        if all(_loose(label) in _TRUTHS for label in labels if label):
            spellers.append(_truth)
    places: list[dict[str, int]] = [{} for _ in spellers]
    for spell, found in zip(spellers, places, strict=True):
        for place, label in enumerate(labels):
            found[spell(label)] = -1 if spell(label) in found else place

    def find(text: str) -> int:
        for spell, found in zip(spellers, places, strict=True):
            if (place := found.get(spell(text), -1)) >= 0:
                return place
        return places[0].get("", -1) if is_missing(text) else -1

    return [find(text) for text in texts]


def as_integers(labels: Sequence[str]) -> list[int] | None:
    """The labels as integers, if nothing is lost by that."""
    keys = [_loose(label) for label in labels]
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,99}", key) for key in keys):
        return [int(key) for key in keys]
    return None


def _exact(text: str) -> str:
    key = " ".join(unicodedata.normalize("NFKC", text).split())
    if whole := re.fullmatch(r"(-?\d+)(?:\.0+|,00?)", key):
        return whole[1]
    return key.removesuffix(".") or key


def _loose(text: str) -> str:
    return fold(_exact(text))


def _unpadded(text: str) -> str:
    return re.sub(r"^0+(?=\d+$)", "", _loose(text))


def _truth(text: str) -> str:
    return str(_TRUTHS.get(_loose(text), text))


def _case_matters(key: str, spellings: Counter[str]) -> bool:
    """Whether spellings that differ in case are symbols, as AA and Aa or mW and MW are."""
    # Genotypes come in pairs of a letter, and one of them may well be rare.
    if re.fullmatch(r"(?:([a-z])\1)+", key) and not all(
        text.islower() or text.isupper() for text in spellings
    ):
        return True
    common = [text for text, n in spellings.items() if n >= _SLIPS * max(spellings.values())]
    is_word = key in _SHORT_WORDS or re.fullmatch(r"\d+(st|nd|rd|th)", key)
    if not is_word and sum(map(str.isalpha, key)) <= 2:
        return len(common) > 1
    usual = {key, key.upper(), key.title(), key.capitalize()}
    return key not in _TRUTHS and len(set(common) - usual) > 1


def _is_label(mark: str, others: Collection[str]) -> bool:
    """Whether a mark for a missing cell is rather one of a kind with the column's other labels."""
    if mark in ("-", "--", "\u2013"):
        return "+" in others
    if mark in ("?", "."):
        return "!" in others or "," in others
    if mark in ("Nan", "Nat", "NAT"):
        return any(len(t) == 3 and t.isalpha() and t.istitle() == mark.istitle() for t in others)
    if mark.lower() != "na" or not others:
        return False
    codes = [text for text in others if text.isalpha() and text.lower() not in _SHORT_WORDS]
    if mark == "Na":
        return any(len(text) <= 2 for text in codes)
    codes = [text for text in codes if text.isupper() == mark.isupper()]
    pairs = sum(len(text) == 2 for text in codes)
    return pairs >= len(others) / 2 or any(text.lower() in _REGIONS for text in codes)


def _magnitude(key: str) -> float:
    try:
        return float(key.replace(",", "."))
    except ValueError:
        return math.inf
