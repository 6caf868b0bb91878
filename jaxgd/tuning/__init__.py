"""Answers read from sweeps: where the edge is, which setting or method won, and the best step."""

from jaxgd.tuning.comparison import compare
from jaxgd.tuning.landmarks import landmarks
from jaxgd.tuning.search import Tuning, search, tune
from jaxgd.tuning.selection import best

__all__ = ["Tuning", "best", "compare", "landmarks", "search", "tune"]
