"""Which runs this process has still to do, and where finished ones go."""

import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from jaxgd import trees
from jaxgd.solver.options import Options
from jaxgd.solver.solution import Solution
from jaxgd.sweeps import identity
from jaxgd.sweeps.builders import Batch
from jaxgd.sweeps.checkpoint import Checkpoint
from jaxgd.sweeps.dataset import Results, as_piece
from jaxgd.sweeps.grid import Grid
from jaxgd.sweeps.hosts import Host


class Ledger:
    def __init__(
        self,
        grid: Grid,
        options: Options,
        keep_params: bool,
        host: Host,
        folder: str | os.PathLike[str] | None,
        report: Callable[[int], None],
    ) -> None:
        self.options, self.keep_params, self.host = options, keep_params, host
        self.results, self.saves = Results(grid, options, keep_params), folder is not None
        self._environment = identity.environment(host.devices[0])
        self._size, self._report = grid.size, report
        self._checkpoint, self._done = None, np.zeros(grid.size * self.saves, bool)
        if folder is not None or host.size > 1:
            self._settings = identity.settings(grid, options, keep_params)
        if host.size > 1:
            self._agree(self._settings)
        if folder is not None:
            self._checkpoint = Checkpoint(folder, self._settings, self._environment)

    def _agree(self, ours: dict[str, Any]) -> None:
        for rank, theirs in enumerate(self.host.exchange({"json": json.dumps(ours)})):
            if name := identity.first_difference(ours, json.loads(theirs["json"].item())):
                raise ValueError(
                    f"every host must ask for the same sweep, but host {rank} has another {name}; "
                    "to sweep on one host alone, pass device=jax.local_devices()"
                )

    def open_batch(self, first_cell: int, problems: Batch, methods: Batch) -> None:
        """Read back what the checkpoint has of a batch, if it is the same batch."""
        if self._checkpoint is None and self.host.size == 1:
            return
        fingerprint = identity.fingerprint(problems, methods, self.options)
        if self.host.size > 1:
            self._agree({"problem, method or metric": fingerprint["digest"]})
        rtol = 4 * trees.epsilon(problems.example.start) ** 0.5
        if self._checkpoint is not None:
            for piece in self._checkpoint.resume(first_cell, fingerprint, rtol):
                self.results.put_piece(piece)
                self._done[piece["cells"]] = True

    def to_do(self, cells: np.ndarray) -> np.ndarray:
        """Which of the cells this process must still run."""
        wanted = self.host.owns(cells) if self.host.size > 1 else np.ones(cells.shape, bool)
        wanted = wanted & ~self._done[cells] if self.saves else wanted
        self._report(cells.size - int(np.count_nonzero(wanted)))
        return wanted

    def deliver(self, cells: np.ndarray, solution: Solution) -> None:
        piece = as_piece(cells, solution)
        self.results.put_piece(piece)
        if self._checkpoint is not None:
            self._checkpoint.save(piece)
        self._report(len(cells))

    def close(self, attrs: dict[str, Any]) -> xr.Dataset:
        """The whole result, on every host."""
        if self.host.size > 1:
            own = self.results.piece(np.flatnonzero(self.host.owns(np.arange(self._size))))
            for piece in self.host.exchange(own):
                self.results.put_piece(piece)
        places = {"devices": len(self.host.devices), "hosts": self.host.size}
        rules = identity.stopping_rules(self.options)
        return self.results.dataset(attrs | rules | self._environment | places)
