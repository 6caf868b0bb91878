"""Pairs each batch of problems with each batch of methods, and runs the cells they make."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxgd import trees
from jaxgd.problems.base import Eigenbasis, Problem
from jaxgd.solver.solution import Solution
from jaxgd.sweeps import memory
from jaxgd.sweeps.builders import Batch, Builder, Deferred, Runs
from jaxgd.sweeps.ledger import Ledger
from jaxgd.sweeps.plan import Demand, make_plan
from jaxgd.sweeps.predictions import Predictor, longest_first
from jaxgd.sweeps.programs import Programs
from jaxgd.sweeps.rounds import execute, stages_of
from jaxgd.sweeps.tables import map_rows, on_host, row, unzip
from jaxgd.sweeps.tiles import Work

_RUNS_TO_SHARE_A_MATRIX = 32


class Sweeper:
    def __init__(self, problems: Builder, methods: Builder, ledger: Ledger, rotate: bool) -> None:
        self.problems, self.methods, self.grid = problems, methods, problems.grid
        self.ledger, self.options, self.keep_params = ledger, ledger.options, ledger.keep_params
        # A user's metric needs x in the original basis at every look.
        self.rotate = rotate and not self.options.own_metrics

    def run(self) -> xr.Dataset:
        method_batches = list(self.methods.batches())
        predictor = Predictor(
            self.problems, self.methods, method_batches, self.options, self.ledger.results
        )
        rotates = self.rotate and any(b.example.rotation_equivariant for b in method_batches)
        cells_by_problem = self.grid.cells_by(self.problems.axes)
        method_positions = self.grid.positions(self.methods.axes)
        for problems in self.problems.batches(self._admit):
            cells = cells_by_problem[problems.start : problems.start + problems.size]
            problem_rows = np.arange(problems.size, dtype=cells.dtype).repeat(cells.shape[1])
            settings = method_positions.take(cells.ravel())
            basis = None
            if not isinstance(problems.table, Deferred) and (rotates or predictor.needs_basis):
                basis = map_rows(lambda problem: problem.eigenbasis(), problems.table)
            for methods in method_batches:
                runs = Runs(cells.ravel(), problem_rows, settings - methods.start)
                runs = runs.select((runs.method_rows >= 0) & (runs.method_rows < methods.size))
                if runs.cells.size:
                    if problems.example.start_given:
                        methods.example.check_start(problems.example.start)
                    self.ledger.open_batch(int(runs.cells[0]), problems, methods)
                    lengths = predictor.record(runs, problems, methods, basis)
                    self._run_batch(runs, lengths, problems, methods, basis)
        names = dict.fromkeys(type(batch.example).__name__ for batch in method_batches)
        return self.ledger.close({"method": ", ".join(names), "rotate": int(self.rotate)})

    def _admit(self, problem: Problem) -> None:
        each = memory.recorded_bytes(self.options, self.keep_params, problem.start)
        memory.check_results(self.grid.size, each)

    def _run_batch(
        self,
        runs: Runs,
        lengths: np.ndarray | None,
        problems: Batch,
        methods: Batch,
        basis: Eigenbasis | None,
    ) -> None:
        ragged = lengths is None and not self.options.fixed_length
        runs = runs if lengths is None else runs.select(longest_first(lengths))
        run = functools.partial(self._run_tiles, problems.example, methods, ragged)
        if basis is not None and self.rotate and methods.example.rotation_equivariant:
            vectors = on_host(basis.vectors, problems.size) if self._returns_points() else None
            run(runs, basis.problem, rotated=True, vectors=vectors)
        elif self._worth_one_by_one(runs, problems):
            for index in np.unique(runs.problem_rows):
                run(runs.select(runs.problem_rows == index), row(problems.table, index))
        else:
            run(runs, problems.table)

    def _returns_points(self) -> bool:
        return self.keep_params or self.options.uses("x")

    def _worth_one_by_one(self, runs: Runs, problems: Batch) -> bool:
        """Whether each problem has enough data and enough runs to deserve tiles of its own."""
        own_numbers = sum(column.size for column in unzip(problems.table)[0]) // problems.size
        heavy = own_numbers > 8 * trees.size(problems.example.start) + 64
        return heavy and runs.cells.size >= _RUNS_TO_SHARE_A_MATRIX * problems.size

    def _run_tiles(
        self,
        example: Problem,
        methods: Batch,
        ragged: bool,
        runs: Runs,
        table: Any,
        rotated: bool = False,
        vectors: np.ndarray | None = None,
    ) -> None:
        host, cheap = self.ledger.host, rotated or example.is_diagonal
        # The plan is that of the whole share, so a resumed sweep rounds as the first attempt did.
        share = math.ceil(runs.cells.size / host.size)
        runs = runs.select(self.ledger.to_do(runs.cells))
        if not runs.cells.size:
            return
        own_bytes = sum(column.nbytes // len(column) for column in unzip(table)[0])
        own_bytes += memory.recorded_bytes(self.options, False, example.start)
        step_bytes = 0 if cheap else memory.gradient_bytes(example)
        demand = Demand(
            share,
            example.start,
            methods.example,
            cheap,
            own_bytes,
            step_bytes,
            ragged,
            self.ledger.saves,
        )
        device = host.devices[0]
        plan = make_plan(device.platform, len(host.devices), memory.free_bytes(device), demand)
        work = Work(table, methods.table, self.options, self.keep_params)
        programs = Programs(stages_of(plan), work, plan, host.devices)
        *_, last = compiled = programs.compiled.values()
        memory.check_results(self.grid.size, memory.nbytes(last.out_info) // plan.runs_per_call)
        memory.check_device(compiled, min(plan.workers, math.ceil(share / plan.width)), device)

        def deliver(chosen: np.ndarray, solution: Solution) -> None:
            if vectors is not None:
                solution = _rotated_back(solution, vectors, runs.problem_rows[chosen])
            self.ledger.deliver(runs.cells[chosen], solution)

        execute(programs, np.stack(runs[1:]), int(self.options.max_steps), deliver)


def _rotated_back(solution: Solution, vectors: np.ndarray, problem_rows: np.ndarray) -> Solution:
    def back(z: np.ndarray) -> np.ndarray:
        x = np.empty_like(z)
        with np.errstate(all="ignore"):  # diverged runs
            for index in np.unique(problem_rows):
                x[problem_rows == index] = z[problem_rows == index] @ vectors[index].T
        return x

    history = {name: back(v) if name == "x" else v for name, v in solution.history.items()}
    return dataclasses.replace(solution, x=jax.tree.map(back, solution.x), history=history)
