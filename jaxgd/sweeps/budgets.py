"""How many steps each cell may take."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxgd.solver.batch import Column
from jaxgd.solver.options import Options
from jaxgd.sweeps.builders import Builder
from jaxgd.sweeps.grid import Grid


class Budgets(NamedTuple):
    """`steps` has an entry for each position in the smaller grid of `axes`."""

    grid: Grid
    axes: list[str]
    steps: np.ndarray

    @classmethod
    def built_by(cls, builder: Builder) -> "Budgets":
        axes, grid = builder.axes, builder.grid
        steps = [builder.at(dict(zip(axes, p, strict=True))) for p in np.ndindex(grid.shape(axes))]
        return cls(grid, axes, np.array(steps, np.int32))

    @property
    def largest(self) -> int:
        return int(self.steps.max())

    def rows(self, cells: np.ndarray) -> np.ndarray:
        return self.grid.position(cells, self.axes)

    def of(self, cells: np.ndarray) -> np.ndarray:
        return (
            self.steps[self.rows(cells)] if self.axes else np.broadcast_to(self.steps, cells.shape)
        )

    def scaled(self, share: float) -> "Budgets":
        """A share of each budget, rounded, and at least one step where there was any."""
        steps = np.clip(np.rint(share * self.steps), 1, None).astype(np.int32)
        return self._replace(steps=np.minimum(steps, self.steps))

    def all_of(self, steps: int) -> "Budgets":
        """The same number for every cell, in a form that compiles nothing new."""
        return self._replace(steps=np.full_like(self.steps, steps))

    def in_options(self, options: Options) -> Options:
        """The options as a table, which `rows` indexes if the budgets vary."""
        return dataclasses.replace(
            options, max_steps=Column(self.steps) if self.axes else self.steps[0]
        )
