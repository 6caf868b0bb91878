"""Why descent is slow on a problem, and what to do about it."""

from jaxgd.diagnosis.api import diagnose
from jaxgd.diagnosis.findings import Finding
from jaxgd.diagnosis.forecasts import Forecast
from jaxgd.diagnosis.report import Diagnosis

__all__ = ["Diagnosis", "Finding", "Forecast", "diagnose"]
