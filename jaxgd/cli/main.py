"""The entry point: picks a command, and turns a user's mistake into one line."""

import argparse
import sys
from collections.abc import Sequence

from jaxgd.cli import sweep

BAD_INPUT, INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="jaxgd", description="Sweeps of gradient methods, checked against theory."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    sweep.add_command(commands)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except (ValueError, TypeError, OSError) as error:
        print(f"jaxgd {options.command}: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
