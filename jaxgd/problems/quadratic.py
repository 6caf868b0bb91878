"""Quadratics: given by a matrix, or made to have a chosen condition number."""

import abc
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg
from jax import Array

from jaxgd import capacity, checks, tracing, trees
from jaxgd.krylov import Correction
from jaxgd.oracle import Evaluation
from jaxgd.problems import data
from jaxgd.problems.base import MAX_EIGENBASIS_DIM, Eigenbasis, Modes
from jaxgd.problems.matrices import Diagonal, Operator, Stored
from jaxgd.problems.vector import VectorProblem, start_vector
from jaxgd.scaling import Scaling
from jaxgd.trees import Scalar, matmul

ROUNDING = 8
"""What a decomposition leaves below this many epsilons of the whole is taken for zero."""


class ConstantHessian(VectorProblem):
    """What quadratics and least squares share: an eigenbasis."""

    is_quadratic: ClassVar[bool] = True

    @property
    def is_diagonal(self) -> bool:
        return isinstance(self.matrix, Diagonal)

    def eigenbasis(self) -> Eigenbasis | None:
        rows, dim = self.matrix.shape
        if not self.is_diagonal and (dim > MAX_EIGENBASIS_DIM or rows * dim > 2**26):
            return None
        return _eigenbasis(self)

    def with_minimiser(self) -> Self:
        """Where there are many minimisers, the one nearest the start."""
        if self.minimiser is not None:
            return self
        basis = self.eigenbasis()
        if basis is None:
            error = self.reported(
                self.correction(self.start, self.evaluate(self.start).grad).vector
            )
        else:
            eigenvalues, gradient = basis.modes[:2]
            error = jnp.where(gradient == 0, 0, gradient / eigenvalues)
            error = error if basis.vectors is None else matmul(basis.vectors, error)
        return dataclasses.replace(self, minimiser=self.x0 - error)

    def points_in(self, vectors: Array) -> tuple[Array, Array | None]:
        """The start and the minimiser in another basis."""
        minimiser = None if self.minimiser is None else matmul(self.params(self.minimiser), vectors)
        return matmul(self.start, vectors), minimiser

    @abc.abstractmethod
    def diagonalised(self) -> "Diagonalised": ...

    @abc.abstractmethod
    def at_rest(self, modes: Array) -> Self:
        """This diagonal problem with no gradient at its start in the chosen modes."""


class Diagonalised(NamedTuple):
    problem: ConstantHessian
    vectors: Array | None
    data_norm: Array  # of the gradient's constant term
    exposure: Scalar = 1  # each mode's share in the rounding error of the gradient


@tracing.jit
def _eigenbasis(problem: ConstantHessian) -> Eigenbasis:
    diagonal, vectors, data_norm, exposure = problem.diagonalised()
    x0 = diagonal.start
    eigenvalues, gradient = diagonal.hvp(x0, jnp.ones_like(x0)), diagonal.evaluate(x0).grad
    modes = modes_of(eigenvalues, gradient, x0, data_norm, None if vectors is None else exposure)
    hvp, at_start = partial(problem.hvp, problem.start), problem.evaluate(problem.start).grad
    modes = modes._replace(error=mode_error(modes, vectors, hvp, at_start))
    if vectors is None:
        return Eigenbasis(diagonal, None, modes)
    # The rotation's rounding must not seed a stiff mode that the start lacks: it could explode.
    stiff = jnp.abs(eigenvalues) > trees.max_abs(eigenvalues) / 16
    diagonal = diagonal.at_rest(stiff & (modes.gradient == 0))
    diagonal = dataclasses.replace(diagonal, rotation=vectors)
    return Eigenbasis(diagonal, jax.vmap(problem.reported, 1, 1)(vectors), modes)


def modes_of(
    eigenvalues: Array, gradient: Array, start: Array, data_norm: Array, exposure: Scalar | None
) -> Modes:
    """`Modes`, less those that only a decomposition's rounding put there; None if none was made."""
    start_norm, eps = trees.norm(start), trees.epsilon(gradient)
    coupled = exposure is not None
    if exposure is not None:
        noise = exposure * eps * (trees.max_abs(eigenvalues) * start_norm + data_norm)
        gradient = jnp.where(jnp.abs(gradient) <= ROUNDING * noise, 0, gradient)
    return Modes(
        eigenvalues, gradient, start_norm, data_norm, eps, coupled, jnp.zeros_like(start_norm)
    )


def mode_error(
    modes: Modes, vectors: Array | None, hvp: Callable[[Array], Array], gradient: Array
) -> Array:
    """The relative error in AV = VΛ or in the starting gradient, whichever is larger."""
    eigenvalues, found = modes[:2]
    if vectors is None:
        residual = trees.max_abs(hvp(jnp.ones_like(gradient)) - eigenvalues)
    else:
        columns = jax.vmap(hvp, 1, 1)(vectors) - vectors * eigenvalues[None, :]
        residual, found = jax.vmap(trees.norm, 1)(columns).max(), matmul(vectors, found)
    L = trees.max_abs(eigenvalues)
    errors = jnp.stack([residual, trees.norm(found - gradient)])
    sizes = jnp.stack([L, L * modes.start_norm + modes.data_norm])
    return jnp.where(errors == 0, 0, errors / sizes).max()


class Quadratic(ConstantHessian):
    """See `quadratic`.

    Attributes:
        linear: b, or None if it equals a diagonal matrix. One array less keeps a tile in cache.
    """

    matrix: Stored | Operator  # type: ignore[assignment]
    linear: Array | None

    @property
    def b(self) -> Array:
        return self.matrix.diagonal() if self.linear is None else self.linear

    def evaluate(self, x: Array) -> Evaluation:
        product = self.matrix.times(x)
        return Evaluation(jnp.sum(x * (product / 2 - self.b)), product - self.b)

    def hvp(self, x: Array, v: Array) -> Array:
        return self.matrix.times(v)

    def hessian(self, x: Array) -> Array:
        return self.matrix.dense()

    def hessian_diagonal(self, x: Array) -> Array:
        return self.matrix.diagonal()

    def newton_direction(self, x: Array, grad: Array, rtol: Scalar) -> Array:
        if not isinstance(self.matrix, Diagonal):
            return super().newton_direction(x, grad, 0)
        curvature = jnp.abs(self.matrix.values)
        return grad / jnp.where(curvature > 0, curvature, jnp.maximum(curvature.max(), 1))

    def correction(self, x: Array, grad: Array, radius: Scalar = jnp.inf) -> Correction:
        if not isinstance(self.matrix, Diagonal):
            return super().correction(x, grad, radius)
        convex = self.matrix.values > 0
        vector = jnp.where(convex, grad / self.matrix.values, 0)
        complete = jnp.all(convex | ((self.matrix.values == 0) & (grad == 0)))
        curvatures = abs(self.matrix.values)
        scaling = Scaling(jnp.sqrt(curvatures), curvatures * abs(x))
        return Correction(vector, complete, jnp.any(self.matrix.values < 0), scaling=scaling)

    def traced(self, x: Any = None) -> Self:
        if not isinstance(self.matrix, Operator):
            return self
        zeros = self.matrix.zeros
        return dataclasses.replace(
            self, matrix=Operator(tracing.trace(self.matrix.times, zeros), zeros)
        )

    def at_rest(self, modes: Array) -> Self:
        return dataclasses.replace(
            self, linear=jnp.where(modes, self.matrix.times(self.x0), self.b)
        )

    def diagonalised(self) -> Diagonalised:
        data_norm = trees.norm(self.b)
        if self.is_diagonal:
            return Diagonalised(self, None, data_norm)
        A = self.matrix.dense()
        eigenvalues, vectors = jnp.linalg.eigh(A)
        (x0, minimiser), b = self.points_in(vectors), matmul(self.b, vectors)
        small = ROUNDING * trees.epsilon(b)
        # An eigenvalue that is small because terms cancel is zero; one that is just small is not.
        flat = abs(eigenvalues) <= small * jnp.sum(abs(vectors) * matmul(abs(A), abs(vectors)), 0)
        flat &= jnp.abs(b) <= small * data_norm
        eigenvalues, b = jnp.where(flat, 0, eigenvalues), jnp.where(flat, 0, b)
        diagonal = Quadratic(x0, Diagonal(eigenvalues), b, minimiser=minimiser)
        return Diagonalised(diagonal, vectors, data_norm)


def quadratic(A: Any, b: Any = None, *, x0: Any = None) -> Quadratic:
    """The problem ½xᵀAx − bᵀx.

    Args:
        A: a vector (a diagonal), a dense symmetric matrix, a SciPy or JAX sparse one, or a JAX
            function v ↦ Av, whose symmetry is taken on trust.
        b: zero by default; a function needs it for the size.
        x0: zero by default.

    >>> import jaxgd
    >>> print(jaxgd.quadratic([2, 5], [4, -5])([2, -1]))
    -6.5
    """
    dtype = data.common_dtype(A, b, x0)
    matrix: Stored | Operator
    if callable(A):
        if b is None or isinstance(A, scipy.sparse.linalg.LinearOperator):
            raise TypeError("A may be a function only if JAX can trace it, and b is given")
        dim = data.real_array("b", b, dtype).size
        matrix = Operator(trees.as_pytree(A), jnp.zeros(dim, dtype))
    else:
        A = data.real_matrix("A", A, dtype)
        if A.ndim not in (1, 2) or A.shape[0] != A.shape[-1]:
            raise ValueError(f"A must be a vector or a square matrix, but its shape is {A.shape}")
        dim = A.shape[0]
        matrix = data.on_device(checks.symmetric("A", A) if A.ndim == 2 else A)
    b = data.real_vector("b", np.zeros(dim) if b is None else b, dim, dtype)
    return Quadratic(
        start_vector("x0", x0, dim, dtype), matrix, data.own_copy(b), start_given=x0 is not None
    )


_COPIES = 8  # of its matrix, while a problem is built and checked
_QUADRATURE_POINTS = 2048


def _marchenko_pastur(kappa: Any, place: np.ndarray) -> Any:
    """Quantiles of the law whose support is [1/κ, 1].

    With λ = 1/κ + (1 − 1/κ)·sin²(θ/2), its density in θ is smooth and proportional to sin²θ/λ.
    """
    xp = jnp if checks.is_traced(kappa) else np

    def eigenvalue(angle: Any) -> Any:
        return 1 / kappa + (1 - 1 / kappa) * xp.sin(angle / 2) ** 2

    angles = np.linspace(0, np.pi, _QUADRATURE_POINTS + 1, dtype=place.dtype)
    middles = (angles[1:] + angles[:-1]) / 2
    mass = xp.pad(xp.cumsum(np.sin(middles) ** 2 / eigenvalue(middles)), (1, 0))
    quantiles = eigenvalue(xp.interp(place * mass[-1], mass, angles))
    return xp.where(place < 1, quantiles, 1).astype(place.dtype)


def _power_law(kappa: Any, place: np.ndarray) -> Any:
    """The i-th greatest is i⁻ᵃ, with the exponent that makes the least 1/κ."""
    logarithms = np.log(np.arange(len(place), 0, -1, dtype=place.dtype))
    return kappa ** (-logarithms / (logarithms[0] or 1))


_SPECTRA: dict[str, Callable[[Any, np.ndarray], Any]] = {
    "geometric": lambda kappa, place: kappa ** (place - 1),
    "linear": lambda kappa, place: (1 - place) / kappa + place,
    "two_point": lambda kappa, place: 1 / kappa ** (place < 0.5).astype(place.dtype),
    "marchenko_pastur": _marchenko_pastur,
    "power_law": _power_law,
}


def _eigenvalues(kappa: Any, dim: int, spectrum: str) -> Any:
    return _SPECTRA[spectrum](kappa, np.linspace(0, 1, dim, dtype=kappa.dtype))


_traced_eigenvalues = jax.jit(_eigenvalues, static_argnums=(1, 2))


@jax.jit
def _rotated(eigenvalues: Array, seed: Array) -> tuple[Array, Array]:
    dim, dtype = len(eigenvalues), eigenvalues.dtype
    rotation = jax.random.orthogonal(jax.random.key(seed), dim, dtype=dtype)
    A = matmul(rotation * eigenvalues[None, :], rotation.T)
    return A, A.sum(axis=1)


def conditioned_quadratic(
    kappa: Scalar,
    dim: int = 32,
    *,
    spectrum: Literal[
        "geometric", "linear", "two_point", "marchenko_pastur", "power_law"
    ] = "geometric",
    seed: int | None = None,
    x0: Any = None,
) -> Quadratic:
    """A quadratic with eigenvalues from 1/kappa to 1, whose minimiser is all ones.

    Args:
        kappa: the condition number, at least 1.
        dim: the number of unknowns.
        spectrum: how the eigenvalues are spaced; "two_point" puts half at each end,
            "marchenko_pastur" takes the quantiles of least squares on Gaussian data, and
            "power_law" makes the i-th greatest a power of i.
        seed: draws a rotation, which makes the matrix dense. Without one it is diagonal.
        x0: zero by default.

    >>> import jaxgd
    >>> print(jaxgd.conditioned_quadratic(4, dim=3).matrix.values)
    [0.25 0.5  1.  ]
    """
    kappa = checks.at_least("kappa", kappa, 1)
    dim = checks.size("dim", dim)
    if dim == 1 and not checks.is_traced(kappa) and kappa != 1:
        raise ValueError(f"dim must be at least 2 for kappa = {kappa:g}: one eigenvalue has κ = 1")
    if spectrum not in _SPECTRA:
        raise ValueError(f"spectrum must be one of {', '.join(_SPECTRA)}, not {spectrum!r}")
    seed = None if seed is None else checks.whole_number("seed", seed, 0)
    dtype = jax.dtypes.canonicalize_dtype(float)
    entries = _COPIES * (dim if seed is None else dim**2)
    advice = "lower dim" + ", or leave out seed" * (seed is not None)
    capacity.require(entries * dtype.itemsize, f"{dim:,} unknowns", advice)
    if checks.is_traced(kappa):
        eigenvalues = _traced_eigenvalues(trees.as_dtype(kappa, dtype), dim, spectrum)
    else:  # NumPy has nothing to compile
        eigenvalues = _eigenvalues(np.asarray(kappa, dtype), dim, spectrum)
    if seed is not None:
        return quadratic(*_rotated(eigenvalues, seed), x0=x0)
    start = start_vector("x0", x0, dim, dtype)
    return Quadratic(start, data.on_device(eigenvalues), None, start_given=x0 is not None)
