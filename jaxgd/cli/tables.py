"""The columns of a table that a command asks for, as numbers."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxgd.diagnosis.wording import listed

_GAPS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")  # "none" is a common label
_TRUTH = {"true": "1", "false": "0"}


class Table(NamedTuple):
    X: Any  # dense or sparse
    y: np.ndarray  # numbers, or one of two labels
    features: list[str]
    target: str


class Sheet(NamedTuple):
    """A table as its file has it. The rows are labelled by line, and their columns by place."""

    names: list[str]
    rows: pd.DataFrame
    decimal: str


class Wanted(NamedTuple):
    """The options that say what to take from a file."""

    target: str | None = None
    features: Sequence[str] | None = None
    decimal: str | None = None
    encoding: str | None = None

    def columns(self, names: Sequence[str]) -> list[int]:
        """The places of the target and then the features: all others, unless they are named."""
        target = find_name(names, self.target or "")
        if not self.features:
            return [target, *(i for i in range(len(names)) if i != target)]
        known = set(map(name_key, names))
        parts = ([f] if name_key(f) in known else f.split(",") for f in self.features)
        features = [find_name(names, name) for part in parts for name in part if name]
        if target in features:
            raise ValueError(f"{self.target!r} is the target, so it cannot be in --features too")
        if twice := [i for i in features if features.count(i) > 1]:
            raise ValueError(f"--features names {names[twice[0]]!r} twice")
        return [target, *features]


def name_key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def find_name(names: Sequence[str], wanted: str, noun: str = "column") -> int:
    """A name's position. Spacing and letter case count only where they tell two names apart."""
    matches = [i for i, name in enumerate(names) if name == wanted]
    matches = matches or [i for i, name in enumerate(names) if name_key(name) == name_key(wanted)]
    if len(matches) > 1:
        raise ValueError(f"{len(matches)} {noun}s are named {wanted!r}; rename all but one")
    if not matches:
        near = difflib.get_close_matches(wanted, names, 1)
        hint = f"did you mean {near[0]!r}?" if near else f"it has {listed([*map(repr, names)], 20)}"
        raise ValueError(f"there is no {noun} {wanted!r}; {hint}")
    return matches[0]


def as_table(sheet: Sheet, wanted: Wanted) -> Table:
    """Only rows with no cell at all are left out. Every faulty column is named at once."""
    names, rows, decimal = sheet
    target, *features = wanted.columns(names)
    unsure = rows[_is_blank(rows[target])]  # a large table is copied only if it has blank rows
    if len(unsure):
        rows = rows.drop(unsure.index[unsure.apply(_is_blank).all(axis=1)])
    if rows.empty:
        raise ValueError("there are no rows under the header")
    features = [i for i in features if names[i] or not _is_blank(rows[i]).all()]
    if nameless := [i for i in features if not names[i]]:
        raise ValueError(
            f"column {nameless[0] + 1} has no name and may be a row number; "
            "choose the columns with --features"
        )
    if not features:
        raise ValueError(f"there is no column besides the target {names[target]!r}")
    X, faults = np.empty((len(rows), len(features)), order="F"), {}
    for place, i in [*enumerate(features), (None, target)]:
        try:
            values = _values(rows[i], names[i], decimal, is_target=place is None)
        except ValueError as fault:
            faults[repr(names[i])] = str(fault)
            continue
        if place is not None:
            X[:, place] = values
    if faults:
        (_, first), *others = faults.items()
        also = f". Text or gaps are also in {listed([*dict(others)], 20)}" if others else ""
        raise ValueError(first + also)
    if _ends_in_total(values) and any(map(_ends_in_total, X.T)):
        raise ValueError(f"line {rows.index[-1]} holds the totals of the rows above it; remove it")
    return Table(X, values, [names[i] for i in features], names[target])


def _ends_in_total(values: np.ndarray) -> bool:
    """Whether the last number is the sum of the others, and too large to be that by chance."""
    if values.dtype.kind != "f" or len(values) < 2:
        return False
    others, last = values[:-1], values[-1]
    return bool(abs(last) > 3 * abs(others).max() and np.isclose(others.sum(), last, 1e-3, 0))


def _is_blank(column: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(column):
        return column.isna()
    return column.isna() | (column.astype(str).str.strip() == "")


def _values(column: pd.Series, name: str, decimal: str, *, is_target: bool = False) -> np.ndarray:
    """A column as numbers. A target may be two words instead."""
    if not pd.api.types.is_numeric_dtype(column):
        text = column.astype("string").str.strip()
        text = text.mask(text.str.lower().isin(_GAPS))
        plain = text.str.lower().replace(_TRUTH).str.replace("−", "-")
        if decimal == ",":  # swapped, so that a point is never taken for a decimal one
            plain = plain.str.translate(str.maketrans(",.", ".,"))
            # pandas reads in blocks, and may have found only numbers in some of them.
            plain = plain.mask(column.map(lambda cell: isinstance(cell, float)), text)
        is_number = pd.to_numeric(plain, errors="coerce").notna()
        if is_target and not is_number.any() and text.nunique() == 2:
            _check_filled(text.notna().to_numpy(), name, text.index)
            return text.to_numpy(str)
        if (wrong := text[~is_number & text.notna()]).size:
            remedy = "Choose other columns with --features"
            remedy = "A target is numbers or two labels" if is_target else remedy
            if re.search(r"\d", wrong.iloc[0]):
                remedy = f"Write plain numbers, as in -1234{decimal}5, or see --decimal. {remedy}"
            raise ValueError(
                f"column {name!r} is not numeric: line {wrong.index[0]} has "
                f"{wrong.iloc[0]!r}. {remedy}"
            )
        column = plain.fillna("nan").map(float)  # to_numeric may drop digits
    values = column.to_numpy(float, na_value=np.nan)
    _check_filled(np.isfinite(values), name, column.index)
    return values


def _check_filled(filled: np.ndarray, name: str, lines: pd.Index) -> None:
    if not filled.all():
        raise ValueError(
            f"column {name!r} is empty or not finite in {(~filled).sum():,} of {len(filled):,} "
            f"rows, first on line {lines[filled.argmin()]}. Fill in or remove those rows"
        )
