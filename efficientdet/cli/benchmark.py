"""Measure the throughput of the training step, the data loader, and both together. No dataset or download is needed."""

import argparse
from typing import Any

from efficientdet.cli.flags import DATA_SETTINGS, Parser, argument_type, requested_settings
from efficientdet.common.console import log
from efficientdet.config import parsers
from efficientdet.config.settings import OPTIONS, Settings


def add_arguments(parser: Parser) -> None:
    """Add the flags of `benchmark` to `parser`."""
    parser.add_project()
    parser.add_settings(
        [*DATA_SETTINGS, "num_workers", "cache", "model", "compound_coef", "backbone", "image_size", "pretrained"]
    )
    parser.add_settings(["recipe", "batch_size", "optim", "head_only", "freeze_bn", "seed", "augment", "mosaic"])
    parser.add_settings(key for key, option in OPTIONS.items() if option.group == "Hardware")
    group = parser.group("Workload")
    group.add_argument(
        "--only", choices=["step", "loader", "both"], help="Measure only this part. (default: all three)"
    )
    for flag, minimum, default, help in (
        ("--steps", 1, 6, "The number of steps to time."),
        ("--classes", 1, 3, "The number of classes, unless the dataset has more."),
        ("--boxes", 0, 2, "Boxes per image, when the training step is measured alone."),
    ):
        group.add_argument(
            flag,
            type=argument_type(parsers.integer(minimum, 100_000)),
            default=default,
            metavar="N",
            help=f"{help} (default: {default})",
        )


def run(args: argparse.Namespace) -> dict[str, Any] | None:
    """Run the benchmark that `args` describes. Return the `--json` document on rank 0, and None on other ranks."""
    values = requested_settings(args)

    from efficientdet.training.benchmark import PARTS, Workload, benchmark, format_results

    parts = (args.only,) if args.only else tuple(PARTS)
    workload = Workload(args.steps, args.classes, args.boxes, parts, default_batch="batch_size" not in values)
    results = benchmark(Settings(**values), workload)
    if results is not None:
        log.info("%s", format_results(results))
    return results
