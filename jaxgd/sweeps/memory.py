"""How much memory runs take, and the refusal of those that cannot fit."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from rich.filesize import decimal

from jaxgd import trees
from jaxgd.capacity import NEGLIGIBLE_BYTES, free_bytes, nbytes
from jaxgd.problems.base import Problem
from jaxgd.solver.options import Options
from jaxgd.sweeps.jaxprs import arrays_made

_BYTES_OF_A_CELL = 128  # its results, and the indices that lead to it
_MARKED = 1009  # a number of runs that no other axis is likely to have as its length


def recorded_bytes(options: Options, keep_params: bool, x: Any) -> int:
    """What one run returns on request, taking each metric for one number."""
    names = () if options.history is None else options.history.names
    points = keep_params + options.records * ("x" in names)
    return points * nbytes(x) + options.records * len(names) * trees.real_dtype(x).itemsize


def check_results(cells: int, bytes_each: int = 0) -> None:
    """Refuse a sweep whose results cannot fit on the host."""
    needed = cells * (_BYTES_OF_A_CELL + bytes_each)
    if needed > NEGLIGIBLE_BYTES and needed > (free := free_bytes()):
        raise MemoryError(
            f"the results of {cells:,} runs need {decimal(needed)}, and {decimal(free)} is free; "
            "use a smaller grid, or keep less of each run (history, metrics, keep_params)"
        )


@functools.lru_cache(32)  # the analysis takes as long as a small sweep
def _working_bytes(executable: Any) -> int:
    use = executable.get_compiled_memory_stats()
    return use.temp_size_in_bytes + 2 * use.output_size_in_bytes


def check_device(compiled: Iterable[Any], workers: int, device: Any) -> None:
    """Refuse compiled code that cannot fit beside its data, which is in place already."""
    needed = workers * max(_working_bytes(program.runtime_executable()) for program in compiled)
    if needed > NEGLIGIBLE_BYTES and needed > (free := free_bytes(device)):
        raise MemoryError(
            f"the runs need {decimal(needed)} on {device}, and {decimal(free)} is free; "
            "use less data a step, or record less"
        )


def _gradients(numbers: list[Any], skeleton: trees.Skeleton) -> Any:
    problem = skeleton.fill(numbers)
    starts = jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, [_MARKED]), problem.start)
    return jax.vmap(problem.evaluate)(starts)


_traced_gradients = jax.jit(_gradients, static_argnums=1)


def gradient_bytes(problem: Problem) -> int:
    """All the arrays that one run makes for one gradient: a measure of its work and its memory."""
    arrays = arrays_made(_traced_gradients.trace(*trees.split(problem)).jaxpr)
    return nbytes([a for a in arrays if _MARKED in np.shape(a)]) // _MARKED
