"""SGD's gap f − f*, as a mean over seeds, against the mean that theory predicts.

The gap is skewed, so its standard error from a few seeds is too small just when its mean is too
low. Neither side of the test relies on it.

- Too high. If ratios Y ≥ 0 have a mean of 1, so has Π(1 + λ(Y − 1)) for any λ from 0 to 1. By
  Markov's inequality it then passes 1/p with a chance of at most p, whatever the tails.
- Too low. Bernstein's inequality bounds the lower tail by the variance, which theory estimates.
  Where rare runs carry the mean that is infinite, and nothing is claimed.
"""

from typing import Any

import numpy as np
import scipy.special
import xarray as xr

from jaxgd.status import Status
from jaxgd.testing.failure import CELLS_SHOWN, Finding
from jaxgd.testing.records import cell_name, column_of, per_cell

FALSE_ALARMS = 1e-3
"""The most that a correct method's chance of failing may be, for all cells together."""
_STAKES = 2.0 ** -np.arange(9)  # the values of λ
_ROUNDING = 0.01  # see `moments.Gaps`
_NEEDED = {"predicted_gap", "gap_spread", "optimal_value", "status", "value"}


@np.errstate(all="ignore")
def check_means(runs: Any, rtol: float) -> tuple[Any, list[Finding]]:
    """For each run, whether its mean was checked on both sides; and any failure."""
    if not (isinstance(runs, xr.Dataset) and set(runs) >= _NEEDED and "seed" in runs["steps"].dims):
        return False, []
    given, runs = runs["steps"], runs.drop_duplicates("seed")
    cells, count = runs["steps"].transpose(..., "seed"), runs.sizes["seed"]

    def by_seed(values: xr.DataArray) -> np.ndarray:
        return per_cell(values, cells).astype(float).reshape(-1, count)

    predicted, spread = by_seed(runs["predicted_gap"]), by_seed(runs["gap_spread"]).max(axis=1)
    gaps = by_seed(runs["value"]) - by_seed(runs["optimal_value"])
    ratios = np.where(np.isnan(gaps), np.inf, np.maximum(gaps, 0) / predicted)
    has_failed = by_seed(runs["status"].isin([Status.DIVERGED, Status.NON_FINITE])) == 1
    is_whole = (cells.values.ravel() == column_of(runs, cells, "fixed_steps")).reshape(-1, count)
    chosen = (is_whole | has_failed).all(axis=1) & ~np.isnan(spread)
    # Pruning keeps the luckier settings, so those that it stopped have their share of the chance.
    tests = 2 * max(int(np.count_nonzero(~np.isnan(spread))), 1)
    surprise, slack = np.log(tests / FALSE_ALARMS), rtol + _ROUNDING

    wealth = [np.log1p(stake * (ratios / (1 + slack) - 1)).sum(axis=1) for stake in _STAKES]
    too_high = (
        scipy.special.logsumexp(np.nan_to_num(wealth, nan=1e9, posinf=1e9), 0, 1 / len(_STAKES))
        > surprise
    )
    margin = np.maximum(spread, ratios.std(axis=1)) * np.sqrt(2 * surprise / count)
    too_low = ratios.mean(axis=1) < 1 - slack - margin - 2 * surprise / (3 * count)

    failed = np.flatnonzero(chosen & (too_high | too_low))
    checked = chosen & (np.isfinite(spread) | too_high)
    lines = [f"{len(failed):,} of {checked.sum():,} checked means over {count:,} seeds are off:"]
    settings = cells.isel(seed=0, drop=True)
    for cell in failed[np.argsort(-abs(np.log(ratios[failed].mean(axis=1))))[:CELLS_SHOWN]]:
        lines.append(
            f"  {cell_name(settings, cell)}: the mean of f − f* is {gaps[cell].mean():.4g}, "
            f"where {predicted[cell].mean():.4g} is predicted"
        )
    in_means = per_cell(xr.Variable(settings.dims, checked.reshape(settings.shape)), given)
    return in_means, [Finding(len(failed) > 0, "\n".join(lines))]
