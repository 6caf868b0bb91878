"""`jaxgd diagnose` on a million rows, beside the time that pandas takes to read them."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

HEADER = (
    "Model",
    "Table",
    "`pandas.read_csv`",
    "`jaxgd diagnose`",
    "Start-up",
    "Less start-up ÷ pandas",
)
ROWS, FEATURES = 1_000_000, 20
_START_UP_ROWS = 1000  # start-up is the whole command on these: imports and compilation
_REPEATS = 3


def _table(rows: int, classes: bool) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(rows, FEATURES))
    y = Z @ np.linspace(-0.5, 0.5, FEATURES) + rng.logistic(size=rows)
    X = ((Z + 2) * np.geomspace(1, 100, FEATURES)).round(4)
    return pd.DataFrame(X).add_prefix("x").assign(y=(y > 0).astype(int) if classes else y.round(4))


def _diagnose(path: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "jaxgd", "diagnose", str(path), "--target", "y", "--json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def _best(call: Callable[[Path], Any], path: Path) -> tuple[float, Any]:
    times = []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        answer = call(path)
        times.append(time.perf_counter() - began)
    return min(times), answer


def rows() -> Iterator[tuple[str, ...]]:
    for model, classes in (("least squares", False), ("logistic", True)):
        with tempfile.TemporaryDirectory() as folder:
            small, large = Path(folder, "small.csv"), Path(folder, "large.csv")
            _table(_START_UP_ROWS, classes).to_csv(small, index=False)
            _table(ROWS, classes).to_csv(large, index=False)
            reading, table = _best(pd.read_csv, large)
            start_up, (total, found) = _best(_diagnose, small)[0], _best(_diagnose, large)
            size = f"{ROWS:,} × {FEATURES}, {large.stat().st_size / 1e6:.0f} MB"
        X = table.assign(y=1.0).to_numpy()
        np.testing.assert_allclose(found["kappa"], np.linalg.cond(X) ** 2, rtol=1e-8)
        shown = (f"{seconds:.2f} s" for seconds in (reading, total, start_up))
        yield model, size, *shown, f"{(total - start_up) / reading:.2f}×"
