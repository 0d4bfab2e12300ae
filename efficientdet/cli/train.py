"""Train a detector, or carry a run on. Every flag is also a key of the project's YAML."""

import argparse
from typing import Any

from efficientdet.cli.flags import Parser
from efficientdet.config.project import requested_settings
from efficientdet.config.settings import OPTIONS


def add_arguments(parser: Parser) -> None:
    parser.add_project()
    parser.add_settings(OPTIONS)


def run(args: argparse.Namespace) -> dict[str, Any] | None:
    flags = {key: value for key, value in vars(args).items() if key in OPTIONS}
    requested_settings(args.project, flags)  # a slip is reported before the seconds that torch takes to load

    from efficientdet.training.api import train
    from efficientdet.training.world import World, launched_world

    done = train(args.project, **flags)
    paths = {"folder": str(done.folder), "best": str(done.best), "last": str(done.last)}
    return vars(done) | paths if (launched_world() or World()).is_main else None
