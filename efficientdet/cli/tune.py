"""Search for the hyperparameters with the best validation mAP. Each trial is a normal run; the first uses the defaults.

A `search:` block in the project's YAML file defines the search space. A setting that is given as a flag is not
searched. --output, --resume and --max_time apply to the whole search.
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
    parse_address,
    parse_gpu_count,
)
from efficientdet.tuning.search_space import parse_space


def add_arguments(parser: Parser) -> None:
    """Add the flags of `tune` to `parser`."""

    def add(flag: str, parse: parsers.Parser, metavar: str, help: str, default: object) -> None:
        parser.group("Search").add_argument(
            flag, type=argument_type(parse), metavar=metavar, help=f"{help} (default: {default})"
        )

    add(
        "--trials",
        parsers.integer(1, MAX_TRIALS),
        "N",
        "The number of trials, including those before a resume.",
        DEFAULT_TRIALS,
    )
    add("--address", parse_address, "HOST:PORT", "The Ray cluster to join.", "a private Ray instance on this machine")
    add(
        "--cpus_per_trial",
        parsers.integer(1, 1024),
        "N",
        "CPU cores per trial.",
        f"in proportion to its GPUs on the node; without GPUs, up to {MAX_DEFAULT_CPUS}",
    )
    add(
        "--gpus_per_trial",
        parse_gpu_count,
        "N",
        "GPUs per trial. 0.5 runs two trials on each GPU.",
        "1 if there are any",
    )
    add(
        "--max_concurrent",
        parsers.integer(1, MAX_TRIALS),
        "N",
        "The maximum number of trials that run at the same time.",
        "as many as fit",
    )
    parser.add_project()
    parser.add_settings(OPTIONS)


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Run the search that `args` describes, and return the `--json` document."""
    # Ray Tune imports pandas and pyarrow, which a plain install of Ray does not include.
    require_extra("tune", "tune", "ray", "optuna", "pandas", "pyarrow")
    # Report mistakes before the slow imports of torch and Ray.
    request = TrainRequest.load(args.project, flag_settings(args))
    if (block := request.values.get("search")) is not None:
        parse_space(block, str(find_project(args.project)))

    from efficientdet.tuning.search import search

    return search(request, SearchOptions(**{field.name: getattr(args, field.name) for field in fields(SearchOptions)}))
