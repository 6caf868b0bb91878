"""The entry point: picks a command, and turns a user's mistake into one line."""

import gc
import importlib
import sys
from collections.abc import Sequence

from jaxgd.cli.arguments import Exit, make_parser


def script() -> int:
    """`main` for a process of its own, where collecting garbage would take a fifth of the time."""
    gc.set_threshold(200_000)
    sys.setswitchinterval(1e-4)  # a thread that feeds XLA must not wait long for one that draws
    try:
        return main()
    finally:
        gc.freeze()  # spares the collections on the way out


def main(arguments: Sequence[str] | None = None) -> int:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # not every code page has a κ
    options = make_parser().parse_args(arguments)
    try:
        # Only now is JAX loaded, so help and usage errors come at once.
        command = importlib.import_module("jaxgd.cli.command")
        return command.run(importlib.import_module(f"jaxgd.cli.{options.command}").run, options)
    except (ValueError, TypeError, OSError, MemoryError) as error:
        print(f"jaxgd {options.command}: {error}", file=sys.stderr)
        return Exit.BAD_INPUT
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
