import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status, lbfgs, sets, solve
from jaxgd.methods import secants
from tests import mgh, reference

rosenbrock = mgh.loss("rosenbrock")


@pytest.mark.parametrize("spread", [1, 1e6])
def test_the_compact_form_is_the_bfgs_formula(spread):
    rng, units = np.random.default_rng(0), np.geomspace(1, spread, 6)
    A = reference.spd_matrix(np.linspace(1, 3, 6)) * np.outer(units, units)
    memory, steps = (
        secants.empty(3, jnp.zeros(6)).restarted(jnp.ones(6), True),
        rng.normal(size=(30, 6)) / units,
    )
    update = jax.jit(secants.Secants.updated)
    for s in (0 * steps[0], *steps):
        memory = update(memory, s, A @ s)
    assert (np.ptp(memory.guess) > 0) == (spread > 1)
    H = np.diag(memory.guess)
    for s in steps[-3:]:
        left = np.eye(6) - np.outer(s, A @ s) / (s @ A @ s)
        H = left @ H @ left.T + np.outer(s, s) / (s @ A @ s)
    assert_allclose(memory.times(units), H @ units, rtol=1e-9)


def test_a_long_run_forgets_and_still_converges():
    solution = solve(mgh.loss("extended_rosenbrock"), lbfgs(3), x0=np.linspace(-2, 2, 40))
    assert solution.status == Status.CONVERGED
    assert_allclose(solution.x, 1, rtol=1e-9)


def test_every_step_meets_the_strong_wolfe_conditions():
    method = lbfgs(step_size=jaxgd.wolfe(curvature=0.2))
    path = np.asarray(solve(rosenbrock, method, x0=[-1.2, 1], steps=15, history="x").history["x"])
    values, grads = scipy.optimize.rosen(path.T), scipy.optimize.rosen_der(path.T).T
    before, after = (np.sum(g * np.diff(path, axis=0), axis=1) for g in (grads[:-1], grads[1:]))
    assert (np.diff(values) <= 0.1 * before).all()
    assert (abs(after) <= -0.2 * before).all()


def shifted(x, scale, offset):
    return scale * (rosenbrock(x) + offset) - scale * jnp.minimum(offset, 0)


@pytest.mark.parametrize(("x64", "rtol"), [(True, 1e-9), (False, 1e-3)])
def test_neither_scale_nor_rounding_of_the_value_matters(compilations, x64, rtol):
    """A large offset hides the last decreases, and one that cancels hides its own size too."""
    for scale, offset in [
        (1, 0),
        (1e-10, 0),
        (1e10, 0),
        (1e-25, 0),
        (1e25, 0),
        (1, 1e4),
        (1, -1e2),
    ]:
        compilations.clear()
        with jax.enable_x64(x64):
            solution = solve(jaxgd.objective(shifted, [-1.2, 1], (float(scale), float(offset))))
            assert (solution.status, solution.steps < 70) == (Status.CONVERGED, True), scale
            assert_allclose(solution.x, 1, rtol=rtol)
    assert compilations == []


AWKWARD = {
    "domain": (lambda x: x - jnp.log(x), [50, 5], Status.CONVERGED, 1),
    "linear": (lambda x: -x, [50, 5], Status.DIVERGED, None),
    "concave": (lambda x: -(x**2), [50, 5], Status.DIVERGED, None),
    "no minimiser": (lambda x: jnp.exp(-x), [50, 50], Status.STALLED, None),
    "overflow in the memory": (lambda x: 1 / x, [1, 2], Status.STALLED, None),
    "plateau": (
        lambda x: (jnp.tanh(100 * x) - 0.9) ** 2,
        [0, 0],
        Status.CONVERGED,
        np.log(19) / 200,
    ),
    "steps that round away": (lambda x: jnp.exp(x - 1) - x, [300, -200], Status.CONVERGED, 1),
    "start at a maximum": (jnp.cos, [0, 0], Status.STALLED, None),
    "path into a saddle": (jnp.cos, [3, 0], Status.STALLED, None),
}


def awkward(x, kind):
    return jax.lax.switch(kind, [row[0] for row in AWKWARD.values()], x).sum()


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_functions(name):
    (_, x0, status, x), kind = AWKWARD[name], jnp.int32(list(AWKWARD).index(name))
    solution = solve(jaxgd.objective(awkward, x0, (kind,)))
    assert Status(int(solution.status)) == status
    if x is not None:
        assert_allclose(solution.x, x, rtol=1e-9)


def test_a_tolerance_below_the_floor_ends_soon():
    A = reference.spd_matrix(np.geomspace(1e-3, 1, 20))
    solution = solve(jaxgd.quadratic(A, np.ones(20)), lbfgs(), tol=1e-30)
    assert (solution.status, solution.steps < 1500) == (Status.STALLED, True)
    assert_allclose(solution.x, np.linalg.solve(A, np.ones(20)), rtol=1e-10)


@pytest.mark.slow
def test_bounded_least_squares_agrees_with_scipy():
    rng = np.random.default_rng(0)
    for _ in range(20):
        X = (rng.normal(size=(60, 30)) + 2 * rng.normal(size=(60, 1))) * 10 ** rng.uniform(
            -2, 2, 30
        )
        y, lower = 5 * rng.normal(size=60), rng.choice([-np.inf, -0.1, 0], 30)
        solution = solve(jaxgd.least_squares(X, y), jaxgd.projected(lbfgs(), sets.box(lower, 0.3)))
        theirs = scipy.optimize.lsq_linear(X, y, (lower, 0.3), "bvls", tol=1e-14, max_iter=999).x
        assert (solution.status, solution.steps < 1000) == (Status.CONVERGED, True)
        assert_allclose(solution.x, theirs, atol=1e-8 * np.linalg.norm(theirs))


def test_auxiliary_output_belongs_to_the_last_point():
    def loss(p):
        residual = p["z"] - (2 + 3j)
        return abs(residual) ** 2 + (p["w"] - p["n"]) ** 2, {"twice": 2 * p["w"]}

    solution = solve(loss, x0={"z": 0j, "w": 0.0, "n": 3}, has_aux=True)
    assert solution.x == {"z": pytest.approx(2 + 3j), "w": pytest.approx(3), "n": 3}
    assert solution.aux == {"twice": 2 * solution.x["w"]}
    with pytest.raises(TypeError, match="has_aux=True"):
        solve(loss, x0=solution.x)
    with pytest.raises(TypeError, match="a pair"):
        solve(jnp.square, x0=1.0, has_aux=True)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lbfgs(0), "memory must be"),
        (lambda: jaxgd.wolfe(curvature=1), "curvature must be between"),
        (lambda: jaxgd.projected(lbfgs(), sets.ball()), "wrong point"),
        (lambda: jaxgd.preconditioned(lbfgs()), "already"),
    ],
)
def test_what_would_be_wrong_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
