"""Inspect a dataset: its layout, counts, box sizes and problems. Exit 0 if it can be trained on, and 2 if not."""

import argparse
from typing import Any

from efficientdet.cli import Refused
from efficientdet.cli.flags import DATA_SETTINGS, Parser, argument_type, requested
from efficientdet.config import values
from efficientdet.config.settings import OPTIONS, Settings
from efficientdet.console import printable
from efficientdet.errors import InputError
from efficientdet.files import make_folder, writing_output

_MODEL_SETTINGS = ("compound_coef", "image_size", "anchor_scale", "anchors_scales", "anchors_ratios", "recipe", "seed")


def add_arguments(parser: Parser) -> None:
    parser.add_project()
    augmentation = (key for key, option in OPTIONS.items() if option.group == "Augmentation")
    parser.add_settings([*DATA_SETTINGS, *_MODEL_SETTINGS, *augmentation])
    parser.group("Output").add_argument(
        "--output", metavar="DIR", type=argument_type(values.path),
        help="Write report.html there, with plots and with pictures, plain and augmented.",
    )  # fmt: skip


def run(args: argparse.Namespace) -> dict[str, Any]:
    from efficientdet.checking.inspection import inspect_dataset, refusal_document

    try:
        settings = Settings(**requested(args, but=["output"]))
        inspection = inspect_dataset(settings)
    except InputError as error:
        raise Refused(str(error), refusal_document(str(error))) from error
    print(inspection.text())
    if args.output is not None:
        from efficientdet.checking.report import write_report

        page = make_folder(args.output) / "report.html"
        with writing_output(page):
            write_report(page, inspection, settings)
        print(f"\nThe report is {printable(str(page))}")
    return inspection.document()
