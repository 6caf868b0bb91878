"""Faults planted in methods, beside correct twins, over random spectra, options and precisions.

    python -m tests.planted_faults 1000 [first seed]

Whether a fault changes the path beyond rounding is judged by a replay in NumPy. A seed changes only
numbers, or chooses among a few forms of problem and option, so seeds share their compiled code.
"""

import collections
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd
from jaxgd.methods.base import Recurrence

DIM = 8
BEYOND_ROUNDING = 100
"""A fault counts if it moves some iterate this many times further than rounding has."""


class Fault(NamedTuple):
    """Factors on the coefficients, and what is done to the gradient. By default it is no fault."""

    step_size: float = 1.0
    momentum: float = 1.0
    lookahead: float = 1.0
    stale: float = 0.0
    norm_clip: float = 1e30
    entry_clip: float = 1e30
    onset: float = 0.0


class Memory(NamedTuple):
    trace: np.ndarray
    grad: np.ndarray
    x: np.ndarray
    count: np.ndarray


def update(xp, settings, fault, x, grad, memory):
    """One step of gradient descent, heavy ball or Nesterov's method, in JAX or in NumPy."""
    alpha, beta, looks_ahead, two_point = settings
    fault = Fault(
        *(xp.where(memory.count >= fault.onset, a, b) for a, b in zip(fault, Fault(), strict=True))
    )
    seen = xp.where((fault.stale > 0) & (memory.count > 0), memory.grad, grad)
    length = xp.sqrt(xp.sum(seen * seen, axis=-1, keepdims=True))
    seen = xp.where(length > fault.norm_clip, seen * fault.norm_clip / length, seen)
    seen = xp.clip(seen, -fault.entry_clip, fault.entry_clip)
    alpha, kept = alpha * fault.step_size, beta * fault.momentum
    trace = seen + kept * memory.trace
    step = -alpha * xp.where(looks_ahead > 0, seen + beta * fault.lookahead * trace, trace)
    # Heavy ball's textbook form rounds differently: it takes its velocity from x.
    step = xp.where(two_point > 0, kept * (x - memory.x) - alpha * seen, step)
    return step, Memory(trace, grad, x, memory.count + 1)


class Planted(jaxgd.Method):
    settings: tuple
    fault: Fault

    def init(self, x, oracle):
        return Memory(0 * x, 0 * x, x, jnp.zeros((), x.dtype))

    def step(self, x, state, oracle):
        return jaxgd.Step(*update(jnp, self.settings, self.fault, x, oracle.grad, state))

    def recurrence(self):
        alpha, beta, looks_ahead, _ = self.settings
        return Recurrence(alpha * (1 + looks_ahead * beta), beta, looks_ahead * alpha * beta)


class Case(NamedTuple):
    """½‖Xw − y‖²/DIM from x0, given to jaxgd in some `form`. The first fault is the twin."""

    dtype: type
    form: str
    X: np.ndarray
    y: np.ndarray
    x0: np.ndarray
    settings: tuple
    faults: dict
    options: dict


def draw(seed):
    rng = np.random.default_rng(seed)
    dtype = (np.float32, np.float64)[seed % 2]
    kappa, L = 10 ** rng.uniform(0, 5), 10 ** rng.uniform(-4, 4)
    places = [
        np.linspace(0, 1, DIM),
        np.r_[0, rng.uniform(size=DIM - 2), 1],
        np.arange(DIM) >= rng.integers(1, DIM),
        np.r_[rng.uniform(0, 0.02, DIM - 1), 1],
    ][rng.integers(4)]
    form = ("diagonal", "dense", "least squares")[rng.integers(3)]
    turn = np.eye(DIM) if form == "diagonal" else np.linalg.qr(rng.normal(size=(DIM, DIM)))[0]
    X = np.sqrt(DIM * L * kappa ** (places - 1.0))[:, None] * turn
    minimiser = rng.normal(size=DIM) * 10 ** rng.uniform(-3, 3)
    away = rng.normal(size=DIM) * abs(minimiser).max() * 10 ** rng.uniform(-1, 2)
    x0 = minimiser + away if rng.integers(2) else np.zeros(DIM)
    gradient = X.T @ X @ (x0 - minimiser) / DIM

    family = (jaxgd.gd, jaxgd.heavy_ball, jaxgd.nesterov)[rng.integers(3)]
    method = jaxgd.tuned(family, L / kappa, L)
    alpha, beta = float(method.step_size), float(getattr(method, "momentum", 0))
    if rng.uniform() < 0.7:  # from far too short to beyond the edge of stability
        beta = 0.0 if family is jaxgd.gd else 1 - 10 ** rng.uniform(-2.5, -0.05)
        edge = 2 * (1 + beta) / (1 + 2 * beta * (family is jaxgd.nesterov)) / L
        alpha = edge * rng.choice([rng.uniform(0.01, 1.1), 10 ** rng.uniform(-3, 0)])
    two_point = family is jaxgd.heavy_ball and rng.integers(2)
    settings = alpha, beta, float(family is jaxgd.nesterov), float(two_point)

    off = 1 + rng.choice([-0.02, 0.02], 4)
    faults = {
        "none": Fault(),
        "step size off by 2%": Fault(step_size=off[0]),
        "momentum off by 2%": Fault(momentum=off[1]),
        "lookahead off by 2%": Fault(lookahead=off[2]),
        "sign of the step": Fault(step_size=-1.0),
        "sign of the momentum": Fault(momentum=-1.0),
        "stale gradient": Fault(stale=1.0),
        "clipped norm": Fault(norm_clip=np.linalg.norm(gradient) * rng.uniform(0.05, 1)),
        "clipped entries": Fault(entry_clip=abs(gradient).max() * rng.uniform(0.05, 1)),
    }
    options = [
        {},
        {"max_steps": int(10 ** rng.uniform(0, 4))},
        {"tol": 10 ** rng.uniform(-14, -1), "max_steps": int(10 ** rng.uniform(1, 4))},
        {"steps": int(10 ** rng.uniform(0, 3.5))},
    ][rng.integers(4)]
    return Case(dtype, form, X, X @ minimiser, x0, settings, faults, options)


def as_problem(case):
    A, b = case.X.T @ case.X / DIM, case.X.T @ case.y / DIM
    if case.form == "least squares":
        return jaxgd.least_squares(case.X, case.y, x0=case.x0)
    return jaxgd.quadratic(np.diag(A) if case.form == "diagonal" else A, b, x0=case.x0)


def run(case):
    """A run for each fault, along the axis "place"."""
    table = jnp.asarray(list(case.faults.values()))

    def method(place):
        return Planted(case.settings, Fault(*table[jnp.asarray(place).astype(int)]))

    grid = {"place": np.arange(len(table), dtype=float)}
    return jaxgd.sweep(as_problem(case), method, grid, progress=False, **case.options)


def replay(case, dtype, faults):
    """The iterates under each fault, a row each."""
    A, b = ((case.X.T @ part / DIM).astype(dtype) for part in (case.X, case.y))
    settings, x = np.array(case.settings, dtype), np.tile(case.x0.astype(dtype), (len(faults), 1))
    fault, memory = Fault(*np.array(faults, dtype).T[:, :, None]), Memory(0 * x, 0 * x, x, 0)
    while True:
        step, memory = update(np, settings, fault, x, x @ A - b, memory)
        yield (x := x + step)


@np.errstate(all="ignore")
def change_the_path(case, steps):
    """For each fault, whether it does so beyond rounding before its run ends."""
    faults, rounding = list(case.faults.values()), 0
    changed, (_, beta, looks_ahead, _) = np.zeros(len(faults), bool), case.settings
    # A fault in a term that the method lacks is not worth waiting for.
    idle = [
        (f.momentum != 1 and not beta) or (f.lookahead != 1 and not looks_ahead) for f in faults
    ]
    paths = replay(case, np.longdouble, faults), replay(case, case.dtype, faults[:1])
    for step, (exact, rounded) in enumerate(zip(*paths, strict=True), 1):
        least = np.finfo(case.dtype).eps * np.linalg.norm(exact[0])
        rounding = max(rounding, least, np.linalg.norm(rounded[0] - exact[0]))
        apart = np.linalg.norm(exact - exact[0], axis=1)
        changed |= (step <= steps) & (apart > BEYOND_ROUNDING * rounding)
        if (changed | idle | (step >= steps))[1:].all():
            return changed
    raise AssertionError


def complaint(runs):
    try:
        jaxgd.assert_contraction(runs)
    except AssertionError as failure:
        return str(failure)
    return None


def verdicts(seed):
    """What became of the twin and of each fault."""
    case = draw(seed)
    with jax.enable_x64(case.dtype is np.float64):
        runs = run(case)
    twin, *others = (complaint(runs.isel(place=place)) for place in range(len(case.faults)))
    yield "none", "false alarm" if twin else "passed"
    counts = change_the_path(case, runs.steps.values)[1:]
    for name, said, does_count in zip(list(case.faults)[1:], others, counts, strict=True):
        is_caught = said is not None and "do not contract" in said
        yield name, ("caught" if is_caught else "missed") if does_count else "within rounding"


def main(count, first=0):
    tally = collections.defaultdict(collections.Counter)
    for seed in range(first, first + count):
        for name, verdict in verdicts(seed):
            tally[name][verdict] += 1
            if verdict in ("missed", "false alarm"):
                print(f"seed {seed}: {name}: {verdict}")
    for name, counts in tally.items():
        print(f"{name:22}", ", ".join(f"{n} {verdict}" for verdict, n in sorted(counts.items())))
    total = sum(tally.values(), collections.Counter())
    print(
        f"{total['caught']} caught, {total['missed']} missed, {total['false alarm']} false alarms"
    )
    return int(total["missed"] + total["false alarm"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
