"""Many methods on many problems, each tuned, counted and timed.

Compilation is most of the cost. So a pair's trials and its final run share the code of `solve`,
and pairs are prepared on all cores. They are timed afterwards, one at a time.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from jaxgd import capacity
from jaxgd.methods.optax_bridge import is_method
from jaxgd.problems.base import Problem
from jaxgd.solver.options import HistoryLike, Metrics, parse_options
from jaxgd.solver.solution import Solution
from jaxgd.solver.solve import solve
from jaxgd.status import Status
from jaxgd.sweeps.dataset import MEASURED, Piece, Results, environment, stopping_rules
from jaxgd.sweeps.grid import Grid
from jaxgd.sweeps.progress import progress_bar
from jaxgd.trees import Scalar
from jaxgd.tuning.search import (
    COUNTS,
    Tuning,
    as_row,
    search,
    search_by_solving,
    with_default_goal,
)
from jaxgd.tuning.search_space import SearchSpace

_PAIRS_AT_A_TIME = 20  # their code must stay in the solver's cache until they are timed
_MOST_THREADS = 4  # they take turns at Python's lock, and each has more to compile for it
_REPEATS, _SECONDS_OF_REPEATS = 3, 0.1
_INHERITED = (
    jax.enable_x64,
    jax.default_device,
    jax.default_matmul_precision,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
)


class _Result(NamedTuple):
    """One pair. `row` has the variables that a sweep would give it."""

    row: Piece
    message: str
    seconds: float = np.nan
    step_size: float = np.nan
    momentum: float = np.nan
    tuning_evaluations: int = 0


def compare(
    problems: Mapping[str, Problem],
    methods: Mapping[str, Any],
    *,
    tol: Scalar | None = None,
    atol: Scalar | None = None,
    max_steps: int | None = None,
    steps: int | None = None,
    metrics: Metrics = None,
    until: Mapping[str, Scalar] | None = None,
    history: HistoryLike = None,
    metric: str | None = None,
    maximize: bool = False,
    progress: bool = True,
) -> xr.Dataset:
    """Run every method on every problem. A failure is recorded, and never raised.

    The options from `tol` to `history` are those of `solve`, but `tol` is 1e-6 if there is no other
    goal. `metric` and `maximize` are those of `tune`.

    Args:
        problems: by name.
        methods: by name. A method or an optax transformation is run as given, and None is the
            default of `solve`. A constructor is tuned for each problem, unless it finds its own
            steps, as `lbfgs` does.
        progress: show a bar when it takes long, on a terminal or in a notebook.

    Returns:
        Over `problem` and `method`: a sweep's measured variables, `function_evaluations`,
        `gradient_evaluations`, `seconds` without compilation and `message`; and the `step_size`
        and `momentum` that tuning chose, with the gradients it took as `tuning_evaluations`.
        A pair that raised has the status `FAILED`. Pick a method with `.sel({"method": name})`,
        since xarray's `.sel(method=...)` means something else and selects nothing.

    >>> import jaxgd
    >>> problems = {"bowl": jaxgd.quadratic([1, 4], [1, 4])}
    >>> methods = {"gd": jaxgd.gd(0.4), "too long": jaxgd.gd(1.0)}
    >>> print(jaxgd.compare(problems, methods, tol=1e-3).status.values)
    [[0 4]]
    """
    _check("problems", problems, "a jaxgd problem", lambda p: isinstance(p, Problem))
    kinds = "a method, a constructor or None"
    _check("methods", methods, kinds, lambda m: m is None or is_method(m) or callable(m))
    given: dict[str, Any] = {"tol": tol, "atol": atol, "max_steps": max_steps, "steps": steps}
    given |= {"until": until, "metrics": metrics, "history": history}
    goal = with_default_goal({name: value for name, value in given.items() if value is not None})
    options = parse_options(**(given | goal), keep_params=False)
    if clash := {*options.reported} & {*_Result._fields[1:]}:
        raise ValueError(f"metrics: the result already has a {min(clash)!r}; choose another name")
    known = {*MEASURED, *COUNTS, *options.reported}
    if metric is not None and not {metric, metric.partition(".")[0]} & known:
        raise ValueError(f"metric: there is no {metric!r}, only {', '.join(sorted(known))}")

    grid = Grid({"problem": problems, "method": methods})
    pairs = list(itertools.product(problems.values(), methods.values()))
    table, results = Results(grid, options), list[_Result]()
    with progress_bar(grid.size, progress) as report:
        for result in _Comparison(goal, metric, maximize).results(pairs):
            results.append(_stored(table, len(results), result))
            report.finished(1)
    made_by = environment(next(iter(jax.device_put(np.False_).devices())))
    shape, columns = (len(problems), len(methods)), zip(*results, strict=True)
    own = dict(zip(_Result._fields, columns, strict=True))
    del own["row"]
    return table.dataset(stopping_rules(options) | made_by).assign(
        {name: (("problem", "method"), np.reshape(values, shape)) for name, values in own.items()}
    )


def _stored(table: Results, cell: int, result: _Result) -> _Result:
    """The result as it was stored: a failure, if its arrays do not fit beside those before it."""
    place = {"cells": np.array([cell])}
    try:
        table.put_piece(result.row | place)
    except ValueError as error:
        result = _failure(error)
        table.put_piece(result.row | place)
    return result


def _check(argument: str, entries: Any, kind: str, is_valid: Callable[[Any], bool]) -> None:
    if not isinstance(entries, Mapping):
        raise TypeError(f"{argument} must be a dict by name, not a {type(entries).__name__}")
    if not entries:
        raise ValueError(f"{argument} is empty")
    for name, entry in entries.items():
        if not is_valid(entry):
            raise TypeError(f"{argument}[{name!r}] must be {kind}, not {entry!r}")


class _Comparison:
    """`goal` holds the options of `solve`."""

    def __init__(self, goal: dict[str, Any], metric: str | None, maximize: bool) -> None:
        self._goal, self._metric, self._maximize = goal, metric, maximize
        self._settings = [(setting, setting.value) for setting in _INHERITED]
        self._stopped = threading.Event()

    def results(self, pairs: list[tuple[Problem, Any]]) -> Iterator[_Result]:
        pool = capacity.thread_pool(min(capacity.cores() + 1, _MOST_THREADS), "comparisons")
        for first in range(0, len(pairs), _PAIRS_AT_A_TIME):
            some = pairs[first : first + _PAIRS_AT_A_TIME]
            prepared = [pool.submit(self._prepare, *pair) for pair in some]
            try:
                futures.wait(prepared)
            except BaseException:  # such as Ctrl-C, which only this thread hears
                self._stopped.set()
                for future in prepared:
                    future.cancel()
                raise
            for future in prepared:
                try:
                    yield self._time(*future.result())
                except Exception as error:
                    yield _failure(error)

    def _solve(self, problem: Problem, method: Any, **options: Any) -> Solution:
        if self._stopped.is_set():
            raise futures.CancelledError
        return jax.block_until_ready(solve(problem, method, **options))

    def _prepare(self, problem: Problem, entry: Any) -> tuple[Problem, Tuning]:
        """The problem, traced once for all its runs, and the method, with its run compiled."""
        with contextlib.ExitStack() as stack:
            for setting, value in self._settings:  # a thread does not inherit them
                stack.enter_context(setting(value))
            if not isinstance(self._goal.get("metrics"), Mapping):  # those read the whole of x
                problem = problem.traced()
            tuning = self._tune(problem, entry)
            at_once = {"tol": 2.0} if self._goal.keys() & {"tol", "atol"} else {}
            self._solve(problem, tuning.method, **(self._goal | at_once))
        return problem, tuning

    def _tune(self, problem: Problem, entry: Any) -> Tuning:
        if entry is None or is_method(entry):
            return Tuning(entry, {}, None, 0)
        space = SearchSpace(entry, problem)
        if space.is_complete:
            return Tuning(entry(), {}, None, 0)
        if not space.has_step:  # it may have a closed form, as Chebyshev's method does
            return search(problem, entry)
        goal = {name: value for name, value in self._goal.items() if name != "history"}
        return search_by_solving(problem, space, self._metric, self._maximize, goal, self._solve)

    def _time(self, problem: Problem, tuning: Tuning) -> _Result:
        times: list[float] = []
        while len(times) < _REPEATS and sum(times) < _SECONDS_OF_REPEATS:
            began = time.perf_counter()
            run = self._solve(problem, tuning.method, **self._goal)
            times.append(time.perf_counter() - began)
        settings = dict(tuning.settings)
        momentum = settings.pop("momentum", np.nan)
        chosen = next(iter(settings.values()), np.nan), momentum
        return _Result(as_row(run), run.message, min(times), *chosen, tuning.gradient_evaluations)


def _failure(error: Exception) -> _Result:
    counts = {"status": Status.FAILED, "steps": 0, "rate_step": 0} | dict.fromkeys(COUNTS, 0)
    row = {f"end/{name}": np.full(1, np.nan, np.float32) for name in MEASURED}
    row |= {f"end/{name}": np.full(1, count, np.int32) for name, count in counts.items()}
    return _Result(row, f"{type(error).__name__}: {error}")
