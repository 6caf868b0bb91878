"""Pairs each table of problems with each table of methods, and runs the cells that they make."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd import tracing, trees
from jaxgd.problems.base import Eigenbasis
from jaxgd.solver.batch import row_shapes
from jaxgd.solver.options import Options
from jaxgd.solver.run import Run
from jaxgd.solver.solution import Solution
from jaxgd.solver.staging import stage_method, stage_problem, untraced_code
from jaxgd.sweeps.builders import Builder, Family, Table, map_rows, on_host
from jaxgd.sweeps.checkpoint import PROBE_STEPS, Checkpoint, Identity
from jaxgd.sweeps.dataset import Piece, Results, as_piece
from jaxgd.sweeps.execute import Executor
from jaxgd.sweeps.grid import Runs, as_slice, require_room
from jaxgd.sweeps.hosts import Host
from jaxgd.sweeps.plan import compile_plan
from jaxgd.sweeps.predictions import Predictor, longest_first


class _Group(NamedTuple):
    """Runs that share their compiled code.

    Attributes:
        run: it holds their tables.
        is_sorted: the runs are in the order of their predicted lengths.
        vectors: the eigenvectors of each problem, if points must be rotated back from them.
    """

    run: Run
    runs: Runs
    is_sorted: bool
    vectors: np.ndarray | None = None


@dataclasses.dataclass
class Sweeper:
    """One call of `sweep`.

    Attributes:
        kernel: a GPU kernel may take the steps.
        report: is told each number of runs that are done.
        loops: the names of those that have run, "kernel" or "xla".
    """

    problems: Builder
    methods: Builder
    options: Options
    rotate: bool
    kernel: bool
    host: Host
    checkpoint: Checkpoint | None
    results: Results
    report: Callable[[int], None]
    loops: set[str] = dataclasses.field(default_factory=set)

    def fill_results(self) -> list[str]:
        """Run every cell, on every host. Returns the names of the methods."""
        grid, families = self.problems.grid, list(self.methods.families())
        predictor = Predictor(
            self.problems, self.methods, families, self.options, self.results, self.host.devices[0]
        )
        rotates = self.rotate and any(f.example.rotation_equivariant for f in families)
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
            if example.is_quadratic and (rotates or predictor.needs_basis):
                basis = _eigenbases(problems.tree, example.is_diagonal)
            for family in families:
                if (own := runs.of_methods(family.positions)).cells.size:
                    if example.start_given:
                        family.example.check_start(example.start)
                    lengths = predictor.record(own, example, problems, family, basis)
                    own = own if lengths is None else own.select(longest_first(lengths))
                    self._run_family(
                        family, own, lengths is not None, problems.tree, metrics, basis
                    )
        predictor.wait()
        if self.host.size > 1:
            mine = self.results.piece(np.flatnonzero(self.host.owns(np.arange(grid.size))))
            for piece in self.host.exchange(mine):
                self.results.put_piece(piece)
        return list(dict.fromkeys(type(family.example).__name__ for family in families))

    def _problem_tables(self) -> Iterator[tuple[Any, Table]]:
        """An example and a table of staged problems with their metrics, one at a time."""
        options, sampled = self.options, not (self.checkpoint and self.checkpoint.judges_all_data)
        size = self.problems.grid.size
        if self.problems.concrete and (options.keep_params or options.history):
            for family in self.problems.families():  # any of them may be too large to keep
                require_room(size, options.recorded_bytes(family.example.start))
        for family in self.problems.families():
            require_room(size, options.recorded_bytes(family.example.start))
            for table in family.tables(partial(_stage, options=options, sampled=sampled)):
                yield family.example, table

    def _run_family(
        self,
        family: Family,
        runs: Runs,
        is_sorted: bool,
        problems: Any,
        metrics: Any,
        basis: Eigenbasis | None,
    ) -> None:
        """`runs` has each method's place in the family for its row."""
        options, vectors, given = self.options.without_functions(), None, problems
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
                run = Run(problems, methods.tree, options, metrics)
                self._run_group(_Group(run, own, is_sorted, vectors), run._replace(problem=given))

    def _run_group(self, group: _Group, as_given: Run) -> None:
        """Run the cells that are this host's, and that the checkpoint lacks."""
        cells, host = group.runs.cells, self.host
        wanted = host.owns(cells) if host.size > 1 else np.ones(cells.size, bool)
        if self.checkpoint is not None or host.size > 1:
            code = tracing.digest((as_given, untraced_code(as_given)))
            host.agree({"problem, method or metric": code})
        if self.checkpoint is not None:
            eps = trees.epsilon(row_shapes(group.run.problem).x0)
            identity = Identity(code, self._probe(group), partial(self._repeat, group), eps)
            pieces = self.checkpoint.resume(cells, identity)
            for piece in pieces:
                self.results.put_piece(piece)
            wanted &= ~np.isin(cells, np.concatenate([cells[:0], *(p["cells"] for p in pieces)]))
        self.report(cells.size - int(np.count_nonzero(wanted)))

        def deliver(runs: Runs, solution: Solution) -> None:
            self.results.put_piece(piece := as_piece(runs.cells, solution))
            if self.checkpoint is not None:
                self.checkpoint.save(piece)
            self.report(runs.cells.size)

        self._execute(group, wanted, deliver, saving=self.checkpoint is not None)

    def _probe(self, group: _Group) -> list[float]:
        """The size of each metric of the middle run, at its start and after `PROBE_STEPS`."""
        cells, *rows = group.runs
        middle = cells[np.all([own == (own.max() + 1) // 2 for own in rows], axis=0)]
        ends = []
        for steps in (0, PROBE_STEPS):
            options = dataclasses.replace(group.run.options, max_steps=np.int32(steps))
            ends.append(
                self._repeat(group._replace(run=group.run._replace(options=options)), middle)
            )
        is_whole = [True, ends[1]["end/steps"][0] == PROBE_STEPS]
        return [
            float(np.abs(end[f"end/{name.replace('/', '.')}"]).sum()) if whole else np.nan
            for name in ("value", "grad_norm", *sorted(group.run.metrics))
            for end, whole in zip(ends, is_whole, strict=True)
        ]

    def _repeat(self, group: _Group, cells: np.ndarray) -> Piece:
        pieces = []

        def deliver(runs: Runs, solution: Solution) -> None:
            pieces.append(as_piece(runs.cells, solution))

        self._execute(group, np.isin(group.runs.cells, cells), deliver, saving=False)
        found = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        order = np.argsort(found["cells"])[np.argsort(np.argsort(cells))]
        return {name: values[order] for name, values in found.items()}

    def _execute(
        self, group: _Group, wanted: np.ndarray, deliver: Callable[..., None], saving: bool
    ) -> None:
        def rotated_back(runs: Runs, solution: Solution) -> None:
            if group.vectors is not None:
                solution = _rotated_back(solution, group.vectors, runs.problem_rows)
            deliver(runs, solution)

        if wanted.any():
            # The plan is for the whole share, so a resumed sweep rounds as the first try did.
            share = math.ceil(wanted.size / self.host.size)
            programs, workers = compile_plan(group.run, share, self.host.devices, self.kernel)
            self.loops.add("kernel" if programs.layout.lanes else "xla")
            require_room(self.problems.grid.size, programs.result_bytes)
            runs = group.runs if wanted.all() else group.runs.select(wanted)
            Executor(programs, workers, rotated_back, saving).run(runs, group.is_sorted)


def _eigenbases(problems: Any, is_diagonal: bool) -> Eigenbasis | None:
    """Diagonal problems need next to no arithmetic, and a CPU compiles it sooner than a GPU."""
    with contextlib.ExitStack() as stack:
        if is_diagonal and jax.default_device.value.platform != "cpu":
            with contextlib.suppress(RuntimeError):  # JAX may have been told to leave the CPU out
                stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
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


def _rotated_back(solution: Solution, vectors: np.ndarray, problem_rows: np.ndarray) -> Solution:
    def back(z: np.ndarray) -> np.ndarray:
        x = np.empty_like(z)
        with np.errstate(all="ignore"):  # diverged runs
            for index in np.unique(problem_rows):
                x[problem_rows == index] = z[problem_rows == index] @ vectors[index].T
        return x

    history = {name: back(v) if name == "x" else v for name, v in solution.history.items()}
    return dataclasses.replace(solution, x=jax.tree.map(back, solution.x), history=history)
