"""The picture of a Hessian's eigenvalues."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxgd.diagnosis.roots import condition_number
from jaxgd.diagnosis.wording import ratio
from jaxgd.plot import style
from jaxgd.problems.base import Problem
from jaxgd.theory import spectra
from jaxgd.theory.rates import as_eigenvalues


def _eigenvalues(source: Any) -> np.ndarray:
    source = spectra.spectrum(source) if isinstance(source, Problem) else source
    eigenvalues = getattr(source, "eigenvalues", source)
    if eigenvalues is None:
        raise ValueError("only the extreme eigenvalues of so large a problem are known")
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
