"""The exact path of a run on a quadratic, and bounds on how far rounding can take it from there.

It is all float64, in NumPy or traced, with the modes along the first axis and runs along the last.
"""

from typing import Any, NamedTuple

from jaxgd.methods.base import Recurrence
from jaxgd.problems.base import Modes
from jaxgd.theory.measurement import WINDOW
from jaxgd.theory.roots import Roots, namespace
from jaxgd.theory.trajectory import first_state, next_state, state_after, weight_at

_SAFETY = 2  # on bounds that are for the worst case already


class Frame(NamedTuple):
    """What leads from scaled `Modes` back to a run's own vectors.

    The modes are in units that make the largest eigenvalue and gradient 1, so that squares fit.

    Attributes:
        skew: the largest cosine between the directions of two modes.
        to_x: under a preconditioner the modes are not orthogonal, and these are their directions
            as columns. Otherwise None.
        to_gradient: likewise for gradients. Both have a norm of 1.
    """

    curvature_unit: Any
    gradient_unit: Any
    x_unit: Any
    skew: Any
    to_x: Any = None
    to_gradient: Any = None


class Scaled(NamedTuple):
    """Quadratics, with an entry for each along the last axis."""

    modes: Modes
    frame: Frame

    @property
    def entries_each(self) -> int:
        """The size of the largest array that one run needs."""
        return len(self.modes.eigenvalues) ** (1 + (self.frame.to_x is not None))


def length(vectors: Any, basis: Any = None) -> Any:
    """The norm of each run's vector, whose entries are along the columns of any `basis`."""
    if basis is not None:
        vectors = (basis * vectors[None]).sum(axis=1)
    return namespace(vectors).sqrt((vectors * vectors).sum(axis=0))


def step_norm(frame: Frame, steps: list[Any]) -> Any:
    """The root mean square of their lengths."""
    xp = namespace(steps)
    if frame.to_x is None:
        squares: Any = sum(step * step for step in steps)
        return xp.sqrt(squares.sum(axis=0) / len(steps))
    return xp.sqrt(sum(length(step, frame.to_x) ** 2 for step in steps) / len(steps))


class ExactPath:
    """The exact path of each run, mode by mode."""

    def __init__(self, modes: Modes, recurrence: Recurrence) -> None:
        self.xp, self.modes, self.recurrence = namespace(modes, recurrence), modes, recurrence
        self.by_mode = Recurrence(*(column[None] for column in recurrence))
        self.eigenvalues = self.xp.where(modes.eigenvalues == 0, 1e-100, modes.eigenvalues)
        self.start_error = modes.gradient / self.eigenvalues

    def state(self, steps: Any = None) -> tuple[Any, Any]:
        """The error and its last change after `steps` ≥ 1, or after one, for an error of 1."""
        if steps is None:
            state = first_state(self.by_mode, self.eigenvalues)
        else:
            state = state_after(self.by_mode, self.eigenvalues, steps[None])
        # An absent mode stays absent, however unstable.
        error, change = (self.xp.where(self.modes.gradient == 0, 0, part) for part in state)
        return error, change

    def weight(self, steps: Any) -> Any:
        return weight_at(self.by_mode, steps[None])

    def steps_from(self, state: tuple[Any, Any], last: Any, count: int) -> list[Any]:
        """The step that led to `state`, which is step number `last`, and those after it."""
        steps, before = [], self.weight(last - 1)
        for ahead in range(count):
            now = self.weight(last + ahead)
            steps.append(self.start_error * (before * state[1] + (now - before) * state[0]))
            state, before = next_state(self.by_mode, self.eigenvalues, *state), now
        return steps


class Rounding:
    """Bounds on what rounding does to a path of so many steps.

    Each step errs by some epsilons of x and of the gradient, in whatever order its operations are
    done and whether or not they are fused. Every mode answers such an error as it does its start.

    Attributes:
        swing: for each mode, how far its answer may exceed its factor to the power k.
        in_gradient: the most that the answers to a unit error at every step add up to there.
        in_step: likewise, in a step.
        slowest: the largest factor of any mode that an error can reach.
        epsilon: the machine's, and the error of the eigendecomposition, which acts alike.
        x_norm: a bound on ‖x‖ along the path, short of any growth.
    """

    def __init__(self, path: ExactPath, each: Roots, steps: Any) -> None:
        xp, modes, (gain, _, lag, chebyshev) = path.xp, path.modes, path.recurrence
        self.xp, self.modes, self.half_trace = xp, modes, each.s / 2
        count, larger = steps.astype(float)[None] + 1, xp.maximum(each.larger, 1e-150)
        reached = (modes.coupled[None] > 0) | (modes.gradient != 0)

        def summed(root: Any) -> Any:
            """A bound on Σ rootʲ, short of any growth."""
            return 1 / xp.maximum(abs(1 - root), 1 / count)

        width = xp.sqrt(abs(each.discriminant))
        self.swing = xp.clip(2 * larger / xp.maximum(width, 1e-150), 1, count)
        of_smaller = summed(abs(each.p) / larger)
        in_x = xp.where(reached, summed(larger) * xp.minimum(self.swing, of_smaller), 0)
        # A step is a difference of x, which multiplies a mode by its root's distance from 1.
        real_root = xp.where(each.s < 0, -larger, larger)
        from_one = xp.where(each.discriminant > 0, abs(1 - real_root), abs(1 - larger) + width)
        from_one = xp.where((each.discriminant <= 0) & (each.s < 0), 1 + larger, from_one)
        self.in_gradient = (abs(modes.eigenvalues) * in_x).max(axis=0)
        self.in_step = xp.where(reached, of_smaller + from_one * in_x, 0).max(axis=0)
        self.slowest = xp.where(reached, larger, 0).max(axis=0)

        self.epsilon = modes.epsilon + xp.where(modes.coupled > 0, modes.error, 0)
        self.pull = abs(gain) + abs(lag)
        travel = xp.minimum(abs(path.start_error), self.pull[None] * in_x * abs(modes.gradient))
        self.x_norm = modes.start_norm + length(travel)
        # Chebyshev's steps are predicted as differences of errors, which cancel in float64.
        self.of_prediction = xp.where(chebyshev == 1, 1e-15 * length(path.start_error), 0)

    def of_a_step(self, steps: Any) -> tuple[Any, Any]:
        """The errors that one step makes in x and in the gradient, as they are so many later.

        That of the eigendecomposition is made once, and fades with the modes.
        """
        xp, modes, count = self.xp, self.modes, steps.astype(float)
        decay = self.slowest**count
        fading = xp.minimum((count + 1) * self.swing.max(axis=0) * decay, 1)
        epsilon = (modes.epsilon + (self.epsilon - modes.epsilon) * fading) * xp.maximum(decay, 1)
        in_gradient = epsilon * (self.x_norm + modes.data_norm)
        return epsilon * self.x_norm + self.pull * in_gradient, in_gradient

    def of_first_gradient(self, norm: Any) -> Any:
        return 4 * _SAFETY * self.epsilon * (norm + self.modes.start_norm + self.modes.data_norm)

    def of_early_steps(self, norm: Any) -> Any:
        start_norm, growth = self.modes.start_norm, self.xp.maximum(self.slowest / 2, 1)
        at_start = start_norm + self.pull * (start_norm + self.modes.data_norm)
        made = at_start * growth ** (WINDOW - 1) + norm
        return _SAFETY * (self.epsilon * (2 + self.pull) * made + self.of_prediction)

    def _in_proportion(self, now: Any, following: Any, steps: Any) -> Any:
        """The part that scales with the run's own distance from the minimiser."""
        envelope = abs(now) + self.swing * abs(following - self.half_trace * now)
        size = length(self.swing * envelope)
        return self.epsilon * (1 + self.pull) * (steps.astype(float) + 1) * size

    def of_steps(self, window: list[Any], last: Any) -> Any:
        piled_up = self.of_a_step(last)[0] * self.in_step
        in_proportion = self._in_proportion(window[-2], window[-1], last)
        return _SAFETY * (piled_up + in_proportion + self.of_prediction)

    def of_gradients(self, now: Any, following: Any, steps: Any) -> Any:
        in_x, in_gradient = self.of_a_step(steps)
        piled_up = in_x * (1 + self.in_gradient) + in_gradient
        return _SAFETY * (piled_up + self._in_proportion(now, following, steps))
