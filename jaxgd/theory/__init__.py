"""What a method will do on a quadratic, worked out from its `Recurrence` and the eigenvalues."""

from jaxgd.theory.minibatches import MeanSquare, mean_square
from jaxgd.theory.rates import (
    Regime,
    descent_angle,
    error_bound,
    gap_after,
    gap_bounds,
    max_stable_curvature,
    max_stable_step,
    mode_factors,
    mode_regimes,
    predict_rate,
    tuned,
)
from jaxgd.theory.trajectory import forecast_steps, modal_errors
from jaxgd.theory.worst_case import worst_case_rate

__all__ = [
    "MeanSquare",
    "Regime",
    "descent_angle",
    "error_bound",
    "forecast_steps",
    "gap_after",
    "gap_bounds",
    "max_stable_curvature",
    "max_stable_step",
    "mean_square",
    "modal_errors",
    "mode_factors",
    "mode_regimes",
    "predict_rate",
    "tuned",
    "worst_case_rate",
]
