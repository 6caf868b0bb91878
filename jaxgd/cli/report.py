"""A sweep's results as a table and a figure."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from jaxgd import plot
from jaxgd.tuning import landmarks

_ROWS = 6


def _step(value: float) -> str:
    if np.isnan(value):
        return "–"
    if 0.1 <= value < 1000:
        return f"{value:#.4g}"
    return np.format_float_scientific(value, 3, unique=False, exp_digits=1)


def _rate(value: float) -> str:
    """With enough decimals to show its distance from 1."""
    if not value < 1:
        return "–"
    decimals = 2 - int(np.floor(np.log10(1 - value)))
    return f"{value:.{max(4, decimals)}f}" if decimals < 8 else f"1-{_step(1 - value)}"


def summary_table(runs: xr.Dataset) -> Table:
    marks = landmarks(runs)
    present = runs["eigenvalues"].where(runs["modal_gradient"] != 0)
    marks["κ"] = present.max("mode") / present.min("mode")
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    table.add_column("κ", justify="right")
    columns = {"best_step": _step, "best_rate": _rate, "edge": _step}
    for name in columns:
        for kind in ("found", "predicted"):
            table.add_column(f"{name.replace('_', ' ')}\n{kind}", justify="right", overflow="fold")
    count = marks.sizes.get("kappa", 1)
    for index in np.unique(np.linspace(0, count - 1, _ROWS).round().astype(int)):
        row = marks.isel(kappa=index, missing_dims="ignore")
        kappa = float(row["κ"])
        cells = [
            show(float(row[p + name])) for name, show in columns.items() for p in ("", "predicted_")
        ]
        table.add_row(f"{kappa:,.0f}" if 1000 <= kappa < 1e7 else f"{kappa:.3g}", *cells)
    return table


def summary_figure(runs: xr.Dataset, title: str) -> Figure:
    figure = Figure(figsize=(10, 4.6), dpi=200, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[1.15, 1], gridspec_kw={"wspace": 0.06})
    runs = runs.squeeze("kappa") if runs.sizes.get("kappa") == 1 else runs
    plot.phase_diagram(runs, left)
    plot.rates(runs, right)
    figure.suptitle(title, fontsize=11, parse_math=False)
    return figure
