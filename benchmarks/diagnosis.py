"""`jaxgd diagnose` on a million rows, beside the time that pandas takes to read them."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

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
_READ = """
import sys, time, pandas
began = time.perf_counter()
pandas.read_csv(sys.argv[1])
print(time.perf_counter() - began)
"""


def _table(rows: int, classes: bool) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(rows, FEATURES))
    y = Z @ np.linspace(-0.5, 0.5, FEATURES) + rng.logistic(size=rows)
    X = ((Z + 2) * np.geomspace(1, 100, FEATURES)).round(4)
    return pd.DataFrame(X).add_prefix("x").assign(y=(y > 0).astype(int) if classes else y.round(4))


def _python(*arguments: str) -> bytes:
    """Both sides get a new process: memory that is touched for the first time is slower."""
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True).stdout


def _diagnose(path: Path) -> tuple[float, float]:
    """The seconds that the command takes, and its κ."""
    began = time.perf_counter()
    report = _python("-m", "jaxgd", "diagnose", str(path), "--target", "y", "--json")
    return time.perf_counter() - began, json.loads(report)["kappa"]


def rows() -> Iterator[tuple[str, ...]]:
    for model, classes in (("least squares", False), ("logistic", True)):
        with tempfile.TemporaryDirectory() as folder:
            small, large = Path(folder, "small.csv"), Path(folder, "large.csv")
            _table(_START_UP_ROWS, classes).to_csv(small, index=False)
            table = _table(ROWS, classes)
            table.to_csv(large, index=False)
            reading = min(float(_python("-c", _READ, str(large))) for _ in range(_REPEATS))
            (start_up, _), (total, kappa) = (
                min(_diagnose(path) for _ in range(_REPEATS)) for path in (small, large)
            )
            size = f"{ROWS:,} × {FEATURES}, {large.stat().st_size / 1e6:.0f} MB"
        np.testing.assert_allclose(kappa, np.linalg.cond(table.assign(y=1.0)) ** 2, rtol=1e-8)
        shown = (f"{seconds:.2f} s" for seconds in (reading, total, start_up))
        yield model, size, *shown, f"{(total - start_up) / reading:.2f}×"
