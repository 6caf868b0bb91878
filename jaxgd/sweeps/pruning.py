"""Successive halving: which runs of a sweep stop early."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxgd import checks
from jaxgd.solver.metrics import root
from jaxgd.solver.options import Options
from jaxgd.status import Status
from jaxgd.sweeps.dataset import saved_name
from jaxgd.sweeps.grid import Grid


@dataclasses.dataclass(frozen=True)
class Halving:
    """See `halving`."""

    metric: str
    keep: float
    rungs: tuple[float, ...]
    maximize: bool
    per: tuple[str, ...]

    def check(self, grid: Grid, options: Options) -> None:
        """Refuse what is sure to fail at the first rung. A metric may be a dict of several."""
        names = dict.fromkeys(["value", "grad_norm", *options.reported])
        if root(self.metric, list(map(saved_name, names))) is None:
            raise ValueError(
                f"halving: the sweep has no {self.metric!r}, only {', '.join(names)}; "
                "any other must be among its metrics"
            )
        axes = list(grid.axes | grid.entries)
        if unknown := [name for name in self.per if name not in axes]:
            raise ValueError(f"halving: {unknown[0]!r} is not among the axes {axes}")

    def winners(
        self, grid: Grid, contenders: np.ndarray, scores: np.ndarray, status: np.ndarray
    ) -> np.ndarray:
        """Which of the contenders are kept. Each array has an entry for every cell.

        As in `best`, a setting has the mean score of its seeds, and one that fails disqualifies it.
        """
        cells = grid.cells_by([axis for axis in grid.axes if axis != "seed" or axis in self.per])
        counts = contenders & (status <= Status.STALLED) & np.isfinite(scores)
        costs = np.where(counts, scores * (-1.0 if self.maximize else 1.0), np.nan)[cells].mean(-1)
        kept = np.zeros_like(contenders)
        for contest in self._contests(grid, cells[:, 0]):
            own, cost = cells[contest], costs[contest]
            settings = contenders[own].any(axis=1).sum()
            count = min(math.ceil(round(self.keep * settings, 6)), np.isfinite(cost).sum())
            # Where no setting has a score, there is nothing to prefer.
            kept[own[np.argsort(cost, kind="stable")[:count]] if count else own] = True
        return kept & contenders

    def _contests(self, grid: Grid, cells: np.ndarray) -> list[np.ndarray]:
        """The places of these cells, in a set for each value of what `per` names."""
        keys = np.zeros(cells.size, np.int64)
        for name in self.per:
            axis = name if name in grid.axes else grid.entries[name].axis
            places = grid.position(cells, [axis])
            if name != axis:  # a paired entry may have one value in many places
                places = np.unique(grid.entries[name].labels, return_inverse=True)[1][places]
            keys = keys * grid.count([axis]) + places
        order = np.argsort(keys, kind="stable")
        return np.split(order, 1 + np.flatnonzero(np.diff(keys[order])))


def halving(
    metric: str,
    keep: float = 1 / 3,
    *,
    rungs: Sequence[float] = (0.1, 0.25),
    maximize: bool = False,
    per: str | Sequence[str] = (),
) -> Halving:
    """For `sweep(prune=...)`: at each rung, stop all but the best settings.

    The runs that stop end as `Status.PRUNED`, and the others go on from where they are. A setting
    is ranked by its mean over `seed`.

    Args:
        metric: what to rank by: "value", "grad_norm", or a name among the sweep's `metrics`.
        keep: the share of the remaining settings that pass each rung, rounded up.
        rungs: where they are, as shares of each run's budget.
        maximize: prefer the greatest, as for an accuracy.
        per: axes or paired entries along which settings do not compete, such as a model's width.

    >>> import jaxgd
    >>> grid = {"step_size": [0.01, 0.1, 0.3]}
    >>> prune = jaxgd.halving("value", rungs=[0.25])
    >>> runs = jaxgd.sweep(jaxgd.quadratic([1, 2], [4, 8]), jaxgd.gd, grid, steps=20, prune=prune)
    >>> runs.steps.values.tolist()
    [5, 5, 20]
    """
    if not isinstance(metric, str):
        raise TypeError(f"metric must be the name of one of the sweep's metrics, not {metric!r}")
    if np.ndim(rungs) != 1 or not len(rungs):
        raise ValueError(
            f"rungs must be a list of shares of the budget, such as [0.1, 0.3], not {rungs!r}"
        )
    shares = sorted({checks.fraction("a rung, as a share of the budget,", rung) for rung in rungs})
    axes = (per,) if isinstance(per, str) else tuple(dict.fromkeys(per))
    return Halving(
        saved_name(metric), checks.fraction("keep", keep), tuple(shares), bool(maximize), axes
    )
