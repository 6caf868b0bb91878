import sys

import jax
import numpy as np
import optax
import pytest
from PEPit import PEP
from PEPit.examples.unconstrained_convex_minimization import wc_robust_momentum
from PEPit.functions import SmoothStronglyConvexFunction

import jaxgd
from jaxgd import gd, heavy_ball, nesterov, periodic, triple_momentum, tuned
from jaxgd.methods.base import Recurrence
from jaxgd.theory import worst_case, worst_case_rate
from jaxgd.theory.periods import one_period


@pytest.mark.parametrize(
    ("family", "kappa", "on_quadratics", "certified"),
    [
        (gd, 10, 0.8182, 0.8182),
        (heavy_ball, 4, 0.3333, 0.5894),
        (heavy_ball, 10, 0.5195, 0.8602),
        (heavy_ball, 25, 0.6667, np.nan),
        (nesterov, 10, 0.6838, 0.7518),
        (nesterov, 100, 0.9, 0.9279),
        (triple_momentum, 10, 0.6838, 0.6838),
        (triple_momentum, 100, 0.9, 0.9),
    ],
)
def test_worked_values(family, kappa, on_quadratics, certified):
    method = tuned(family, 1, kappa, **{"textbook": True} if family is nesterov else {})
    assert jaxgd.predict_rate(method, [1, kappa]) == pytest.approx(on_quadratics, abs=5e-5)
    assert worst_case_rate(method, 1, kappa) == pytest.approx(certified, abs=6e-5, nan_ok=True)


@pytest.mark.parametrize("kappa", [1.5, 1e6])
def test_a_known_rate_is_approached_from_above_in_any_units(kappa):
    rate = worst_case_rate(tuned(triple_momentum, 1e-9, kappa * 1e-9), 1e-9, kappa * 1e-9)
    assert 0.999 < (1 - rate) * kappa**0.5 <= 1


@pytest.mark.parametrize("step", [0.0, -0.1, 2.0, 2.1, 1e200])
def test_a_step_that_does_not_converge_has_no_rate(step):
    assert np.isnan(worst_case_rate(gd(step), 0.1, 1))


def test_a_recurrence_derived_from_the_step():
    method = optax.sgd(1.0, momentum=(10**0.5 - 1) / (10**0.5 + 1), nesterov=True)
    assert worst_case_rate(method, 0.1, 1) == pytest.approx(0.7518, abs=6e-5)


def pepit_distance(step_sizes, momenta, mu):
    """The worst ‖x − x*‖ after these steps of heavy ball from a distance of 1, with L = 1."""
    problem = PEP()
    function = problem.declare_function(SmoothStronglyConvexFunction, mu=mu, L=1)
    minimiser, x = function.stationary_point(), problem.set_initial_point()
    problem.set_initial_condition((x - minimiser) ** 2 <= 1)
    buffer = 0 * x
    for size, momentum in zip(step_sizes, momenta, strict=True):
        buffer = function.gradient(x) + momentum * buffer
        x = x - size * buffer
    problem.set_performance_metric((x - minimiser) ** 2)
    return problem.solve(verbose=0, solver="CLARABEL") ** 0.5


class Declared(jaxgd.Method):
    coefficients: Recurrence

    def recurrence(self):
        return self.coefficients

    def step(self, x, state, oracle):
        raise NotImplementedError


def test_robust_momentum_agrees_with_pepit():
    """The method of Cyrus, Hu, Van Scoy and Lessard (2018), between GD and triple momentum."""
    kappa, blend = 20, 0.3
    rho = blend * (1 - 1 / kappa) + (1 - blend) * (1 - kappa**-0.5)
    alpha, beta = kappa * (1 - rho) ** 2 * (1 + rho), kappa * rho**3 / (kappa - 1)
    gamma = beta / alpha
    method = Declared(Recurrence(alpha * (1 + gamma), beta, alpha * gamma))
    squared = wc_robust_momentum(1 / kappa, 1, blend, solver="CLARABEL", verbose=-1)[0]
    assert worst_case_rate(method, 1 / kappa, 1) == pytest.approx(squared**0.5, abs=2e-5)


@pytest.mark.parametrize("sizes", [[0.7], [1.4, 1.9, 1.4, 3.0]])
def test_periodic_steps_agree_with_pepit(sizes):
    rate = worst_case_rate(gd(periodic(sizes)), 0.15, 1)
    worst = pepit_distance(sizes, [0] * len(sizes), 0.15)
    assert rate ** len(sizes) == pytest.approx(worst, rel=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_periodic_momentum_agrees_with_the_slope_of_pepits_worst_cases():
    sizes, momenta = [1.2, 1.9], [0.45, 0.2]
    rate = worst_case_rate(heavy_ball(periodic(sizes), periodic(momenta)), 0.08, 1)
    early, late = (
        pepit_distance(*(np.resize(v, n) for v in (sizes, momenta)), 0.08) for n in (12, 24)
    )
    assert rate == pytest.approx((late / early) ** (1 / 12), abs=3e-3)


def test_a_period_with_momentum_takes_the_methods_own_steps():
    method = heavy_ball(periodic([0.3, 0.9, 0.5]), periodic([0.6, 0.0, 0.2]))
    x = jaxgd.solve(lambda x: x**4 / 4, method, x0=1.0, steps=7, history="x").history["x"]
    x = np.asarray(x)
    for k, (gain, momentum, lag, _) in enumerate(worst_case.steps_of(one_period(method)), 3):
        law = x[k] - gain * x[k] ** 3 + lag * x[k - 1] ** 3 + momentum * (x[k] - x[k - 1])
        assert x[k + 1] == pytest.approx(law, 1e-12)


def test_the_solver_is_not_trusted(monkeypatch):
    method, propose, proofs = tuned(heavy_ball, 1, 10), worst_case._propose, []

    def repeat_the_first_proof(conditions):
        proofs.append(proofs[0] if proofs else propose(conditions))
        return proofs[0]

    monkeypatch.setattr(worst_case, "_propose", repeat_the_first_proof)
    assert 0.8603 < worst_case_rate(method, 1, 10) < 1
    assert np.isnan(worst_case_rate(tuned(heavy_ball, 1, 25), 1, 25))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: worst_case_rate(gd(jaxgd.backtracking()), 1, 2), "no rate can be predicted"),
        (lambda: worst_case_rate(gd(periodic([1.0] * 16 + [2.0])), 1, 2), "at most 16 steps"),
        (lambda: worst_case_rate(gd(1), 0, 2), "mu must be"),
        (lambda: worst_case_rate(gd(1), 3, 2), "must not exceed"),
        (lambda: jax.jit(lambda a: worst_case_rate(gd(a), 1, 2))(1.0), "outside jit"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_without_cvxpy(monkeypatch):
    worst_case._program.cache_clear()
    monkeypatch.setitem(sys.modules, "cvxpy", None)
    with pytest.raises(ImportError, match=r"jaxgd\[worst-case\]"):
        worst_case_rate(gd(1), 1, 2)
