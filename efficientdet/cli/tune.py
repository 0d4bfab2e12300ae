"""Search for the settings with the best validation AP. Each trial is an ordinary run, and the first has the defaults.

A `search:` block in the project's YAML says what to vary; a flag fixes its setting. --output, --resume and --max_time
apply to the whole search.
"""

import argparse
from dataclasses import fields
from typing import Any

from efficientdet.cli.flags import Parser, argument_type, given, requested
from efficientdet.config import values
from efficientdet.config.project import find_project
from efficientdet.config.settings import OPTIONS
from efficientdet.errors import require_extra
from efficientdet.tuning.options import MOST_TRIALS, USUAL_TRIALS, Options, address, gpu_count
from efficientdet.tuning.resources import MOST_USUAL_CPUS
from efficientdet.tuning.space import read_space


def add_arguments(parser: Parser) -> None:
    def add(flag: str, parse: values.Parser, metavar: str, help: str, default: object) -> None:
        help = f"{help} (default: {default})"
        parser.group("Search").add_argument(flag, type=argument_type(parse), metavar=metavar, help=help)

    add("--trials", values.integer(1, MOST_TRIALS), "N", "Runs to try, counting those before a resume.", USUAL_TRIALS)
    add("--address", address, "HOST:PORT", "The Ray cluster to join.", "a private Ray on this machine")
    add(
        "--cpus_per_trial", values.integer(1, 1024), "N", "Cores for one trial.",
        f"its GPUs' share of a node, else up to {MOST_USUAL_CPUS}",
    )  # fmt: skip
    add("--gpus_per_trial", gpu_count, "N", "GPUs for one trial; 0.5 puts two on each.", "1 if there are any")
    add("--max_concurrent", values.integer(1, MOST_TRIALS), "N", "The most trials at a time.", "as many as fit")
    parser.add_project()
    parser.add_settings(OPTIONS)


def run(args: argparse.Namespace) -> dict[str, Any]:
    # Ray alone lacks what Tune imports.
    require_extra("tune", "tune", "ray", "optuna", "pandas", "pyarrow")
    # A slip is reported before the seconds that torch and Ray take to load.
    if (block := requested(args).get("search")) is not None:
        read_space(block, str(find_project(args.project)))

    from efficientdet.training.plan import Order
    from efficientdet.tuning.api import search

    options = Options(**{each.name: getattr(args, each.name) for each in fields(Options)})
    return search(Order.of(args.project, given(args)), options)
