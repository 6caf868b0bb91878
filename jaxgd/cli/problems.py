"""The problem that a command's options name."""

import argparse
import contextlib
import csv
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxgd import checks
from jaxgd.cli import files
from jaxgd.cli.arrays import System
from jaxgd.cli.tables import Table, Wanted
from jaxgd.diagnosis.api import model_name
from jaxgd.diagnosis.wording import counted, printable
from jaxgd.problems.base import Problem
from jaxgd.problems.data import real_matrix
from jaxgd.problems.least_squares import least_squares
from jaxgd.problems.logistic import logistic
from jaxgd.problems.quadratic import quadratic
from jaxgd.problems.standardize import standardize

_FOR_REGRESSION = (*Wanted._fields, "intercept", "model", "l2", "standardize")
_UNPACKING = (EOFError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
_DAMAGED = (OSError, OverflowError, LookupError, NotImplementedError, csv.Error, *_UNPACKING)


class NamedProblem(NamedTuple):
    problem: Problem
    source: str  # the file and what was taken from it
    code: str  # the line that builds the problem
    features: list[str] | None = None

    def record(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "model": model_name(self.problem),
            "features": self.features,
            "problem_code": self.code,
        }

    def title(self) -> str:
        return f"{self.source}\n{model_name(self.problem).capitalize()}"


def load(options: argparse.Namespace) -> NamedProblem | None:
    """The problem in the file that the options name; None if they name none."""
    path = options.file or options.data or options.matrix
    if path is None:
        _refuse(options, _FOR_REGRESSION, "goes with a table: name the FILE")
        return None
    _refuse(options, ("kappa", "dim"), "does not apply to your own problem")
    if options.l2 is not None:
        checks.at_least("--l2", options.l2, 0)
    with _reading(path):
        wanted = Wanted(*(getattr(options, name) for name in Wanted._fields))
        content = files.read(path, wanted, is_matrix=bool(options.matrix))
        name = printable(path.name)
        if isinstance(content, Table):
            return _regression(content, name, options)
        _refuse(options, _FOR_REGRESSION, "goes with a table, and this is a matrix")
        return _quadratic(content, name)


def synthetic_dim(options: argparse.Namespace) -> int:
    return 32 if options.dim is None else checks.whole_number("--dim", options.dim, 1, 2**20)


def _refuse(options: argparse.Namespace, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(options, name, None) is not None:
            raise ValueError(f"--{name} {reason}")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    shown = printable(str(path))
    if not path.exists():
        raise ValueError(f"{shown}: there is no such file")
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{shown}: this is not {getattr(error, 'encoding', 'such').upper()} text. Save it as "
            "CSV in UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None
    except ImportError as error:
        raise ValueError(
            f"{shown}: this format needs a package that is not installed. Install jaxgd[formats], "
            f"or save it as CSV ({str(error).splitlines()[0]})"
        ) from None
    except (ValueError, TypeError, *_DAMAGED) as error:
        raise ValueError(f"{shown}: {str(error).strip()}") from None


def _regression(table: Table, name: str, options: argparse.Namespace) -> NamedProblem:
    X, y, features, target = table
    source = f"{name}: {printable(target)} from {counted(len(features), 'column')}"
    source += f" and {counted(len(y), 'row')}"
    labels, model = pd.unique(y.ravel()), options.model
    if model is None and options.fits_a_model and len(labels) == 2:
        model = "logistic"
    if model == "logistic" and len(labels) != 2:
        raise ValueError(f"--model logistic needs two values, but {target!r} has {len(labels):,}")
    if y.dtype.kind in "SU" and len(labels) == 2:
        source += f", with {str(max(labels))!r} as 1"
        y = y == max(labels)
    build = logistic if model == "logistic" else least_squares
    intercept = options.fits_a_model if options.intercept is None else options.intercept
    # As float64 whatever the file holds, since --dtype decides.
    X = X.astype(float, copy=False) if X.dtype.kind == "f" else X
    problem: Any = build(X, y, l2=options.l2 or 0, intercept=intercept)
    settings = f", l2={options.l2}" * bool(options.l2) + ", intercept=True" * intercept
    code = f"jaxgd.{build.__name__}(X, y{settings})"
    if options.standardize:
        problem, code = standardize(problem), f"jaxgd.standardize({code})"
    return NamedProblem(problem, source, code, features)


def _quadratic(system: System, name: str) -> NamedProblem:
    A, b = real_matrix("A", system.A, np.dtype(float)), system.b
    if A.ndim != 2:
        raise ValueError(f"A must be a matrix, but its shape is {A.shape}")
    source = f"{name}: {A.shape[0]:,} × {A.shape[1]:,}"
    if b is None:
        # A minimiser of all ones would miss half the modes of a matrix with a symmetry.
        b = A @ np.random.default_rng(0).normal(size=A.shape[1])
        source += " with a random minimiser"
    return NamedProblem(quadratic(A, b), source, "jaxgd.quadratic(A, b)")
