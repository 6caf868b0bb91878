"""What tells one sweep from another, so that saved runs are only ever used for their own."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgd import trees
from jaxgd.solver.batch import row_shapes
from jaxgd.solver.options import Options
from jaxgd.sweeps.dataset import Piece, saved_name, stopping_rules
from jaxgd.sweeps.grid import Grid
from jaxgd.sweeps.groups import Group

_PROBE_STEPS = 3
_REPEATED_RUNS = 8


def json_digest(values: Any) -> str:
    """A hash of JSON values. Saved checkpoints fix the formula."""
    text = json.dumps(values).encode()
    return hashlib.sha256(f"uint8({len(text)},)".encode() + text).hexdigest()


def settings(grid: Grid, options: Options, x64: bool) -> dict[str, Any]:
    """All of a sweep that can be written down, as JSON values."""
    entries = {name: json_digest(entry.labels.tolist()) for name, entry in grid.entries.items()}
    history = options.history
    return stopping_rules(options) | {
        **{f"grid[{name!r}]": entry for name, entry in (entries | grid.plain).items()},
        "order of the axes": list(grid.axes),
        "metrics": sorted(options.reported),
        "history": None if history is None else [history.every, *sorted(history.names)],
        "keep_params": options.keep_params,
        "x64": x64,
    }


@dataclasses.dataclass
class Identity:
    """What tells a group of runs from those of another sweep with the same `settings`.

    Within one environment that is the digest of its code. In another, it is how its runs go.

    Attributes:
        run: makes the runs of some cells, with this budget for each.
    """

    group: Group
    run: Callable[[np.ndarray, int], list[Piece]]

    @property
    def eps(self) -> float:
        return trees.epsilon(row_shapes(self.group.run.problem).x0)

    @functools.cached_property
    def about(self) -> dict[str, Any]:
        """What a checkpoint's files record of the group."""
        first = int(self.group.runs.cells.min())
        return {"batch": first, "code": self.group.code, "probe": self.probe}

    @functools.cached_property
    def probe(self) -> list[float]:
        """The size of each metric of the middle run, at its start and after a few steps."""
        cells, *rows = self.group.runs
        middle = cells[np.argmin(sum(abs(own - (own.max() + 1) // 2) for own in rows))]
        ends = [self.run(np.array([middle]), steps)[0] for steps in (0, _PROBE_STEPS)]
        is_whole = [True, ends[1]["end/steps"][0] == _PROBE_STEPS]

        def size(end: Piece, name: str) -> float:
            key = f"end/{saved_name(name)}"
            return float(
                sum(np.abs(v).sum() for k, v in end.items() if f"{k}.".startswith(f"{key}."))
            )

        return [
            size(end, name) if whole else np.nan
            for name in ("value", "grad_norm", *sorted(self.group.run.metrics))
            for end, whole in zip(ends, is_whole, strict=True)
        ]

    def _is_close(self, old: Any, new: Any, atol: Any = 0) -> bool:
        return np.allclose(old, new, 4 * self.eps**0.5, atol, equal_nan=True)

    def starts_as(self, probe: list[float]) -> bool:
        if len(probe) != len(self.probe):
            return False
        known = np.isfinite(probe) & np.isfinite(self.probe)
        return self._is_close(np.array(probe)[known], np.array(self.probe)[known])

    def repeats(self, pieces: list[Piece]) -> bool:
        """Whether some of the longest saved runs, which any change would reach, come out again."""
        saved = _joined(pieces)
        long = np.flatnonzero(saved["end/steps"] >= saved["end/steps"].max() / 2)
        long = long[np.argsort(saved["end/grad_norm"][long])]
        chosen = long[np.unique(np.linspace(0, len(long) - 1, _REPEATED_RUNS).round().astype(int))]
        chosen = chosen[np.lexsort((saved["cells"][chosen], saved["budget"][chosen]))]
        cells, budgets = saved["cells"][chosen], saved["budget"][chosen]
        again = _joined(
            [piece for n in np.unique(budgets) for piece in self.run(cells[budgets == n], n)]
        )
        order = np.lexsort((again["cells"], again["budget"]))
        again = {name: values[order] for name, values in again.items()}
        rounding = 1000 * self.eps * again["end/initial_grad_norm"]
        # A run that has come down to its rounding error ends there whatever its steps were.
        if np.all(again["end/grad_norm"] <= rounding):
            return False
        names = saved.keys() - {"end/rate", "end/rate_step", "end/late_step_norm"}
        return all(
            self._is_close(old, new, floor if name.endswith("/grad_norm") else 0)
            if old.dtype.kind in "fc"
            else np.array_equal(old, new)
            for name in names
            for old, new, floor in zip(saved[name][chosen], again[name], rounding, strict=True)
        )


def _joined(pieces: list[Piece]) -> Piece:
    shared = set(pieces[0]).intersection(*pieces)  # an older release saved fewer variables
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in shared}
