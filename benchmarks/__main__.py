"""Prints Markdown tables. It stops with an error if two libraries disagree on an answer."""

import argparse
import os
import platform

import jax

from benchmarks import (
    accelerator,
    diagnosis,
    functions,
    methods,
    models,
    scaling,
    solvers,
    sweeps,
    workloads,
)

SUITES = {
    "sweeps": (sweeps.HEADER, lambda: sweeps.rows(workloads.MAIN)),
    "sizes": (sweeps.HEADER, lambda: sweeps.rows(workloads.OTHER_SIZES)),
    "functions": (functions.HEADER, functions.rows),
    "scaling": (scaling.HEADER, scaling.rows),
    "accelerator": (accelerator.HEADER, accelerator.rows),
    "methods": (methods.HEADER, methods.rows),
    "solvers": (solvers.HEADER, solvers.rows),
    "diagnosis": (diagnosis.HEADER, diagnosis.rows),
    "models": (models.HEADER, models.rows),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="sweeps")
    header, rows = SUITES[parser.parse_args().suite]
    # Each contender runs in a process of its own, which needs the accelerator's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    machine = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    print(f"Python {platform.python_version()}, jax {jax.__version__}, {machine}, float64\n")
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows():
        print(f"| {' | '.join(row)} |", flush=True)
    print("\nThe answers agree.")


if __name__ == "__main__":
    main()
