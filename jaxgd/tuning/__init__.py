"""Answers read from sweeps: where the edge is, which setting won, and what step to take."""

from jaxgd.tuning.landmarks import landmarks
from jaxgd.tuning.search import Tuning, search, tune
from jaxgd.tuning.selection import best

__all__ = ["Tuning", "best", "landmarks", "search", "tune"]
