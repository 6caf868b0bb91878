"""The results of a sweep, gathered piece by piece into an xarray Dataset."""

import json
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jaxlib
import numpy as np
import optax
import xarray as xr

import jaxgd
from jaxgd import capacity
from jaxgd.methods.base import Recurrence
from jaxgd.problems.base import Modes
from jaxgd.solver.options import BUILT_IN_METRICS, Options
from jaxgd.solver.solution import Solution
from jaxgd.status import Status
from jaxgd.sweeps.grid import Grid, as_slice

FORMAT_VERSION = 1
_SHOWN_FIRST = ("steps", "status", "value", "grad_norm", "rate")
MEASURED = (*_SHOWN_FIRST, "rate_step", "initial_grad_norm", "early_step_norm", "late_step_norm")
MODE_VARIABLES = Modes(
    "eigenvalues", "modal_gradient", "start_norm", "data_norm", "epsilon", "coupled", "mode_error"
)
RECURRENCE_VARIABLES = Recurrence(
    "recurrence_gain", "recurrence_momentum", "recurrence_lag", "recurrence_chebyshev"
)
SHAPES_VARIABLE = "mode_shapes"
DERIVED_VARIABLE = "self_derived"
BUDGET_VARIABLE = "step_budget"
_OWN_NAMES = (
    *MEASURED,
    "predicted_rate",
    *MODE_VARIABLES,
    *RECURRENCE_VARIABLES,
    SHAPES_VARIABLE,
    DERIVED_VARIABLE,
    BUDGET_VARIABLE,
    *(f"schedule_{name}" for name in ("gain", "momentum", "lag", "period", "step")),
    "noise_floor",
    "max_stable_step",
    "predicted_gap",
    "gap_spread",
    "optimal_value",
    "mode",
    "unknown",
    "iteration",
)
_CELLS_FOR_THREADS = 2**15

Piece: TypeAlias = dict[str, Any]
"""Some runs' results, with a row each: "cells", "budget", "end/<name>" and "history/<name>"."""


def environment(device: Any) -> dict[str, str]:
    """What made the results."""
    versions = {f"{m.__name__}_version": m.__version__ for m in (jaxgd, jax, jaxlib, optax)}
    return versions | {"device": device.device_kind}


def stopping_rules(options: Options) -> dict[str, Any]:
    """The options that are plain numbers, by the names they have in a Dataset."""
    rules: dict[str, Any] = {
        "fixed_steps" if options.fixed_length else "max_steps": int(options.max_steps)
    }
    if options.tol is not None:
        rules |= {"tol": options.tol, "atol": options.atol}
    return rules | ({"until": json.dumps(options.until)} if options.until else {})


def as_piece(cells: np.ndarray, budget: np.ndarray, solution: Solution) -> Piece:
    ends = {name: getattr(solution, name) for name in MEASURED} | solution.metrics
    piece = {"cells": cells, "budget": budget}
    for kind, tree in (
        ("end", ends | {"x": solution.x, "state": solution.state}),
        ("history", solution.history),
    ):
        for path, values in jax.tree.leaves_with_path(tree):
            if (key := f"{kind}/{_dotted(path)}") in piece:
                raise ValueError(f"two results would both be named {_dotted(path)!r}; rename one")
            piece[key] = _storable(values)
    return piece


def _storable(values: Any) -> np.ndarray:
    """NetCDF has no 16-bit floats."""
    return values.astype(np.float32) if values.dtype.kind == "V" or values.dtype == "f2" else values


class _Variable:
    """Values with a row for each position in the grid of `axes`.

    Rows are made blank only if nothing was put there, since touching new memory twice is slow.

    Attributes:
        inner: the dimensions of one cell's value.
    """

    def __init__(self, axes: list[str], inner: list[str], rows: int, like: np.ndarray) -> None:
        self.axes, self.inner = axes, inner
        self._values, self._is_set = (
            np.empty((rows, *like.shape[1:]), like.dtype),
            np.zeros(rows, bool),
        )

    def put(self, rows: Any, values: np.ndarray) -> None:
        """An axis such as `dim` changes shapes, and the smaller ones are padded."""
        old = self._values
        shape = (len(old), *map(max, old.shape[1:], values.shape[1:]))
        dtype = np.promote_types(old.dtype, values.dtype)
        if (shape, dtype) != (old.shape, old.dtype):
            self._values = _padded(self.values.astype(dtype), shape[1:])
        self._values[rows] = _padded(values.astype(dtype, copy=False), shape[1:])
        self._is_set[rows] = True

    @property
    def ndim(self) -> int:
        return self._values.ndim

    @property
    def values(self) -> np.ndarray:
        if not self._is_set.all():
            self._values[~self._is_set] = _blank(self._values)
        return self._values


def _blank(array: np.ndarray) -> float:
    return np.nan if array.dtype.kind in "fc" else 0


def _padded(rows: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """With each row filled up to this shape."""
    more = [(0, wanted - has) for wanted, has in zip(shape, rows.shape[1:], strict=True)]
    return np.pad(rows, [(0, 0), *more], constant_values=_blank(rows)) if np.any(more) else rows


class Results:
    """The variables of a sweep's Dataset, filled in as runs end."""

    def __init__(self, grid: Grid, options: Options) -> None:
        self._grid, self._options = grid, options
        self._variables: dict[str, _Variable] = {}
        self._stored_as: dict[str, str] = {}
        metrics = set(options.reported) - set(BUILT_IN_METRICS)
        taken = {*_OWN_NAMES, *options.reported, *["x", "state"] * options.keep_params}
        names = [saved_name(name) for name in {*grid.names, *grid.axes}]
        for argument, clash in (
            ("grid", {n for n in names if n in map(saved_name, taken) or names.count(n) > 1}),
            ("metrics", metrics & set(_OWN_NAMES)),
        ):
            if clash:
                raise ValueError(
                    f"{argument}: the result already has a {min(clash)!r}; choose another name"
                )

    def put(
        self,
        name: str,
        axes: Sequence[str],
        cells: Any,
        values: Any,
        inner: Sequence[str] = (),
    ) -> None:
        """Store one value for each of `cells`, in a variable that varies along `axes` only.

        If those are all the axes, `cells` may be a slice.
        """
        if name not in self._variables:
            axes = [axis for axis in self._grid.axes if axis in axes]
            inner = [*inner, *(f"{name}_dim{i}" for i in range(values.ndim - 1 - len(inner)))]
            self._variables[name] = _Variable(axes, inner, self._grid.count(axes), values)
        variable = self._variables[name]
        if variable.ndim != values.ndim:
            raise ValueError(f"{name!r} has different numbers of dimensions in different cells")
        whole = len(variable.axes) == len(self._grid.axes)
        variable.put(cells if whole else self._grid.position(cells, variable.axes), values)

    def put_piece(self, piece: Piece) -> None:
        cells, keys = as_slice(piece["cells"]), [key for key in piece if "/" in key]
        for key in keys:
            self._stored_as[key] = key.removeprefix("end/").replace("history/", "history_")

        def put(key: str) -> None:
            values, inner = piece[key], []
            if key.startswith("history/"):
                name = key.removeprefix("history/")
                inner = ["iteration", *(f"{name}_dim{i}" for i in range(values.ndim - 2))]
                # A run that was saved under a smaller budget has fewer records.
                values = _padded(values, (self._options.records, *values.shape[2:]))
            self.put(self._stored_as[key], list(self._grid.axes), cells, values, inner)

        list(
            (map if len(piece["cells"]) < _CELLS_FOR_THREADS else capacity.in_background)(put, keys)
        )

    def of_runs(self, name: str) -> np.ndarray | None:
        """A result that is one number for each cell, to read or to change; or else None."""
        is_there = f"end/{name}" in self._stored_as and self._variables[name].ndim == 1
        return self._variables[name].values if is_there else None

    def piece(self, cells: np.ndarray) -> Piece:
        rows = {key: self._variables[name].values[cells] for key, name in self._stored_as.items()}
        return {"cells": cells, **rows}

    def dataset(self, attrs: dict[str, Any]) -> xr.Dataset:
        grid, options = self._grid, self._options
        coords = grid.coords
        if options.history is not None:
            coords["iteration"] = np.arange(options.records) * options.history.every
        variables: dict[str, Any] = {}
        first = [name for name in (*_SHOWN_FIRST, "predicted_rate") if name in self._variables]
        stored = self._stored_as.values()  # threads make these variables, in any order
        theory = [name for name in self._variables if name not in stored]
        for name in dict.fromkeys([*first, *theory, *stored]):
            v = self._variables[name]
            shape = (*grid.shape(v.axes), *v.values.shape[1:])
            variables[name] = (v.axes + v.inner, v.values.reshape(shape))
        flags = {
            "flag_values": np.array(list(Status), np.int32),
            "flag_meanings": " ".join(s.name for s in Status),
        }
        variables["status"] += (flags,)
        dtype = {"dtype": self._variables["grad_norm"].values.dtype.name}
        runs = xr.Dataset(variables, coords, {"format_version": FORMAT_VERSION} | attrs | dtype)
        renamed = {name: saved_name(name) for name in coords if name != saved_name(name)}
        return runs.rename(renamed) if renamed else runs


def saved_name(name: str) -> str:
    """A name as the Dataset spells it. A slash would be a group in NetCDF."""
    return name.replace("/", ".")


def _dotted(path: Any) -> str:
    return saved_name(jax.tree_util.keystr(path, simple=True, separator="."))
