"""The variables in which a regression is well conditioned, whatever its units and offsets."""

from typing import Any, NamedTuple

import numpy as np

from jaxgd import checks
from jaxgd.problems import data
from jaxgd.problems.centring import Centred

_FAINT = 0.1


class ChangeOfVariables(NamedTuple):
    """From the coefficients w to z. It works on NumPy's arrays and on JAX's.

    Each z is a coefficient times a scale, but for that of the pivot. This one is the level: the
    mean prediction, less the mean target. Swapping a coefficient for the level is what centres
    the columns. The pivot is the intercept, a nearly constant column, or none.

    Attributes:
        scales: powers of two, so that a bound or a zero is met exactly in both variables.
        means: of the columns; 1 for an intercept.
        pivot: true in at most one entry.
        faint: the coefficients whose ridge far outweighs their column. Their z is tiny.
    """

    scales: Any
    means: Any
    pivot: Any
    faint: Any
    target_mean: Any

    @property
    def linear(self) -> "ChangeOfVariables":
        """The change as it acts on differences."""
        return self._replace(target_mean=0)

    @property
    def _share(self) -> Any:
        """How the coefficients follow the level."""
        xp = data.array_module(self)
        return xp.where(self.pivot, 1 / xp.where(self.pivot, self.means, 1), 0)

    def standard(self, w: Any) -> Any:
        level = (self.means * w).sum() - self.target_mean
        return data.array_module(self, w).where(self.pivot, level, w * self.scales)

    def original(self, z: Any) -> tuple[Any, Any]:
        """The coefficients and the level."""
        xp = data.array_module(self, z)
        w, own = xp.where(self.pivot, 0, z / self.scales), xp.where(self.pivot, z, 0).sum()
        rest = (self.means * w).sum() - self.target_mean
        return w + self._share * (own - rest), xp.where(self.pivot.any(), own, rest)

    def pulled_back(self, by_coefficient: Any, by_level: Any) -> Any:
        """Gradients in z, a row each, from the derivatives by the two results of `original`."""
        xp = data.array_module(self, by_coefficient)
        share, pivot, means, scales = (
            xp.broadcast_to(part, by_coefficient.shape)
            for part in (self._share, self.pivot, self.means, self.scales)
        )
        through_pivot = (share * by_coefficient).sum(axis=-1, keepdims=True)
        by_rest = xp.where(self.pivot.any(), -through_pivot, by_level)
        return xp.where(
            pivot, by_level + through_pivot, (by_coefficient + means * by_rest) / scales
        )

    def original_gradient(self, grad: Any, centre: Any = 0) -> Any:
        """A gradient in z as one in w or, with `centre`, in columns that it is subtracted from."""
        xp = data.array_module(self, grad)
        by_level = xp.where(self.pivot, grad, 0).sum()
        return xp.where(self.pivot, 0, grad * self.scales) + (self.means - centre) * by_level


class Columns(NamedTuple):
    """Of each coefficient's column. `spreads` includes the ridge, and `own_spreads` does not."""

    means: Any
    spreads: Any
    own_spreads: Any
    target_mean: Any
    has_ridge: bool

    @classmethod
    def of(cls, centred: Centred, ridge: Any, dtype: np.dtype) -> "Columns":
        parts = (
            centred.means,
            centred.spreads,
            centred.target_mean,
            data.constant(data.cast(ridge, dtype)),
        )
        xp, has_ridge = data.array_module(parts), checks.is_traced(ridge) or bool(ridge.any())
        means, spreads, target_mean, ridge = (xp.asarray(part, dtype) for part in parts)
        intercept = xp.ones(len(ridge) - len(means), dtype)
        means, own = xp.concatenate([means, intercept]), xp.concatenate([spreads, 0 * intercept])
        return cls(means, xp.hypot(own, xp.sqrt(ridge)), own, target_mean, has_ridge)

    def are_blurred(self) -> Any:
        """Whether two columns are so nearly constant that rounding hides their difference."""
        eps = float(np.finfo(self.means.dtype).eps)
        is_steady = self.spreads < 10 * eps**0.5 * abs(self.means)
        return (is_steady.sum() > 1) & (is_steady & (self.spreads > 0)).any()

    def pivot_among(self, allowed: Any) -> Any:
        """The column that is nearest to constant, if any is nearer than its own spread.

        A tie goes to the last, which is where an intercept is.
        """
        xp = data.array_module(self, allowed)
        eligible = allowed & (abs(self.means) > self.spreads)
        variation = xp.where(eligible, self.spreads, 1) / xp.where(eligible, abs(self.means), 1)
        return eligible & (xp.arange(len(eligible))[::-1] == variation[::-1].argmin())

    def change(self, pivot: Any) -> ChangeOfVariables:
        xp = data.array_module(self, pivot)
        # A coefficient takes its mean with it, unless the pivot's column stands in for the ones.
        variation = xp.where(pivot, self.spreads / xp.where(pivot, abs(self.means), 1), 0).sum()
        carried = self.means * xp.where(pivot.any(), variation, 1)
        sizes = xp.hypot(self.spreads, carried)
        faint = np.zeros(len(sizes), bool)
        if self.has_ridge:
            faint = ~pivot & (xp.hypot(self.own_spreads, carried) < _FAINT * sizes)
        sizes = xp.where(sizes > 0, sizes, xp.where(self.means == 0, 1, abs(self.means)))
        scales = xp.ldexp(xp.ones_like(sizes), xp.frexp(sizes * 0.5**0.5)[1])
        return ChangeOfVariables(scales, self.means, pivot, faint, self.target_mean)
