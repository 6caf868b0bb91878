"""The header and the rows of a table, as people save them."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import TextIO

import pandas as pd
from packaging.version import Version

from jaxgd.cli.tables import Sheet, Wanted, name_key

_DELIMITERS = "\t;|,"  # in order of preference: a name or a number may well hold a comma
_TITLE_ROWS = 50
_SAMPLE_CELLS = 20_000
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# pandas 3.1 keeps every digit by itself, and deprecates the option.
_ALL_DIGITS = {"float_precision": "round_trip"} if Version(pd.__version__) < Version("3.1") else {}


def read_text(content: bytes, wanted: Wanted) -> Sheet:
    """pandas takes up the stream where the header ends, and reads every row once."""
    text = io.TextIOWrapper(io.BytesIO(content), wanted.encoding or "utf-8-sig")
    csv.field_size_limit(2**31 - 1)  # under the wrong delimiter, a whole row is one cell
    delimiter, place, names = _find_header(text, wanted.target or "")
    decimal = wanted.decimal
    if decimal is None:
        used = wanted.columns(names)
        sample = itertools.islice(_records(text, delimiter), place + 1, None)
        decimal = _decimal_mark((row[i] for row in sample for i in used if i < len(row)), delimiter)
    heading = list(itertools.islice(_records(text, delimiter), place + 1))
    first_line = 1 + sum(1 + "".join(record).count("\n") for record in heading)
    header_line = first_line - 1 - "".join(names).count("\n")
    for column, name in enumerate(names):
        _refuse_stray_quote(name, header_line, delimiter, column, len(names))
    rows = _read_rows(text, delimiter, decimal, len(names), first_line)
    return Sheet([" ".join(name.split()) for name in names], rows, decimal)


def read_excel(content: bytes, wanted: Wanted) -> Sheet:
    """The first worksheet, which may have a title as a text file may."""
    cells = pd.read_excel(io.BytesIO(content), header=None, dtype=object, na_filter=False)
    return read_text(cells.to_csv(header=False, index=False).encode(), wanted)


def read_parquet(content: bytes, wanted: Wanted) -> Sheet:
    frame = pd.read_parquet(io.BytesIO(content))
    rows = frame.set_axis(range(1, len(frame) + 1)).set_axis(range(frame.shape[1]), axis=1)
    return Sheet([*map(str, frame.columns)], rows, wanted.decimal or ".")


def _records(text: TextIO, delimiter: str) -> Iterator[list[str]]:
    """The records from the top of the text. Each is a row of cells, and may take several lines."""
    text.seek(0)
    return csv.reader(text, delimiter=delimiter, skipinitialspace=True)


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def _find_header(text: TextIO, target: str) -> tuple[str, int, list[str]]:
    """The delimiter, and the place and cells of the first widest record that names the target.

    If none does, the record with the most words is taken, for the message to list.
    """
    tops = {d: list(itertools.islice(_records(text, d), _TITLE_ROWS)) for d in _DELIMITERS}

    def likeness(candidate: tuple[str, int, list[str]]) -> tuple[bool, int]:
        filled = {i: cell for i, cell in enumerate(candidate[2]) if cell.strip()}
        if len(filled) > 1 and name_key(target) in map(name_key, filled.values()):
            # A wider row of data may hold a name that is a number, so the first one counts.
            return True, 0 if _is_number(target) else max(filled)
        return False, sum(not _is_number(cell) for cell in filled.values())

    candidates = [(d, *row) for d in tops for row in enumerate(tops[d]) if len(row[1]) > 1]
    if not candidates:
        raise ValueError("no columns found; separate them with commas, semicolons or tabs")
    delimiter, place, names = max(candidates, key=likeness)
    for row in tops[delimiter][: place + 1]:
        is_data = len(row) >= len(names) and 2 * sum(map(_is_number, row)) > len(row)
        if is_data and name_key(target) not in map(name_key, row):
            raise ValueError(
                f"the numbers {delimiter.join(row)[:40]!r} have no header above them that names "
                f"{target!r}; add a first row of names, or check --target"
            )
    return delimiter, place, names


def _decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """The point or the comma. One that may be grouping thousands, as in 1,234, settles nothing."""
    sample = map(str.strip, itertools.islice(cells, _SAMPLE_CELLS))
    marked = [cell for cell in sample if ("." in cell or "," in cell) and _is_number(cell)]
    telling = list(itertools.filterfalse(_GROUPED.fullmatch, marked))
    if telling:
        return "," if 2 * sum("," in cell for cell in telling) > len(telling) else "."
    if doubtful := [cell for cell in marked if "," in cell or delimiter != ","]:
        raise ValueError(
            f"{doubtful[0]!r} may be a decimal or have a thousands separator; "
            "say which mark is the decimal one with --decimal"
        )
    return "."


def _read_rows(
    text: TextIO, delimiter: str, decimal: str, width: int, first_line: int
) -> pd.DataFrame:
    """The rows, labelled by their lines. Only an empty cell is missing: NA and None are words."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        try:
            rows = pd.read_csv(
                text,
                sep=delimiter,
                decimal=decimal,
                names=range(width),
                index_col=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=[""],
                **_ALL_DIGITS,
            )
        except (pd.errors.ParserWarning, pd.errors.ParserError) as error:
            raise ValueError(_malformed(str(error), first_line)) from None
    broken = {i: _with_line_breaks(rows[i]) for i in rows.select_dtypes(exclude=["number", "bool"])}
    extra_lines = pd.Series(0, rows.index)
    for cells in broken.values():
        extra_lines[cells.index] += cells.str.count("\n").to_numpy(int)
    lines = first_line + rows.index + extra_lines.cumsum() - extra_lines
    for column, cells in broken.items():
        for row, cell in cells.items():
            _refuse_stray_quote(cell, lines[row], delimiter, column, width)
    rows.index = pd.Index(lines)
    return rows


def _with_line_breaks(column: pd.Series) -> pd.Series:
    cells = column.dropna().astype(str)
    return cells[cells.str.contains("\n", regex=False)]


def _refuse_stray_quote(cell: str, line: int, delimiter: str, column: int, width: int) -> None:
    if "\n" in cell and _holds_rows(cell, delimiter, column, width):
        raise ValueError(
            f"the quote that opens {cell.splitlines()[0][:30]!r} on line {line} is "
            "closed only on a later row, which would make the rows between one cell. "
            "Remove it, or put the cell in quotes and double those inside"
        )


def _holds_rows(cell: str, delimiter: str, column: int, width: int) -> bool:
    """Whether a cell's lines look like the rest of a row and then whole rows, with numbers."""
    first, *others = (line.split(delimiter) for line in cell.split("\n"))
    whole = [line for line in others[:-1] if len(line) > 1]
    is_cut = len(first) == width - column and len(others[-1]) > column
    has_numbers = any(map(_is_number, itertools.chain(first, *others)))
    return has_numbers and (is_cut or (bool(whole) and all(len(line) == width for line in whole)))


def _malformed(complaint: str, first_line: int) -> str:
    """pandas's complaint, reworded. It counts lines from 1 and rows from 0, under the header."""
    if found := re.search(r"EOF inside string starting at row (\d+)", complaint):
        return f"a quote on line {first_line + int(found[1])} or soon after is never closed"
    found = re.search(r"fields in line (\d+)", complaint)
    where = f"line {first_line + int(found[1]) - 1} has" if found else "the rows have"
    return f"{where} more cells than the header has names; look for a stray separator or quote"
