"""The second moments of SGD's error on least squares, for many settings at once, in NumPy float64.

In the Hessian's eigenbasis a batch's gradient is the true one plus noise. If the error has the
second moment S, one row's noise has the covariance F(S) + C, and b rows have a b-th of that. Each
pair of modes answers noise by itself, so noise of covariance W, shrinking by z a step, sustains
the second moment K(z)∘W, entry by entry. So

- the mean square shrinks by the z at which S ↦ K(z)∘F(S)/b has a spectral radius of 1;
- it is stable if that radius is under 1 for z = 1, and settles at S = K(1)∘(F(S) + C)/b.

A symmetric matrix is packed as its upper triangle, scaled so that inner products are kept.
Arrays have a row for each setting.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxgd.methods.base import Recurrence
from jaxgd.problems.quadratic import ROUNDING
from jaxgd.theory.periods import repeated
from jaxgd.theory.perron import Operator, perron_vector, solve_shifted, unit_radius, weighted
from jaxgd.theory.roots import roots, stable_curvature

_MOST_PAIRS_TO_FORM = 2100  # F may be kept as a matrix up to 64 unknowns
_ROWS_AT_A_TIME, _LARGEST_MATRIX = 1024, 2048
_SETTLED = 1e-8  # the share of the floor below which what is left of the start is ignored


def operations(shape: tuple[int, ...], settings: int) -> tuple[float, float]:
    """About what rates and floors cost: with F formed as a matrix, and applied through the rows."""
    rows, unknowns = shape
    pairs, products = unknowns * (unknowns + 1) / 2, 60 * settings
    rest = 5e8 + 5e4 * pairs * settings  # what the time of NumPy's other work is worth
    formed = (rows + 2 * products) * pairs**2 if pairs <= _MOST_PAIRS_TO_FORM else np.inf
    return rest + formed, rest + products * (4 * rows * unknowns**2 + 1e6)


class Rows:
    """The data of a least-squares problem, in the eigenbasis of its Hessian, less any flat modes.

    It is for about so many `settings`, which decides whether F is worth forming.

    Attributes:
        start: the error at the start.
        optimal_value: f*.
        x_norm: a bound on the norm of the start and of the minimiser.
        product_cost: the operations in one product with F.
    """

    def __init__(
        self, X: np.ndarray, y: np.ndarray, ridge: np.ndarray, x0: np.ndarray, *, settings: int = 1
    ) -> None:
        self.epsilon = float(np.finfo(X.dtype).eps)
        X, y, ridge, x0 = (np.asarray(array, float) for array in (X, y, ridge, x0))
        stacked = np.vstack(
            [
                np.c_[X, y - X @ x0] / len(X) ** 0.5,
                np.sqrt(ridge)[:, None] * np.c_[np.eye(len(x0)), -x0],
            ]
        )
        factor: Any = np.linalg.qr(stacked, "r")
        left, scales, right = np.linalg.svd(factor[:, :-1], full_matrices=False)
        # Columns that cancel are a flat direction; a column that is merely small is not.
        uncancelled = abs(right) @ np.linalg.norm(factor[:, :-1], axis=0)
        curved = scales > np.maximum(ROUNDING * self.epsilon * uncancelled, 1e-14 * scales[0])
        if not curved.any():
            raise ValueError("every column of the data is zero, so there is nothing to fit")
        self.eigenvalues, vectors = scales[curved] ** 2, right[curved].T
        self.start = -(factor[:, -1] @ left)[curved] / scales[curved]
        minimiser = x0 - vectors @ self.start
        self._rows, self._residuals = X @ vectors, X @ minimiser - y
        self.optimal_value = (np.mean(self._residuals**2) + ridge @ minimiser**2) / 2
        self.x_norm = max(np.linalg.norm(x0), np.linalg.norm(minimiser))

        self.i, self.j = np.triu_indices(len(self.eigenvalues))
        self.diagonal = self.i == self.j
        self._scale = np.where(self.diagonal, 1, 2**0.5)
        self._gram = np.diag(self.eigenvalues) - vectors.T * ridge @ vectors  # of the rows alone
        pairs, by_rows = len(self.i), 4 * self._rows.size * len(self.eigenvalues)
        self._is_formed = np.less(*operations(self._rows.shape, settings))
        self.product_cost = 2 * pairs**2 if self._is_formed else by_rows

    def packed(self, matrices: np.ndarray) -> np.ndarray:
        return matrices[..., self.i, self.j] * self._scale

    def outer(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The packed entries of abᵀ."""
        return a[..., self.i] * b[..., self.j] * self._scale

    def _weighted(self, weights: np.ndarray) -> np.ndarray:
        """The mean of weight·xxᵀ over the rows."""
        return self._rows.T * weights @ self._rows / len(weights)

    def _mean_over_rows(self, fn: Callable[[np.ndarray, np.ndarray, np.ndarray], Any]) -> Any:
        """`fn` sums over some rows, given them, their packed xxᵀ and their residuals."""
        parts = (slice(k, k + _ROWS_AT_A_TIME) for k in range(0, len(self._rows), _ROWS_AT_A_TIME))
        each = ((self._rows[part], self._residuals[part]) for part in parts)
        return sum(fn(x, self.outer(x, x), r) for x, r in each) / len(self._rows)

    @functools.cached_property
    def _matrix(self) -> np.ndarray:
        G, i, j = self._gram, self.i, self.j
        of_mean = (G[i][:, i] * G[j][:, j] + G[i][:, j] * G[j][:, i]) / 2
        of_mean *= np.outer(self._scale, self._scale)
        return self._mean_over_rows(lambda _, pairs, __: pairs.T @ pairs) - of_mean

    def noise(self, moments: np.ndarray) -> np.ndarray:
        """F(S) for each packed second moment S: the covariance that the error adds to the noise."""
        if self._is_formed:
            return (moments.reshape(-1, len(self.i)) @ self._matrix).reshape(moments.shape)
        found, S = np.empty_like(moments), np.empty_like(self._gram)
        for index in np.ndindex(moments.shape[:-1]):
            S[self.i, self.j] = S[self.j, self.i] = moments[index] / self._scale
            squares = np.einsum("nd,nd->n", self._rows @ S, self._rows)
            found[index] = self.packed(self._weighted(squares) - self._gram @ S @ self._gram)
        return found

    @functools.cached_property
    def _mean_gradient(self) -> np.ndarray:
        """The rows' mean gradient at the minimiser, where it balances that of the ridge."""
        return self._residuals @ self._rows / len(self._rows)

    @functools.cached_property
    def noise_at_minimiser(self) -> np.ndarray:
        """C, the packed covariance of one row's gradient at the minimiser."""
        mean = self._mean_gradient
        return self.packed(self._weighted(self._residuals**2)) - self.outer(mean, mean)

    @functools.cached_property
    def noise_of_mean(self) -> np.ndarray:
        """A row for each mode: what a mean error of 1 there adds to the noise's covariance."""
        G, mean = self._gram, self._mean_gradient
        third = self._mean_over_rows(lambda x, pairs, r: x.T * r @ pairs)
        return 2 * third - self.outer(G, mean) - self.outer(mean, G)

    @functools.cached_property
    def kurtoses(self) -> list[np.ndarray]:
        """The means of nᵢ²nⱼ² for a row's noise n, of unit variance in each mode: at the minimiser,
        and for an error that is even across the modes."""
        squares, found = self._rows**2, []
        for weights in (self._residuals**2, squares @ (1 / self.eigenvalues)):
            noise = squares * weights[:, None]
            noise /= np.where(noise.any(axis=0), noise.mean(axis=0), 1)
            found.append(noise.T @ noise / len(noise))
        return found

    def gap(self, moments: np.ndarray) -> np.ndarray:
        """E f − f*."""
        return moments[:, self.diagonal] @ self.eigenvalues / 2


class Settings(NamedTuple):
    """Columns: the coefficients of a `Recurrence`, and the batch size."""

    gain: np.ndarray
    momentum: np.ndarray
    lag: np.ndarray
    batch_size: np.ndarray

    def select(self, chosen: Any) -> "Settings":
        return Settings(*(column[chosen] for column in self))

    @property
    def recurrence(self) -> Recurrence:
        return Recurrence(*self[:3])


class _Response:
    """K(z)/b, packed but not scaled.

    Attributes:
        slowest: the square of the rate without noise. K has a pole there.
    """

    def __init__(self, rows: Rows, settings: Settings) -> None:
        self._settings, (i, j) = settings, (rows.i, rows.j)
        s, p, _, _ = roots(settings.recurrence, rows.eigenvalues)
        self._has_momentum = bool(p.any() or settings.lag.any())
        own = [s]
        if self._has_momentum:
            width = np.sqrt((s**2 - 4 * p).astype(complex))
            own = [(s + width) / 2, (s - width) / 2]
            self._sums = s[:, i] + s[:, j], s[:, i] * p[:, j] + s[:, j] * p[:, i], p[:, i] * p[:, j]
        self._poles = [a[:, i] * b[:, j] for a in own for b in own]
        self.slowest = np.max(np.abs(own), axis=(0, 2))[:, None] ** 2

    def __call__(self, z: Any) -> np.ndarray:
        gain, _, lag, batch_size = self._settings
        if not self._has_momentum:
            return gain**2 / batch_size / (z - self._poles[0])
        s, sp, pp = self._sums
        above = (gain**2 * z + lag**2) * (z**2 - pp) - gain * lag * z * (s * z - sp)
        below = functools.reduce(np.multiply, (z - pole for pole in self._poles))
        return above / batch_size / below.real


def _identity(rows: Rows, count: int) -> np.ndarray:
    return np.tile(rows.diagonal.astype(float), (count, 1))


@np.errstate(all="ignore")
def rates(rows: Rows, settings: Settings) -> np.ndarray:
    """By how much the root-mean-square error shrinks per step, above its floor."""
    slowest = _Response(rows, settings).slowest

    def squared_rate(place: np.ndarray, chosen: Any) -> np.ndarray:
        return slowest[chosen] + np.maximum(slowest[chosen], 1) * np.exp(-place)

    def responses(chosen: np.ndarray) -> Operator:
        response = _Response(rows, settings.select(chosen))
        return lambda place: response(squared_rate(place, chosen))

    place = unit_radius(responses, rows.noise, _identity(rows, len(slowest)), (-200, 32))
    return np.sqrt(np.where(place < 32, squared_rate(place, slice(None)), slowest))[:, 0]


def _steady_response(rows: Rows, settings: Settings, scale: Any) -> np.ndarray:
    """K(1)/b at a multiple of the step size."""
    scaled = settings._replace(gain=settings.gain * scale, lag=settings.lag * scale)
    # Just above 1, or a mode too slow for float64 would count as one that never forgets.
    return _Response(rows, scaled)(1 + 1e-14)


@np.errstate(all="ignore")
def stable_scales(rows: Rows, settings: Settings) -> np.ndarray:
    """The factor on the step size from which the mean square no longer shrinks."""
    without_noise = stable_curvature(settings.recurrence) / rows.eigenvalues.max()

    def scale(place: np.ndarray, chosen: Any) -> np.ndarray:
        return without_noise[chosen] / (1 + np.exp(-place))

    def response(chosen: np.ndarray, place: np.ndarray) -> np.ndarray:
        return _steady_response(rows, settings.select(chosen), scale(place, chosen))

    start = _identity(rows, len(without_noise))
    place = unit_radius(
        lambda chosen: functools.partial(response, chosen), rows.noise, start, (-30, 28)
    )
    return scale(place, slice(None))[:, 0]


@np.errstate(all="ignore")
def critical_batch_size(rows: Rows, settings: Settings) -> float:
    """For one setting, the batch size that is just stable at half the step of the full batch."""
    half = stable_curvature(settings.recurrence) / rows.eigenvalues.max() / 2
    K = settings.batch_size * _steady_response(rows, settings, half)
    vector = perron_vector(weighted(K, rows.noise), _identity(rows, 1))
    left = rows.noise(vector)
    return float(np.fmax(np.sum(K * left**2) / np.sum(left * vector), 0))


@np.errstate(all="ignore")
def floors(rows: Rows, settings: Settings, rate: np.ndarray) -> np.ndarray:
    """The limit of E f − f*; infinite where the mean square does not shrink."""
    found, stable = np.where(np.isnan(rate), np.nan, np.inf), rate < 1
    if stable.any():
        K = _Response(rows, settings.select(stable))(1.0)
        found[stable] = rows.gap(
            solve_shifted(weighted(K, rows.noise), K * rows.noise_at_minimiser)
        )
    return found


def steps_to_settle(rows: Rows, rate: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """After how many steps E f − f* is at its floor; infinite if it never is."""
    with np.errstate(all="ignore"):
        start = rows.eigenvalues @ rows.start**2 / 2 + floor
        steps = np.log(_SETTLED * floor / start) / (2 * np.log(rate))
    return np.where((rate < 1) & (floor > 0), np.ceil(steps) + 2, np.inf)


class Gaps(NamedTuple):
    """The distribution of f − f* after some steps.

    Attributes:
        spread: an estimate from above of its standard deviation over its mean. It is infinite where
            rare runs carry the mean, and NaN where rounding may move that by 1%.
    """

    mean: np.ndarray
    spread: np.ndarray


class _Dynamics:
    """One step of the moments, as a linear map of a vector for each setting.

    A mode's state is its error and, with momentum, its buffer. The vector holds the packed second
    moments of each pair of those, then the means, and last a 1.

    Attributes:
        matrix: that of each mode's state, on the last two axes.
        push: what a unit of noise adds to it.
    """

    def __init__(self, rows: Rows, settings: Settings) -> None:
        (gain, momentum, lag, batch_size), self._rows = settings, rows
        self._order = order = 1 + bool(momentum.any() or lag.any())
        entries = 1 - gain * rows.eigenvalues, lag - gain * momentum, rows.eigenvalues, momentum
        matrix = np.stack(np.broadcast_arrays(*entries), axis=-1).reshape(len(gain), -1, 2, 2)
        self.matrix, self.push = (
            matrix[..., :order, :order],
            np.c_[-gain, np.ones_like(gain)][:, :order],
        )
        of_pairs = np.einsum("spac,spbd->sabcdp", self.matrix[:, rows.i], self.matrix[:, rows.j])
        self._of_pairs = of_pairs.reshape(len(gain), order**2, order**2, -1).copy()
        self._of_modes = np.moveaxis(self.matrix, 1, -1).copy()
        self._pushes = (self.push[:, :, None] * self.push[:, None]).reshape(len(gain), -1, 1)
        self._pushes /= batch_size[:, None]

    def first(self) -> np.ndarray:
        start, order = self._rows.start, self._order
        parts = (self._rows.outer(start, start), order**2), (start, order)
        return np.concatenate([*(np.pad(a, (0, (n - 1) * len(a))) for a, n in parts), [1]])

    def step(self, vectors: np.ndarray, chosen: slice) -> np.ndarray:
        """The vectors may have further axes in front."""
        rows, order, shape = self._rows, self._order, vectors.shape[:-1]
        moments = vectors[..., : order**2 * len(rows.i)].reshape(*shape, order**2, -1)
        means, one = (
            vectors[..., order**2 * len(rows.i) : -1].reshape(*shape, order, -1),
            vectors[..., -1:],
        )
        noise = rows.noise(moments[..., 0, :]) + means[..., 0, :] @ rows.noise_of_mean
        noise += one * rows.noise_at_minimiser
        moments = np.einsum("sacp,...scp->...sap", self._of_pairs[chosen], moments)
        moments += self._pushes[chosen] * noise[..., None, :]
        means = np.einsum("sacp,...scp->...sap", self._of_modes[chosen], means)
        return np.concatenate([moments.reshape(*shape, -1), means.reshape(*shape, -1), one], -1)


def _after(dynamics: _Dynamics, steps: np.ndarray, squares: bool) -> np.ndarray:
    """Each setting's vector after its steps: one at a time, or by squaring the step's matrix."""
    vectors = np.tile(dynamics.first(), (len(steps), 1))
    if not squares:
        for going in np.searchsorted(-steps, -np.arange(steps[0])):
            vectors[:going] = dynamics.step(vectors[:going], slice(going))
        return vectors
    identity = np.eye(vectors.shape[1])[:, None]
    for index, left in enumerate(steps.tolist()):
        power = dynamics.step(identity, slice(index, index + 1))[:, 0]
        while left > len(power) // 2:  # from there on, products with a vector cost less
            vectors[index] = vectors[index] @ power if left % 2 else vectors[index]
            power, left = power @ power, left // 2
            power[abs(power) < 1e-150] = 0  # subnormal numbers are slow
        for _ in range(left):
            vectors[index] = vectors[index] @ power
    return vectors


def _mean_and_variance(dynamics: _Dynamics, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each mode's mean error from a start of 1, and its variance under noise of variance 1."""

    def then(first: Any, later: Any) -> tuple[np.ndarray, np.ndarray]:
        return later[0] @ first[0], later[0] @ first[1] @ later[0].mT + later[1]

    matrix, push = dynamics.matrix, dynamics.push[:, None, :, None]
    nothing = np.eye(matrix.shape[-1]) + 0 * matrix, 0 * matrix
    found = repeated(then, nothing, (matrix, push @ push.mT), steps[:, None, None, None])
    return found[0][..., 0, 0], found[1][..., 0, 0]


def operations_to_reach(rows: Rows, settings: Settings, steps: np.ndarray) -> np.ndarray:
    """About what `gaps_after` costs for each setting: by single steps, and by squaring."""
    order = 1 + bool(settings.momentum.any() or settings.lag.any())
    size = order**2 * len(rows.i) + order * len(rows.start)
    squaring = 2 * size**3 * np.log2(2 + 2 * steps / size) + size * (rows.product_cost + 100 * size)
    walking = steps * (rows.product_cost + 300 * size + 1e6 / len(steps))
    return np.array([walking, squaring + (2e6 if size <= _LARGEST_MATRIX else np.inf)])


@np.errstate(all="ignore")
def gaps_after(rows: Rows, settings: Settings, steps: np.ndarray) -> Gaps:
    """The gaps after these steps, which must not increase from one setting to the next."""
    walking, squaring = operations_to_reach(rows, settings, steps).sum(axis=1)
    dynamics, steps = _Dynamics(rows, settings), steps.astype(int)
    moments = _after(dynamics, steps, squaring < walking)[:, : len(rows.i)]
    factors, variances = _mean_and_variance(dynamics, steps)
    additive = variances * rows.noise_at_minimiser[rows.diagonal] / settings.batch_size
    mean = rows.gap(moments)
    spread = _spread(rows, settings, steps, moments, factors * rows.start, additive)
    return Gaps(mean, np.where(_rounding(rows, settings, steps, mean) < mean / 100, spread, np.nan))


def _memories(rows: Rows, settings: Settings, steps: np.ndarray) -> np.ndarray:
    """For how many steps each mode remembers a push."""
    factors = roots(settings.recurrence, rows.eigenvalues).larger
    return np.clip(1 / np.maximum(1 - factors, 0), 1, np.maximum(steps, 1)[:, None])


def _spread(
    rows: Rows, settings: Settings, steps: Any, moments: Any, mean: Any, additive: Any
) -> np.ndarray:
    """The spread of f − f*: that of a Gaussian error with these moments, plus that of rare rows.

    It is raised where the noise grows with the error. `additive` is each mode's variance if the
    noise were always what it is at the minimiser.
    """
    weights = rows.eigenvalues / (2 * rows.gap(moments)[:, None])
    covariance, pulled = moments - rows.outer(mean, mean), weights * mean
    variance = 2 * np.sum(weights[:, rows.i] * weights[:, rows.j] * covariance**2, axis=1)
    variance += 4 * np.sum(rows.outer(pulled, pulled) * covariance, axis=1)
    draws = settings.batch_size * np.maximum(_memories(rows, settings, steps) / 4, 1)
    parts = additive, abs(covariance[:, rows.diagonal] - additive)
    shares = (weights * part / np.sqrt(draws) for part in parts)
    of_rows = (np.sum(u @ Q * u, axis=1) ** 0.5 for u, Q in zip(shares, rows.kurtoses, strict=True))
    variance += sum(of_rows) ** 2
    # For one mode whose mean square is r times what additive noise would make it, the fourth moment
    # is raised by r⁴ on the way down, and by 1/(3 − 2r) at the floor.
    r = np.maximum(1 / np.sum(weights * (mean**2 + additive), axis=1), 1)
    return np.sqrt(abs(variance) * np.maximum(r**4, 1 / np.maximum(3 - 2 * r, 0)))


def _rounding(rows: Rows, settings: Settings, steps: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """The most that rounding adds to a run's value: through x, and in working it out."""
    root, value = np.sqrt(rows.eigenvalues), rows.optimal_value + gap
    # Errors pile up at random in a mode that the noise keeps moving.
    piled_up = (root * _memories(rows, settings, steps) ** 0.5).max(axis=1)
    moved = 2 * rows.epsilon * rows.x_norm * piled_up
    in_value = rows.epsilon * (4 * value + np.sqrt(2 * gap) * root.max() * rows.x_norm)
    return moved * (np.sqrt(2 * gap) + moved) + in_value
