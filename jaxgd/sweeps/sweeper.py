"""One call of `sweep`: which runs are made, from where, and what becomes of their results."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxgd.solver.loop import SolverState
from jaxgd.solver.options import Options
from jaxgd.solver.programs import Programs
from jaxgd.solver.solution import Solution
from jaxgd.status import OUT_OF_STEPS, Status
from jaxgd.sweeps.budgets import Budgets
from jaxgd.sweeps.checkpoint import Checkpoint
from jaxgd.sweeps.dataset import BUDGET_VARIABLE, Piece, Results, as_piece
from jaxgd.sweeps.execute import Executor
from jaxgd.sweeps.grid import Runs, require_room
from jaxgd.sweeps.groups import Group, Pairing
from jaxgd.sweeps.hosts import Host
from jaxgd.sweeps.identity import Identity, json_digest
from jaxgd.sweeps.plan import Plan, compile_plan
from jaxgd.sweeps.predictions import Predictor
from jaxgd.sweeps.progress import ProgressBar
from jaxgd.sweeps.pruning import Halving
from jaxgd.sweeps.states import Saved, States


@dataclasses.dataclass
class Sweeper:
    """Makes the runs of a sweep, and fills `results` with them.

    Attributes:
        kernel: a GPU kernel may take the steps.
        loops: the names of those that have run, "kernel" or "xla".
    """

    pairing: Pairing
    budgets: Budgets
    kernel: bool
    host: Host
    checkpoint: Checkpoint | None
    results: Results
    report: ProgressBar
    loops: set[str] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        self._grid = self.budgets.grid
        self._states, self._planned_share = States(self._grid.size), 1 / self.host.size

    def admit_earlier(self, options_for: Callable[[int], Options]) -> None:
        """Build each smaller sweep of the checkpoint again, to see that this one extends it."""
        for earlier in self.checkpoint.earlier if self.checkpoint else ():
            grid, numbers = self._grid.part(earlier.places)
            pairing = dataclasses.replace(
                self.pairing,
                problems=self.pairing.problems.on(grid),
                methods=self.pairing.methods.on(grid),
                options=options_for(earlier.budget),
            )
            budgets = Budgets(grid, [], np.array([earlier.budget], np.int32))
            for group in pairing.groups():
                self._admit(self._identity(group, budgets), earlier, numbers)

    def fill_results(self, prune: Halving | None) -> None:
        """Run every cell, on every host."""
        pairing, budgets = self.pairing, self.budgets
        predictor = Predictor(
            pairing.problems,
            pairing.methods,
            pairing.families,
            pairing.options,
            budgets,
            self.results,
            self.host.devices[0],
        )
        groups: Iterable[Identity] = self._checked(pairing.groups(predictor))
        going = np.ones(self._grid.size, bool)
        if prune is not None:
            # Tiles are planned for the few runs of the later rungs, so that those fill them.
            self._planned_share *= prune.keep ** min(2, len(prune.rungs))
            groups = list(groups)
            going = self._pass_rungs(groups, prune)
        self._run_all(groups, going, budgets)
        predictor.wait()
        if budgets.axes:
            cells = self._grid.first_cells(budgets.axes, np.arange(budgets.steps.size))
            self.results.put(BUDGET_VARIABLE, budgets.axes, cells, budgets.steps)

    def _checked(self, groups: Iterator[Group]) -> Iterator[Identity]:
        """Each group, once the other hosts and the checkpoint are known to have the same."""
        for group in groups:
            identity = self._identity(group, self.budgets)
            if self.host.size > 1:
                self.host.agree({"problem, method or metric": group.code})
            if self.checkpoint is not None:
                self._admit(identity)
                assert identity.about  # its probe is run now, and not in the midst of other runs
            yield identity

    def _admit(self, identity: Identity, *earlier: Any) -> None:
        assert self.checkpoint is not None
        for saved in self.checkpoint.admit(identity, *earlier):
            self._states.add(saved)

    def _identity(self, group: Group, budgets: Budgets) -> Identity:
        def run(cells: np.ndarray, steps: int) -> list[Piece]:
            pieces: list[Piece] = []
            executor = self._executor(group, budgets.all_of(steps), pieces.append)
            executor.run(group.runs.select(np.isin(group.runs.cells, cells)), group.is_sorted)
            return pieces

        return Identity(group, run)

    def _pass_rungs(self, groups: list[Identity], prune: Halving) -> np.ndarray:
        """A rung is a sweep with smaller budgets. Returns which cells go on after the last."""
        cells = np.arange(self._grid.size)
        going, contenders = np.ones((2, cells.size), bool)
        reached = np.full(cells.size, -1)
        for share in prune.rungs:
            rung = self.budgets.scaled(share)
            self._run_all(groups, going & (rung.of(cells) > reached), rung)
            status, scores = map(self.results.of_runs, ("status", prune.metric))
            if status is None or scores is None:
                raise ValueError(f"halving: {prune.metric!r} must be one number for each run")
            reached = rung.of(cells)
            going &= np.isin(status, OUT_OF_STEPS) & (reached < self.budgets.of(cells))
            contenders = prune.winners(self._grid, contenders, scores, status)
            status[pruned := cells[going & ~contenders]] = Status.PRUNED
            going &= contenders
            self.report.finished(pruned.size)
            if self.checkpoint is None:  # on a larger grid, they may yet be among the best
                self._states.drop(pruned, reached[pruned])
        return going

    def _run_all(self, groups: Iterable[Identity], going: np.ndarray, budgets: Budgets) -> None:
        for identity in groups:
            runs = identity.group.runs
            self._run(identity, runs if going.all() else runs.select(going[runs.cells]), budgets)
        self._states.discard_dropped()
        if self.host.size > 1:
            mine = self.results.piece(np.flatnonzero(self.host.owns(np.arange(self._grid.size))))
            for piece in self.host.exchange(mine):
                self.results.put_piece(piece)

    def _run(self, identity: Identity, runs: Runs, budgets: Budgets) -> None:
        """Make the runs that are this host's, and whose results the checkpoint lacks."""
        checkpoint, group = self.checkpoint, identity.group
        is_rung = budgets is not self.budgets

        def store(piece: Piece) -> None:
            self.results.put_piece(piece)
            cells, steps, status = piece["cells"], piece["end/steps"], piece["end/status"]
            self.report.reached(piece["end/value"], status)
            paused = 0
            if is_rung or checkpoint is not None:
                spent = np.isin(status, OUT_OF_STEPS)
                self._states.drop(cells[~spent], steps[~spent])
                paused = int(np.sum(spent & (steps < self.budgets.of(cells))))
            self.report.finished(cells.size - paused)

        def deliver(piece: Piece) -> None:
            if checkpoint is not None:
                checkpoint.save(identity, piece)
            store(piece)

        def keep(cells: np.ndarray, state: SolverState) -> None:
            saved = Saved(
                cells, np.asarray(state.iterate.steps), kind, partial(jax.tree.leaves, state)
            )
            saved = saved if checkpoint is None else checkpoint.save_states(identity, saved)
            self._states.add(saved)
            self._states.drop(cells, saved.steps - 1)

        if checkpoint is not None:
            missing = np.ones(self._grid.size, bool)
            for piece in checkpoint.results(runs.cells, budgets.of):
                store(piece)
                missing[piece["cells"]] = False
            runs = runs.select(missing[runs.cells])
        if self.host.size > 1:
            everyones, runs = runs, runs.select(self.host.owns(runs.cells))
            self.report.finished((everyones.cells.size - runs.cells.size) * (not is_rung))
        if not runs.cells.size:
            return
        executor, latest = self._executor(group, budgets, deliver), None
        executor.saving, executor.report = checkpoint is not None, self.report
        programs = executor.programs
        if is_rung or checkpoint is not None:
            executor.keep = keep
        if executor.keep or self._states:
            kind = json_digest([group.basis, programs.state_structure])
            latest = self._states.latest(kind, budgets.of)
        held = programs.state_bytes // programs.layout.size * (is_rung and checkpoint is None)
        require_room(
            self._grid.size if latest is None else runs.cells.size, programs.result_bytes + held
        )
        executor.run(runs, group.is_sorted, latest)

    def _executor(
        self, group: Group, budgets: Budgets, deliver: Callable[[Piece], None]
    ) -> Executor:
        def as_results(runs: Runs, solution: Solution) -> None:
            solution = group.rotated_back(solution, runs.problem_rows)
            deliver(as_piece(runs.cells, budgets.of(runs.cells), solution))

        run = group.run._replace(options=budgets.in_options(group.run.options))
        if group.plan is None:
            # The plan is for the whole share, so a resumed sweep rounds as the first try did.
            share = math.ceil(group.runs.cells.size * self._planned_share)
            programs, workers = compile_plan(run, share, self.host.devices, self.kernel)
            group.plan = Plan(programs.layout, workers)
        else:
            programs = Programs(run, group.plan.layout, self.host.devices)
        self.loops.add("kernel" if programs.layout.lanes else "xla")
        return Executor(programs, group.plan.workers, budgets, as_results)
