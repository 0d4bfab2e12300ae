"""Train a detector, or resume a run. Every setting is also a key of the project's YAML file."""

import argparse
from typing import Any

from efficientdet.cli.flags import Parser, as_keywords
from efficientdet.commands.flags import project_flag
from efficientdet.commands.train import SETTING_FLAGS, check_paths
from efficientdet.config.project import TrainRequest
from efficientdet.training.run.run_folder import find_checkpoint


def add_arguments(parser: Parser) -> None:
    """Add the flags of `train` to `parser`."""
    parser.add_flags([project_flag(), *SETTING_FLAGS])


def run(args: argparse.Namespace) -> dict[str, Any] | None:
    """Train as the flags in `args` ask. Return the `--json` document on rank 0, and None on other ranks."""
    request = TrainRequest.load(args.project, as_keywords(args, SETTING_FLAGS))
    check_paths(request, find_checkpoint)  # Report mistakes before torch's slow import.

    from efficientdet.training.api import run_training
    from efficientdet.training.parallel.distributed import World, launched_world

    result = run_training(request)
    paths = {"folder": str(result.folder), "best": str(result.best), "last": str(result.last)}
    return vars(result) | paths if (launched_world() or World()).is_main else None
