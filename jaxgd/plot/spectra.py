"""Pictures of the Hessian's eigenvalues."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxgd import checks
from jaxgd.diagnosis.roots import condition_number
from jaxgd.diagnosis.wording import ratio
from jaxgd.plot import style
from jaxgd.problems.base import Problem
from jaxgd.theory import spectra
from jaxgd.theory.rates import as_eigenvalues

_POINTS = 1000
_FEWEST_NODES = 32


def _eigenvalues(source: Any) -> np.ndarray:
    source = spectra.spectrum(source) if isinstance(source, Problem) else source
    eigenvalues = getattr(source, "eigenvalues", source)
    if eigenvalues is None:
        raise ValueError(
            "only the extreme eigenvalues of so large a problem are known; see plot.density"
        )
    return np.sort(np.ravel(as_eigenvalues(eigenvalues)))


def spectrum(source: Any, ax: Axes | None = None) -> Axes:
    """Eigenvalues in increasing order, on a log scale, with the condition number.

    Those that are zero or negative, which such a scale has no place for, lie on the lower edge.

    Args:
        source: a problem, a spectrum, a diagnosis or an array; or a dict of them by name.
        ax: new axes by default.

    >>> import jaxgd
    >>> jaxgd.plot.spectrum(jaxgd.quadratic([1, 50])).lines[0].get_label()
    'κ = 50.0'
    """
    sources = source if isinstance(source, Mapping) else {"": source}
    ax, handles = style.axes(ax), []
    looks = zip(itertools.cycle(style.COLOURS), itertools.cycle("osD^"))
    for (name, each), (colour, marker) in zip(sources.items(), looks, strict=False):
        values = _eigenvalues(each)
        place, prefix = np.arange(1, len(values) + 1), f"{name}: " * bool(name)
        label, size = f"{prefix}κ = {ratio(condition_number(values))}", 5 if place[-1] < 60 else 2
        positive = np.where(values > 0, values, np.nan)
        handles += ax.plot(place, positive, marker, color=colour, markersize=size, label=label)
        for kind, mark, chosen in (("zero", "x", values == 0), ("negative", "v", values < 0)):
            if chosen.any():
                handles += ax.plot(
                    place[chosen],
                    np.zeros(chosen.sum()),
                    mark,
                    color=colour,
                    transform=ax.get_xaxis_transform(),
                    clip_on=False,
                    label=f"{prefix}{chosen.sum():,} {kind}",
                )
    ax.set(yscale="log", xlabel="mode", ylabel="eigenvalue λ")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    style.legend(ax, handles)
    return ax


def density(source: Any, ax: Axes | None = None, *, width: float | None = None) -> Axes:
    """The density of the eigenvalues, on a log scale that shows a single outlier.

    Args:
        source: a problem or the result of `spectral_density`; or a dict of them by name.
        ax: new axes by default.
        width: that of the Gaussian which smooths it, as a share of the range of the eigenvalues.
            By default it is just wide enough to join the nodes of the estimate.
    """
    sources = source if isinstance(source, Mapping) else {"density": source}
    found = {
        name: each if isinstance(each, spectra.SpectralDensity) else spectra.spectral_density(each)
        for name, each in sources.items()
    }
    rules = [[np.asarray(part, float).ravel() for part in each[:2]] for each in found.values()]
    every = np.concatenate([nodes[weights > 0] for nodes, weights in rules])
    if not all(np.isfinite(part).all() for rule in rules for part in rule):
        raise ValueError("the Hessian is not finite at that point")
    if width is None:
        width = 1 / max(min(each.nodes.shape[1] for each in found.values()), _FEWEST_NODES)
    sigma = checks.fraction("width", width) * (np.ptp(every) or abs(every[0]) or 1)
    points = np.linspace(every.min() - 6 * sigma, every.max() + 6 * sigma, _POINTS)
    ax, handles, peak = style.axes(ax), [], 1 / (sigma * (2 * np.pi) ** 0.5)
    colours = itertools.cycle(style.COLOURS)
    for (name, each), (nodes, weights), colour in zip(found.items(), rules, colours, strict=False):
        bumps = peak * np.exp(-(((points[:, None] - nodes) / sigma) ** 2) / 2)
        handles += ax.plot(points, bumps @ weights / weights.sum(), color=colour, label=str(name))
        if each.threshold is not None:
            label = "edge of stability" if len(found) == 1 else f"{name}: edge of stability"
            handles.append(ax.axvline(float(each.threshold), color=colour, ls="--", label=label))
    faintest = peak / max(int(each.unknowns) for each in found.values()) / 100
    ax.set(yscale="log", ylim=(faintest, 2 * peak), xlabel="eigenvalue λ", ylabel="density")
    style.legend(ax, handles)
    return ax
