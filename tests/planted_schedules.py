"""Faults planted in schedules, beside correct twins, over random spectra, options and precisions.

    python -m tests.planted_schedules 1000 [first seed]

Each seed is one problem and one schedule. Seeds of one `Kind` are the cells of one sweep. Whether
a fault changes the path beyond rounding is judged by a replay in NumPy.
"""

import collections
import re
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd

DIM, BEYOND_ROUNDING = 8, 100
FAULTS = ("none", "steps off by 2%", "one step off by 10%", "momentum off by 2%", "a step late")


class Kind(NamedTuple):
    """A schedule that does not repeat has its period's step sizes times (k + 5)/(k + 10)."""

    dtype: type
    family: type
    period: int
    repeats: bool
    dense: bool
    options: dict


KINDS = [
    Kind(np.float32, jaxgd.gd, 16, True, False, {"tol": 1e-4, "max_steps": 3000}),
    Kind(np.float64, jaxgd.nesterov, 3, True, True, {"tol": 1e-9, "max_steps": 3000}),
    Kind(np.float32, jaxgd.heavy_ball, 2, True, True, {"max_steps": 3000}),
    Kind(np.float32, jaxgd.nesterov, 5, False, False, {"steps": 300}),
    Kind(np.float64, jaxgd.gd, 4, True, True, {"max_steps": 3000}),
    Kind(np.float64, jaxgd.heavy_ball, 7, True, False, {"steps": 500}),
    Kind(np.float64, jaxgd.heavy_ball, 2, False, True, {"tol": 1e-6, "max_steps": 1000}),
    Kind(np.float32, jaxgd.gd, 2, True, False, {"steps": 1000}),
]


class Planted(jaxgd.Method):
    """It takes the steps of one method, and declares those of another."""

    actual: jaxgd.Method
    declared: jaxgd.Method

    def init(self, x, oracle):
        return self.actual.init(x, oracle)

    def step(self, x, state, oracle):
        return self.actual.step(x, state, oracle)

    def recurrences(self, count):
        return self.declared.recurrences(count)

    @property
    def repeats_after(self):
        return self.declared.repeats_after


def draw(kind, seed):
    """A, b and x0, then the step sizes and the momenta under each fault."""
    rng = np.random.default_rng(seed)
    kappa, L = 10 ** rng.uniform(0.3, 4), 10 ** rng.uniform(-3, 3)
    eigenvalues = L * kappa ** -np.r_[1, rng.uniform(size=DIM - 2), 0]
    turn = np.linalg.qr(rng.normal(size=(DIM, DIM)))[0] if kind.dense else np.eye(DIM)
    A, minimiser = turn * eigenvalues @ turn.T, rng.normal(size=DIM) * 10 ** rng.uniform(-3, 3)
    x0 = rng.integers(2) * rng.normal(size=DIM) * abs(minimiser).max() * 10 ** rng.uniform(-1, 1)
    steps = 10 ** (rng.uniform(-1.5, 0.2) + rng.uniform(0, 0.6, kind.period)) / L
    momenta = (1 - 10 ** rng.uniform(-2, 0)) * rng.uniform(0.8, 1, kind.period)
    if kind.family is jaxgd.gd:
        momenta *= 0
        if rng.integers(2):
            steps = jaxgd.silver(L / kappa, L, kind.period).values
    one, off = np.arange(kind.period) == rng.integers(kind.period), rng.choice([-0.02, 0.02])
    planted = [
        (steps, momenta),
        (steps * (1 + off), momenta),
        (steps * (1 + 5 * off * one), momenta),
        (steps, momenta * (1 + off)),
        (np.roll(steps, 1), np.roll(momenta, 1)),
    ]
    return (A + A.T) / 2, A @ minimiser, x0, *np.swapaxes(planted, 0, 1)


def run(kind, cases):
    A, b, x0, steps, momenta = (jnp.asarray(part, kind.dtype) for part in cases)

    def problem(case):
        case = jnp.asarray(case).astype(int)
        return jaxgd.quadratic(A[case] if kind.dense else jnp.diag(A[case]), b[case], x0=x0[case])

    def method(case, fault):
        def under(fault):
            place = jnp.asarray(case).astype(int), jnp.asarray(fault).astype(int)
            sizes, momentum = jaxgd.periodic(steps[place]), jaxgd.periodic(momenta[place])
            if not kind.repeats:
                sizes = jax.tree_util.Partial(warmed_up, steps[place])
            return kind.family(sizes, *[momentum] * (kind.family is not jaxgd.gd))

        return Planted(under(fault), under(0))

    grid = {"case": np.arange(len(A), dtype=float), "fault": np.arange(len(FAULTS), dtype=float)}
    return jaxgd.sweep(problem, method, grid, progress=False, **kind.options)


def warmed_up(steps, k):
    return steps[k % len(steps)] * ((k + 5) / (k + 10)).astype(steps.dtype)


def replay(kind, cases, dtype):
    """The iterates of each case under each fault."""
    A, b, x0, steps, momenta = (part.astype(kind.dtype).astype(dtype) for part in cases)
    x, buffer = np.repeat(x0[:, None], len(FAULTS), axis=1), 0
    for k in range(10**9):
        alpha, beta = (part[..., k % kind.period, None] for part in (steps, momenta))
        alpha = alpha if kind.repeats else alpha * (dtype(k + 5) / dtype(k + 10))
        grad = x @ A - b[:, None]
        buffer = grad + beta * buffer
        yield (x := x - alpha * (grad + beta * buffer if kind.family is jaxgd.nesterov else buffer))


@np.errstate(all="ignore")
def change_the_path(kind, cases, steps):
    """For each case and fault, whether it does so beyond rounding in its first 100 steps."""
    changed, rounding = np.zeros(steps.shape, bool), 0
    paths = replay(kind, cases, np.longdouble), replay(kind, cases, kind.dtype)
    for step, exact, rounded in zip(range(1, 101), *paths, strict=False):
        twin = exact[:, :1]
        least = np.finfo(kind.dtype).eps * np.linalg.norm(twin, axis=-1)
        rounding = np.fmax(rounding, np.fmax(least, np.linalg.norm(rounded[:, :1] - twin, axis=-1)))
        apart = np.linalg.norm(exact - twin, axis=-1)
        changed |= (step <= steps) & (apart > BEYOND_ROUNDING * rounding)
    return changed


def failures(runs):
    """How many of the runs fail the assertion, and what it said."""
    try:
        return 0, str(jaxgd.assert_contraction(runs))
    except AssertionError as failure:
        count = re.search(r"([\d,]+) of [\d,]+ checked runs", str(failure))
        return int(count[1].replace(",", "")) if count else 0, str(failure)


def tally(kind, seeds):
    """How many twins raised a false alarm, and how many of each fault were caught and missed."""
    cases = [np.array(part) for part in zip(*(draw(kind, seed) for seed in seeds), strict=True)]
    with jax.enable_x64(kind.dtype is np.float64):
        runs = run(kind, cases)
    alarms, said = failures(runs.isel(fault=0))
    print(f"{kind.family.__name__}, {kind.dtype.__name__}, {kind[2:]}: {said}")
    counts = collections.Counter({("none", "false alarms"): alarms})
    counts["none", "passed"] = len(seeds) - alarms
    for fault, changed in enumerate(change_the_path(kind, cases, runs.steps.values).T[1:], 1):
        caught = failures(runs.isel(fault=fault, case=changed))[0]
        counts[FAULTS[fault], "caught"], counts[FAULTS[fault], "missed"] = (
            caught,
            changed.sum() - caught,
        )
    return counts


def main(count, first=0):
    total = collections.Counter()
    for place, kind in enumerate(KINDS):
        total.update(tally(kind, range(first + place, first + count, len(KINDS))))
    for (fault, verdict), number in total.items():
        print(f"{fault:22} {number:6} {verdict}")
    return int(total["none", "false alarms"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
