"""What every command does around its own work: the device, the output and the files."""

import argparse
import contextlib
import itertools
import json
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache
from rich.console import Console, RenderableType

from jaxgd.cli.arguments import Exit
from jaxgd.diagnosis.wording import printable
from jaxgd.sweeps.hosts import find_host

_CACHE_BYTES = 2**28


class Outcome(NamedTuple):
    report: list[RenderableType]
    record: dict[str, Any]  # the same for --json
    failure: str | None = None


def run(command: Callable[[argparse.Namespace], Outcome], options: argparse.Namespace) -> int:
    device = find_host(options.device).devices[0]
    options.device = device.platform
    options.dtype = options.dtype or ("float32" if device.platform == "tpu" else "float64")
    with jax.enable_x64(options.dtype == "float64"), jax.default_device(device), _cached_code():
        outcome = command(options)
    if options.json:
        print(json.dumps(_finite(outcome.record), indent=2, allow_nan=False))
    else:
        _print(outcome.report)
    if outcome.failure is not None:
        print(outcome.failure, file=sys.stderr)
    return Exit.OK if outcome.failure is None else Exit.FAILED


@contextlib.contextmanager
def _cached_code() -> Iterator[None]:
    """Keep compiled code in the user's cache folder, unless they have given JAX a folder."""
    settings = {
        "jax_compilation_cache_dir": str(platformdirs.user_cache_path("jaxgd", False) / "jax"),
        "jax_compilation_cache_max_size": _CACHE_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in settings}

    def apply(values: dict[str, Any]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(before if before["jax_compilation_cache_dir"] else settings)
    try:
        with warnings.catch_warnings():
            # A folder that is read-only or full only means compiling again.
            warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation")
            yield
    finally:
        apply(before)


def _print(report: list[RenderableType]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for part in report:
        if isinstance(part, str):
            console.print("\n".join(map(printable, part.split("\n"))), soft_wrap=True)
        else:
            console.print(part, crop=False)


def _finite(record: Any) -> Any:
    """JSON has no infinity or NaN, so they become null."""
    if isinstance(record, dict):
        return {key: _finite(value) for key, value in record.items()}
    if isinstance(record, list | tuple):
        return [_finite(value) for value in record]
    return None if isinstance(record, float) and not math.isfinite(record) else record


def free_paths(folder: Path, stem: str, *suffixes: str) -> list[Path]:
    """Where to write. Earlier results are never overwritten."""
    folder.mkdir(parents=True, exist_ok=True)
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    choices = ([folder / (stem + suffix) for suffix in suffixes] for stem in stems)
    return next(paths for paths in choices if not any(path.exists() for path in paths))
