"""`efficientdet.check`, the function of the command `check`."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from efficientdet.commands import flags
from efficientdet.commands.arguments import parse_arguments
from efficientdet.commands.result import Result
from efficientdet.common.console import format_count, log
from efficientdet.common.files import make_folder, report_write_errors
from efficientdet.common.leftovers import remove_leftovers
from efficientdet.config.model_paths import resolve_model_path
from efficientdet.config.settings import Settings, override_settings

FLAGS = [
    *flags.TRAINING_DATA_FLAGS,
    *map(flags.setting, ("model", "compound_coef", "image_size", "anchor_scale", "anchors_scales", "anchors_ratios")),
    *map(flags.setting, ("backbone", "max_detections", "nms_threshold", "recipe", "seed")),
    *flags.settings_in("Augmentation"),
    flags.weights_flag(
        "Rank suspected label errors with this checkpoint, run folder or exported model. It may have been trained on "
        "these labels. If no dataset is named, its own is checked."
    ),
    flags.setting("tile", help="The tile size in pixels, as for train. With -w, the model runs on such tiles too."),
    *flags.HARDWARE_FLAGS,
    flags.Flag(
        "output",
        "Output",
        flags.path,
        "DIR",
        "Write report.html to this folder, with plots, sample images and the suspected label errors to review, and "
        "splits.json with the images of each split.",
    ),
]
# The settings that only say how to run a model, with their flags. --tile also changes the box sizes that are checked.
_NEED_WEIGHTS = {
    "device": "--device",
    "precision": "--precision/--half",
    "batch_size": "--batch_size",
    "num_workers": "--num_workers",
}


@dataclass(frozen=True, repr=False, eq=False)
class CheckResult(Result):
    """The result of `check`. `to_dict()` has the counts, the problems and the suspects.

    Attributes:
        text: What the command prints.
        report: report.html, if `output` was given.
    """

    text: str
    report: Path | None

    def __repr__(self) -> str:
        document = self._document
        counts = [
            format_count(sum(split["images"] for split in document["splits"].values()), "image"),
            format_count(len(document["classes"]), "class", "classes"),
            format_count(len(document["problems"]), "problem"),
        ]
        if "suspects" in document:
            counts.append(format_count(document["likely_errors"], "likely label error"))
        return f"<CheckResult: {', '.join(counts)}>"


def check(
    data: str | PathLike[str] | list[str | PathLike[str]] | None = None,
    *,
    weights: str | PathLike[str] | None = None,
    output: str | PathLike[str] | None = None,
    **keywords: Any,
) -> CheckResult:
    """Check a dataset's format, counts, box sizes and problems, and with `weights` its labels.

    A dataset that `train` would refuse raises `InputError`.

    Args:
        data: A folder, a .zip file, a data.yaml or an annotation file, or a list of them.
        weights: A checkpoint, a run folder or an exported model that ranks suspected label errors. Without `data` or
            `project`, the dataset that it was trained on is checked.
        output: A folder for report.html and splits.json. By default, nothing is written.
        **keywords: Any other flag of `efficientdet check`, such as `project`, `class_map`, `model` or `image_size`.
    """
    from efficientdet.data.index.build import require_data

    args = parse_arguments(FLAGS, keywords, data=data, weights=weights, output=output)
    settings = Settings(**args.values)
    model_path = None if args.weights is None else resolve_model_path(args.weights)
    if settings.has_dataset or model_path is None:
        require_data(settings)
    report = None if args.output is None else make_folder(args.output) / "report.html"

    from efficientdet.dataset_check.summary import check_dataset

    if model_path is None:
        ignored = [flag for key, flag in _NEED_WEIGHTS.items() if key in args.flags]
        if ignored:
            log.warning("These flags need -w, so they are ignored: %s.", ", ".join(ignored))
        summary = check_dataset(settings)
    else:
        from efficientdet.dataset_check.suspects import MIN_DETECTIONS, find_suspects
        from efficientdet.evaluation.trained_model import TrainedModel

        model = TrainedModel(model_path, args.values, args.flags, min_detections=MIN_DETECTIONS)
        values = model.dataset_values(args.values, settings.has_dataset)
        own = {key: getattr(model.spec, key) for key in ("model", "image_size", "tile")}
        settings = Settings(**override_settings(own, values))
        summary = check_dataset(settings, not model.has_class_map_of(values), model.split_history(settings))
        summary = replace(summary, suspects=find_suspects(summary.index, model))
    if report is not None:
        from efficientdet.data.index.run_splits import SPLITS, list_splits, write_splits
        from efficientdet.dataset_check.report import write_report

        remove_leftovers([report, report.with_name(SPLITS)])
        with report_write_errors(report):
            write_splits(report.parent, list_splits(summary.index))
            write_report(report, summary, settings)
    return CheckResult(summary.to_json(), summary.to_text(), report)
