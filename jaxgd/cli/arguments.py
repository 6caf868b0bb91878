"""The commands and their options. Nothing here may import JAX."""

import argparse
import enum
import textwrap
from pathlib import Path
from typing import Any

from jaxgd.cli.methods import COMPARED, SWEPT


class Exit(enum.IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    INTERRUPTED = 130


EXAMPLES = {
    "diagnose": [
        "jaxgd diagnose housing.csv --target price",
        "jaxgd diagnose housing.csv --target price --features rooms age --no-intercept --verify",
        "jaxgd diagnose stiffness.mtx --json",
    ],
    "compare": [
        "jaxgd compare housing.csv --target price --standardize",
        "jaxgd compare stiffness.mtx --methods gd chebyshev --tol 1e-8",
    ],
    "sweep": [
        "jaxgd sweep",
        "jaxgd sweep --method heavy_ball --momentum 0.8 --kappa 10 1e3 32",
        "jaxgd sweep housing.csv --target price --features rooms age",
    ],
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxgd",
        description="Diagnose, compare and sweep gradient methods, checked against theory.",
        epilog=_examples([lines[0] for lines in EXAMPLES.values()]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for add_command in (_diagnose, _compare, _sweep):
        add_command(commands)
    return parser


def _examples(lines: list[str]) -> str:
    return "examples:\n" + textwrap.indent("\n".join(lines), "  ")


def _command(commands: Any, name: str, summary: str, failure: str) -> argparse.ArgumentParser:
    return commands.add_parser(
        name,
        help=summary,
        usage=f"jaxgd {name} {'FILE' if name == 'diagnose' else '[FILE]'} [options]",
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"{_examples(EXAMPLES[name])}\n\nexit status: 0 done, 1 {failure}, 2 bad input",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def _name(text: str) -> str:
    return text.lower().replace("-", "_")


def _diagnose(commands: Any) -> None:
    summary = "say why descent is slow on a problem, and what to run"
    parser = _command(commands, "diagnose", summary, "a run contradicts its forecast")
    add = parser.add_argument
    add("--verify", action="store_true", help="run the forecasts, and show measured steps too")
    add(
        "--tol",
        type=float,
        default=1e-3,
        help="of the distance to the solution, relative to its start (default: 1e-3)",
    )
    _shared(parser)


def _compare(commands: Any) -> None:
    summary = "time methods on one problem, each tuned for it"
    parser = _command(commands, "compare", summary, "no method converged")
    parser.add_argument(
        "--methods",
        nargs="+",
        type=_name,
        choices=COMPARED,
        metavar="NAME",
        help=f"from {', '.join(COMPARED)} (default: all that suit the problem)",
    )
    parser.add_argument("--kappa", type=float, help="with no FILE, of a quadratic (default: 1000)")
    _run_options(parser, "200,000, or fewer on a large problem")
    _shared(parser)


def _sweep(commands: Any) -> None:
    summary = "sweep step sizes, check every run against theory, and draw the result"
    parser = _command(commands, "sweep", summary, "the runs disagree with theory")
    span: dict[str, Any] = {"nargs": 3, "type": float, "metavar": ("FROM", "TO", "COUNT")}
    add = parser.add_argument
    add("--method", type=_name, choices=SWEPT, default="gd", help="default: gd")
    add("--momentum", type=float, help="for heavy_ball and nesterov (default: 0.9)")
    add("--step-size", **span, help="evenly spaced (default: 1,024 up to 1.1 × the predicted edge)")
    add("--kappa", **span, help="with no FILE, geometrically spaced (default: 2 1e4 64)")
    _run_options(parser, "10,000, or more if your problem needs it")
    _shared(parser, fits_a_model=False)


def _run_options(parser: argparse.ArgumentParser, budget: str) -> None:
    add = parser.add_argument
    add("--dim", type=int, help="with no FILE, the number of unknowns (default: 32)")
    add(
        "--tol",
        type=float,
        default=1e-6,
        help="of the gradient norm, relative to its start (default: 1e-6)",
    )
    add("--max-steps", type=float, metavar="N", help=f"default: {budget}")
    add("--out", type=Path, default=Path("results"), metavar="FOLDER", help="default: results")


def _shared(parser: argparse.ArgumentParser, *, fits_a_model: bool = True) -> None:
    """A command that `fits_a_model` picks one as a statistician would, and not the bare columns."""
    parser.set_defaults(fits_a_model=fits_a_model)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object in place of the report")
    add("--device", choices=["cpu", "gpu", "tpu"], help="default: JAX's")
    add("--dtype", choices=["float32", "float64"], help="default: float64, except on a TPU")

    group = parser.add_argument_group("the problem")
    add = group.add_mutually_exclusive_group().add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="a table, a matrix or .npz")
    add("--data", type=Path, metavar="FILE", help="the same as FILE")
    add("--matrix", type=Path, metavar="FILE", help="a Matrix Market file with any name")
    add = group.add_argument
    add("--target", metavar="COLUMN", help="the column to predict")
    add("--features", nargs="+", metavar="COLUMN", help="default: all other columns")
    add(
        "--intercept",
        action=argparse.BooleanOptionalAction,
        help=f"fit a constant too (default: {'yes' if fits_a_model else 'no'})",
    )
    add(
        "--model",
        type=lambda text: text.lower().replace("_", "-"),
        choices=["least-squares", "logistic"] if fits_a_model else ["least-squares"],
        help="default: logistic if the target has two values" if fits_a_model else None,
    )
    add("--l2", type=float, metavar="WEIGHT", help="a ridge penalty (default: 0)")
    add("--standardize", action="store_true", default=None, help="work in standardized variables")
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',', if the table is unclear")
    add("--encoding", metavar="NAME", help="of a table, such as cp1252 or utf-16 (default: UTF-8)")
