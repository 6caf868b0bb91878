"""Pictures of sweeps, runs and spectra. Each function draws on matplotlib axes and returns them.

The colours are safe for colour-blind readers, and a run that did not converge is never drawn
like one that did.
"""

from jaxgd.plot.runs import convergence, modes, paths, spectrum
from jaxgd.plot.sweeps import phase_diagram, rates

__all__ = ["convergence", "modes", "paths", "phase_diagram", "rates", "spectrum"]
