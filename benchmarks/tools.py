"""The assertions and the commands, which no peer has."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd

import jaxgd
from benchmarks import workloads
from benchmarks.timing import measure, milliseconds, timed

HEADER = ("Task", "First", "Again")
_COMMANDS = (
    "--help",
    "sweep",
    "sweep --dtype float32 --tol 1e-3",
    "compare",
    "diagnose table.csv --target y",
    "diagnose table.csv --target y --verify",
    "compare table.csv --target y",
    "sweep table.csv --target y",
)


def _contraction(kappas: int, steps: int, momentum: float) -> Callable[[], Any]:
    sweep = workloads.kappa_map(kappas, steps, 32, momentum)
    grid = {"kappa": sweep.kappas, "step_size": sweep.step_sizes, "momentum": momentum}
    runs = jaxgd.sweep(jaxgd.conditioned_quadratic, jaxgd.heavy_ball, grid, tol=1e-6)
    return lambda: jaxgd.assert_contraction(runs).checked


def rows() -> Iterator[tuple[str, ...]]:
    for kappas, steps in ((10, 100), (100, 2000)):
        timing = measure(partial(_contraction, kappas, steps, 0.7))
        assert timing.answer == kappas * steps
        task = f"`assert_contraction`, {timing.answer:,} heavy-ball runs"
        yield task, f"{timing.first:.2f} s", milliseconds(timing.warm)
    with tempfile.TemporaryDirectory() as folder:
        table = np.column_stack(workloads.least_squares(30_000, 12, 1).table)
        pd.DataFrame(table, columns=[*"abcdefghijkl", "y"]).to_csv(
            Path(folder, "table.csv"), index=False
        )
        for number, command in enumerate(_COMMANDS):
            # Each command starts with no compiled code, but with matplotlib's list of fonts.
            caches = {
                "XDG_CACHE_HOME": str(Path(folder, f"cache-{number}")),
                "MPLCONFIGDIR": matplotlib.get_cachedir(),
            }
            words = [sys.executable, "-m", "jaxgd", *command.split()]
            where = {"cwd": folder, "env": os.environ | caches}
            run = partial(subprocess.run, words, check=True, capture_output=True, **where)
            yield f"`jaxgd {command}`", *(f"{timed(run)[0]:.2f} s" for _ in range(2))
