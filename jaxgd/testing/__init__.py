"""Assertions, through chex, that a run did what theory says it must."""

from jaxgd.testing.contraction import Checked, assert_contraction
from jaxgd.testing.inequalities import (
    assert_average_gap,
    assert_bound,
    assert_bregman_decrease,
    assert_descent_lemma,
    assert_smooth,
)

__all__ = [
    "Checked",
    "assert_average_gap",
    "assert_bound",
    "assert_bregman_decrease",
    "assert_contraction",
    "assert_descent_lemma",
    "assert_smooth",
]
