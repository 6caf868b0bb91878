"""A progress bar for long sweeps, where someone can see it."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from jaxgd.solver.loop import SolverState
from jaxgd.solver.termination import RUNNING
from jaxgd.status import Status

QUIET_SECONDS = 2.0


class ProgressBar:
    """What a sweep tells its progress bar, if it has one."""

    def __init__(self, bar: Progress | None = None) -> None:
        self._bar, self._best = bar, np.inf

    def finished(self, count: int) -> None:
        if self._bar is not None:
            self._bar.advance(self._bar.task_ids[0], count)

    def reached(self, values: Any, status: Any) -> None:
        """Some runs' values. That of a run that has failed, or is not yet judged, is no best."""
        if self._bar is None:
            return
        counts = (status >= RUNNING) & (status <= Status.STALLED) & np.isfinite(values)
        if counts.any():
            self._best = min(self._best, float(values[counts].min()))
            self._bar.update(self._bar.task_ids[0], best=f"best value {self._best:.6g}")

    def advanced(self, state: SolverState, in_use: np.ndarray) -> None:
        """A state after a call. Reading it costs a copy, so the bar must be showing."""
        if self._bar is not None and self._bar.live.is_started:
            read = state.iterate.steps, state.verdict.latest.value, state.verdict.status
            steps, values, status = (np.ravel(np.asarray(a))[in_use] for a in read)
            self._bar.update(self._bar.task_ids[0], step=f"step {steps.max(initial=0):,}")
            self.reached(values, status)


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextlib.contextmanager
def progress_bar(total: int, wanted: bool) -> Iterator[ProgressBar]:
    if not (wanted and _is_watched()):
        yield ProgressBar()
        return
    notes = TextColumn("{task.fields[step]}"), TextColumn("{task.fields[best]}")
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), *notes)
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("Sweeping", total=total, step="", best="")
    timer = threading.Timer(QUIET_SECONDS, bar.start)
    timer.start()
    try:
        yield ProgressBar(bar)
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
