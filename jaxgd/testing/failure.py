"""The one place where an assertion fails."""

import chex
import numpy as np


def assert_within_slack(misses: np.ndarray, message: str) -> None:
    """`misses` are errors in units of what is allowed, so up to 1 passes."""
    worst = max(float(misses.max()), 0)
    chex.assert_scalar_in(worst, 0, 1, custom_message=message, include_default_message=False)


def fail_as_empty(reason: str) -> None:
    assert_within_slack(np.array(np.inf), f"nothing could be checked: {reason}")
