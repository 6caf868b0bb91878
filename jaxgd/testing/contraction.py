"""Measured contraction against the prediction from eigenvalues."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
import xarray as xr

from jaxgd import checks
from jaxgd.problems.base import Problem
from jaxgd.solver.solution import Solution
from jaxgd.sweeps.mean_squares import FEWEST_SEEDS
from jaxgd.testing.comparisons import SENTENCES, Comparison
from jaxgd.testing.failure import CELLS_SHOWN, Finding, assertion, nothing_checked
from jaxgd.testing.means import check_means
from jaxgd.testing.paths import Scaled
from jaxgd.testing.records import Quadratics, Schedules, as_record, cell_name, grid_names, per_cell
from jaxgd.testing.replay import with_replays
from jaxgd.testing.screening import (
    Evidence,
    Screened,
    first_failure,
    scaled_modes,
    screen,
    with_schedules,
)
from jaxgd.theory.roots import namespace

Claim: TypeAlias = float | np.ndarray | xr.DataArray | Callable[..., Any] | None

_NO_MEAN = (
    "on minibatches only the mean over seeds is predicted. That takes a sweep of least_squares "
    f"with steps= and a seed axis of at least {FEWEST_SEEDS}, at a step size well inside the edge, "
    "and a gap that is clear of the rounding of the value. Where the predictions would take over "
    "a few seconds they are left out: use fewer settings, or jaxgd.theory.mean_square"
)
_NO_THEORY = (
    "theory needs a linear method and a run that neither rounding nor chaos swamps. Pass problem= "
    "and method= for a sweep on a problem that is not quadratic, or for a solution that came out "
    "of jit or vmap; or else pass expected= or at_most="
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Checked:
    """How much an assertion looked at.

    Attributes:
        runs: how many it was given.
        checked: how many of them it could check where their path still carried information.
        rates: how many had their measured rate checked.
        self_derived: how many were held against a prediction derived from the method's own step.
            That cannot show a fault in the step; `expected` and `at_most` can.
    """

    runs: int
    checked: int
    rates: int
    self_derived: int = 0

    def __str__(self) -> str:
        text = f"checked {self.checked:,} of {self.runs:,} runs, and the rate of {self.rates:,}"
        if self.self_derived:
            text += f"; for {self.self_derived:,} the prediction is self-derived, from the step"
        return text


@assertion(when_disabled=Checked(0, 0, 0))
def assert_contraction(
    runs: xr.Dataset | Solution,
    expected: Claim = None,
    at_most: Claim = None,
    *,
    rtol: float = 0.01,
    problem: Problem | Callable[..., Problem] | None = None,
    method: Any = None,
) -> tuple[Checked, list[Finding]]:
    """Assert that a sweep or a single run contracted as its eigenvalues predict.

    Every run, a diverging one too, must match theory to within rounding in its first steps, in
    its last steps above rounding, and in its last gradient norm. Its status must be true. Wherever
    the eigenvalues say that the measured rate has settled, that must match the predicted rate.
    If the problem is not quadratic, the rate is that of the Hessian at the run's minimiser.

    In a sweep of SGD on least squares, the mean of f − f* over the seeds must be the predicted
    one. A correct method fails that at most once in a thousand calls.

    Like chex's assertions it takes `custom_message` and the like, and works under `chex.chexify`.

    Args:
        runs: from `sweep`, whole or in part, or from `solve`.
        expected: the rate you expect: a number, an array, or a function of grid names.
        at_most: likewise, a rate that must not be exceeded. These two are held against the
            recurrence that a run has just been shown to follow, or else against what it measured.
        rtol: the error allowed in a rate, as a share of its distance from 1; or in a mean.
        problem: for a `Solution` that came out of `jit` or `vmap`, the problem it solved. For a
            sweep on a problem that is not quadratic, that problem or its builder.
        method: likewise, the method or its builder.

    Returns:
        How many runs were checked.

    Raises:
        AssertionError: naming the worst runs, or saying that nothing could be checked.

    >>> import jaxgd
    >>> solution = jaxgd.solve(jaxgd.quadratic([1, 4], [1, 4]), jaxgd.gd(0.4), tol=1e-2)
    >>> print(jaxgd.assert_contraction(solution, expected=0.6))
    checked 1 of 1 runs, and the rate of 1
    """
    rtol = checks.at_least("rtol", rtol, 0)
    record = as_record(runs, problem, method)
    cells = record.cells
    if not cells.size:
        return Checked(0, 0, 0), [nothing_checked(True, "there are no runs")]
    record, replayed = with_replays(record)
    claims = {"expected": expected, "at_most": at_most}
    claims = {name: _claimed(name, c, cells) for name, c in claims.items() if c is not None}
    rows = None if record.quadratics is None else record.quadratics.rows
    evidence = Evidence(
        record.runs._replace(rtol=rtol, **claims), record.recurrence, rows, replayed
    )
    facts = record.quadratics, record.schedules, evidence, record.derived
    in_means, of_means = check_means(runs, rtol)
    report, findings = (
        _judge_traced(facts) if checks.is_traced(facts) else _judge(facts, cells, in_means)
    )
    reason = record.refusal and f"{record.refusal}. Pass expected= or at_most=, to check its rate"
    if (
        rows is None
        and isinstance(runs, xr.Dataset)
        and {"batch_size", "noise_floor"} & {*runs.variables}
    ):
        reason = _NO_MEAN
    return report, [
        *findings,
        *of_means,
        nothing_checked(report.checked == 0, reason or _NO_THEORY),
    ]


def _claimed(name: str, claim: Any, cells: xr.DataArray) -> Any:
    if callable(claim):
        names = grid_names(name, claim, cells)
        fn = np.vectorize(lambda *values: claim(**dict(zip(names, values, strict=True))), [float])
        claim = xr.apply_ufunc(fn, *(cells[n] for n in names)) if names else claim()
    try:
        if isinstance(claim, xr.DataArray):
            return per_cell(xr.align(cells, claim, join="left")[1], cells).astype(float)
        xp = namespace(claim)
        claim = xp.asarray(claim, float)
        return xp.broadcast_to(claim, cells.shape).ravel() if claim.ndim else claim
    except ValueError as error:
        raise ValueError(f"{name} does not fit the runs, {dict(cells.sizes)}: {error}") from None


def _count(evidence: Evidence, found: Screened, derived: Any, in_means: Any = False) -> Checked:
    checked = found.follows | found.has_rate | (found.miss > 1) | in_means
    masks = ~np.isnan(evidence.runs.steps), checked, found.has_rate, found.follows & derived
    return Checked(*(int(np.count_nonzero(mask)) for mask in masks))


def _on_host(
    quadratics: Quadratics | None, schedules: Schedules | None, evidence: Evidence
) -> tuple[Scaled | None, Evidence]:
    table = scaled_modes(quadratics)
    return table, with_schedules(table, *jax.tree.map(np.asarray, (schedules, evidence)))


def _judge(
    facts: tuple[Any, ...], cells: xr.DataArray, in_means: Any
) -> tuple[Checked, list[Finding]]:
    (table, evidence), derived = _on_host(*facts[:-1]), facts[-1]
    found = screen(table, evidence)
    report, failed = _count(evidence, found, derived, in_means), np.flatnonzero(found.miss > 1)
    lines = [f"{len(failed):,} of {report.checked:,} checked runs do not contract as they should:"]
    for run in failed[np.argsort(-found.miss[failed], kind="stable")[:CELLS_SHOWN]]:
        name, numbers = first_failure(table, evidence, run)
        lines.append(f"  {cell_name(cells, run)}: {SENTENCES[name].format(**numbers._asdict())}")
    return report, [Finding(len(failed) > 0, "\n".join(lines))]


def _judge_traced(facts: tuple[Any, ...]) -> tuple[Checked, list[Finding]]:
    """Theory needs float64 whatever the trace has, so the host judges, and names the worst run."""

    def on_host(facts: tuple[Any, ...]) -> tuple[np.ndarray, np.ndarray]:
        (table, evidence), derived = _on_host(*facts[:-1]), np.asarray(facts[-1])
        found = screen(table, evidence, compiles=False)
        name, numbers = first_failure(table, evidence, worst := int(found.miss.argmax()))
        counts = [*dataclasses.astuple(_count(evidence, found, derived)), np.sum(found.miss > 1)]
        counts += [worst, list(SENTENCES).index(name)]
        with np.errstate(over="ignore"):
            return np.array(counts, np.int32), np.array(numbers, real)

    real = jax.dtypes.canonicalize_dtype(float)
    shapes = (
        jax.ShapeDtypeStruct((7,), np.int32),
        jax.ShapeDtypeStruct((len(Comparison._fields),), real),
    )
    (*counts, failures, worst, kind), found = jax.pure_callback(
        on_host, shapes, jax.lax.stop_gradient(facts), vmap_method="sequential"
    )
    report = Checked(*counts)
    numbers = {"failures": failures, "checked": report.checked, "run": worst}
    numbers |= Comparison(*found)._asdict()
    opening = "{failures} of {checked} checked runs do not contract as they should; run {run}: "
    return report, [
        Finding((failures > 0) & (kind == index), opening + sentence, numbers)
        for index, sentence in enumerate(SENTENCES.values())
    ]
