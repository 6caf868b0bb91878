"""Numbers from a CSV or TSV file, as people save them."""

import csv
import difflib
import itertools
import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxgd.diagnosis.wording import listed

_DELIMITERS = "\t;|,"  # in order of preference: a name or a number may well hold a comma
_SAMPLE_LINES = 1000
_TITLE_LINES = 50
_MARKED = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class Table(NamedTuple):
    X: np.ndarray
    y: np.ndarray  # numbers, or one of two labels
    features: list[str]
    target: str


class _Layout(NamedTuple):
    header_line: int
    delimiter: str
    names: list[str]


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def _cells(line: str, delimiter: str) -> list[str]:
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    ]


def _find_header(lines: list[str], target: str) -> _Layout:
    """The header is the widest line that names the target, since titles may stand above it."""

    def pieces(text: str) -> list[str]:
        keys = (_key(piece.strip().strip('"')) for piece in re.split(f"[{_DELIMITERS}]", text))
        return [key for key in keys if key]

    def likeness(number: int) -> tuple[bool, int]:
        found = pieces(lines[number])
        words = [piece for piece in found if not re.fullmatch(r"[-+\d.e]+", piece)]
        return len(found) > 1 and set(pieces(target)) <= set(found), len(words)

    number = max(range(len(lines[:_TITLE_LINES])), key=likeness, default=0)
    header, *rows = [line for line in lines[number:] if line.strip()] or [""]
    sniffer = csv.Sniffer()
    sniffer.preferred = [d for d in _DELIMITERS if all(d in line for line in [header, *rows[:1]])]
    if not sniffer.preferred:
        raise ValueError("no columns found; separate them with commas, semicolons or tabs")
    delimiter = sniffer.sniff(header.strip("\n"), "".join(sniffer.preferred)).delimiter
    return _Layout(number, delimiter, _cells(header, delimiter))


def find_name(names: Sequence[str], wanted: str, noun: str = "column") -> int:
    """Its position. Spacing and letter case count only where they tell two names apart."""
    matches = [i for i, name in enumerate(names) if name == wanted]
    matches = matches or [i for i, name in enumerate(names) if _key(name) == _key(wanted)]
    if len(matches) > 1:
        raise ValueError(f"{len(matches)} {noun}s are named {wanted!r}; rename all but one")
    if not matches:
        near = difflib.get_close_matches(wanted, names, 1)
        hint = f"did you mean {near[0]!r}?" if near else f"it has {listed([*map(repr, names)], 20)}"
        raise ValueError(f"there is no {noun} {wanted!r}; {hint}")
    return matches[0]


def _decimal_mark(cells: list[str], delimiter: str) -> str:
    """A mark that may also be grouping thousands, as in 1,234, settles nothing."""
    marked = list(filter(_MARKED.fullmatch, cells))
    telling = list(itertools.filterfalse(_GROUPED.fullmatch, marked))
    if telling:
        return "," if 2 * sum("," in cell for cell in telling) > len(telling) else "."
    if doubtful := [cell for cell in marked if "," in cell or delimiter != ","]:
        raise ValueError(
            f"{doubtful[0]!r} may be a decimal or have a thousands separator; "
            "say which mark is the decimal one with --decimal"
        )
    return "."


def _values(
    column: pd.Series, name: str, first_line: int, decimal: str, *, is_target: bool = False
) -> np.ndarray:
    """Numbers. A target may be two words instead."""
    if not pd.api.types.is_numeric_dtype(column):
        text = column.astype("string").str.strip().replace("", pd.NA)
        # Swapped, not replaced, so that the other mark is never taken for a decimal one.
        plain = text.str.translate(str.maketrans(",.", ".,")) if decimal == "," else text
        column = pd.to_numeric(plain, errors="coerce")
        if is_target and column.isna().all() and text.nunique() == 2:
            _check_filled(text.notna(), name, first_line)
            return text.to_numpy(str)
        if (wrong := text[column.isna() & text.notna()]).size:
            remedy = "Choose other columns with --features"
            remedy = "A target is numbers or two labels" if is_target else remedy
            if re.search(r"\d", wrong.iloc[0]):
                remedy = f"Write plain numbers, as in -1234{decimal}5, or see --decimal. {remedy}"
            raise ValueError(
                f"column {name!r} is not numeric: line {wrong.index[0] + first_line} has "
                f"{wrong.iloc[0]!r}. {remedy}"
            )
    values = column.to_numpy(float, na_value=np.nan)
    _check_filled(pd.Series(np.isfinite(values), column.index), name, first_line)
    return values


def _check_filled(filled: pd.Series, name: str, first_line: int) -> None:
    if not filled.all():
        raise ValueError(
            f"column {name!r} is empty or not finite in {(~filled).sum():,} of {len(filled):,} "
            f"rows, first on line {filled.idxmin() + first_line}. Fill in or remove those rows"
        )


def _read_rows(path: Path, layout: _Layout, decimal: str, encoding: str) -> pd.DataFrame:
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        try:
            frame = pd.read_csv(
                path,
                sep=layout.delimiter,
                decimal=decimal,
                encoding=encoding,
                skiprows=layout.header_line + 1,
                names=range(len(layout.names)),
                index_col=False,
                skipinitialspace=True,
                skip_blank_lines=False,  # keeps the index in step with the line numbers
            )
        except pd.errors.ParserWarning:
            raise ValueError("the rows have more cells than the header has names") from None
    if frame[0].hasnans:  # spares a large table two copies
        frame = frame.dropna(how="all").infer_objects()
    if frame.empty:
        raise ValueError("there are no rows under the header")
    return frame


def read_table(
    path: Path,
    target: str,
    features: Sequence[str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Table:
    """The target column and the features: all other columns unless they are named."""
    encoding = encoding or "utf-8-sig"
    with path.open(encoding=encoding) as file:
        lines = list(itertools.islice(file, _SAMPLE_LINES))
    layout = _find_header(lines, target)
    names = layout.names
    target_column, columns = find_name(names, target), None
    if features:
        known = set(map(_key, names))
        wanted = [
            part for f in features for part in ([f] if _key(f) in known else f.split(",")) if part
        ]
        columns = [find_name(names, name) for name in wanted]
        if target_column in columns:
            raise ValueError(f"{target!r} is the target, so it cannot be in --features too")
        if twice := [i for i in columns if columns.count(i) > 1]:
            raise ValueError(f"--features names {names[twice[0]]!r} twice")

    used = range(len(names)) if columns is None else [target_column, *columns]
    rows = [_cells(line, layout.delimiter) for line in lines[layout.header_line + 1 :]]
    decimal = decimal or _decimal_mark(
        [r[i] for r in rows for i in used if i < len(r)], layout.delimiter
    )
    frame = _read_rows(path, layout, decimal, encoding)
    if columns is None:
        columns = [i for i in used if i != target_column and (names[i] or frame[i].notna().any())]
        if nameless := [i for i in columns if not names[i]]:
            raise ValueError(
                f"column {nameless[0] + 1} has no name and may be a row number; "
                "choose the columns with --features"
            )
    if not columns:
        raise ValueError(f"there is no column besides the target {target!r}")
    return _gathered(frame, layout, decimal, target_column, columns)


def _gathered(
    frame: pd.DataFrame, layout: _Layout, decimal: str, target: int, columns: list[int]
) -> Table:
    """Every faulty column is named at once."""
    names, first_line, faults = layout.names, layout.header_line + 2, {}
    y = _values(frame[target], names[target], first_line, decimal, is_target=True)
    X = np.empty((len(y), len(columns)), order="F")
    for place, i in enumerate(columns):
        try:  # popped, so that a large table is never held twice
            X[:, place] = _values(frame.pop(i), names[i], first_line, decimal)
        except ValueError as fault:
            faults[repr(names[i])] = str(fault)
    if faults:
        (_, first), *others = faults.items()
        also = f". Text or gaps are also in {listed([*dict(others)], 20)}" if others else ""
        raise ValueError(first + also)
    return Table(X, y, [names[i] for i in columns], names[target])
