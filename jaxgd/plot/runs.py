"""Pictures of single runs."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
import xarray as xr
from jax.flatten_util import ravel_pytree
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxgd.diagnosis.wording import number
from jaxgd.methods.base import Method
from jaxgd.plot import grids, style
from jaxgd.problems.base import Problem
from jaxgd.solver.solution import Solution
from jaxgd.status import Status
from jaxgd.theory import modal_errors
from jaxgd.theory.spectra import modes_under

Runs: TypeAlias = Solution | Mapping[str, Solution]
_MOST_POINTS = 1500
_MOST_MODES = 6


def _named(runs: Runs) -> Iterator[tuple[str, Solution, str]]:
    """Each run with its name and its colour."""
    if isinstance(runs, Solution):
        runs = {"measured": runs}
    if isinstance(runs, xr.Dataset):
        raise TypeError("runs must be a Solution, or a dict of them; plot.curves draws a sweep")
    if not (isinstance(runs, Mapping) and runs):
        raise TypeError("runs must be a Solution, or a dict of them by name")
    for (name, run), colour in zip(runs.items(), itertools.cycle(style.COLOURS)):
        yield str(name), run, colour


def _recorded(run: Solution, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps that have a record, and the records. Those of x are rows."""
    if not isinstance(run, Solution) or np.ndim(run.status):
        raise TypeError("each run must be one Solution, not a batch or a sweep")
    if name not in run.history:
        raise ValueError(f"the run has no history of {name!r}; solve with history={name!r}")
    steps = np.asarray(run.history["step"])
    leaves = [np.reshape(leaf, (len(steps), -1)) for leaf in jax.tree.leaves(run.history[name])]
    taken = steps <= int(run.steps)
    return steps[taken], np.hstack(leaves)[taken].astype(float)


def _curve(ax: Axes, x: Any, y: Any, run: Solution, name: str, colour: str, **line: Any) -> Line2D:
    """A line whose last point shows how the run ended."""
    ending = style.UNCONVERGED.get(Status(int(run.status)))
    shown = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    (curve,) = ax.plot(
        x,
        y,
        color=colour,
        label=name if ending is None else f"{name} ({ending.label})",
        marker="o" if ending is None else ending.marker,
        markerfacecolor=colour if ending is None else "white",
        markersize=5 if ending is None else 8,
        markevery=shown[-1:].tolist(),
        **line,
    )
    return curve


def _thinned(steps: np.ndarray) -> np.ndarray:
    return steps[np.unique(np.geomspace(1, len(steps), _MOST_POINTS).round().astype(int)) - 1]


def _modal_gradients(run: Solution, steps: np.ndarray) -> tuple[np.ndarray, Any] | None:
    """What theory expects at those steps, and the modes' directions if they are not orthogonal."""
    problem, method = run.origin or (None, None)
    if problem is None or not isinstance(method, Method):
        return None
    if method.recurrence() is None and method.recurrences(1) is None:
        return None
    modes, shapes = modes_under(problem, method.preconditioner())
    if modes is None:
        return None
    # Padded, so that runs of any length share one compilation.
    padded = np.pad(steps, (0, _MOST_POINTS - len(steps)))
    gradients = modal_errors(method, modes.eigenvalues, modes.gradient, padded)
    return np.asarray(gradients, float)[: len(steps)], shapes


def _theory_line(ax: Axes, steps: np.ndarray, values: np.ndarray) -> Line2D:
    return ax.plot(steps, values, linestyle="--", label="predicted", **style.THEORY)[0]


def convergence(runs: Runs, ax: Axes | None = None, *, metric: str = "grad_norm") -> Axes:
    """A recorded metric against the step, with the gradient norm that theory predicts.

    The prediction is drawn for a method with a known recurrence on a quadratic. The steps are on
    a log scale if some runs are far longer than others.

    Args:
        runs: a `Solution` with a history of the metric, or a dict of them by name.
        ax: new axes by default.
        metric: any that was recorded.

    >>> import jaxgd
    >>> run = jaxgd.solve(jaxgd.conditioned_quadratic(9), jaxgd.gd(1), steps=50, history=True)
    >>> [line.get_label() for line in jaxgd.plot.convergence(run).lines]
    ['measured', 'predicted']
    """
    named = [(name, run, colour, *_recorded(run, metric)) for name, run, colour in _named(runs)]
    everything = np.vstack([values for *_, values in named])
    positive = everything[everything > 0]
    logarithmic = positive.size > 0 and not (everything < 0).any()
    logarithmic = logarithmic and (grids.is_wide(positive) or bool((everything == 0).any()))
    ax, curves, theory, lengths = style.axes(ax), [], [], []
    for name, run, colour, steps, values in named:
        lengths.append(max(steps[-1], 1))
        if logarithmic and (values == 0).any():  # a log scale has no zero: draw it below the rest
            name, values = f"{name}, exactly 0", np.where(values == 0, positive.min() / 30, values)
        curves.append(_curve(ax, steps, values[:, 0], run, name, colour, linewidth=2.2))
        steps = _thinned(steps)
        if metric == "grad_norm" and (expected := _modal_gradients(run, steps)):
            gradients, shapes = expected
            gradients = gradients if shapes is None else gradients @ np.linalg.inv(shapes)
            theory = [_theory_line(ax, steps, np.linalg.norm(gradients, axis=1))]
    ax.set_ylabel("gradient norm" if metric == "grad_norm" else metric, parse_math=False)
    ax.set_xlabel("step")
    if logarithmic:
        ax.set_yscale("log")
    if max(lengths) > 30 * min(lengths):
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.set_xlim(0, 1.5 * max(lengths))
    style.legend(ax, curves + theory, columns=3)
    return ax


def paths(runs: Runs, ax: Axes | None = None, *, problem: Problem | None = None) -> Axes:
    """The iterates of a problem in two unknowns, on the contours of its loss.

    Of a run that blew up, the first steps are shown, dotted.

    Args:
        runs: a `Solution` with `history="x"`, or a dict of them by name.
        ax: new axes by default.
        problem: needed only for a run that came out of `jit`.

    >>> import jaxgd
    >>> run = jaxgd.solve(jaxgd.quadratic([1, 9], x0=[2, 1]), jaxgd.gd(0.2), steps=9, history="x")
    >>> print(jaxgd.plot.paths(run).lines[0].get_xydata()[1])
    [ 1.6 -0.8]
    """
    named = [(name, run, colour, _recorded(run, "x")[1]) for name, run, colour in _named(runs)]
    problem = _problem_of(named[0][1], problem)
    if (unknowns := named[0][3].shape[1]) != 2:
        raise ValueError(f"paths need a problem in two unknowns, but this has {unknowns}")
    ax, curves, framed = style.axes(ax), [], []
    for name, run, colour, points in named:
        # A run that blows up must neither shrink the rest to a dot nor scribble over them.
        lost = int(run.status) in (Status.DIVERGED, Status.NON_FINITE)
        framed.append(points[:4] if lost else points)
        points = points[:8] if lost else points
        line = {"linewidth": 1.1, "linestyle": ":" if lost else "-"}
        curves.append(_curve(ax, points[:, 0], points[:, 1], run, name, colour, **line))
        ax.plot(*points[:_MOST_POINTS].T, ".", color=colour, markersize=4)
    points = np.ma.masked_invalid(np.vstack(framed))
    low, high = points.min(axis=0).filled(0), points.max(axis=0).filled(0)
    reach = np.maximum(high - low, 0.6 * (high - low).max() or 1) * 0.62
    u, v = np.linspace((low + high) / 2 - reach, (low + high) / 2 + reach, 160).T
    ax.contour(
        u, v, *_levels(problem, u, v), colors="0.78", linewidths=0.7, linestyles="-", zorder=1
    )
    ax.set(xlim=u[[0, -1]], ylim=v[[0, -1]], aspect="equal", xlabel="x₁", ylabel="x₂")
    style.legend(ax, curves)
    return ax


def _problem_of(run: Solution, problem: Problem | None) -> Problem:
    if problem is not None:
        return problem
    if run.origin is None:
        raise ValueError("the run came out of jit or vmap and holds only arrays; pass problem=")
    return run.origin[0]


def _levels(problem: Problem, u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The loss on the grid, and contour levels that enclose growing shares of it."""
    start, unravel = ravel_pytree(problem.start)
    grid = np.stack(np.meshgrid(u, v), axis=-1).reshape(-1, 2).astype(start.dtype)
    values = jax.lax.map(lambda x: problem(problem.restore(unravel(x))), grid, batch_size=len(u))
    loss = np.ma.masked_invalid(np.asarray(values, float)).reshape(len(v), len(u))
    return loss, np.unique(np.quantile(loss.compressed(), np.linspace(0.06, 0.97, 12) ** 2))


def modes(run: Solution, ax: Axes | None = None, *, problem: Problem | None = None) -> Axes:
    """The error along each eigenvector of a quadratic, measured and predicted.

    Of many modes, six are shown, from the flattest to the stiffest.

    Args:
        run: a `Solution` with `history="x"`.
        ax: new axes by default.
        problem: needed only for a run that came out of `jit`.

    >>> import jaxgd
    >>> run = jaxgd.solve(jaxgd.quadratic([1, 9], x0=[2, 1]), jaxgd.gd(0.2), steps=9, history="x")
    >>> print(jaxgd.plot.modes(run).lines[0].get_ydata()[:3])
    [2.   1.6  1.28]
    """
    steps, points = _recorded(run, "x")
    basis = _problem_of(run, problem).eigenbasis()
    if basis is None:
        raise ValueError("modes need a quadratic or least-squares problem of moderate size")
    eigenvalues, gradient = (np.asarray(part, float) for part in basis.modes[:2])
    present = np.flatnonzero((gradient != 0) & (eigenvalues != 0))
    if not present.size:
        raise ValueError("the run starts at the solution, so no mode is present")
    present = present[np.argsort(eigenvalues[present])]
    shown = present[np.unique(np.linspace(0, len(present) - 1, _MOST_MODES).round().astype(int))]
    moves = points - points[0]
    moves = moves if basis.vectors is None else np.linalg.solve(basis.vectors, moves.T).T
    errors = abs(moves[:, shown] + gradient[shown] / eigenvalues[shown])

    ax, theory = style.axes(ax), []
    curves = [
        _curve(ax, steps, error, run, f"λ = {number(value, 3)}", colour, linewidth=2.2)
        for error, value, colour in zip(errors.T, eigenvalues[shown], style.COLOURS, strict=False)
    ]
    ax.set(yscale="log", xlabel="step", ylabel="error along the eigenvector")
    floor, ceiling = ax.get_ylim()
    expected = _modal_gradients(run, _thinned(steps))
    if expected is not None and expected[1] is None:  # a preconditioner has other modes
        predicted = abs(expected[0][:, shown] / eigenvalues[shown])
        theory = [_theory_line(ax, _thinned(steps), predicted)]
    rounding = 100 * np.finfo(run.grad_norm.dtype).eps * errors[0].max()
    ax.set_ylim(max(floor, rounding), ceiling)
    style.legend(ax, curves + theory, columns=3)
    return ax
