"""Pairs each table of problems with each table of methods, as groups of runs."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxgd import capacity, tracing, trees
from jaxgd.problems.base import Eigenbasis
from jaxgd.solver.batch import row_shapes
from jaxgd.solver.options import Options
from jaxgd.solver.run import Run
from jaxgd.solver.solution import Solution
from jaxgd.solver.staging import stage_method, stage_metrics, stage_problem, untraced_code
from jaxgd.sweeps.builders import Builder, Family, Table, map_rows, on_host
from jaxgd.sweeps.grid import Runs, as_slice, require_room
from jaxgd.sweeps.plan import Plan
from jaxgd.sweeps.predictions import Predictor, longest_first


@dataclasses.dataclass
class Group:
    """Runs that share their compiled code.

    Attributes:
        run: it holds their tables.
        is_sorted: the runs are in the order of their predicted lengths.
        given: the table of problems before any rotation.
        vectors: the eigenvectors of each problem, if points must be rotated back from them.
        plan: the one that it was first run by. It is kept, so that nothing compiles again.
    """

    run: Run
    runs: Runs
    is_sorted: bool
    given: Any
    vectors: np.ndarray | None = None
    plan: Plan | None = None

    @functools.cached_property
    def code(self) -> str:
        """A digest of the problems, methods and metrics, with their data."""
        as_given = self.run._replace(problem=self.given)
        return tracing.digest((as_given, untraced_code(as_given)))

    @functools.cached_property
    def basis(self) -> str:
        """Tells apart the coordinates that solver states may be in."""
        if self.run.problem is self.given:
            return "given"
        # Eigenvectors have no fixed sign, so they may differ once the table does.
        return (
            "diagonal" if row_shapes(self.given).is_diagonal else tracing.digest(self.run.problem)
        )

    def rotated_back(self, solution: Solution, problem_rows: np.ndarray) -> Solution:
        if (vectors := self.vectors) is None:
            return solution

        def back(z: np.ndarray) -> np.ndarray:
            x = np.empty_like(z)
            with np.errstate(all="ignore"):  # diverged runs
                for index in np.unique(problem_rows):
                    x[problem_rows == index] = z[problem_rows == index] @ vectors[index].T
            return x

        history = {name: back(v) if name == "x" else v for name, v in solution.history.items()}
        return dataclasses.replace(solution, x=jax.tree.map(back, solution.x), history=history)


@dataclasses.dataclass(frozen=True)
class Pairing:
    """The problems and the methods of one sweep.

    Attributes:
        sampled: runs on minibatches may be judged on a sample of the data.
    """

    problems: Builder
    methods: Builder
    options: Options
    rotate: bool
    sampled: bool = True

    @functools.cached_property
    def families(self) -> list[Family]:
        """The families of the methods."""
        return list(self.methods.families())

    def groups(self, predictor: Predictor | None = None) -> Iterator[Group]:
        """The groups of runs, in turn. The predictor records what theory says of each."""
        grid = self.problems.grid
        rotates = self.rotate and any(f.example.rotation_equivariant for f in self.families)
        cells_by_problem = grid.cells_by(self.problems.axes)
        methods_by_problem = grid.positions_by(self.problems.axes, self.methods.axes)
        for example, table in self._problem_tables():
            cells, methods = (
                by_problem[as_slice(table.positions)]
                for by_problem in (cells_by_problem, methods_by_problem)
            )
            rows = np.broadcast_to(np.arange(len(cells), dtype=cells.dtype)[:, None], cells.shape)
            runs = Runs(cells.ravel(), rows.ravel(), methods.ravel())
            problems, metrics, basis = Table(table.positions, table.tree[0]), table.tree[1], None
            if example.is_quadratic and (rotates or (predictor and predictor.needs_basis)):
                basis = _eigenbases(problems.tree, example.is_diagonal)
            for family in self.families:
                if not (own := runs.of_methods(family.positions)).cells.size:
                    continue
                if example.start_given:
                    family.example.check_start(example.start)
                lengths = (
                    predictor.record(own, example, problems, family, basis) if predictor else None
                )
                own = own if lengths is None else own.select(longest_first(lengths))
                yield from self._with(
                    family, own, lengths is not None, problems.tree, metrics, basis
                )

    def _problem_tables(self) -> Iterator[tuple[Any, Table]]:
        """An example and a table of staged problems with their metrics, one at a time."""
        options, size = self.options, self.problems.grid.size
        if self.problems.concrete and (options.keep_params or options.history):
            for family in self.problems.families():  # any of them may be too large to keep
                require_room(size, options.recorded_bytes(family.example.start))
        for family in self.problems.families():
            require_room(size, options.recorded_bytes(family.example.start))
            for table in family.tables(partial(_stage, options=options, sampled=self.sampled)):
                yield family.example, table

    def _with(
        self,
        family: Family,
        runs: Runs,
        is_sorted: bool,
        given: Any,
        metrics: Any,
        basis: Eigenbasis | None,
    ) -> Iterator[Group]:
        """`runs` has each method's place in the family for its row."""
        options, vectors, problems = self.options.without_functions(), None, given
        if basis is not None and self.rotate and family.example.rotation_equivariant:
            problems = basis.problem
            if not options.tests_error:  # nothing else reads the rotation, which takes room
                problems = dataclasses.replace(problems, rotation=None)
            if options.keep_params or options.uses("x"):
                vectors = on_host(basis.vectors, runs.problem_rows.max() + 1)
        stage = partial(stage_method, problem=row_shapes(problems))
        if tracing.holds_user_code(family.example):
            tables = family.tables(stage)
        else:
            stage(family.example)
            tables = iter(family.plain_tables)
        for methods in tables:
            own = runs.of_methods(family.rows(methods.positions))
            if own.cells.size:
                yield Group(
                    stage_metrics(Run(problems, methods.tree, options, metrics)),
                    own,
                    is_sorted,
                    given,
                    vectors,
                )


def _eigenbases(problems: Any, is_diagonal: bool) -> Eigenbasis | None:
    """Diagonal problems need next to no arithmetic."""
    with capacity.on_cpu() if is_diagonal else contextlib.nullcontext():
        if is_diagonal:
            numbers, skeleton = trees.split(problems)
            problems = skeleton.fill(jax.device_get(numbers))
        return map_rows(lambda problem: problem.eigenbasis(), problems)


def _stage(problem: Any, options: Options, sampled: bool) -> Any:
    """A sweep spreads its runs over the devices, so each run has all of its data."""

    def whole(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        return np.asarray(leaf) if is_array and len(leaf.sharding.device_set) > 1 else leaf

    if jax.device_count() > 1:
        problem = jax.tree.map(whole, problem)
    return stage_problem(problem, options, sampled)
