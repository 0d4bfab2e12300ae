"""Measure the training step, the loader and both together. It needs no dataset and no download."""

import argparse
from typing import Any

from efficientdet.cli.flags import DATA_SETTINGS, Parser, argument_type, requested_settings
from efficientdet.common.console import log
from efficientdet.config import parsers
from efficientdet.config.settings import OPTIONS, Settings


def add_arguments(parser: Parser) -> None:
    parser.add_project()
    parser.add_settings(
        [*DATA_SETTINGS, "num_workers", "cache", "compound_coef", "backbone", "image_size", "pretrained"]
    )
    parser.add_settings(["recipe", "batch_size", "optim", "head_only", "freeze_bn", "seed", "augment", "mosaic"])
    parser.add_settings(key for key, option in OPTIONS.items() if option.group == "Hardware")
    group = parser.group("Workload")
    group.add_argument("--only", choices=["step", "loader", "both"], help="Measure one part. (default: all three)")
    for flag, least, default, meaning in (
        ("--steps", 1, 6, "Steps to time."),
        ("--classes", 1, 3, "Classes, unless the dataset has more."),
        ("--boxes", 0, 2, "Boxes an image, for the step alone."),
    ):
        kind = argument_type(parsers.integer(least, 100_000))
        group.add_argument(flag, type=kind, default=default, metavar="N", help=f"{meaning} (default: {default})")


def run(args: argparse.Namespace) -> dict[str, Any] | None:
    settings = Settings(**requested_settings(args))

    from efficientdet.training.benchmark import PARTS, Workload, benchmark, format_results

    figures = benchmark(
        settings, Workload(args.steps, args.classes, args.boxes, (args.only,) if args.only else tuple(PARTS))
    )
    if figures is not None:
        log.info("%s", format_results(figures))
    return figures
