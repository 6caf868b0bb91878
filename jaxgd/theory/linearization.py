"""The linear map that one step of any optimizer is on a quadratic, if it is one.

Trying values cannot show that there is no clipping at some scale, or no decay after a million
steps. So the traced step is read first: its derivative must not be computed from x, and whatever
else in the state it uses must stand still. Trial runs then give the coefficients.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd import checks, trees
from jaxgd.methods.base import Method, Recurrence
from jaxgd.methods.optax_bridge import as_method
from jaxgd.preconditioners import Preconditioner, as_preconditioner
from jaxgd.theory.periods import one_period
from jaxgd.theory.stepping import ModalQuadratic, Position, first_position, next_position
from jaxgd.tracing import jaxprs
from jaxgd.trees import Params

Sources = frozenset[int]


def sources(fn: Callable[[list[Any]], list[Any]], inputs: list[Any]) -> list[Sources]:
    """For each output, the positions of its inputs. Loops and branches may add too many."""
    return jaxprs.sources(
        jax.make_jaxpr(fn)(inputs).jaxpr, [frozenset([i]) for i in range(len(inputs))]
    )


def upstream(graph: Sequence[Sources], nodes: Iterable[int]) -> Sources:
    """`nodes` and all that reaches them when the function is applied again and again."""
    found = frozenset(nodes)
    while (wider := found.union(*(graph[node] for node in found))) != found:
        found = wider
    return found


_PULLS = np.array([0, 0.37, 1.3])  # the trial curvatures, times the first step's size
_SCALES = np.array([1e-10, 1, 1e10])
_NONLINEAR = "its step is not linear in the gradient, as with Adam, clipping or a line search"
_VARYING = "its step changes with a counter or a random key, as under any schedule but periodic()"
_UNEVEN = "its step is not the same linear map for every entry of x and at every scale"


class NoRate(ValueError):
    """The method has no fixed linear rate."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"no rate can be predicted for this method: {reason}")


def _unconditioned(method: Method) -> Method:
    """A preconditioner changes the eigenvalues, not what the method does with them."""
    return jax.tree.map(
        lambda node: as_preconditioner(lambda g: g) if isinstance(node, Preconditioner) else node,
        method,
        is_leaf=lambda node: isinstance(node, Preconditioner),
    )


@jax.jit
def _growth(matrix: Array, start: Array) -> Array:
    """The largest modulus among the eigenvalues that show in the first entry of matrixᵏ·start."""
    roots, vectors = jnp.linalg.eig(lax.stop_gradient(matrix))
    inverse = jnp.linalg.inv(vectors)
    shares = vectors[0] * trees.matmul(inverse, start.astype(vectors.dtype))
    # First-order perturbation adds nothing to the roots, and gives them a derivative.
    change = (matrix - lax.stop_gradient(matrix)).astype(vectors.dtype)
    roots += jnp.diag(trees.matmul(jnp.nan_to_num(inverse), trees.matmul(change, vectors)))
    # Rounding moves some of a root's share to its close neighbours.
    gaps = (abs(roots[:, None] - roots[None, :]) + jnp.eye(len(roots))).min(axis=1)
    noise = jnp.minimum(100 * trees.epsilon(start) / gaps, trees.epsilon(start) ** 0.4)
    return jnp.where(abs(shares) < noise, 0, abs(roots)).max()


@jax.jit
def _only_candidate(steps: Array) -> tuple[Recurrence, Array]:
    """The `Recurrence` that answers the gradients 1, 0, 0 with these steps, and curvatures that
    put it to the test."""
    first, second, third = steps[:, 0]
    noise = 4 * trees.epsilon(first) * abs(first)
    has_momentum = abs(second) > noise
    momentum = jnp.where(has_momentum, third / jnp.where(has_momentum, second, 1), 0)
    lag = second - momentum * first
    candidate = Recurrence(-first, momentum, jnp.where(abs(lag) > noise, lag, 0))
    return candidate, _PULLS.astype(first.dtype) / jnp.where(first == 0, 1, abs(first))


@functools.partial(jax.jit, static_argnums=1)
def _trials(curvatures: Array, size: int) -> tuple[Array, Array]:
    """A row per run: each curvature alone from all ones, then a mixture from uneven starts."""
    entries = np.arange(size)
    mixture = jnp.tile(curvatures[entries % len(_PULLS)], (len(_SCALES), 1))
    uneven = np.outer(_SCALES, np.cos(entries) + 1.5 * (-1) ** entries)
    starts = jnp.asarray(np.r_[np.ones((len(_PULLS), size)), uneven], curvatures.dtype)
    return jnp.concatenate([jnp.outer(curvatures, jnp.ones(size)), mixture]), starts


@jax.jit
def _judge(
    candidate: Recurrence, curvatures: Array, starts: Array, runs: Array
) -> tuple[Array, Recurrence]:
    """Whether all entries evolve alone and alike; and `candidate` if they follow it, else NaN."""
    count, eps = len(_PULLS), trees.epsilon(runs)
    alone, mixed = runs[:count, :, 0].T, runs[count:] / starts[count:, None, :]
    size, kinds = 1 + abs(alone).max(), np.arange(runs.shape[-1]) % count
    even = abs(mixed - alone[None, :, kinds]).max() <= 1000 * eps * size

    def earlier(rows: Array) -> Array:
        return jnp.pad(rows, ((1, 0), (0, 0)))[:-1]

    gain, momentum, lag, _ = candidate
    grad = curvatures[None, :] * (1 + jnp.cumsum(earlier(alone), axis=0))
    law = momentum * earlier(alone) - gain * grad + lag * earlier(grad)
    # Without curvature it must stay put: that shows even a slight weight decay.
    fits = (abs(alone - law).max() <= 64 * eps * size) & (abs(alone[0, 0]) <= 2 * eps)
    return even, Recurrence(*(jnp.where(fits, c, jnp.nan) for c in candidate))


class Linearized:
    """A method's own step, studied on test quadratics. Raises `NoRate`; where only traced values
    could tell, the results are NaN instead.

    Args:
        like: parameters with the structure that the method expects; a vector by default.

    Attributes:
        recurrence: the closed form, or NaN if the step is linear in some other way.
    """

    def __init__(self, method: Any, like: Params = None) -> None:
        self._method = _unconditioned(as_method(method))
        if self._method.feasible_set() is not None:
            raise NoRate("a constraint makes it depend on which bounds are active")
        if self._method.added_penalty() is not None:
            raise NoRate("a penalty makes it depend on which entries are zero")
        like = np.ones(len(_PULLS)) if like is None else like
        self._ones = jax.tree.map(lambda leaf: jnp.ones(jnp.shape(leaf)), like)
        self._valid: Any = True
        try:
            self._read_step()
            self.recurrence = self._fit()
        except NoRate:
            raise
        except Exception as error:  # foreign code, given parameters that it may not expect
            raise NoRate(f"a trial step on a quadratic failed: {error}") from error

    def _require(self, holds: Any, reason: str) -> None:
        if not checks.is_traced(holds) and not holds:
            raise NoRate(reason)
        self._valid &= holds

    def _quadratic(self, curvature: Any, slope: float = 0.0) -> ModalQuadratic:
        return ModalQuadratic(trees.scale(curvature, self._ones), slope)

    def _leaves(self, quadratic: ModalQuadratic, x: Params) -> list[Any]:
        return jax.tree.leaves(first_position(self._method, quadratic, x))

    def _advance(self, quadratic: ModalQuadratic, leaves: list[Any]) -> list[Any]:
        return jax.tree.leaves(
            next_position(self._method, quadratic, jax.tree.unflatten(self._shape, leaves))[0]
        )

    def _replaced(self, leaves: list[Any], moving: list[Any]) -> list[Any]:
        new = dict(zip(self._moving, moving, strict=True))
        return [new.get(index, leaf) for index, leaf in enumerate(leaves)]

    def _read_step(self) -> None:
        """Find the leaves of a `Position` that make up the linear system."""
        quadratic, (x, x_shape) = self._quadratic(1.0), jax.tree.flatten(self._ones)
        leaves, self._shape = jax.tree.flatten(first_position(self._method, quadratic, self._ones))
        graph = sources(functools.partial(self._advance, quadratic), leaves)
        at_start = sources(lambda x: self._leaves(quadratic, jax.tree.unflatten(x_shape, x)), x)
        used = sorted(upstream(graph, range(len(x))))
        self._moving = [i for i in used if any(at_start[j] for j in upstream(graph, [i]))]
        moving = [jnp.asarray(leaves[i]) for i in self._moving]
        if not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in moving):
            raise NoRate(_NONLINEAR)

        def advance(moving: list[Any]) -> list[Any]:
            ahead = self._advance(quadratic, self._replaced(leaves, moving))
            return [ahead[i] for i in self._moving]

        if any(sources(lambda at: jax.jvp(advance, (at,), (moving,))[1], moving)):
            raise NoRate(_NONLINEAR)
        if standing := [i for i in used if i not in self._moving]:
            ahead = self._advance(quadratic, leaves)
            for index in standing:
                self._require(jnp.all(ahead[index] == leaves[index]), _VARYING)

    def _steps(self, quadratics: list[ModalQuadratic], x: Params) -> Array:
        """One step on each function in turn, as rows."""
        at: Position = first_position(self._method, quadratics[0], x)
        rows = []
        for quadratic in quadratics:
            at, change = next_position(self._method, quadratic, at)
            rows.append(change)
        return jnp.stack(rows)

    def _fit(self) -> Recurrence:
        impulse = [self._quadratic(0.0, slope) for slope in (1.0, 0.0, 0.0)]
        candidate, curvatures = _only_candidate(self._steps(impulse, trees.scale(0.0, self._ones)))
        ones, unravel = trees.ravel_real(self._ones)
        # Two linear recurrences that agree for as long as their orders add up to always will.
        length = len(self._moving) // len(jax.tree.leaves(self._ones)) + 4

        def run(curvature: Array, x: Array) -> Array:
            return self._steps([ModalQuadratic(unravel(curvature))] * length, unravel(x))

        quadratics, starts = _trials(curvatures, ones.size)
        even, recurrence = _judge(candidate, curvatures, starts, jax.vmap(run)(quadratics, starts))
        self._require(even, _UNEVEN)
        return Recurrence(*(jnp.where(self._valid, c, jnp.nan) for c in recurrence))

    def factors(self, eigenvalues: Any) -> Array:
        """For each curvature, the largest eigenvalue of the step that shows in x."""

        def firsts(leaves: list[Any]) -> Array:
            return jnp.stack([jnp.ravel(leaves[i])[:1].sum() for i in self._moving])

        def factor(curvature: Array) -> Array:
            quadratic = self._quadratic(curvature)
            leaves = self._leaves(quadratic, self._ones)

            def advance(values: Array) -> Array:
                moving = [jnp.full_like(leaves[i], values[k]) for k, i in enumerate(self._moving)]
                return firsts(self._advance(quadratic, self._replaced(leaves, moving)))

            return _growth(jax.vmap(advance)(jnp.eye(len(self._moving))).T, firsts(leaves))

        eigenvalues = jnp.asarray(eigenvalues, float)
        factors = jax.vmap(factor)(eigenvalues.ravel()).reshape(eigenvalues.shape)
        return jnp.where(self._valid, factors, jnp.nan)


def declared_recurrence(method: Any) -> Recurrence | None:
    return as_method(method).recurrence()


def recurrence_or_nan(method: Any, like: Params = None) -> Recurrence:
    """One method's `Recurrence`: as declared, or else derived from its step; NaN if none fits.

    Works under `jit` and `vmap`, on a method built inside them too. The NaN are plain floats if
    the form of the step rules it out, whatever the values of its hyperparameters.
    """
    try:
        return declared_recurrence(method) or Linearized(method, like).recurrence
    except NoRate:
        return Recurrence(np.nan, np.nan, np.nan, np.nan)


def recurrence_of(method: Any) -> Recurrence:
    """The method's closed form: as declared, or else derived from its step."""
    if one_period(method) is not None:
        raise ValueError("this needs constant coefficients, but the method's are periodic")
    recurrence = declared_recurrence(method) or Linearized(method).recurrence
    if declared_recurrence(method) is None and not checks.is_traced(recurrence):
        if np.isnan(recurrence.gain):
            raise ValueError(
                "this method is linear, but not a two-term recurrence in the gradient: "
                "only predict_rate and mode_factors apply to it"
            )
        return Recurrence(*map(float, recurrence))
    return recurrence
