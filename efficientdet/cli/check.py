"""Check a dataset's format, counts, box sizes and problems. The exit status is 0 if it can be trained on, else 2."""

import argparse
from typing import Any

from efficientdet.cli import InputErrorWithJson
from efficientdet.cli.flags import DATA_SETTINGS, Parser, argument_type, requested_settings
from efficientdet.common.console import printable
from efficientdet.common.files import make_folder, report_write_errors
from efficientdet.common.leftovers import remove_leftovers
from efficientdet.config import parsers
from efficientdet.config.settings import OPTIONS, Settings
from efficientdet.errors import InputError

_MODEL_SETTINGS = (
    "model",
    "compound_coef",
    "image_size",
    "anchor_scale",
    "anchors_scales",
    "anchors_ratios",
    "recipe",
    "seed",
)


def add_arguments(parser: Parser) -> None:
    """Add the flags of `check` to `parser`."""
    parser.add_project()
    augmentation = (key for key, option in OPTIONS.items() if option.group == "Augmentation")
    parser.add_settings([*DATA_SETTINGS, *_MODEL_SETTINGS, *augmentation])
    parser.group("Output").add_argument(
        "--output",
        metavar="DIR",
        type=argument_type(parsers.path),
        help="Write report.html to this folder, with plots and with sample images before and after augmentation.",
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Check the dataset that `args` names, print the summary, and return the `--json` document."""
    from efficientdet.dataset_check.summary import check_dataset, error_json

    try:
        settings = Settings(**requested_settings(args, exclude=["output"]))
        summary = check_dataset(settings)
    except InputError as error:
        raise InputErrorWithJson(str(error), error_json(str(error))) from error
    print(summary.to_text())
    if args.output is not None:
        from efficientdet.dataset_check.report import write_report

        report_path = make_folder(args.output) / "report.html"
        remove_leftovers([report_path])
        with report_write_errors(report_path):
            write_report(report_path, summary, settings)
        print(f"\nThe report is {printable(str(report_path))}")
    return summary.to_json()
