"""A sweep's results as a table and a figure."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from rich.table import Table

from jaxgd import plot
from jaxgd.diagnosis.report import ruled_table
from jaxgd.diagnosis.wording import number, ratio
from jaxgd.plot.style import caption
from jaxgd.tuning import landmarks

_ROWS = 6


def _rate(value: float) -> str:
    """With enough decimals to show its distance from 1."""
    if not value < 1:
        return "–"
    decimals = 2 - int(np.floor(np.log10(1 - value)))
    return f"{value:.{max(4, decimals)}f}" if decimals < 8 else f"1-{number(1 - value)}"


def summary_rows(runs: xr.Dataset) -> list[dict[str, float]]:
    """The landmarks for each κ."""
    marks = landmarks(runs)
    present = runs["eigenvalues"].where(runs["modal_gradient"] != 0)
    columns = {"kappa": present.max("mode") / present.min("mode"), **marks.data_vars}
    rows = zip(*(np.ravel(column).tolist() for column in columns.values()), strict=True)
    return [dict(zip(map(str, columns), row, strict=True)) for row in rows]


def summary_table(rows: list[dict[str, float]]) -> Table:
    columns = {"best_step": number, "best_rate": _rate, "edge": number}
    kinds = {"": "found", "predicted_": "predicted"}
    headings = (f"{name.replace('_', ' ')}\n{kind}" for name in columns for kind in kinds.values())
    table = ruled_table("κ", *headings)
    for index in np.unique(np.linspace(0, len(rows) - 1, _ROWS).round().astype(int)):
        row = rows[index]
        cells = (show(row[prefix + name]) for name, show in columns.items() for prefix in kinds)
        table.add_row(ratio(row["kappa"]), *cells)
    return table


def summary_figure(runs: xr.Dataset, title: str) -> Figure:
    figure = Figure(figsize=(10, 4.6), dpi=200, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[1.15, 1], gridspec_kw={"wspace": 0.06})
    runs = runs.squeeze("kappa") if runs.sizes.get("kappa") == 1 else runs
    plot.phase_diagram(runs, left)
    plot.rates(runs, right)
    caption(figure, title)
    return figure
