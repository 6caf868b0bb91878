"""The eigenvalues that a method sees in a problem."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxgd import capacity, checks, tracing, trees
from jaxgd.methods.base import Method
from jaxgd.methods.optax_bridge import as_method
from jaxgd.oracle import Oracle
from jaxgd.preconditioners import Preconditioner, as_preconditioner
from jaxgd.problems.base import MAX_EIGENBASIS_DIM, Modes, Problem, require_problem
from jaxgd.problems.objective import as_problem
from jaxgd.problems.quadratic import ROUNDING, ConstantHessian, Quadratic, mode_error, modes_of
from jaxgd.problems.training import Training
from jaxgd.theory.adaptive import Frozen, freeze
from jaxgd.theory.lanczos import extremes, quadrature
from jaxgd.trees import Params, Scalar, matmul

_WANTED = {"both": (True, True), "min": (True, False), "max": (False, True)}


class Spectrum(NamedTuple):
    """The extreme eigenvalues of a Hessian.

    Attributes:
        min: the least, or an estimate from above.
        max: the greatest, or an estimate from below.
        min_error: how far off `min` may be, converged or not.
        max_error: likewise.
        converged: the ends asked for are within the tolerance, or down to rounding.
        min_converged: that holds for `min`, asked for or not.
        products: how many Hessian products it took.
        eigenvalues: all of them in increasing order, if the Hessian was decomposed; else None.
        threshold: the `max` from which the optimizer is unstable, if one was given; else None.
    """

    min: Array
    max: Array
    min_error: Array
    max_error: Array
    converged: Array
    min_converged: Array
    products: Array | int
    eigenvalues: Array | None = None
    threshold: Array | None = None

    @property
    def kappa(self) -> Array:
        """The condition number: infinite if the Hessian is singular or indefinite, and NaN
        while the errors leave that open. See `kappa_bounds` for what is known then."""
        least, most = self.kappa_bounds
        undecided = jnp.where(self.min_converged | (least == jnp.inf), jnp.inf, jnp.nan)
        return jnp.where(most < jnp.inf, self.max / self.min, undecided)

    @property
    def kappa_bounds(self) -> tuple[Array, Array]:
        """The least and the greatest condition number that the errors allow."""
        low = self.min - self.min_error
        return (
            jnp.where(self.min <= 0, jnp.inf, self.max / self.min),
            jnp.where(low <= 0, jnp.inf, (self.max + self.max_error) / low),
        )


def spectrum(
    problem: Problem | Callable[[Params], Any],
    x: Params = None,
    *,
    preconditioner: Any = None,
    optimizer: Any = None,
    opt_state: Any = None,
    which: Literal["both", "min", "max"] = "both",
    exact: bool | None = None,
    tol: Scalar | None = None,
    max_products: int | None = None,
    seed: int = 0,
) -> Spectrum:
    """The extreme eigenvalues of the Hessian H at `x`, or at the start. Works under `jit`.

    Args:
        problem: a problem, or a plain function if `x` is given.
        x: the point.
        preconditioner: an M, to get the eigenvalues of MH.
        optimizer: with `opt_state`, it gives the M of its last step, and the `threshold`.
        opt_state: the optimizer's state.
        which: the ends that must converge. "max" is far cheaper on a neural network.
        exact: decompose the Hessian, or else run Lanczos on its products, in the memory of a few
            copies of x. By default, exact if it is diagonal or has at most 2,048 unknowns.
        tol: the relative error at which Lanczos stops; 1e-6 in float64 and otherwise 1e-4.
        max_products: its budget; 1,000, or up to 100,000 for a quadratic, by its size.
        seed: draws its start. Each error bound fails for one start in 10,000 at most.

    >>> import jaxgd
    >>> print(jaxgd.spectrum(jaxgd.quadratic([[3, 1], [1, 3]])).kappa.round(6))
    2.0
    """
    problem, point, M = _arguments(problem, x, preconditioner, optimizer, opt_state)
    if which not in _WANTED:
        raise ValueError(f"which must be one of {', '.join(_WANTED)}, not {which!r}")
    if tol is None:
        tol = 1e-6 if trees.epsilon(point) < 1e-10 else 1e-4
    if max_products is None:
        affordable = 10**9 // trees.size(point) if isinstance(problem, ConstantHessian) else 0
        max_products = min(max(affordable, 1000), 100_000)
    tol, seed = checks.at_least("tol", tol, 0), checks.whole_number("seed", seed, 0)
    max_products = checks.whole_number("max_products", max_products, 1)

    if M is None and exact is not False and (basis := problem.eigenbasis()) is not None:
        eigenvalues = jnp.sort(basis.modes.eigenvalues)
        size = trees.max_abs(eigenvalues)
        # Least squares is decomposed through its data, which keeps more of the small ones.
        scale = size if isinstance(problem, Quadratic) else jnp.sqrt(size) * eigenvalues**0.5
        rounding = jnp.where(basis.modes.coupled, basis.modes.epsilon * scale, 0)
        return _complete(eigenvalues, rounding, 0)
    if trees.size(point) <= MAX_EIGENBASIS_DIM if exact is None else exact:
        found = _dense(problem, point, M)
    else:
        found = _iterated(problem, point, M, tol, max_products, _WANTED[which], jnp.asarray(seed))
    return found._replace(threshold=M.threshold) if isinstance(M, Frozen) else found


def _arguments(
    problem: Any, x: Params, preconditioner: Any, optimizer: Any, opt_state: Any
) -> tuple[Problem, Params, Preconditioner | None]:
    """The traced problem, the point and M."""
    problem = problem if isinstance(problem, Problem) else as_problem(problem, x, name="x")
    point = problem.start if x is None else problem.params(x)
    problem = problem.traced(point)
    if optimizer is None and opt_state is None:
        return problem, point, None if preconditioner is None else as_preconditioner(preconditioner)
    if optimizer is None or opt_state is None or preconditioner is not None:
        raise TypeError(
            "optimizer and opt_state go together, in place of preconditioner: a state does not "
            "hold its optimizer's settings"
        )
    M = _frozen(as_method(optimizer), problem, point, opt_state)
    if not checks.is_traced(M) and jnp.isnan(M.threshold):
        raise ValueError(
            "the optimizer has no preconditioner: it has taken no step yet, its learning rate is "
            "zero, or its step is not a rescaled gradient with momentum"
        )
    return problem, point, M


@tracing.jit
def _frozen(method: Method, problem: Problem, x: Params, state: Any) -> Frozen:
    def update(x: Params, grad: Params, state: Any) -> tuple[Params, Any]:
        step = method.checked_step(x, state, Oracle(grad, problem.value(x), problem))
        return step.applied_to(x)[1], step.state

    return freeze(update, x, state)


def _complete(eigenvalues: Array, rounding: Array, products: int) -> Spectrum:
    errors = jnp.broadcast_to(ROUNDING * rounding, eigenvalues.shape)
    finite = jnp.isfinite(eigenvalues).all()
    return Spectrum(
        eigenvalues[0],
        eigenvalues[-1],
        errors[0],
        errors[-1],
        finite,
        finite,
        products,
        eigenvalues,
    )


@tracing.jit
def _dense(problem: Problem, x: Params, M: Preconditioner | None) -> Spectrum:
    eigenvalues = jnp.linalg.eigvalsh(_congruent(problem, x, M)[0])
    return _complete(eigenvalues, trees.epsilon(x) * trees.max_abs(eigenvalues), eigenvalues.size)


@tracing.jit
def _iterated(
    problem: Problem,
    x: Params,
    M: Preconditioner | None,
    tol: Scalar,
    max_products: int,
    wanted: tuple[bool, bool],
    seed: Array | int,
) -> Spectrum:
    product, start = _operator(problem, x, M), _random_start(x, seed)
    ends, products = extremes(product, start, trees.epsilon(x), tol, max_products, wanted)
    converged = jnp.all(ends.converged | ~jnp.array(wanted))
    (least, greatest), (below, above) = ends.values, ends.errors
    return Spectrum(least, greatest, below, above, converged, ends.converged[0], products)


def _operator(problem: Problem, x: Params, M: Preconditioner | None) -> Callable[[Array], Array]:
    """The product with √M·H·√M, on flat vectors."""
    flat, unravel = trees.ravel_real(x)
    root: Any = 1
    if M is not None:
        if not M.is_diagonal:
            raise ValueError(
                "a preconditioner that is not diagonal needs the whole Hessian: "
                "spectrum(..., exact=True)"
            )
        weights = M.apply(M.fit(problem.start, lambda: problem), unravel(jnp.ones_like(flat)))
        root = jnp.sqrt(trees.flat(weights))
    return lambda v: root * trees.flat(problem.hvp(x, unravel(root * v)))


def _random_start(x: Params, seed: Array | int, number: Array | int = 0) -> Array:
    # Folded, so that it is not the vector that the user drew from the same small seed.
    key, flat = jax.random.fold_in(jax.random.key(seed), 0x1A2C205 + number), trees.flat(x)
    return jax.random.normal(key, flat.shape, flat.dtype)


class SpectralDensity(NamedTuple):
    """An estimate of how the eigenvalues are distributed: a quadrature rule for each probe.

    Attributes:
        nodes: a row for each probe, in increasing order.
        weights: the share of the eigenvalues that each node stands for. A row adds up to 1.
        unknowns: the number of eigenvalues.
        threshold: the eigenvalue from which the optimizer is unstable, if one was given.
    """

    nodes: Array
    weights: Array
    unknowns: Array | int
    threshold: Array | None = None

    def mean(self, fn: Callable[[Array], Array] = lambda eigenvalue: eigenvalue) -> Array:
        """The mean of `fn` over the eigenvalues. Times `unknowns`, it is the trace of fn(H)."""
        return jnp.sum(self.weights * fn(self.nodes).astype(self.weights.dtype)) / len(self.nodes)


def spectral_density(
    problem: Problem | Callable[[Params], Any],
    x: Params = None,
    *,
    preconditioner: Any = None,
    optimizer: Any = None,
    opt_state: Any = None,
    steps: int = 64,
    probes: int = 8,
    seed: int = 0,
) -> SpectralDensity:
    """The distribution of the Hessian's eigenvalues, by stochastic Lanczos quadrature.

    It takes `steps`·`probes` Hessian products and the memory of a few copies of x, and works under
    `jit`. The arguments up to `opt_state` are those of `spectrum`.

    Args:
        steps: nodes for each probe. More of them resolve finer detail.
        probes: random vectors. A share of the eigenvalues is off by about 1/√(probes·unknowns).
        seed: draws them.

    >>> import jaxgd
    >>> density = jaxgd.spectral_density(jaxgd.quadratic([1] * 900 + [5] * 100), steps=8)
    >>> print(f"{density.mean(lambda eigenvalue: eigenvalue > 3):.2f}")
    0.10
    """
    problem, point, M = _arguments(problem, x, preconditioner, optimizer, opt_state)
    steps, probes = checks.size("steps", steps), checks.size("probes", probes)
    advice = "lower steps or probes"
    capacity.require(8 * steps * (4 * steps + 2 * probes), "the quadrature rules", advice)
    traced_seed = jnp.asarray(checks.whole_number("seed", seed, 0))
    nodes, weights = _quadratures(problem, point, M, steps, probes, traced_seed)
    threshold = M.threshold if isinstance(M, Frozen) else None
    return SpectralDensity(nodes, weights, sum(map(len, trees.real_vectors(point))), threshold)


@tracing.jit
def _quadratures(
    problem: Problem, x: Params, M: Preconditioner | None, steps: int, probes: int, seed: Array
) -> tuple[Array, Array]:
    product = _operator(problem, x, M)

    def probe(number: Array) -> tuple[Array, Array]:
        # Random signs weigh the coordinates alike, which leaves less variance than normal entries.
        normal = _random_start(x, seed, number)
        return quadrature(product, jnp.copysign(jnp.ones_like(normal), normal), steps)

    return jax.lax.map(probe, jnp.arange(probes, dtype=jnp.uint32))


class _Sharpness(eqx.Module):
    """`own` is the problem that the user named. A run offers its own as `problem`."""

    own: Problem | None
    tol: Scalar
    max_products: int

    def _at(self, x: Params, state: Any, offered: Problem | None) -> tuple[Problem, Params]:
        if (problem := offered if self.own is None else self.own) is None:
            raise TypeError("outside a run, sharpness needs its problem: sharpness(problem)")
        point = problem.params(x)
        if state is not None and isinstance(problem, Training):
            problem = problem.with_state(state)
        return problem.traced(point), point

    def _greatest(self, problem: Problem, point: Params, M: Preconditioner | None) -> Array:
        found = _iterated(problem, point, M, self.tol, self.max_products, _WANTED["max"], 0)
        return jnp.where(found.converged, found.max, jnp.nan)


class _PlainSharpness(_Sharpness):
    def __call__(self, x: Params, state: Any = None, *, problem: Problem | None = None) -> Array:
        return self._greatest(*self._at(x, state, problem), None)


class _PreconditionedSharpness(_Sharpness):
    def __call__(
        self,
        x: Params,
        state: Any = None,
        *,
        optimizer: Any,
        opt_state: Any,
        problem: Problem | None = None,
    ) -> dict[str, Array]:
        problem, point = self._at(x, state, problem)
        M = _frozen(as_method(optimizer), problem, point, opt_state)
        return {"max": self._greatest(problem, point, M), "threshold": M.threshold}


def sharpness(
    problem: Problem | None = None,
    *,
    preconditioned: bool = False,
    tol: Scalar = 1e-3,
    max_products: int = 500,
) -> Callable[..., Any]:
    """A metric: the greatest eigenvalue of the Hessian at x, or NaN if it has not converged.

    Args:
        problem: whose Hessian it is. By default the run's own, on the sample that it is judged on.
        preconditioned: take the Hessian as the run's optimizer rescales it, and return a dict: the
            eigenvalue as "max", and as "threshold" the level from which that optimizer is unstable.
            Both are NaN where it has no preconditioner, as Adam has none before its first step.
            In your own loop, call the metric with `optimizer=` and `opt_state=`.
        tol: the bound on its relative error; the error itself is usually far less.
        max_products: the budget for one point.

    >>> import jaxgd
    >>> problem = jaxgd.objective(lambda x: x**4 / 12, 2.0)
    >>> metrics = {"sharpness": jaxgd.sharpness(problem)}
    >>> run = jaxgd.solve(problem, jaxgd.gd(3 / 8), steps=1, metrics=metrics, history="sharpness")
    >>> print(run.history["sharpness"].round(4))
    [4. 1.]
    """
    return (_PreconditionedSharpness if preconditioned else _PlainSharpness)(
        None if problem is None else require_problem(problem),
        checks.at_least("tol", tol, 0),
        checks.whole_number("max_products", max_products, 1),
    )


def _congruent(problem: Problem, x: Params, M: Preconditioner | None) -> tuple[Array, Array | None]:
    """CᵀHC and C, where M = CCᵀ."""
    hessian = problem.hessian(x)
    if M is None:
        return hessian, None
    matrix = M.matrix(problem.start, problem)
    factor = jnp.sqrt(matrix) if M.is_diagonal else jnp.linalg.cholesky(matrix)
    return matmul(factor.T, matmul(hessian, factor)), factor


def eigenpairs(
    problem: Problem, x: Params, M: Preconditioner | None
) -> tuple[Array, Array, Scalar]:
    """MH's eigenvalues at x, its eigenvectors as columns, and how M magnifies rounding."""
    hessian, factor = _congruent(problem, x, M)
    eigenvalues, rotation = jnp.linalg.eigh(hessian)
    if factor is None:
        return eigenvalues, rotation, 1.0
    # Rounding works entry by entry, so only what M does beyond rescaling them magnifies it.
    skew = jnp.linalg.cond(factor / jnp.linalg.norm(factor, axis=1, keepdims=True))
    return eigenvalues, matmul(factor, rotation), skew**2


def modes_under(
    problem: Problem, preconditioner: Preconditioner | None
) -> tuple[Modes | None, Array | None]:
    """The modes of a run on a quadratic and, if preconditioned, their directions as columns."""
    if preconditioner is None:
        basis = problem.eigenbasis()
        return None if basis is None else basis.modes, None
    if not isinstance(problem, ConstantHessian) or problem.x0.size > MAX_EIGENBASIS_DIM:
        return None, None
    return _preconditioned_modes(problem, preconditioner)


@tracing.jit
def _preconditioned_modes(problem: Problem, preconditioner: Preconditioner) -> tuple[Modes, Array]:
    x = problem.start
    eigenvalues, shapes, magnified = eigenpairs(problem, x, preconditioner)
    gradient, at_zero = (matmul(problem.evaluate(point).grad, shapes) for point in (x, 0 * x))
    modes = modes_of(eigenvalues, gradient, jnp.linalg.solve(shapes, x), trees.norm(at_zero), 1)

    def in_modes(v: Array) -> Array:
        return matmul(problem.hvp(x, matmul(shapes, v)), shapes)

    error = mode_error(modes, jnp.eye(x.size, dtype=x.dtype), in_modes, gradient)
    return modes._replace(epsilon=modes.epsilon * magnified, error=error), shapes
