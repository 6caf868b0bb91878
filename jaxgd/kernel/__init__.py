"""Runs a JAX function of one small run as a GPU kernel, with the run's arrays in registers."""

from jaxgd.kernel.code import Unsupported
from jaxgd.kernel.mapping import Rows, cost, map_runs, registers, runs_on

__all__ = ["Rows", "Unsupported", "cost", "map_runs", "registers", "runs_on"]
