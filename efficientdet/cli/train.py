"""Train a detector, or resume a run. Every setting is also a key of the project's YAML file."""

import argparse
from typing import Any

from efficientdet.cli.flags import Parser, flag_settings
from efficientdet.config.project import TrainRequest
from efficientdet.config.settings import OPTIONS


def add_arguments(parser: Parser) -> None:
    """Add the flags of `train` to `parser`."""
    parser.add_project()
    parser.add_settings(OPTIONS)


def run(args: argparse.Namespace) -> dict[str, Any] | None:
    """Train as the flags in `args` ask. Return the `--json` document on rank 0, and None on other ranks."""
    request = TrainRequest.load(args.project, flag_settings(args))  # Report mistakes before torch's slow import.
    settings = request.settings
    if not (settings.resume or str(settings.load_weights) == "last"):  # A resumed run knows its dataset.
        from efficientdet.data.index.build import require_data

        require_data(settings)

    from efficientdet.training.api import run_training
    from efficientdet.training.parallel.distributed import World, launched_world

    result = run_training(request)
    paths = {"folder": str(result.folder), "best": str(result.best), "last": str(result.last)}
    return vars(result) | paths if (launched_world() or World()).is_main else None
