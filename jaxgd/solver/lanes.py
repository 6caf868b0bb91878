"""The runs that share one loop.

The engine's loops stand outside `vmap`, which would mask every step and move the runs to the
first axis. Inside them, `each` applies code written for one run to all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jax import Array

from jaxgd import trees
from jaxgd.solver.job import Job
from jaxgd.solver.options import Options
from jaxgd.solver.pace import Pace


class Lanes(Protocol):
    @property
    def options(self) -> Options: ...

    @property
    def pace(self) -> Pace: ...

    def each(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(job, *args)` for every run."""

    def where(self, condition: Array, new: Any, old: Any) -> Any:
        """`trees.where` for every run, without the transposes that `each` would add."""

    def step_where(self, going: Array, new: Any, old: Any) -> Any:
        """`where`, in a loop that only goes on while some run is `going`."""

    def per_run(self, stacked: Array) -> Array:
        """What `lax.scan` stacked, arranged so that `each` gives every run its own stack."""


class SingleLane(NamedTuple):
    job: Job

    @property
    def options(self) -> Options:
        return self.job.options

    @property
    def pace(self) -> Pace:
        return self.job.pace

    def each(self, fn: Callable[..., Any], *args: Any) -> Any:
        return fn(self.job, *args)

    def where(self, condition: Array, new: Any, old: Any) -> Any:
        return trees.where(condition, new, old)

    def step_where(self, going: Array, new: Any, old: Any) -> Any:
        return new

    def per_run(self, stacked: Array) -> Array:
        return stacked
