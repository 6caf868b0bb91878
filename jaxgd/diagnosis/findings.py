"""Which columns make a problem ill-conditioned, and how."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import svdvals
from scipy.sparse.csgraph import connected_components

from jaxgd.diagnosis.roots import Root, condition_number, rank_of, unit_columns
from jaxgd.diagnosis.wording import listed, ratio

_UNEVEN = 3  # the ratio of two columns' sizes from which it is worth a mention
_WORTHWHILE = 2  # the least factor by which a remedy must lower κ
_INFLATED = 5  # a variance inflation factor: the other columns explain 80% of this one


class Finding(NamedTuple):
    """One cause of trouble.

    Attributes:
        kind: "scale", "offset", "collinearity", "constant" or "rank" for columns; "separable",
            "unbounded", "indefinite", "unsolved", "precision" or "minibatch" for the whole problem.
        columns: the names of those to blame.
        message: the cause and its remedy.
    """

    kind: str
    columns: tuple[str, ...]
    message: str


def too_few_rows(rows: int, unknowns: int) -> Finding:
    message = (
        f"There are {unknowns:,} unknowns and only {rows:,} rows, so the data cannot tell the "
        "coefficients apart. Leave out columns, or let an l2 penalty choose."
    )
    return Finding("rank", (), message)


def uneven_scales(
    names: Sequence[str], sizes: np.ndarray, kappa: float, kappa_rescaled: float
) -> Iterator[Finding]:
    """A finding, if the columns' `sizes` differ, and evening them out lowers κ."""
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    named, sizes = np.array(names, object)[order], sizes[order]
    if sizes[0] < _UNEVEN * sizes[-1] or kappa < _WORTHWHILE * kappa_rescaled:
        return
    middle = np.median(np.log(sizes))
    large, small = (sign * (np.log(sizes) - middle) > np.log(_UNEVEN) for sign in (1, -1))
    large[0] = small[-1] = True
    yield Finding(
        "scale",
        tuple(named[large | small]),
        f"Sizes differ {ratio(sizes[0] / sizes[-1])}-fold. Large: {listed([*named[large]])}. "
        f"Small: {listed([*named[small][::-1]])}. Rescaling gives κ = {ratio(kappa_rescaled)}.",
    )


class Columns:
    """The columns of a regression's data, or of the root of any other problem's Hessian.

    `ones` is a constant column of unit length in the same rows, if there is such a thing.
    """

    def __init__(
        self,
        root: Root,
        names: Sequence[str],
        noise: float,
        ones: np.ndarray | None = None,
        intercept: bool = False,
    ) -> None:
        self.root, self.names, self.intercept = root, np.array(names, object), intercept
        self.sizes = np.linalg.norm(root.matrix, axis=0)
        self.means = np.zeros_like(self.sizes) if ones is None else ones @ root.matrix
        varying = root.matrix if ones is None else root.matrix - np.outer(ones, self.means)
        self.spreads = np.linalg.norm(varying, axis=0)
        self.constant = self.spreads <= noise * self.sizes
        self.kappa_rescaled = root.with_unit_columns.kappa()
        self.centred, self.kappa_centred = root.with_unit_columns, None
        if ones is not None:
            # The rank is judged before centring, which magnifies the rounding.
            rank = root.rank
            if not intercept:
                rank = rank_of(svdvals(unit_columns(np.column_stack([root.matrix, ones]))), noise)
            self.centred = Root(unit_columns(np.where(self.constant, 0, varying)), rank - 1)
            # The centred columns are orthogonal to `ones`, which adds an eigenvalue of 1.
            spectrum = np.append(self.centred.decomposed()[1] ** 2, 1)
            self.kappa_centred = condition_number(np.sort(spectrum))

    def findings(self) -> list[Finding]:
        rows, count = self.root.matrix.shape
        if rows < count:  # every column is then a combination of the others
            return [too_few_rows(rows, count), *self._constant(), *self._scale()]
        causes = (self._constant, self._dependent, self._scale, self._offset, self._collinear)
        return [finding for cause in causes for finding in cause()]

    def _finding(self, kind: str, chosen: np.ndarray, message: str) -> Iterator[Finding]:
        """A finding, if any column is chosen. Their names replace the {} in `message`."""
        if names := tuple(self.names[chosen]):
            yield Finding(kind, names, message.replace("{}", listed(names), 1))

    def _constant(self) -> Iterator[Finding]:
        constant = self.constant & (self.sizes > 0)
        constant[-1] &= not self.intercept
        remedy = "The intercept does the same job, so leave it out."
        if not self.intercept:
            remedy = "It acts as an intercept; a real one would let the other columns be centred."
        yield from self._finding("constant", constant, f"No variation in {{}}. {remedy}")
        yield from self._finding("constant", self.sizes == 0, "No effect on the loss from {}.")

    def _dependent(self) -> Iterator[Finding]:
        if self.root.rank == len(self.names):
            return
        spanned = self.root.with_unit_columns.decomposed()[2]
        onto_flat = np.eye(len(self.names)) - spanned.T @ spanned
        count, groups = connected_components(abs(onto_flat) > 1e-9)
        for group in (groups == index for index in range(count)):
            if group.sum() > 1 and not self.constant[group].all():
                yield from self._finding(
                    "rank",
                    group,
                    "{} are linearly dependent, so their coefficients cannot be told apart. "
                    f"Leave out {onto_flat.diagonal()[group].sum():,.0f} of them, or let an l2 "
                    "penalty choose.",
                )

    def _scale(self) -> Iterator[Finding]:
        return uneven_scales([*self.names], self.sizes, self.root.kappa(), self.kappa_rescaled)

    def _offset(self) -> Iterator[Finding]:
        if self.kappa_centred is None or self.kappa_rescaled < _WORTHWHILE * self.kappa_centred:
            return
        offsets = abs(self.means) / np.where(self.constant, np.inf, self.spreads)
        order = np.argsort(-offsets, kind="stable")
        remedy = f"Centring and rescaling gives κ = {ratio(self.kappa_centred)}."
        if not self.intercept:
            remedy = (
                "With an intercept, which is a different model, centring and rescaling would give "
                f"κ = {ratio(self.kappa_centred)}."
            )
        yield from self._finding(
            "offset",
            order[offsets[order] > np.clip(offsets.max() / 2, 0.25, 1)],
            f"Far from zero, by up to {ratio(offsets.max())} standard deviations: {{}}. {remedy}",
        )

    def _collinear(self) -> Iterator[Finding]:
        _, values, right = self.centred.decomposed()
        inflation = np.sum((right / values[:, None]) ** 2, axis=0)
        order = np.argsort(-inflation, kind="stable")
        yield from self._finding(
            "collinearity",
            order[inflation[order] >= _INFLATED],
            "Nearly a combination of the others, with a variance inflation of up to "
            f"{ratio(inflation.max())}: {{}}. No rescaling helps with that, but momentum does.",
        )
