"""A diagnosis, and how it is shown."""

import dataclasses
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from jaxgd.diagnosis import wording
from jaxgd.diagnosis.findings import Finding
from jaxgd.diagnosis.forecasts import Accuracy, Forecast

_WIDTH = 88
_CAVEATS = {
    "exact": "",
    "bound": ", at most",
    "estimate": ", estimated",
}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """What `diagnose` found. It prints as a report, in a terminal and in a notebook.

    Attributes:
        model: what is being minimised, in words.
        unknowns: how many there are, the intercept included.
        kappa: the condition number of the Hessian, for the data as given. It is infinite unless
            that is positive definite. For the logistic loss it is taken at zero, and for any
            other function at the start.
        min_eigenvalue: of that Hessian.
        max_eigenvalue: likewise.
        eigenvalues: all of them, in increasing order; None for a large problem.
        rank: how many are not zero.
        kappa_at_solution: for a loss that is not quadratic, less any flat directions.
        kappa_with_intercept: for a regression without one, what the other model would have with
            its columns centred and rescaled.
        max_stable_step: of gradient descent, 2/L; for least squares on minibatches, that of SGD.
        best_step: of gradient descent, 2/(L + μ).
        findings: the causes of trouble, each with a `kind`, `columns` and a `message`.
        tol: the share of the starting distance that the forecasts are for.
        accuracy: of the forecasts: "exact" on a quadratic, a "bound" on a large one, and
            otherwise an "estimate".
        forecasts: one for each method and set of variables; none if there is no minimiser.
        code: the line to run: the fastest forecast, or the default solver if none is practical.
            It never changes the model.
        verify: whether the forecasts were run.
        step_caveat: where `max_stable_step` holds, unless it does everywhere.
        is_noisy: the problem has minibatches or random keys, which the forecasts leave out.
        critical_batch_size: for least squares on minibatches, the least one whose stable step is
            half that of the full batch. No larger one can double it.
    """

    model: str
    unknowns: int
    kappa: float
    min_eigenvalue: float
    max_eigenvalue: float
    eigenvalues: np.ndarray | None
    rank: int | None
    kappa_at_solution: float | None
    kappa_with_intercept: float | None
    max_stable_step: float | None
    best_step: float | None
    findings: tuple[Finding, ...]
    tol: float
    accuracy: Accuracy
    forecasts: tuple[Forecast, ...]
    code: str | None
    verify: bool
    step_caveat: str | None = None
    is_noisy: bool = False
    critical_batch_size: int | None = None

    @property
    def separable(self) -> bool:
        """Whether the data was shown to be separable, so that there is no minimiser."""
        return any(finding.kind == "separable" for finding in self.findings)

    @property
    def confirmed(self) -> bool | None:
        """Whether every forecast that was run and can be judged held. None if none was."""
        verdicts = [f.agrees for f in self.forecasts if f.agrees is not None]
        return all(verdicts) if verdicts else None

    def to_dict(self) -> dict[str, Any]:
        """The attributes as plain Python objects."""
        return vars(self) | {
            "eigenvalues": None if self.eigenvalues is None else self.eigenvalues.tolist(),
            "findings": [finding._asdict() for finding in self.findings],
            "forecasts": [forecast._asdict() for forecast in self.forecasts],
            "separable": self.separable,
            "confirmed": self.confirmed,
        }

    def __rich__(self) -> Group:
        return Group(*_sections(self))

    def _printed(self) -> Console:
        console = Console(file=io.StringIO(), width=_WIDTH, record=True, force_jupyter=False)
        console.print(self, crop=False)
        return console

    def __repr__(self) -> str:
        return "\n".join(line.rstrip() for line in self._printed().export_text().splitlines())

    def _repr_html_(self) -> str:
        return self._printed().export_html(inline_styles=True, code_format="<pre>{code}</pre>")


def ruled_table(*headings: str, left: int = 0) -> Table:
    """A table whose first `left` columns are words, and whose others are numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < left else "right", overflow="fold")
    return table


def _pairs(rows: list[tuple[str, str]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(f"  {label}", Text(wording.printable(text)))
    return table


def _heading(text: str) -> Text:
    return Text(f"\n{text}", "bold")


def _sections(report: Diagnosis) -> Iterator[RenderableType]:
    unknowns = wording.counted(report.unknowns, "unknown")
    yield Text(f"{report.model.capitalize()}, {unknowns}", "bold")
    yield _pairs(list(_curvature(report)))
    if report.findings:
        yield _heading("Causes")
        yield _pairs([(finding.kind, finding.message) for finding in report.findings])
    if report.forecasts:
        yield _heading(
            f"Steps to cut the distance to the solution to {wording.tolerance(report.tol)} "
            f"of its start{_CAVEATS[report.accuracy]}{', without noise' * report.is_noisy}"
        )
        yield _forecasts(report)
    if report.confirmed is not None:
        runs = wording.counted(sum(f.agrees is not None for f in report.forecasts), "run")
        yield Text(f"{'Confirmed' if report.confirmed else 'NOT confirmed'} by {runs}.")
    if report.code is not None:
        yield _heading("What to run, for the same model")
        yield Text(f"  {report.code}", no_wrap=True, overflow="ignore")


def _curvature(report: Diagnosis) -> Iterator[tuple[str, str]]:
    kappa = wording.ratio(report.kappa)
    if report.accuracy == "estimate":
        kappa += " at the start"
    if report.kappa_at_solution is not None:
        kappa += f", {wording.ratio(report.kappa_at_solution)} at the solution"
    yield "condition number", f"κ = {kappa}"
    shown = f"{wording.number(report.min_eigenvalue)} to {wording.number(report.max_eigenvalue)}"
    if report.eigenvalues is not None and report.unknowns <= 6:
        shown = "  ".join(map(wording.number, report.eigenvalues))
    yield "eigenvalues", shown
    if report.rank is not None and report.rank < report.unknowns:
        yield "rank deficient", f"rank {report.rank:,} of {report.unknowns:,}"
    if report.max_stable_step is not None:
        steps = _step_sizes(report.max_stable_step, report.best_step)
        yield "gradient step", ", ".join(filter(None, [steps, report.step_caveat]))
    if report.critical_batch_size is not None:
        yield "batch size", f"little is gained beyond {report.critical_batch_size:,}"


def _step_sizes(edge: float, best: float | None) -> str:
    """The step sizes, rounded down so that what is shown does not diverge."""
    digits = 6 if best is not None and best > 0.998 * edge else 4
    steps = {"stable below": edge} | ({} if best is None else {"best at": best})
    return ", ".join(
        f"{name} {wording.number(wording.rounded(step, digits), digits)}"
        for name, step in steps.items()
    )


def _forecasts(report: Diagnosis) -> Table:
    headings = ["variables", "method", "κ", "predicted", *["measured", ""] * report.verify]
    table, last = ruled_table(*headings, left=2), None
    for f in report.forecasts:
        first, last = f.variables != last, f.variables
        cells = [f.variables * first, f.method, wording.ratio(f.kappa) * first]
        cells.append(wording.steps(f.predicted))
        if report.verify:
            words = {None: "too long to run", np.inf: "not reached"}
            cells.append(words.get(f.measured) or f"{f.measured:,.0f}")
            cells.append("differs" * (f.agrees is False))
        table.add_row(*cells)
    return table
