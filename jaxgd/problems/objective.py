"""The problem that a user's function makes."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxgd import checks, trees
from jaxgd.problems.base import Problem
from jaxgd.problems.batches import Batches, Drawn, Rows, Window, has_rows
from jaxgd.problems.pytree import Objective, as_point, as_start
from jaxgd.problems.training import Training, as_seed
from jaxgd.trees import Params


def objective(
    fn: Callable[..., Any],
    x0: Params,
    args: tuple[Any, ...] = (),
    *,
    has_aux: bool = False,
    minimiser: Params = None,
    batch_size: int | None = None,
    replace: bool = True,
    batches: Callable[..., Any] | Iterable[Any] | None = None,
    takes_key: bool = False,
    state: Any = None,
    seed: int = 0,
    evaluation_rows: int | None = None,
) -> Objective:
    """The problem of minimising `fn(x, *args)` from `x0`.

    Args:
        fn: a pure function that returns one real number.
        x0: any pytree. Its real and complex leaves are optimised and the others are carried
            along, unless it has only integers, which become floats. A list of numbers is a vector.
            In an Equinox module, Python floats beside arrays are settings, and are carried too.
            In an NNX module, only the `Param`s are optimised.
        args: data for `fn`. It is traced, so new data of the same shape compiles nothing.
        has_aux: `fn` returns `(value, aux)`, and a `Solution` holds the last `aux`.
        minimiser: the solution, if known, for the metrics "distance" and "gap".
        batch_size: each step sees this many rows of every array in `args`. `fn` must be a mean
            over rows.
        replace: the rows are drawn with replacement. If false, each epoch is a new shuffle.
        batches: your own, in place of `batch_size`: a pure function `(step, key) -> batch`, or
            a re-iterable of batches on the host. The loss is then `fn(x, *batch, *args)`.
        takes_key: `fn` is also passed `key=`, a new one at each step.
        state: what a model carries along without its being optimised, such as the statistics of
            batch norm. `fn` is also passed `state=`, and returns `(value, next_state)`, or with
            `has_aux`, `(value, (next_state, aux))`.
        seed: with the number of the step, it alone decides the rows and the key.
        evaluation_rows: on how many rows a run on minibatches is judged; 256 by default.

    >>> import jaxgd
    >>> problem = jaxgd.objective(lambda p, t: (p["w"] - t) ** 2, {"w": 0.0}, args=(3.0,))
    >>> print(problem({"w": 1.0}))
    4.0
    """
    minimiser = None if minimiser is None else as_point(minimiser)
    parts = checked_parts("fn", fn, x0, args)
    if evaluation_rows is not None:
        evaluation_rows = checks.size("evaluation_rows", evaluation_rows)
    if batch_size is None and not replace:
        raise ValueError("replace=False draws the rows in epochs, so it needs batch_size")
    if batches is not None and batch_size is not None:
        raise ValueError("batches have their own size, so they cannot go with batch_size")
    if batches is not None:
        drawn = _own_batches(batches, seed, evaluation_rows)
    elif batch_size is not None:
        drawn = _rows(parts[2], batch_size, replace)
    elif takes_key or state is not None:
        drawn = Batches()
    else:
        return Objective(*parts, has_aux=bool(has_aux), minimiser=minimiser)
    return Training(
        *parts,
        seed=as_seed(seed),
        batches=drawn,
        state=state,
        takes_key=bool(takes_key),
        evaluation_rows=evaluation_rows,
        has_aux=bool(has_aux),
        minimiser=minimiser,
    )


def _rows(args: tuple[Any, ...], batch_size: int, replace: bool) -> Rows:
    lengths = sorted({len(leaf) for leaf in jax.tree.leaves(args) if has_rows(leaf)})
    if len(lengths) != 1:
        raise ValueError(
            "batch_size cuts every array in args along its first axis, so they need one "
            f"length, but they have {lengths or 'none'}; close over those that are not data"
        )
    rows = Rows.of(batch_size, lengths[0], replace)
    if rows.size > rows.total:
        raise ValueError(f"batch_size is {rows.size}, but args has {rows.total} rows")
    return rows


def _own_batches(source: Any, seed: Any, evaluation_rows: int | None) -> Batches:
    if isinstance(source, Iterable):
        # A loader may shuffle by the seed. This has a sweep build it from a plain number.
        operator.index(seed if checks.is_traced(seed) else 0)
        return Window.of(source, evaluation_rows)
    if not callable(source):
        raise TypeError(
            f"batches must be a function (step, key) -> batch, or a re-iterable, not {source!r}"
        )
    return Drawn.of(source, evaluation_rows)


def checked_parts(name: str, fn: Any, x0: Params, args: Any) -> tuple[Params, Any, tuple[Any, ...]]:
    """The start, the function called `name`, and its data, as an `Objective` holds them."""
    if not callable(fn):
        raise TypeError(f"{name} must be a function, not {fn!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple such as (data,), not a {type(args).__name__}")
    return as_start(x0), trees.as_pytree(fn), jax.tree.map(_as_data, tuple(args))


def as_problem(problem: Any, x0: Params, has_aux: bool = False, name: str = "x0") -> Problem:
    """A problem, or a plain function, with the start that the argument `name` gives."""
    if isinstance(problem, Problem):
        if has_aux:
            raise TypeError("has_aux is for a plain function: pass it to jaxgd.objective instead")
        return problem if x0 is None else problem.starting_at(x0)
    if not callable(problem):
        raise TypeError(f"problem must be a jaxgd problem or a function, not {problem!r}")
    if x0 is None:
        raise TypeError(f"{name} is needed when problem is a plain function")
    return objective(problem, x0, has_aux=has_aux)


def _as_data(leaf: Any) -> Any:
    """A pandas or xarray object becomes the array that it holds."""
    return np.asarray(leaf) if hasattr(leaf, "to_numpy") else leaf
