"""Regressions in random units, with answers that owe nothing to jaxgd.

The answers come from an active-set Newton method in 100-digit decimal arithmetic, on exactly the
numbers that jaxgd is given. For a thousand seeds, run `python -m tests.regression_cases 1000`.
"""

import collections
import decimal
import sys
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse

import jaxgd

RIGHT, FALSE_CONVERGED = "right and CONVERGED", "false CONVERGED"
FALSE_FAILURE, HONEST_FAILURE = "right but called a failure", "honest failure"
TOLERANCE = {"float32": 2e-3, "float64": 1e-6}
ROWS, COEFFICIENTS = 48, 5
_SPARSE_COLUMNS, _SPARSE_ENTRIES = 2, 20  # in each of those columns
_exactly = np.vectorize(lambda number: decimal.Decimal(float(number)), otypes=[object])


class Case(NamedTuple):
    """`weights` are those of the restriction, with an entry for each coefficient."""

    seed: int
    model: str  # the name of its constructor
    form: str  # "dense", "sparse" or "traced"
    constant: str  # "intercept", "ones" for a column of the user's, or "none"
    restriction: str  # "none", "elastic_net" or the name of a set
    X: np.ndarray
    y: np.ndarray
    l2: float
    weights: tuple[np.ndarray, ...]
    ridge: np.ndarray  # all that the answer is subject to
    answer: np.ndarray
    by_size: np.ndarray | float  # how the answer follows the logarithm of a set's size

    def __str__(self) -> str:
        return f"seed {self.seed}: {', '.join(self[1:5])}, l2={self.l2:.1e}"

    @property
    def design(self) -> np.ndarray:
        return np.c_[self.X, np.ones(ROWS)] if self.constant == "intercept" else self.X

    def solve(self, **options) -> jaxgd.Solution:
        """With the defaults, in JAX's present precision."""
        settings = self.model, self.constant == "intercept", self.restriction
        X = scipy.sparse.csr_array(self.X) if self.form == "sparse" else self.X
        solve = _solve_traced if self.form == "traced" else _solve
        return solve(settings, X, self.y, self.l2, self.weights, **options)

    def error(self, x: np.ndarray) -> float:
        """Of the worst coefficient, relative to its size or to one that is beneath notice.

        That is one whose column moves the predictions by a tenth of their spread, or that the
        penalty would not allow. A constant term is known no better than the sum that it cancels.
        A set's size is rounded too, which may move the answer by an ulp of `by_size`.
        """
        design = self.design
        spread = (design @ self.answer).std() + (self.y.std() if self.model != "logistic" else 1)
        is_constant = np.ptp(design, axis=0) == 0
        sizes = np.where(is_constant, 1, design.std(axis=0))
        sizes += np.where(is_constant, 0, self.ridge / sizes)
        scales = abs(self.answer) + spread / 10 / sizes
        scales += is_constant * (abs(design.mean(axis=0)) @ scales)
        scales += 1e-4 * self.by_size
        return float(np.max(abs(np.asarray(x, float) - self.answer) / scales))


def _solve(settings, X, y, l2, weights, **options):
    model, intercept, restriction = settings
    if restriction == "elastic_net":
        options["penalty"] = jaxgd.penalties.elastic_net(*weights)
    elif restriction != "none":
        options["constraint"] = getattr(jaxgd.sets, restriction)(*weights)
    return jaxgd.solve(getattr(jaxgd, model)(X, y, l2, intercept), **options)


_solve_traced = jax.jit(_solve, static_argnums=0)


def _linear_solve(matrix, vector):
    """Gauss-Jordan elimination, which needs no pivoting on a definite matrix."""
    table = np.column_stack([matrix, vector])
    for k in range(len(table)):
        row = table[k] / table[k, k]
        table -= np.outer(table[:, k], row)
        table[k] = row
    return table[:, -1]


def _minimiser(design, y, is_logistic, ridge, l1, lower, upper):
    """None if there is none in reach, as for separable data."""
    with decimal.localcontext(prec=100):
        A, y, ridge, l1, lower, upper = map(_exactly, (design, y, ridge, l1, lower, upper))
        w, zero, gram = np.clip(0 * ridge, lower, upper), 0 * ridge, A.T @ A / ROWS

        def derivatives(w):
            fitted = A @ w
            if not is_logistic:
                return A.T @ (fitted - y) / ROWS + ridge * w, gram + np.diag(ridge)
            with decimal.localcontext(prec=40):
                fitted = 1 / (1 + np.exp(-np.clip(fitted, -200, 200)))
            hessian = (A.T * (fitted * (1 - fitted))) @ A / ROWS + np.diag(ridge)
            return A.T @ (fitted - y) / ROWS + ridge * w, hessian

        free, signs = (w > lower) & (w < upper) & ((l1 == 0) | (w != 0)), np.sign(w)
        for _ in range(200):
            grad, hessian = derivatives(w)
            step, pull = zero.copy(), grad + l1 * signs
            step[free] = -_linear_solve(hessian[np.ix_(free, free)], pull[free])
            if -(step @ pull) > (y @ y) * decimal.Decimal("1e-50"):
                step /= max(1, abs(A @ step).max() / 2) if is_logistic else 1
                low = np.where((l1 > 0) & (signs > 0), zero, lower)
                high = np.where((l1 > 0) & (signs < 0), zero, upper)
                ends = np.where(step > 0, high, low)
                room = {j: (ends[j] - w[j]) / step[j] for j in np.flatnonzero(step)}
                first = min(room, key=room.get)
                w = w + min(1, room[first]) * step
                if room[first] <= 1:
                    w[first], free[first] = ends[first], False
                continue
            leaves = ~free & (abs(grad) > l1) & np.where(grad < 0, w < upper, w > lower)
            if not leaves.any():
                is_tame = not is_logistic or abs(A @ w).max() < 30
                return (w + step).astype(float) if is_tame else None
            first = np.flatnonzero(leaves)[0]
            free[first], signs[first] = True, -np.sign(grad[first])
    return None


def _draw(rng, seed, model) -> Case | None:
    form = str(rng.choice(["dense", "sparse", "traced"], p=[0.5, 0.3, 0.2]))
    constant = str(rng.choice(["intercept", "ones", "none"], p=[0.5, 0.25, 0.25]))
    constant = "intercept" if form == "traced" else constant  # each traced kind is slow to compile
    features = COEFFICIENTS - (constant != "none")
    restriction = str(rng.choice(["none", "box", "elastic_net"], p=[0.4, 0.3, 0.3]))
    if form != "traced" and rng.random() < 0.15:
        restriction = str(rng.choice(["ball", "l1_ball", "simplex"]))
    # Traced data is rounded to float32 before jaxgd sees it, so that is what it is drawn in.
    given = np.float32 if form == "traced" or rng.random() < 0.3 else float
    most_offset = 5 if given is np.float32 else 8

    def in_units(values, offset):
        offsets = (
            offset
            * rng.choice([-1, 1], len(offset))
            * 10 ** rng.uniform(0, most_offset, len(offset))
        )
        units = 10 ** rng.uniform(-9, 9, len(offset))
        return ((values + offsets) * units).astype(given).astype(float)

    Z = rng.normal(size=(ROWS, features)) + rng.uniform(0, 2) * rng.normal(size=(ROWS, 1))
    offset = rng.random(features) < 0.6
    if form == "sparse":
        for j in range(_SPARSE_COLUMNS):
            Z[rng.permutation(ROWS)[_SPARSE_ENTRIES:], j], offset[j] = 0, False
    X, signal = in_units(Z, offset), Z @ rng.normal(size=features) / Z.std() + rng.normal()
    if model == "logistic":
        y = (signal / 2 + rng.logistic(size=ROWS) > 0).astype(float)
    else:
        noisy = signal + 10 ** rng.uniform(-3, 0) * rng.normal(size=ROWS)
        y = in_units(noisy[:, None], rng.random(1) < 0.5)[:, 0]
    if constant == "ones":
        X = np.insert(X, rng.integers(features + 1), 1, axis=1)
    design = np.c_[X, np.ones(ROWS)] if constant == "intercept" else X
    dim = design.shape[1]
    penalised = np.arange(dim) < X.shape[1]
    l2 = float(
        np.float32((rng.random() < 0.4) * rng.choice(X.var(axis=0)) * 10 ** rng.uniform(-3, 0))
    )
    terms = {"ridge": l2 * penalised, "l1": np.zeros(dim)}
    terms |= {"lower": np.full(dim, -np.inf), "upper": np.full(dim, np.inf)}
    answer, weights = _minimiser(design, y, model == "logistic", **terms), ()
    if answer is None or np.ptp(y) == 0:
        return None
    pulls = abs((y - y.mean()) @ (X - X.mean(axis=0))) / ROWS
    if restriction == "box":
        ends = np.sort(answer * rng.uniform(-1, 3, (2, dim)), axis=0)
        ends = np.where(rng.random((2, dim)) < 0.5, ends, [[-np.inf], [np.inf]])
        # Bounds that keep zero out would force a loss whose rounding hides all the rest.
        ends = np.minimum(ends[0], 0), np.maximum(ends[1], 0)
        ends = (np.zeros(dim), terms["upper"]) if rng.random() < 0.3 else ends
        weights = terms["lower"], terms["upper"] = tuple(np.float32(ends).astype(float))
    elif restriction == "elastic_net":
        l1 = rng.choice(pulls[pulls > 0]) * 10 ** rng.uniform(-2, 0)
        more = (rng.random() < 0.5) * rng.choice(X.var(axis=0)) * 10 ** rng.uniform(-3, 0)
        weights = tuple(np.float32([l1 * penalised, more * penalised]).astype(float))
        terms["l1"], terms["ridge"] = weights[0], terms["ridge"] + weights[1]
    elif restriction == "ball":
        terms["ridge"] = terms["ridge"] + rng.choice(X.var(axis=0)) * 10 ** rng.uniform(-1, 1)
    elif restriction != "none":
        terms["l1"] += rng.choice(pulls[pulls > 0]) * 10 ** rng.uniform(-1, 0)
        terms["lower"] = np.full(dim, 0 if restriction == "simplex" else -np.inf)
    if restriction != "none":
        answer = _minimiser(design, y, model == "logistic", **terms)
    if answer is None or not answer.any():
        return None
    ridge, by_size = terms["ridge"], 0.0
    if restriction in ("ball", "l1_ball", "simplex"):  # the set on which that penalty ends
        weights = (float(np.linalg.norm(answer, 2 if restriction == "ball" else 1)),)
        by_size = weights[0]  # in a sum, any one entry may take up a change
    if restriction == "ball":
        terms["ridge"] = l2 * penalised + 2 * (ridge - l2 * penalised)
        shrunk = _minimiser(design, y, model == "logistic", **terms)
        by_size = abs(answer - shrunk) / max(1 - np.linalg.norm(shrunk) / weights[0], 1e-16)
    X, y = (X, y) if form == "traced" else (X.astype(given), y)
    return Case(seed, model, form, constant, restriction, X, y, l2, weights, ridge, answer, by_size)


def cases(seed: int) -> Iterator[Case]:
    """One least squares problem and one logistic one."""
    rng = np.random.default_rng(seed)
    for model in ("least_squares", "logistic"):
        while (case := _draw(rng, seed, model)) is None:
            pass
        yield case


def classify(case: Case, precision: str) -> str:
    """Run the defaults in "float32" or "float64", and judge the status against the answer."""
    with jax.enable_x64(precision == "float64"):
        solution = case._replace(
            X=case.X.astype(float) if precision == "float64" else case.X
        ).solve()
    is_right = case.error(solution.x) <= TOLERANCE[precision]
    if int(solution.status) == jaxgd.Status.CONVERGED:
        return RIGHT if is_right else FALSE_CONVERGED
    return FALSE_FAILURE if is_right else HONEST_FAILURE


def outcomes(seed: int) -> Iterator[tuple[Case, str, str]]:
    """Each case of a seed with each precision, and its class."""
    for case in cases(seed):
        for precision in TOLERANCE:
            yield case, precision, classify(case, precision)


if __name__ == "__main__":
    counts = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        for case, precision, outcome in outcomes(seed):
            counts[precision, outcome] += 1
            if outcome != RIGHT:
                print(f"{outcome} in {precision}, {case}", flush=True)
    for (precision, outcome), count in sorted(counts.items()):
        print(f"{precision}  {count:5}  {outcome}")
