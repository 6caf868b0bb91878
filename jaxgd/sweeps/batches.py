"""Pairs each batch of problems with each batch of methods, and runs the cells they make."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxgd import trees
from jaxgd.problems.base import Eigenbasis, Problem
from jaxgd.solver.options import Options
from jaxgd.solver.solution import Solution
from jaxgd.sweeps.builders import Batch, Builder, Deferred, Runs
from jaxgd.sweeps.dataset import Results
from jaxgd.sweeps.plan import make_plan
from jaxgd.sweeps.predictions import Predictor
from jaxgd.sweeps.tables import map_rows, on_host, row, unzip
from jaxgd.sweeps.tiles import Work, execute

_RUNS_TO_SHARE_A_MATRIX = 32


class Sweeper:
    def __init__(
        self,
        problems: Builder,
        methods: Builder,
        options: Options,
        keep_params: bool,
        rotate: bool,
        device: Any,
        report: Callable[[int], None],
    ) -> None:
        self.problems, self.methods, self.grid = problems, methods, problems.grid
        self.options, self.keep_params, self.report = options, keep_params, report
        self.device = device
        # A user's metric needs x in the original basis at every look.
        self.rotate = rotate and not options.own_metrics
        self.results = Results(self.grid, options, keep_params)

    def run(self) -> xr.Dataset:
        method_batches = list(self.methods.batches())
        predictor = Predictor(
            self.problems, self.methods, method_batches, self.options, self.results
        )
        rotates = self.rotate and any(b.example.rotation_equivariant for b in method_batches)
        cells_by_problem = self.grid.cells_by(self.problems.axes)
        for problems in self.problems.batches():
            cells = cells_by_problem[problems.start : problems.start + problems.size]
            problem_rows = np.repeat(np.arange(problems.size), cells.shape[1])
            settings = self.grid.position(cells.ravel(), self.methods.axes)
            basis = None
            if not isinstance(problems.table, Deferred) and (rotates or predictor.needs_basis):
                basis = map_rows(lambda problem: problem.eigenbasis(), problems.table)
            for methods in method_batches:
                runs = Runs(cells.ravel(), problem_rows, settings - methods.start)
                runs = runs.select((runs.method_rows >= 0) & (runs.method_rows < methods.size))
                if runs.cells.size:
                    if problems.example.start_given:
                        methods.example.check_start(problems.example.start)
                    self.results.methods[type(methods.example).__name__] = None
                    runs = predictor.record(runs, problems, methods, basis)
                    self._run_batch(runs, problems, methods, basis)
        return self.results.dataset()

    def _run_batch(
        self, runs: Runs, problems: Batch, methods: Batch, basis: Eigenbasis | None
    ) -> None:
        if basis is not None and self.rotate and methods.example.rotation_equivariant:
            vectors = on_host(basis.vectors, problems.size) if self._returns_points() else None
            self._run_tiles(
                runs, basis.problem, problems.example, methods, rotated=True, vectors=vectors
            )
        elif self._worth_one_by_one(runs, problems):
            for index in np.unique(runs.problem_rows):
                own = runs.select(runs.problem_rows == index)
                self._run_tiles(own, row(problems.table, index), problems.example, methods)
        else:
            self._run_tiles(runs, problems.table, problems.example, methods)

    def _returns_points(self) -> bool:
        return self.keep_params or self.options.uses("x")

    def _worth_one_by_one(self, runs: Runs, problems: Batch) -> bool:
        """Whether each problem has enough data and enough runs to deserve tiles of its own."""
        own_numbers = sum(column.size for column in unzip(problems.table)[0]) // problems.size
        heavy = own_numbers > 8 * trees.size(problems.example.start) + 64
        return heavy and runs.cells.size >= _RUNS_TO_SHARE_A_MATRIX * problems.size

    def _run_tiles(
        self,
        runs: Runs,
        table: Any,
        example: Problem,
        methods: Batch,
        rotated: bool = False,
        vectors: np.ndarray | None = None,
    ) -> None:
        x0 = example.start
        records = self.options.records * (4 + trees.size(x0) * self.options.uses("x"))
        own_bytes = 8 * records + sum(column.nbytes // len(column) for column in unzip(table)[0])
        cheap = rotated or example.is_diagonal
        plan = make_plan(
            self.device.platform, x0, cheap, methods.example, runs.cells.size, own_bytes
        )
        work = Work(table, methods.table, self.options, self.keep_params)
        for chosen, solution in execute(work, plan, np.stack(runs[1:]), self.device):
            if vectors is not None:
                solution = _rotated_back(solution, vectors, runs.problem_rows[chosen])
            self.results.put_solutions(runs.cells[chosen], solution)
            self.report(len(chosen))


def _rotated_back(solution: Solution, vectors: np.ndarray, problem_rows: np.ndarray) -> Solution:
    def back(z: np.ndarray) -> np.ndarray:
        x = np.empty_like(z)
        with np.errstate(all="ignore"):  # diverged runs
            for index in np.unique(problem_rows):
                x[problem_rows == index] = z[problem_rows == index] @ vectors[index].T
        return x

    history = {name: back(v) if name == "x" else v for name, v in solution.history.items()}
    return dataclasses.replace(solution, x=jax.tree.map(back, solution.x), history=history)
