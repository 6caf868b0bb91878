import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import predict_rate, theory
from jaxgd.theory.linearization import recurrence_or_nan
from tests import reference

EIGENVALUES = np.array([0.01, 0.2, 0.7, 1.0])


class TwoPoint(jaxgd.Method):
    """Heavy ball that keeps the last point."""

    step_size: float
    momentum: float

    def init(self, x, oracle):
        return x

    def step(self, x, before, oracle):
        point = x - self.step_size * oracle.grad + self.momentum * (x - before)
        return jaxgd.Step(point=point, state=x)


class LookAhead(TwoPoint):
    """Nesterov's method, with a gradient of its own at the extrapolated point."""

    def step(self, x, before, oracle):
        y = x + self.momentum * (x - before)
        return jaxgd.Step(point=y - self.step_size * oracle.function.evaluate(y).grad, state=x)


class DualAveraging(LookAhead):
    """Its state has a constant, which is an eigenvalue of 1 that x never shows."""

    def init(self, x, oracle):
        return x, 0 * x, x

    def step(self, x, state, oracle):
        first, total, before = state
        y = x + self.momentum * (x - before)
        total += y - x - self.step_size * oracle.function.evaluate(y).grad
        return jaxgd.Step(point=first + total, state=(first, total, x))


def jitted(optimizer):
    return optax.GradientTransformation(optimizer.init, jax.jit(optimizer.update))


@pytest.mark.parametrize(
    ("kind", "build"),
    [
        ("heavy_ball", optax.sgd),
        ("heavy_ball", optax.inject_hyperparams(optax.sgd)),
        ("heavy_ball", lambda *args: jitted(optax.inject_hyperparams(optax.sgd)(*args))),
        ("heavy_ball", lambda a, b: optax.chain(optax.ema(b, False), optax.scale(a / (b - 1)))),
        ("heavy_ball", lambda *args: jaxgd.preconditioned(optax.sgd(*args), "jacobi")),
        ("heavy_ball", TwoPoint),
        ("nesterov", lambda *args: optax.sgd(*args, nesterov=True)),
        ("nesterov", LookAhead),
        ("nesterov", DualAveraging),
    ],
)
def test_factors_are_derived_from_the_step(kind, build):
    for alpha, beta in [(1.1, 0.9), (1e-7, 0.5), (5.0, 0.0)]:
        truth = reference.root_moduli(kind, EIGENVALUES, alpha, beta)[:, 0]
        assert_allclose(theory.mode_factors(build(alpha, beta), EIGENVALUES), truth, 1e-11, 1e-13)


def decayed(rate, decay):
    return optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate))


def test_weight_decay_shifts_the_eigenvalues():
    slope = jax.jit(jax.grad(lambda d: predict_rate(decayed(0.1, d), [1, 5])))(2.0)
    assert predict_rate(decayed(0.1, 2.0), [1, 5]) == pytest.approx(0.7)
    assert slope == pytest.approx(-0.1)
    with pytest.raises(ValueError, match="not a two-term recurrence"):
        theory.forecast_steps(decayed(0.1, 2.0), [1, 5], 1e-3)


@pytest.mark.promotes("optax")
@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (optax.adam(0.1), "not linear"),
        (optax.rmsprop(0.1), "not linear"),
        (optax.chain(optax.clip(1e30), optax.sgd(0.1)), "not linear"),
        (optax.lbfgs(), "not linear"),
        (jaxgd.gd(jaxgd.backtracking()), "not linear"),
        (optax.sign_sgd(0.1), "at every scale"),
        (optax.scale(-np.array([0.1, 0.2, 0.3])), "every entry"),
        (optax.sgd(optax.piecewise_constant_schedule(0.1, {10**8: 0.5})), "counter"),
        (optax.inject_hyperparams(optax.sgd)(optax.cosine_decay_schedule(0.1, 99)), "counter"),
        (optax.noisy_sgd(0.1, key=0), "random key"),
        (jaxgd.averaged(jaxgd.gd(0.1)), "counter"),
        (jaxgd.newton(), "Hessian's entries"),
        (jaxgd.projected(jaxgd.gd(0.1), jaxgd.sets.box(0, 1)), "constraint"),
    ],
)
def test_no_number_where_there_is_no_rate(optimizer, reason):
    with pytest.raises(ValueError, match=f"no rate can be predicted.*{reason}"):
        predict_rate(optimizer, EIGENVALUES)
    assert np.isnan(recurrence_or_nan(optimizer)).all()


def test_methods_built_under_jit_and_vmap():
    def coefficients(rate, decay):
        inner = optax.sgd(rate, 0.5, nesterov=True)
        return jnp.stack(recurrence_or_nan(optax.chain(optax.add_decayed_weights(decay), inner)))

    found = jax.jit(jax.vmap(coefficients))(jnp.array([2, 1e-9, 2]), jnp.array([0, 0, 1e-12]))
    assert_allclose(found, [[3, 0.5, 1, 0], [1.5e-9, 0.5, 0.5e-9, 0], [np.nan] * 4], rtol=1e-14)
    assert jax.grad(lambda a: predict_rate(optax.sgd(a), [2, 5]))(0.1) == pytest.approx(-2)


def test_an_optimizer_that_tells_parameters_apart():
    def split(rate):
        return optax.multi_transform({0: optax.sgd(0.1), 1: optax.sgd(rate)}, {"a": 0, "b": 1})

    x = {"a": 0.0, "b": 0.0}
    problem = jaxgd.objective(lambda p: jnp.cosh(p["a"]) + p["b"] ** 2, x)
    assert predict_rate(split(0.1), problem, at=x) == pytest.approx(0.9)
    with pytest.raises(ValueError, match="every entry"):
        predict_rate(split(0.2), problem, at=x)


def test_a_large_problem_needs_a_converged_spectrum():
    def problem(kappa):
        weights = np.geomspace(1 / kappa, 1, 3000)
        return jaxgd.objective(lambda x, w: w @ jnp.cosh(x), np.ones(3000), args=(weights,))

    assert predict_rate(jaxgd.gd(1), problem(4), at=np.zeros(3000)) == pytest.approx(0.75)
    with pytest.raises(ValueError, match="did not converge"):
        predict_rate(jaxgd.gd(1), problem(1e9), at=np.zeros(3000))
