"""What the noise of minibatches changes in a diagnosis, which is made for the full batch."""

import dataclasses
import math

from jaxgd.diagnosis import wording
from jaxgd.diagnosis.findings import Finding
from jaxgd.diagnosis.report import Diagnosis
from jaxgd.methods.gradient import gd
from jaxgd.problems.minibatch_regression import MinibatchRegression
from jaxgd.problems.training import Training
from jaxgd.theory.minibatches import mean_square, obstacle
from jaxgd.theory.moments import operations

_MOST_OPERATIONS = 5e11  # some ten seconds


def with_noise(report: Diagnosis, problem: Training) -> Diagnosis:
    """The report with SGD's own figures where theory has them, and with a caveat elsewhere."""
    forecasts, code = report.forecasts, None
    if isinstance(problem, MinibatchRegression):
        forecasts = tuple(f._replace(code=_on_full_batch(f.code)) for f in forecasts)
        code = report.code and _on_full_batch(report.code)
    report = dataclasses.replace(report, forecasts=forecasts, code=code, is_noisy=True)
    has_theory = obstacle(problem) is None and report.max_stable_step is not None
    if not has_theory or min(operations(problem.features.shape, 3)) > _MOST_OPERATIONS:  # type: ignore[attr-defined]
        exact = " jaxgd.theory.mean_square gives the exact figures, which take long on this data."
        message = (
            "These figures are for the loss without the noise of minibatches or random keys. With "
            "it a step may have to be far shorter, and the loss stops at a floor. Find the step "
            "with jaxgd.sweep or jaxgd.tune."
        ) + exact * has_theory
        caveat = "without noise; minibatches need less"
        findings = *report.findings, Finding("minibatch", (), message)
        return dataclasses.replace(report, findings=findings, step_caveat=caveat)

    assert report.max_stable_step is not None
    edge = mean_square(gd(report.max_stable_step), problem)
    step, critical = edge.max_stable_step, max(1, math.ceil(round(edge.critical_batch_size, 9)))
    half = wording.rounded(step / 2, 2)
    message = (
        f"With all the rows a step is stable below {wording.number(report.max_stable_step)}. "
        f"A batch size of {critical:,} allows at least half of that, so a larger one cannot even "
        f"double the step; it only lowers the noise floor. At a step of {half:g}, batches of "
        f"{problem.batch_size:,} leave the mean loss "
        f"{wording.number(mean_square(gd(half), problem).noise_floor, 2)} above its least."
    )
    return dataclasses.replace(
        report,
        max_stable_step=step,
        best_step=None,
        step_caveat=f"for batches of {problem.batch_size:,}, in the mean square",
        critical_batch_size=critical,
        findings=(*report.findings, Finding("minibatch", (), message)),
    )


def _on_full_batch(code: str) -> str:
    """Methods that are tuned for the full batch would diverge on minibatches."""
    return code.replace("(problem", "(problem.full_batch")
