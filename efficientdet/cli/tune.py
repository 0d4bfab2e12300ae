"""Search for the hyperparameters with the best validation mAP. Each trial is a normal run; the first uses the defaults.

A `search:` block in the project's YAML file defines the search space. A setting that is given as a flag is not
searched. --output, --resume and --max_time apply to the whole search.
"""

import argparse
from typing import Any

from efficientdet.cli.flags import Parser, as_keywords
from efficientdet.commands.flags import Flag, project_flag
from efficientdet.commands.train import SETTING_FLAGS, check_paths
from efficientdet.config import parsers
from efficientdet.config.project import TrainRequest, find_project
from efficientdet.errors import require_extra
from efficientdet.tuning.resources import (
    DEFAULT_TRIALS,
    MAX_DEFAULT_CPUS,
    MAX_TRIALS,
    SearchOptions,
    check_resources,
    parse_address,
    parse_gpu_count,
)
from efficientdet.tuning.search_space import parse_space
from efficientdet.tuning.search_state import find_search_to_resume

SEARCH_FLAGS = [
    Flag(
        "trials",
        "Search",
        parsers.integer(1, MAX_TRIALS),
        "N",
        f"The number of trials, including those before a resume. (default: {DEFAULT_TRIALS})",
    ),
    Flag(
        "address",
        "Search",
        parse_address,
        "HOST:PORT",
        "The Ray cluster to join. (default: a private Ray instance on this machine)",
    ),
    Flag(
        "cpus_per_trial",
        "Search",
        parsers.integer(1, 1024),
        "N",
        f"CPU cores per trial. (default: in proportion to its GPUs on the node; without GPUs, up to "
        f"{MAX_DEFAULT_CPUS})",
    ),
    Flag(
        "gpus_per_trial",
        "Search",
        parse_gpu_count,
        "N",
        "GPUs per trial. 0.5 runs two trials on each GPU. (default: 1 if there are any)",
    ),
    Flag(
        "max_concurrent",
        "Search",
        parsers.integer(1, MAX_TRIALS),
        "N",
        "The maximum number of trials that run at the same time. (default: as many as fit)",
    ),
]


def add_arguments(parser: Parser) -> None:
    """Add the flags of `tune` to `parser`."""
    parser.add_flags([*SEARCH_FLAGS, project_flag(), *SETTING_FLAGS])


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Run the search that `args` describes, and return the `--json` document."""
    # Ray Tune imports pandas and pyarrow, which a plain install of Ray does not include.
    require_extra("tune", "tune", "ray", "optuna", "pandas", "pyarrow")
    # Report mistakes before the slow imports of torch and Ray.
    request = TrainRequest.load(args.project, as_keywords(args, SETTING_FLAGS))
    if (block := request.values.get("search")) is not None:
        parse_space(block, str(find_project(args.project)))
    options = SearchOptions(**as_keywords(args, SEARCH_FLAGS))
    check_resources(options, request.settings)
    check_paths(request, find_search_to_resume)

    from efficientdet.tuning.search import search

    return search(request, options)
