"""`jaxgd diagnose`: why descent is slow on a file's problem."""

import argparse

from rich.console import RenderableType

from jaxgd import checks
from jaxgd.cli import problems
from jaxgd.cli.command import Outcome
from jaxgd.diagnosis import diagnose


def run(options: argparse.Namespace) -> Outcome:
    checks.fraction("--tol", options.tol)
    named = problems.load(options)
    if named is None:
        raise ValueError("name the FILE to diagnose, as in: jaxgd diagnose data.csv --target price")
    found = diagnose(named.problem, names=named.features, tol=options.tol, verify=options.verify)
    report: list[RenderableType] = [named.source, found]
    if found.code is not None:
        report.append(f"  # where problem = {named.code}")
    failure = "Verification failed: a run contradicts its forecast"
    return Outcome(
        report, named.record() | found.to_dict(), failure if found.confirmed is False else None
    )
