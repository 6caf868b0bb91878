"""What a correct run under a schedule must have measured on a quadratic.

A schedule that never repeats is treated as one period that outlasts the run. It is all NumPy
float64, with the modes along the last axis but one and the runs along the last.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd import capacity
from jaxgd.testing.expectation import (
    NO_THEORY,
    SCHEDULE_EPSILON,
    Bounded,
    Expectation,
    decomposition_error,
    in_units,
    per_step,
    window_error,
)
from jaxgd.testing.paths import Scaled, length, step_norm
from jaxgd.testing.records import Schedules
from jaxgd.theory.measurement import WINDOW, early_sum
from jaxgd.theory.periods import Coefficients, Transition, period_factors, repeated

_SAFETY = 4  # a step rounds x and the gradient more than once
_MODES_AT_A_TIME = 2**13  # of all runs together, so that they stay in cache


class _Stretch(NamedTuple):
    """Some consecutive steps, and the most that rounding can do in them.

    Attributes:
        errors: the entries xx, xt and tt of an ellipse that holds the errors in a mode's x and
            buffer. It is for errors of up to 1 at each step, with a row for each source: x, the
            gradient and, if the schedule is a function, its values.
        growth: by how much an unstable run's own size, and so its errors, grow meanwhile.
        reach: the farthest that x gets from its start, short of that growth.
        buffer: likewise, the buffer's greatest norm. Both hold for a stretch from step 0.
    """

    transition: Transition = Transition()
    errors: tuple[Any, Any, Any] = (0.0, 0.0, 0.0)
    growth: Any = 1.0
    reach: Any = 0.0
    buffer: Any = 0.0


class _Path:
    """The exact path of runs whose schedules have one length."""

    def __init__(
        self, problems: Scaled, table: Coefficients, rows: np.ndarray, repeats: bool
    ) -> None:
        self.modes, self.frame = modes, frame = problems
        self._table, self._rows, self._repeats = table, rows, repeats
        self.in_x, self.in_gradient, self._in_values = np.eye(3)[:, : 3 - repeats, None, None]
        self._longest = (abs(table.gain) + abs(table.lag)).max(axis=0)[rows] * frame.curvature_unit
        self.eigenvalues, self.present = modes.eigenvalues, modes.gradient != 0
        self.reached = self.present | (modes.coupled > 0)
        self.epsilon = modes.epsilon + np.where(modes.coupled > 0, modes.error, 0)
        coasting = abs(table.lag - table.gain * table.momentum).max(axis=0)
        self._buffer_weight = (coasting[rows] * frame.curvature_unit) ** 2

    def coefficients(self, step: Any) -> Coefficients:
        """A step's coefficients in the units of the modes. An array of steps has the runs last."""
        gain, momentum, lag = (column[step % len(column), self._rows] for column in self._table)
        unit = self.frame.curvature_unit
        return Coefficients(gain * unit, momentum, lag * unit)

    def of_start(self, factor: Any) -> Any:
        """An absent mode stays absent, however unstable."""
        return np.where(self.present, factor * self.modes.gradient, 0)

    def _added(self, first: _Stretch, later: _Stretch) -> list[Any]:
        """The errors of `later`, for the size that the run has after `first`."""
        if self._repeats:
            return [first.growth**2 * entry for entry in later.errors]
        state = self.of_start(abs(first.transition.g_g) + abs(first.transition.t_g))
        scale = np.where(self._in_values, state**2, 1)
        return [scale * entry for entry in later.errors]

    def then(self, first: _Stretch, later: _Stretch) -> _Stretch:
        g_g, _, x_t, t_g, t_t = later.transition
        (xx, xt, tt), t_x = first.errors, self.eigenvalues * t_g
        x_row, t_row = (
            (g_g * xx + x_t * xt, g_g * xt + x_t * tt),
            (t_x * xx + t_t * xt, t_x * xt + t_t * tt),
        )
        old = (
            abs(g_g * x_row[0] + x_t * x_row[1]),
            t_x * x_row[0] + t_t * x_row[1],
            abs(t_x * t_row[0] + t_t * t_row[1]),
        )
        new = self._added(first, later)
        # For any positive a and b, (a + b)(P/a + Q/b) holds the sum of the ellipses P and Q.
        a, b = (np.sqrt(e[0] + self._buffer_weight * e[2]) + 1e-100 for e in (old, new))
        of_old, of_new = 1 + b / a, 1 + a / b
        errors: Any = tuple(of_old * p + of_new * q for p, q in zip(old, new, strict=True))
        both = first.transition.then(later.transition, self.eigenvalues)
        growth = first.growth * later.growth
        reach, buffer = (length(self.of_start(part)) / growth for part in (both.x_g, both.t_g))
        reach = np.maximum(reach, np.maximum(first.reach, later.reach))
        buffer = np.maximum(buffer, np.maximum(first.buffer, later.buffer))
        return _Stretch(both, errors, growth, reach, buffer)

    def step(self, number: Any) -> _Stretch:
        step = self.coefficients(number)
        in_x = self.in_x + self.in_gradient * step.gain**2 + self._in_values * self._longest**2
        errors = in_x, -self.in_gradient * step.gain, self.in_gradient + self._in_values
        return _Stretch(Transition.of_step(step, self.eigenvalues), errors)

    def walk(self, first: Any, *counts: Any) -> list[_Stretch]:
        """For each count, the stretch of so many steps from step `first`."""
        stretch, found = _Stretch(), [_Stretch()] * len(counts)
        wanted = [set(np.ravel(count).tolist()) for count in counts]
        for taken in range(1, max(map(max, wanted)) + 1):
            stretch = self.then(stretch, self.step(first + taken - 1))
            for index, count in enumerate(counts):
                if taken in wanted[index]:
                    found[index] = jax.tree.map(
                        lambda new, old, due=count == taken: np.where(due, new, old),
                        stretch,
                        found[index],
                    )
        return found

    def slack(self, squares: Any, sizes: _Stretch) -> Any:
        """From the squared error of each mode for unit errors, the error of the run."""
        x_norm = self.modes.start_norm + sizes.reach
        gradient = x_norm + self.modes.data_norm + sizes.buffer
        squares = np.where(self.reached, abs(squares), 0)
        in_x, in_gradient = np.sqrt(squares[:2].max(axis=1))
        of_values = SCHEDULE_EPSILON * np.sqrt(squares[2:].sum(axis=(0, 1)))
        return _SAFETY * (self.epsilon * (x_norm * in_x + gradient * in_gradient) + of_values)

    def window(self, before: _Stretch, strides: list[_Stretch]) -> tuple[list[Any], Any]:
        """How far each of the strides that follow moves each mode, and the slack of any."""
        moves, squares = [], 0.0
        for stride in strides:
            (_, x_g, x_t, _, _), (xx, xt, tt) = stride.transition, before.errors
            moves.append(self.of_start(x_g * before.transition.g_g + x_t * before.transition.t_g))
            x_x = self.eigenvalues * x_g
            inherited = np.sqrt(abs(x_x**2 * xx + 2 * x_x * x_t * xt + x_t**2 * tt))
            own = np.sqrt(self._added(before, stride)[0])
            squares = np.maximum(squares, (inherited + own) ** 2)
            before = self.then(before, stride._replace(reach=0.0, buffer=0.0))
        return moves, self.slack(squares, before)


def _rate(path: _Path, period: int) -> tuple[Bounded, Any]:
    """The rate with what rounding the coefficients does to it, and each mode's factor."""
    exact, nudge = path.coefficients(np.arange(period)[:, None]), 16 * path.epsilon

    def factors(steps: Any, momenta: Any) -> Any:
        nudged = exact._replace(momentum=exact.momentum * momenta)
        return np.where(path.present, period_factors(nudged, path.eigenvalues * steps), 0)

    each = factors(1, 1)
    rate, nudges = each.max(axis=0), [(1 - nudge, 1), (1 + nudge, 1), (1, 1 + nudge)]
    slack = np.max([abs(factors(*own).max(axis=0) - rate) for own in nudges], axis=0)
    return Bounded(rate, slack + nudge * rate), each


def _expect(path: _Path, period: int | None, steps: Any, rate_step: Any) -> Expectation:
    modes, frame, eigenvalues = path.modes, path.frame, path.eigenvalues
    if period is None:
        end, measured = path.walk(0, steps, rate_step)
        strides = [path.step(rate_step + ahead) for ahead in range(WINDOW)]
    else:
        whole, *parts = path.walk(0, period, steps % period, rate_step % period)
        each = whole.transition.roots(eigenvalues)
        growth = np.where(path.reached, each.larger, 1).max(axis=0, initial=1)
        whole = whole._replace(growth=growth)
        end, measured = (
            path.then(repeated(path.then, _Stretch(), whole, count // period), part)
            for count, part in zip((steps, rate_step), parts, strict=True)
        )
        strides = [path.walk(rate_step, period)[0]._replace(growth=growth)] * WINDOW

    first, early_slack = path.window(_Stretch(), list(map(path.step, range(WINDOW))))
    window, late_slack = path.window(measured, strides)
    gradient = path.of_start(end.transition.g_g)
    start, last = (length(g, frame.to_gradient) for g in (modes.gradient, gradient))
    end_slack = path.slack(eigenvalues**2 * end.errors[0] + path.in_gradient * end.growth**2, end)
    start_slack = 2 * _SAFETY * path.epsilon * (start + modes.start_norm + modes.data_norm)
    surely_left = np.maximum(abs(gradient) - end_slack, 0) / np.fmax(abs(eigenvalues), 1e-100)
    x_norm = modes.start_norm + end.reach * end.growth
    found = NO_THEORY._replace(
        initial_grad_norm=in_units(modes, frame.gradient_unit, start, start_slack),
        early_step_norm=in_units(
            modes, frame.x_unit, step_norm(frame, [early_sum(first)]), 2 * early_slack
        ),
        late_step_norm=in_units(modes, frame.x_unit, step_norm(frame, window), late_slack),
        grad_norm=in_units(
            modes, frame.gradient_unit, last, np.where(steps > 0, end_slack, np.inf)
        ),
        is_telling=(steps > 0) & (100 * end_slack < last),
        is_quadratic=True,
        distance=np.where(steps > 0, length(surely_left) / x_norm, 0),
        mode_error=decomposition_error(modes),
    )
    if period is None:
        return found
    rate, factors = _rate(path, period)
    is_slowest = path.present & (factors >= rate.value)
    error, is_wave = window_error(frame, each, is_slowest, window, late_slack / _SAFETY)
    error = per_step(error, rate.value, period)
    return found._replace(rate=rate, rate_error=error, is_wave=is_wave, period=period)


def expect_scheduled(
    table: Scaled, problem_rows: Any, schedules: Schedules, steps: Any, rate_step: Any
) -> list[tuple[np.ndarray, Expectation]]:
    """Groups of those runs that have a schedule, each with its `Expectation`."""
    coefficients, periods, rows = schedules
    is_known = np.isfinite(steps + rate_step + table.modes.epsilon[problem_rows])
    size = max(1, _MODES_AT_A_TIME // table.entries_each)

    @np.errstate(all="ignore")
    def expect(runs: np.ndarray) -> tuple[np.ndarray, Expectation]:
        period, (used, places) = periods[rows[runs[0]]], np.unique(rows[runs], return_inverse=True)
        counts = [column[runs].astype(int) for column in (steps, rate_step)]
        repeats = bool(period < np.inf)
        count = int(period) if repeats else np.max(counts) + WINDOW
        own = Coefficients(*(np.asarray(column[:count, used], float) for column in coefficients))
        problems = jax.tree.map(lambda column: column[..., problem_rows[runs]], table)
        path = _Path(problems, own, places, repeats)
        return runs, _expect(path, count if repeats else None, *counts)

    groups = []
    for period in np.unique(periods[periods > 0]):
        runs = np.flatnonzero(is_known & (periods[rows] == period))
        runs = runs[np.argsort(steps[runs], kind="stable")]  # a group walks as far as its longest
        groups += [runs[first : first + size] for first in range(0, len(runs), size)]
    return capacity.in_parallel(expect, groups)
