"""Properties that hold for every problem. Seeds change only numbers, so more of them compile
nothing: try `pytest tests/test_properties.py --seeds 500`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status, solve, sweep
from tests import reference

DIM, BUDGET = 17, 400  # three tiles hold 100 runs, and a run may coast through a long block
slow = pytest.mark.slow


@pytest.fixture
def generators(request):
    return map(np.random.default_rng, range(request.config.getoption("seeds")))


def powers(rng, low, high, size=None):
    return 10 ** rng.uniform(low, high, size)


def regression(rng, decades=30):
    """Data with any scale and condition number, at times rank deficient, and a start."""
    singular = powers(rng, -rng.choice([0, 0.5, 2]), 0, DIM)
    singular[: rng.choice([0, 0, 3])] = 0
    left, right = (np.linalg.qr(rng.normal(size=(rows, DIM)))[0] for rows in (40, DIM))
    X = left * singular @ right * powers(rng, -decades, decades)
    solution = rng.normal(size=DIM) * powers(rng, -3, 3)
    y = X @ solution + rng.choice([0, 0.1]) * abs(X @ solution).mean() * rng.normal(size=40)
    return X, y, solution * rng.choice([0, 1]) + abs(solution).mean() * rng.normal(size=DIM)


def as_quadratic(X, y, x0):
    return jaxgd.quadratic(X.T @ X / len(y), X.T @ y / len(y), x0=x0)


def as_least_squares(X, y, x0):
    return jaxgd.least_squares(X, y, x0=x0)


def first_events(values, norms, tol):
    """The status and the step that the definitions give, from a row of readings per step."""
    grew = (norms >= 1e6 * norms[0]) & (np.arange(len(norms)) > 0)[:, None]
    events = {
        Status.DIVERGED: grew & ((values > values[0]) | (values < -1e20 * abs(values[0]).clip(1))),
        Status.NON_FINITE: ~np.isfinite(values) | ~np.isfinite(norms),
        Status.CONVERGED: (norms <= tol * norms[0])
        & (values <= values[0] + 5e-14 * abs(values[0])),
        Status.MAX_STEPS: np.arange(len(norms))[:, None] == BUDGET,
    }
    statuses = np.select(list(events.values()), list(events), -1)
    steps = (statuses >= 0).argmax(axis=0)
    return statuses[steps, np.arange(len(steps))], steps


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("gd", as_quadratic),
        ("heavy_ball", as_least_squares),
        pytest.param("nesterov", as_quadratic, marks=slow),
    ],
)
def test_a_cell_is_what_numpy_solve_and_theory_give(kind, form, generators):
    method, seen = getattr(jaxgd, kind), set()
    for rng in generators:
        X, y, x0 = regression(rng)
        problem, L = form(X, y, x0), np.linalg.norm(X, 2) ** 2 / len(y)
        alphas = np.r_[rng.uniform(0, 4, 70), powers(rng, -3, 3, 30)] / L
        fixed = {} if kind == "gd" else {"momentum": rng.choice([rng.uniform(), 0.97])}
        options = {"tol": powers(rng, -8, -1), "max_steps": BUDGET}

        def gradient(x, X=X, y=y):
            return (x @ X.T - y) @ X / len(y)

        starts = np.tile(x0, (100, 1))
        walk = reference.iterates(kind, gradient, starts, alphas[:, None], *fixed.values())
        with np.errstate(all="ignore"):
            path = np.array(list(itertools.islice(walk, BUDGET + 1)))
            values = np.sum((path @ X.T - y) ** 2, axis=2)
            norms = np.linalg.norm(gradient(path) / L, axis=2)
            status, steps = first_events(values, norms, options["tol"])
        ends = path[steps, np.arange(100)]
        seen |= set(status)

        for cells, rotate in ((np.arange(100), True), (rng.permutation(100)[:70], False)):
            grid = {"step_size": alphas[cells], **fixed}
            runs = sweep(problem, method, grid, rotate=rotate, keep_params=True, **options)
            assert_array_equal(runs.status, status[cells])
            assert_array_equal(runs.steps, steps[cells])
            assert (abs(runs.x - ends[cells]).max("x_dim0") < 1e-8 * abs(ends[cells]).max(1)).all()
            assert jaxgd.assert_contraction(runs).checked == len(cells)
        for place in range(4):
            cell = runs.isel(step_size=place)
            alone = solve(problem, method(cell.step_size.item(), **fixed), **options)
            assert (alone.status, alone.steps) == (cell.status, cell.steps)
            assert_allclose(alone.grad_norm, cell.grad_norm, rtol=1e-4)
    assert seen == {Status.CONVERGED, Status.DIVERGED, Status.MAX_STEPS}


@slow
@pytest.mark.parametrize("x64", [True, False])
def test_no_correct_method_fails_the_assertion(x64, generators):
    families = {
        "gd": lambda alpha, _: jaxgd.gd(alpha),
        "heavy ball": jaxgd.heavy_ball,
        "nesterov": jaxgd.nesterov,
        "chebyshev": lambda alpha, beta: jaxgd.chebyshev((1 - beta) / alpha, 2 / alpha),
    }

    def method(family, alpha, beta):
        return family(alpha, beta)

    for rng in generators:
        X, y, x0 = regression(rng, 30 if x64 else 3)
        alphas = np.r_[rng.uniform(0, 4, 22), powers(rng, -4, 3, 10)] / np.linalg.norm(X, 2) ** 2
        grid = {"family": families, "alpha": 40 * alphas, "beta": 1 - powers(rng, -2, 0, 4)}
        with jax.enable_x64(x64):
            options = {"tol": powers(rng, -16, -1), "max_steps": int(powers(rng, 0, 3.5))}
            runs = sweep(as_least_squares(X, y, x0), method, grid, rotate=False, **options)
        assert jaxgd.assert_contraction(runs).checked > 0.5 * runs.steps.size


def terrain(x, c, xp=jnp):
    """Bowls, double wells, cliffs and walls, at any scale and height."""
    scale, height, curvature, quartic, wall = c
    barrier = xp.log(xp.where(wall > 0, x + 3, 1))
    return scale * (height + xp.sum(curvature * (x - 1) ** 2 + quartic * x**4 - barrier, axis=-1))


def terrain_derivatives(x, c):
    scale, _, curvature, quartic, wall = c
    slope = 2 * curvature * (x - 1) + 4 * quartic * x**3 - wall / (x + 3)
    return scale * slope, scale * (2 * curvature + 12 * quartic * x**2 + wall / (x + 3) ** 2)


@pytest.mark.parametrize("tol", [1e-7, None])
@pytest.mark.parametrize(
    "method",
    [
        pytest.param(lambda step_size: jaxgd.heavy_ball(step_size, 0.5), id="heavy_ball"),
        pytest.param(lambda step_size: jaxgd.lbfgs(), id="lbfgs", marks=slow),
        pytest.param(lambda step_size: jaxgd.fista(), id="fista", marks=slow),
    ],
)
def test_no_status_is_false(method, tol, generators):
    """NumPy judges the recorded path, so that chaos cannot part the two."""
    seen = set()
    for rng in itertools.chain.from_iterable(rng.spawn(8) for rng in generators):
        scale, height = powers(rng, -30, 30), rng.choice([0, -9, 1e12])
        curvature = rng.choice([1, 1, 1, 0, -1], 2) * powers(rng, -2, 0, 2)
        c = scale, height, curvature, *rng.choice([0.0, 1], (2, 2))
        x0 = rng.normal(size=2) * powers(rng, -1, 1)
        grid = {"step_size": np.r_[powers(rng, -2, 1, 7), 1e-18] / scale}
        problem = jaxgd.objective(terrain, x0, args=(c,))
        runs = sweep(problem, method, grid, tol=tol, max_steps=BUDGET, history="x")
        path, steps = runs.history_x.values.swapaxes(0, 1), runs.steps.values
        with np.errstate(all="ignore"):
            slopes, curvatures = terrain_derivatives(path, c)
            values, norms = terrain(path, c, np), np.hypot(*slopes.T).T
            status, first = first_events(values, norms, tol or np.nan)
        for run, (found, step) in enumerate(zip(runs.status.values, steps, strict=True)):
            seen.add(found)
            assert_allclose(runs.value[run], values[step, run], rtol=1e-9, atol=1e-12 * scale)
            if found == Status.STALLED or (found == Status.CONVERGED and tol is None):
                assert first[run] >= step + (step < BUDGET)
            else:
                assert (found, step) == (status[run], first[run])
            if found == Status.CONVERGED and tol is None:
                error = abs(slopes[step, run]) - 2e-8 * curvatures[step, run] * np.hypot(
                    *np.maximum(abs(path[step, run]), 1e-4 * abs(x0))
                )
                assert (error <= 0).all()
            if found == Status.STALLED:
                assert_allclose(path[step, run], path[max(step - 1, 0), run], rtol=1e-13)
    assert seen >= {Status.CONVERGED, Status.DIVERGED, Status.NON_FINITE}


def test_rotating_and_rescaling_change_nothing_else(generators):
    def readings(X, y, x0, scale):
        problem = as_least_squares(X * scale**0.5, y * scale**0.5, x0)
        found, report = jaxgd.spectrum(problem), jaxgd.diagnose(problem)
        method = jaxgd.tune(problem, jaxgd.heavy_ball)
        run = solve(problem, method, tol=1e-6, max_steps=10**5)
        assert run.status == Status.CONVERGED
        curvatures = np.array([found.max, report.max_eigenvalue, 1 / method.step_size]) / scale
        counts = [report.rank, run.steps, *(f.predicted for f in report.forecasts[:3])]
        return np.r_[curvatures, method.momentum + 1, counts, run.value / scale], run.x

    for rng in generators:
        X, y, x0 = regression(rng, 0)
        turn = np.linalg.qr(rng.normal(size=(DIM, DIM)))[0]
        plain, x = readings(X, y, x0, 1.0)
        changed, z = readings(X @ turn, y, x0 @ turn, powers(rng, -60, 60))
        assert_allclose(changed, plain, rtol=1e-6, atol=1e-20 * (y @ y))
        assert_allclose(turn @ z, x, atol=1e-8 * abs(x).max())


# The eigenvalues, the minimiser and the start.
EXTREMES = {
    "overflowing squares": ([1e200, 9e200], [1, 1], [0, 0]),
    "underflowing squares": ([1e-200, 9e-200], [1, 1], [0, 0]),
    "a tiny error": ([1e150, 9e150], [0, 0], [1e-170, 1e-170]),
    "a huge offset": ([1, 9], [1e8, -1e8], [1e8 + 1, 1 - 1e8]),
    "no curvature": ([0, 9], [0, 1], [0, 0]),
    "κ = 1": ([3, 3], [1, 2], [0, 0]),
    "a start at the solution": ([1, 9], [1, 2], [1, 2]),
    "one unknown": ([3], [1], [0]),
}


@slow
@pytest.mark.parametrize("name", EXTREMES)
def test_every_entry_point_at_an_extreme(name):
    eigenvalues, minimiser, x0 = (np.array(part, float) for part in EXTREMES[name])
    problem = jaxgd.quadratic(eigenvalues, eigenvalues * minimiser, x0=x0)
    mu, L = eigenvalues[eigenvalues > 0][[0, -1]]
    first = np.where(eigenvalues > 0, np.sign(x0 - minimiser) * eigenvalues / L, 0)
    norms = np.linalg.norm(first * (1 - eigenvalues / L / 2) ** np.arange(200)[:, None], axis=1)

    runs = sweep(problem, jaxgd.gd, {"step_size": [0.5 / L]}, tol=1e-3)
    winner = jaxgd.best(runs)
    assert winner.steps == np.argmax(norms <= 1e-3 * norms[0])
    if np.isfinite(winner.rate):
        jaxgd.assert_contraction(runs, expected=1 - mu / L / 2)
    for exact in (True, False):
        found = jaxgd.spectrum(problem, exact=exact)
        assert_allclose(found[:2], eigenvalues[[0, -1]], atol=1e-13 * L)
    assert_allclose(jaxgd.tune(problem, jaxgd.gd).step_size * (mu + L), 2)
    assert 0.9 < jaxgd.tune(problem, jaxgd.gd, tol=1e-3).step_size * L < 2
    report = jaxgd.diagnose(problem, verify=True)
    assert report.confirmed and report.forecasts[0].kappa == pytest.approx(L / mu)
