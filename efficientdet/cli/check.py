"""Check a dataset's format, counts, box sizes and problems, and with -w its labels.

The exit status is 0 if it can be trained on, else 2.
"""

import argparse
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from efficientdet.cli import InputErrorWithJson
from efficientdet.cli.flags import DATA_SETTINGS, Parser, argument_type
from efficientdet.cli.model_flags import add_inference_flags, model_settings
from efficientdet.common.console import log, printable
from efficientdet.common.files import make_folder, report_write_errors
from efficientdet.common.leftovers import remove_leftovers
from efficientdet.config import parsers
from efficientdet.config.settings import OPTIONS, Settings, override_settings
from efficientdet.errors import InputError
from efficientdet.weights.paths import resolve_model_path

if TYPE_CHECKING:
    from efficientdet.dataset_check.summary import DatasetSummary

_MODEL_SETTINGS = (
    *("model", "compound_coef", "image_size"),
    *("anchor_scale", "anchors_scales", "anchors_ratios", "recipe", "seed"),
)
# The settings that only say how to run a model, with their flags. --tile also changes the box sizes that are checked.
_INFERENCE_FLAGS = {
    "device": "--device",
    "precision": "--precision/--half",
    "batch_size": "--batch_size",
    "num_workers": "--num_workers",
}


def add_arguments(parser: Parser) -> None:
    """Add the flags of `check` to `parser`."""
    parser.add_project()
    augmentation = (key for key, option in OPTIONS.items() if option.group == "Augmentation")
    parser.add_settings([*DATA_SETTINGS, *_MODEL_SETTINGS, *augmentation])
    parser.group("Model").add_argument(
        "-w",
        "--weights",
        metavar="FILE",
        type=argument_type(parsers.path),
        help="Rank suspected label errors with this checkpoint, run folder or exported model. It may have been trained "
        "on these labels. If no dataset is named, its own is checked.",
    )
    add_inference_flags(parser)
    parser.group("Output").add_argument(
        "--output",
        metavar="DIR",
        type=argument_type(parsers.path),
        help="Write report.html to this folder, with plots, sample images and crops of the suspected label errors.",
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Check the dataset that `args` names, print the summary, and return the `--json` document."""
    from efficientdet.dataset_check.summary import check_dataset, error_json

    try:
        values, flags = model_settings(args)
        if args.weights is not None:
            settings, summary = _check_with_model(args, values, flags)
        else:
            if ignored := [flag for key, flag in _INFERENCE_FLAGS.items() if key in flags]:
                log.warning("These flags need -w, so they are ignored: %s.", ", ".join(ignored))
            settings = Settings(**values)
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
    elif summary.suspects:
        print("\n--output DIR writes a report that shows each suspect as a crop.")
    return summary.to_json()


def _check_with_model(
    args: argparse.Namespace, values: dict[str, Any], flags: dict[str, Any]
) -> tuple[Settings, "DatasetSummary"]:
    path = resolve_model_path(args.weights)
    if args.output is not None:
        make_folder(args.output)  # Report a bad path before the slow part.

    from efficientdet.dataset_check.summary import check_dataset
    from efficientdet.dataset_check.suspects import MIN_DETECTIONS, find_suspects
    from efficientdet.evaluation.stored_dataset import names_dataset
    from efficientdet.evaluation.trained_model import TrainedModel

    model = TrainedModel(path, values, flags, args.tile, min_detections=MIN_DETECTIONS)
    values = model.dataset_values(values, names_dataset(values))
    own = {key: getattr(model.spec, key) for key in ("model", "image_size", "tile")}
    settings = Settings(**override_settings(own, values))
    summary = check_dataset(settings, strict_class_map=not model.has_class_map_of(values))
    return settings, replace(summary, suspects=find_suspects(summary.index, model))
