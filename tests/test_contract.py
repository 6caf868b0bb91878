"""What every method must do. A new method needs one row here."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status, gd, heavy_ball, sets
from jaxgd.methods.step_rules import StepRule

# Each row builds a method from one number; 0.3 and 0.4 must both converge.
METHODS = {
    "gd": gd,
    "heavy_ball": lambda a: heavy_ball(a, 0.3),
    "nesterov": lambda a: jaxgd.nesterov(a, 0.3),
    "triple_momentum": lambda a: jaxgd.triple_momentum(a, jaxgd.periodic([0.3, 0.2]), 0.1),
    "periodic": lambda a: gd(jaxgd.periodic([a / 2, 2 * a])),
    "chebyshev": lambda a: jaxgd.chebyshev(a, 3),
    "schedule": lambda a: gd(lambda count: a - a / (count.astype(float) + 2)),
    "backtracking": lambda a: gd(jaxgd.backtracking(10 * a)),
    "backtracking_momentum": lambda a: heavy_ball(jaxgd.backtracking(), a),
    "doubling": lambda a: gd(jaxgd.doubling(a)),
    "exact_step": lambda a: jaxgd.nesterov(jaxgd.exact_step(), a),
    "polyak": lambda a: gd(jaxgd.polyak(0, 3 * a)),
    "newton": lambda a: jaxgd.newton(jaxgd.backtracking(2.5 * a)),
    "wolfe": lambda a: gd(jaxgd.wolfe(a)),
    "adaptive": lambda a: gd(jaxgd.adaptive()),
    "barzilai_borwein": lambda a: gd(jaxgd.barzilai_borwein()),
    "lbfgs": lambda a: jaxgd.lbfgs(step_size=jaxgd.wolfe(curvature=a)),
    "bounded_lbfgs": lambda a: jaxgd.projected(jaxgd.lbfgs(), sets.box(a / 2, 3)),
    "lagged_newton": lambda a: jaxgd.lagged_newton(1, jaxgd.wolfe(curvature=a)),
    "cg": lambda a: jaxgd.preconditioned(jaxgd.cg(), a),
    "fista": lambda a: jaxgd.proximal(jaxgd.fista(a), jaxgd.penalties.l1(0)),
    "projected": lambda a: jaxgd.projected(heavy_ball(a, 0.3), sets.ball(3)),
    "jacobi": lambda a: jaxgd.preconditioned(gd(a), "jacobi"),
    "averaged": lambda a: jaxgd.averaged(gd(a)),
    "entropic": lambda a: jaxgd.entropic(jaxgd.polyak(0, 3 * a)),
    "hadamard": lambda a: jaxgd.hadamard(a / 2),
    "eg_pm": lambda a: jaxgd.eg_pm(jaxgd.backtracking(a)),
}
START = {"w": jnp.array([0.5, 0.25]), "b": jnp.array(0.75)}
MINIMISER = {"w": [1, 2], "b": 0.5}


def loss(p):
    u, v, w = p["w"][0] - 1, p["w"][1] - 2, p["b"] - 0.5
    return u**2 + v**2 / 2 + u * v / 2 + w**2


def flat(tree):
    return np.hstack([tree["w"], tree["b"]])


class Case(NamedTuple):
    a: float = 0.3
    scale: float = 1.0
    offset: float = 0.0
    b: float = 0.75  # in the start
    tol: float = 1.0  # times the usual


CASES = {
    "plain": Case(),
    "another setting": Case(a=0.4),
    "a loss that passes zero": Case(offset=-1.0),
    "a huge offset": Case(offset=1e10),
    "a tiny loss": Case(scale=1e-10),
    "a huge loss": Case(scale=1e10),
    "a tolerance out of reach": Case(tol=1e-30),
    "a start of NaN": Case(b=np.nan),
    "a setting of NaN": Case(a=np.nan),
}


def has_rule(method, kind):
    leaves = jax.tree.leaves(method, is_leaf=lambda node: isinstance(node, StepRule))
    return any(isinstance(leaf, kind) and leaf.adaptive for leaf in leaves)


@pytest.mark.parametrize(
    "name",
    [n if n in ("gd", "lbfgs") else pytest.param(n, marks=pytest.mark.slow) for n in METHODS],
)
def test_solve_sweep_and_optax_take_one_path_and_no_status_is_false(name):
    make, problem, settings = METHODS[name], jaxgd.objective(loss, START), np.array([0.3, 0.4])
    tol = 1e-3 if name == "averaged" else 1e-7

    def run(case):
        def moved(p):
            return case.scale * loss(p) + case.offset

        options = {"tol": tol * case.tol, "history": "x", "max_steps": 5000}
        solution = jaxgd.solve(moved, make(case.a), x0={**START, "b": case.b}, **options)
        return solution, moved(solution.x)

    solutions, values = jax.jit(jax.vmap(run))(Case(*np.array(list(CASES.values())).T))
    assert_allclose(solutions.value, values, rtol=1e-9, atol=1e-20)
    points = np.c_[solutions.x["w"], solutions.x["b"]]
    for (label, case), status, x in zip(CASES.items(), solutions.status, points, strict=True):
        excused = (case.scale != 1 and not has_rule(make(0.3), StepRule)) or case.tol != 1
        excused |= (case.offset != 0 and has_rule(make(0.3), jaxgd.polyak)) or np.isnan(case.a)
        if np.isnan(case.b):
            assert status == Status.NON_FINITE
        elif status == Status.CONVERGED or not excused:
            assert status == Status.CONVERGED, label
            assert_allclose(x, flat(MINIMISER), atol=10 * tol * case.tol + 1e-14, err_msg=label)

    runs = jaxgd.sweep(problem, lambda a: make(a), {"a": settings}, tol=tol, keep_params=True)
    assert runs.steps.values.tolist() == solutions.steps[:2].tolist()
    assert_allclose(runs["x.w"], solutions.x["w"][:2], rtol=1e-9)

    optimizer = optax.chain(optax.identity(), make(0.3).as_optax())

    @jax.jit
    def train(params, state):
        value, grad = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(grad, state, params, value=value, value_fn=loss, other=1)
        return optax.apply_updates(params, updates), state

    params, state = START, optimizer.init(START)
    for step in range(1, 6):
        params, state = train(params, state)
        at = min(step, solutions.steps[0])  # some methods end a quadratic sooner
        expected = jax.tree.map(lambda leaf, at=at: leaf[0, at], solutions.history["x"])
        assert_allclose(flat(params), flat(expected), rtol=1e-9)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.slow
def test_dtypes_are_kept_under_strict_promotion(name):
    """Narrow parameters of two kinds, a leaf that is no float, and a wider loss."""
    start = {"w": jnp.ones(12, jnp.float32), "b": jnp.ones((), jnp.bfloat16), "n": jnp.int32(3)}

    def mixed(p):
        return loss(optax.tree.cast(p, jnp.float64))

    def run(a):
        return jaxgd.solve(mixed, METHODS[name](a), x0=start).x

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        x = jax.eval_shape(run, np.float64(0.3))
    assert {key: x[key].dtype for key in x} == {key: start[key].dtype for key in start}


@pytest.mark.parametrize("name", METHODS)
def test_a_step_from_the_minimiser_stays_there(name):
    x, optimizer = {"w": jnp.array([1.0, 2]), "b": jnp.array(0.5)}, METHODS[name](0.3).as_optax()

    def step(x):
        return optimizer.update(
            jax.grad(loss)(x), optimizer.init(x), x, value=loss(x), value_fn=loss
        )

    assert_allclose(flat(jax.jit(step)(x)[0]), 0, atol=1e-15)


def test_optax_is_told_what_a_method_needs():
    for rule, needed in ((jaxgd.polyak(), "value=loss"), (jaxgd.backtracking(), "value_fn=")):
        optimizer = gd(rule).as_optax()
        extra = {"value": 1.0} if needed == "value_fn=" else {}
        with pytest.raises(ValueError, match=needed):
            optimizer.update(START, optimizer.init(START), START, **extra)
