"""Numbers from a CSV or TSV file, as people save them."""

import csv
import difflib
import itertools
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 1000


class Table(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    features: list[str]


class _Layout(NamedTuple):
    header_line: int
    delimiter: str
    names: list[str]


def _key(name: str) -> str:
    return " ".join(name.split()).casefold()


def _cells(line: str, delimiter: str) -> list[str]:
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    ]


def _layouts(lines: list[str]) -> Iterable[_Layout]:
    """Every line that could be a header. Titles may stand above it, and names may hold commas."""
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            if delimiter in line:
                yield _Layout(number, delimiter, _cells(line, delimiter))


def _find_header(lines: list[str], target: str) -> _Layout:
    layouts = list(_layouts(lines[:50]))
    if not layouts:
        raise ValueError("no columns found; separate them with commas, semicolons or tabs")

    def width(layout: _Layout) -> int:
        return sum(map(bool, layout.names))

    naming = [layout for layout in layouts if _key(target) in map(_key, layout.names)]

    def fits_next_row(layout: _Layout) -> bool:
        row = next((line for line in lines[layout.header_line + 1 :] if line.strip()), "")
        return layout.delimiter in row

    return max(naming or layouts, key=lambda layout: (fits_next_row(layout), width(layout)))


def _column(names: list[str], wanted: str) -> int:
    matches = [i for i, name in enumerate(names) if name == wanted]
    matches = matches or [i for i, name in enumerate(names) if _key(name) == _key(wanted)]
    if len(matches) > 1:
        raise ValueError(f"{len(matches)} columns are named {wanted!r}; rename all but one")
    if not matches:
        near = difflib.get_close_matches(wanted, names, 1)
        hint = f"did you mean {near[0]!r}?" if near else f"it has {', '.join(map(repr, names))}"
        raise ValueError(f"there is no column {wanted!r}; {hint}")
    return matches[0]


def _decimal_mark(cells: list[str], delimiter: str) -> str:
    """A mark that may also be grouping thousands, as in 1,234, settles nothing."""
    marked = [cell for cell in cells if re.fullmatch(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?", cell)]
    telling = [cell for cell in marked if not re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell)]
    if telling:
        return "," if 2 * sum("," in cell for cell in telling) > len(telling) else "."
    if doubtful := [cell for cell in marked if "," in cell or delimiter != ","]:
        raise ValueError(
            f"{doubtful[0]!r} may be a decimal or have a thousands separator; "
            "say which mark is the decimal one with --decimal"
        )
    return "."


def _numbers(column: pd.Series, name: str, first_line: int, decimal: str) -> np.ndarray:
    if not pd.api.types.is_numeric_dtype(column):
        text = column.astype("string").str.strip().replace("", pd.NA)
        # Swapped, not replaced, so that the other mark is never taken for a decimal one.
        plain = text.str.translate(str.maketrans(",.", ".,")) if decimal == "," else text
        column = pd.to_numeric(plain, errors="coerce")
        if (wrong := text[column.isna() & text.notna()]).size:
            raise ValueError(
                f"column {name!r} is not numeric: line {wrong.index[0] + first_line} has "
                f"{wrong.iloc[0]!r}. Correct it, or choose other columns with --features"
            )
    values = column.to_numpy(float, na_value=np.nan)
    if (bad := column.index[~np.isfinite(values)]).size:
        raise ValueError(
            f"column {name!r} is empty or not finite in {bad.size:,} of {len(values):,} rows, "
            f"first on line {bad[0] + first_line}. Fill in or remove those rows"
        )
    return values


def _read_rows(path: Path, layout: _Layout, decimal: str) -> pd.DataFrame:
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        try:
            frame = pd.read_csv(
                path,
                sep=layout.delimiter,
                decimal=decimal,
                encoding="utf-8-sig",
                skiprows=layout.header_line + 1,
                names=range(len(layout.names)),
                index_col=False,
                skipinitialspace=True,
                skip_blank_lines=False,  # keeps the index in step with the line numbers
            )
        except pd.errors.ParserWarning:
            raise ValueError("the rows have more cells than the header has names") from None
    frame = frame.dropna(how="all")
    if frame.empty:
        raise ValueError("there are no rows under the header")
    return frame


def read_table(
    path: Path, target: str, features: Sequence[str] | None, decimal: str | None
) -> Table:
    """The target column and the features: all other columns unless they are named."""
    with path.open(encoding="utf-8-sig") as file:
        lines = list(itertools.islice(file, _SAMPLE_LINES))
    layout = _find_header(lines, target)
    names = layout.names
    target_column, columns = _column(names, target), None
    if features:
        known = set(map(_key, names))
        wanted = [
            part for f in features for part in ([f] if _key(f) in known else f.split(",")) if part
        ]
        columns = [_column(names, name) for name in wanted]
        if target_column in columns:
            raise ValueError(f"{target!r} is the target, so it cannot be in --features too")

    used = range(len(names)) if columns is None else [target_column, *columns]
    rows = [_cells(line, layout.delimiter) for line in lines[layout.header_line + 1 :]]
    decimal = decimal or _decimal_mark(
        [r[i] for r in rows for i in used if i < len(r)], layout.delimiter
    )
    frame = _read_rows(path, layout, decimal)
    if columns is None:
        columns = [i for i in used if i != target_column and (names[i] or frame[i].notna().any())]
        if nameless := [i for i in columns if not names[i]]:
            raise ValueError(
                f"column {nameless[0] + 1} has no name and may be a row number; "
                "choose the columns with --features"
            )
    if not columns:
        raise ValueError(f"there is no column besides the target {target!r}")
    y, *X = (
        _numbers(frame[i], names[i], layout.header_line + 2, decimal)
        for i in [target_column, *columns]
    )
    return Table(np.column_stack(X), y, [names[i] for i in columns])
