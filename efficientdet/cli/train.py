"""Train a detector, or carry a run on. Every flag is also a key of the project's YAML."""

import argparse
from typing import Any

from efficientdet.cli.flags import Parser, given, requested
from efficientdet.config.settings import OPTIONS, Settings


def add_arguments(parser: Parser) -> None:
    parser.add_project()
    parser.add_settings(OPTIONS)


def run(args: argparse.Namespace) -> dict[str, Any] | None:
    settings = Settings(**requested(args))  # a slip is reported before the seconds that torch takes to load
    if not (settings.resume or str(settings.load_weights) == "last"):  # a run that is carried on knows its dataset
        from efficientdet.data.loading import dataset_folder

        dataset_folder(settings)

    from efficientdet.training.api import train
    from efficientdet.training.world import World, launched_world

    done = train(args.project, **given(args))
    paths = {"folder": str(done.folder), "best": str(done.best), "last": str(done.last)}
    return vars(done) | paths if (launched_world() or World()).is_main else None
