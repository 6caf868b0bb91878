"""What tells one sweep from another, and what made its results."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import optax
from jax import Array, lax

import jaxgd
from jaxgd import trees
from jaxgd.solver.options import Options
from jaxgd.solver.pace import Pace
from jaxgd.solver.training import make_job
from jaxgd.sweeps.builders import Batch, built
from jaxgd.sweeps.grid import Grid
from jaxgd.sweeps.jaxprs import constants
from jaxgd.sweeps.tables import row

_PROBE_STEPS = 3


def environment(device: Any) -> dict[str, str]:
    versions = {f"{m.__name__}_version": m.__version__ for m in (jaxgd, jax, jaxlib, optax)}
    return versions | {"device": device.device_kind}


def stopping_rules(options: Options) -> dict[str, Any]:
    """The options that are plain numbers, by the names they have in a Dataset."""
    rules: dict[str, Any] = {
        "fixed_steps" if options.fixed_length else "max_steps": int(options.max_steps)
    }
    if options.tol is not None:
        rules |= {"tol": options.tol, "atol": options.atol}
    return rules | ({"until": json.dumps(options.until)} if options.until else {})


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in map(trees.key_as_data, parts):
        array = (
            np.frombuffer(part.encode(), np.uint8) if isinstance(part, str) else np.asarray(part)
        )
        digest.update(f"{array.dtype.name}{array.shape}".encode())
        digest.update(array.ravel().view(np.uint8).data)
    return digest.hexdigest()


def settings(grid: Grid, options: Options, keep_params: bool) -> dict[str, Any]:
    """All that can be written down, as JSON values."""
    axes = {name: _digest([json.dumps(axis.labels.tolist())]) for name, axis in grid.axes.items()}
    history = options.history
    return stopping_rules(options) | {
        **{f"grid[{name!r}]": entry for name, entry in (axes | grid.plain).items()},
        "order of the axes": list(grid.axes),
        "metrics": sorted(options.reported),
        "history": None if history is None else [history.every, *sorted(history.names)],
        "keep_params": bool(keep_params),
        "x64": bool(jax.enable_x64.value),
    }


def first_difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    names = ours | theirs
    return next((n for n in names if json.dumps(ours.get(n)) != json.dumps(theirs.get(n))), None)


def _probe(numbers: list[Any], skeleton: trees.Skeleton) -> Array:
    problem, method, options = skeleton.fill(numbers)
    job = make_job(built(problem), built(method), options, Pace())
    first = job.begin()
    last = lax.fori_loop(0, _PROBE_STEPS, lambda _, cursor: job.move(cursor)[0], first)
    names = ["value", "grad_norm", *sorted(options.own_metrics)]
    readings = [job.metric(name, at, jnp.int32(0)) for name in names for at in (first, last)]
    return jnp.stack([abs(leaf).sum().astype(float) for leaf in jax.tree.leaves(readings)])


def fingerprint(problems: Batch, methods: Batch, options: Options) -> dict[str, Any]:
    """What cannot be written down: functions and data.

    `digest` is exact, but only within one `environment`. `probe`, the first steps of the middle
    run, holds across them up to rounding.
    """
    middle = [row(batch.table, batch.size // 2) for batch in (problems, methods)]
    numbers, skeleton = trees.split((*middle, options))
    traced = jax.jit(_probe, static_argnums=1).trace(numbers, skeleton)
    lowered = traced.lower()
    data = trees.split((problems.table, methods.table, options.own_metrics))[0]
    return {
        "digest": _digest([lowered.as_text(), *constants(traced.jaxpr), *data]),
        "probe": np.asarray(lowered.compile()(numbers)).tolist(),
    }
