"""Faults planted in SGD, beside correct twins, over random data with light and heavy tails.

    python -m tests.planted_minibatches 1000 [first seed]

Each seed is one data set and one call of the assertion, on a sweep of `STEPS` step sizes over
`RUNS` seeds of its own. Seeds of one `Kind` share their compiled code.
"""

import collections
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd
from jaxgd import theory

ROWS, RUNS = 40, 256
SHARES = np.array([0.03, 0.2, 0.5, 0.9])  # of the largest stable step
FAULTS = {"none": 1.0, "step 20% too long": 1.2, "step doubled": 2.0, "step halved": 0.5}


class Kind(NamedTuple):
    dtype: type
    family: type
    unknowns: int
    batch_size: int


KINDS = [
    Kind(np.float32, jaxgd.gd, 1, 1),
    Kind(np.float64, jaxgd.heavy_ball, 4, 4),
    Kind(np.float64, jaxgd.gd, 6, 1),
    Kind(np.float32, jaxgd.nesterov, 2, 8),
]


class Planted(jaxgd.Method):
    """Its steps are `factor` times as long as it declares."""

    declared: jaxgd.Method
    factor: float

    def init(self, x, oracle):
        return self.declared.init(x, oracle)

    def step(self, x, state, oracle):
        step = self.declared.step(x, state, oracle)
        return step._replace(increment=jnp.asarray(self.factor, x.dtype) * step.increment)

    def recurrence(self):
        return self.declared.recurrence()


def draw(kind, seed):
    """The arguments of `least_squares`, a momentum and a number of steps."""
    rng, shape = np.random.default_rng(seed), (ROWS, kind.unknowns)
    X = [
        rng.normal(size=shape),
        rng.standard_t(2.5, shape),
        rng.lognormal(size=shape),
        rng.normal(size=shape) * (rng.uniform(size=shape) < 0.2) + np.eye(*shape),
    ][rng.integers(4)] * 10 ** rng.uniform(-0.7, 0, kind.unknowns)
    noise = rng.standard_t(rng.choice([2, 30]), ROWS) * rng.choice([0, 0.1, 1, 1])
    y = X @ rng.normal(size=kind.unknowns) + noise
    momentum = () if kind.family is jaxgd.gd else (rng.uniform(0, 0.9),)
    return (X, y, rng.choice([0, 0, 0.05])), momentum, int(10 ** rng.uniform(0.3, 2.4))


def run(kind, seed, faults):
    data, momentum, steps = draw(kind, seed)

    def problem(seed=0):
        return jaxgd.least_squares(*data, batch_size=kind.batch_size, seed=seed)

    def method(step_size, fault):
        return Planted(kind.family(step_size, *momentum), fault)

    edge = theory.mean_square(kind.family(1, *momentum), problem()).max_stable_step
    grid = {"fault": faults, "step_size": SHARES * edge, "seed": seed * RUNS + np.arange(RUNS)}
    return jaxgd.sweep(problem, method, grid, steps=steps, progress=False)


def verdicts(seed, faults=FAULTS):
    """What became of the twin and of each fault."""
    kind = KINDS[seed % len(KINDS)]
    with jax.enable_x64(kind.dtype is np.float64):
        runs = run(kind, seed, list(faults.values()))
    for name, factor in faults.items():
        try:
            jaxgd.assert_contraction(runs.sel(fault=factor))
            yield name, "passed" if name == "none" else "missed"
        except AssertionError as failure:
            failed = "false alarm" if name == "none" else "caught"
            yield name, "nothing to check" if "nothing could" in str(failure) else failed


def main(count, first=0):
    tally = collections.defaultdict(collections.Counter)
    for seed in range(first, first + count):
        for name, verdict in verdicts(seed):
            tally[name][verdict] += 1
            if verdict == "false alarm":
                print(f"seed {seed}: false alarm")
    for name, counts in tally.items():
        print(f"{name:20}", ", ".join(f"{n} {verdict}" for verdict, n in sorted(counts.items())))
    return int(tally["none"]["false alarm"] > 1 + count / 1000)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
