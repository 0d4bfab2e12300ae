"""Search for the settings with the best validation AP. Each trial is an ordinary run, and the first has the defaults.

A `search:` block in the project's YAML says what to vary; a flag fixes its setting. --output, --resume and --max_time
apply to the whole search.
"""

import argparse
from dataclasses import fields
from typing import Any

from efficientdet.cli.flags import Parser, argument_type, flag_settings
from efficientdet.config import parsers
from efficientdet.config.project import TrainRequest, find_project
from efficientdet.config.settings import OPTIONS
from efficientdet.errors import require_extra
from efficientdet.tuning.resources import (
    DEFAULT_TRIALS,
    MAX_DEFAULT_CPUS,
    MAX_TRIALS,
    SearchOptions,
    address,
    gpu_count,
)
from efficientdet.tuning.search_space import parse_space


def add_arguments(parser: Parser) -> None:
    def add(flag: str, parse: parsers.Parser, metavar: str, help: str, default: object) -> None:
        help = f"{help} (default: {default})"
        parser.group("Search").add_argument(flag, type=argument_type(parse), metavar=metavar, help=help)

    add("--trials", parsers.integer(1, MAX_TRIALS), "N", "Runs to try, counting those before a resume.", DEFAULT_TRIALS)
    add("--address", address, "HOST:PORT", "The Ray cluster to join.", "a private Ray on this machine")
    add(
        "--cpus_per_trial", parsers.integer(1, 1024), "N", "Cores for one trial.",
        f"its GPUs' share of a node, else up to {MAX_DEFAULT_CPUS}",
    )  # fmt: skip
    add("--gpus_per_trial", gpu_count, "N", "GPUs for one trial; 0.5 puts two on each.", "1 if there are any")
    add("--max_concurrent", parsers.integer(1, MAX_TRIALS), "N", "The most trials at a time.", "as many as fit")
    parser.add_project()
    parser.add_settings(OPTIONS)


def run(args: argparse.Namespace) -> dict[str, Any]:
    # Ray alone lacks what Tune imports.
    require_extra("tune", "tune", "ray", "optuna", "pandas", "pyarrow")
    # A slip is reported before the seconds that torch and Ray take to load.
    request = TrainRequest.load(args.project, flag_settings(args))
    if (block := request.values.get("search")) is not None:
        parse_space(block, str(find_project(args.project)))

    from efficientdet.tuning.search import search

    options = SearchOptions(**{each.name: getattr(args, each.name) for each in fields(SearchOptions)})
    return search(request, options)
