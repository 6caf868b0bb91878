"""Prints Markdown tables. It stops with an error if two libraries disagree on an answer."""

import argparse
import importlib
import os
import platform

import jax

from benchmarks import workloads
from benchmarks.timing import measure_here

# The module of each suite, and the arguments of its `rows`.
SUITES = {
    "sweeps": ("sweeps", workloads.MAIN),
    "sizes": ("sweeps", workloads.OTHER_SIZES),
    "float32": ("sweeps", workloads.FLOAT32),
    "accelerator": ("sweeps", workloads.LARGE, measure_here),
    **{
        name: (name,)
        for name in (
            "functions",
            "schedules",
            "networks",
            "pruning",
            "compiled",
            "scaling",
            "solvers",
            "fits",
            "methods",
            "models",
            "diagnosis",
            "comparison",
            "tools",
            "gpu",
        )
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="sweeps")
    parser.add_argument("--only", metavar="TEXT", help="time the rows whose title has this text")
    options = parser.parse_args()
    name, *arguments = SUITES[options.suite]
    suite = importlib.import_module(f"benchmarks.{name}")  # each needs its own peers alone
    # Each contender runs in a process of its own, which needs the accelerator's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    machine = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    print(f"Python {platform.python_version()}, jax {jax.__version__}, {machine}\n")
    print(f"| {' | '.join(suite.HEADER)} |\n{'|---' * len(suite.HEADER)}|")
    for row in suite.rows(*arguments, **({"only": options.only} if options.only else {})):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
