"""Pictures of sweeps, runs and spectra. Each function draws on matplotlib axes and returns them.

The colours are safe for colour-blind readers, and a run that did not converge is never drawn
like one that did.
"""

from jaxgd.plot.metrics import curves, sensitivity
from jaxgd.plot.phases import phase_diagram
from jaxgd.plot.profiles import performance_profile
from jaxgd.plot.rates import rates
from jaxgd.plot.runs import convergence, modes, paths
from jaxgd.plot.spectra import density, spectrum

__all__ = [
    "convergence",
    "curves",
    "density",
    "modes",
    "paths",
    "performance_profile",
    "phase_diagram",
    "rates",
    "sensitivity",
    "spectrum",
]
