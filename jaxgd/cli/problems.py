"""The options that name a user's problem, and the problem they name."""

import argparse
import contextlib
import csv
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io

from jaxgd.cli.tables import read_table
from jaxgd.problems.base import MAX_EIGENBASIS_DIM, Problem
from jaxgd.problems.least_squares import least_squares
from jaxgd.problems.quadratic import quadratic


class NamedProblem(NamedTuple):
    problem: Problem
    description: str


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("your own problem")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--matrix",
        type=Path,
        metavar="A.mtx",
        help="½xᵀAx − bᵀx with A from a Matrix Market file",
    )
    source.add_argument(
        "--data", type=Path, metavar="TABLE", help="least squares on a CSV or TSV file"
    )
    group.add_argument("--target", metavar="COLUMN", help="the column to predict")
    group.add_argument("--features", nargs="+", metavar="COLUMN", help="default: all other columns")
    group.add_argument(
        "--intercept",
        action=argparse.BooleanOptionalAction,
        help="fit a constant too (default: no)",
    )
    group.add_argument(
        "--decimal",
        choices=[".", ","],
        metavar="MARK",
        help="'.' or ',', if the table leaves it unclear",
    )


def load(options: argparse.Namespace) -> NamedProblem | None:
    if options.data is not None:
        return _from_table(options)
    for name in ("target", "features", "intercept", "decimal"):
        if getattr(options, name) is not None:
            raise ValueError(f"--{name} goes with --data")
    return None if options.matrix is None else _from_matrix(options.matrix)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    if not path.is_file():
        raise ValueError(f"{path}: there is no such file")
    try:
        yield
    except UnicodeDecodeError:
        raise ValueError(f"{path}: this is not UTF-8 text; save it as CSV in UTF-8") from None
    except (ValueError, TypeError, OverflowError, csv.Error) as error:
        raise ValueError(f"{path}: {str(error).strip()}") from None


def _check_size(unknowns: int) -> None:
    if unknowns > MAX_EIGENBASIS_DIM:
        raise ValueError(
            f"{unknowns:,} unknowns are too many to find every eigenvalue; the limit is "
            f"{MAX_EIGENBASIS_DIM:,}. jaxgd.sweep in Python runs larger problems, unverified"
        )


def _from_table(options: argparse.Namespace) -> NamedProblem:
    if options.target is None:
        raise ValueError("--data needs --target, the column to predict")
    with _reading(options.data):
        X, y, features = read_table(options.data, options.target, options.features, options.decimal)
        _check_size(len(features) + bool(options.intercept))
        problem = least_squares(X, y, intercept=bool(options.intercept))
    model = f"{len(y):,} × {len(features)}, {'with an' if options.intercept else 'no'} intercept"
    return NamedProblem(problem, f"{options.data.name} ({model})")


def _from_matrix(path: Path) -> NamedProblem:
    with _reading(path):
        rows, columns = scipy.io.mminfo(path)[:2]
        if rows != columns:
            raise ValueError(f"the matrix must be square, not {rows} × {columns}")
        _check_size(rows)
        A = scipy.io.mmread(path, spmatrix=False)
        # A minimiser of all ones would miss half the modes of a matrix with a symmetry.
        b = A @ np.random.default_rng(0).normal(size=rows)
        return NamedProblem(quadratic(A, b), f"{path.name} ({rows} × {rows})")
