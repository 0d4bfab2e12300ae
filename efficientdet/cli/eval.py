"""Compute mAP, precision and recall of a checkpoint, an export or a COCO results file, and advise on errors."""

import argparse
from pathlib import Path
from typing import Any

from efficientdet.cli.flags import DATA_SETTINGS, Parser, argument_type
from efficientdet.cli.model_flags import add_inference_flags, add_model_flags, add_tta_flag, model_settings
from efficientdet.common.console import format_table, printable
from efficientdet.config import parsers
from efficientdet.config.settings import Settings
from efficientdet.errors import InputError
from efficientdet.weights.paths import resolve_model_path

COCO_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
_DATA_HELP = {
    "data": "The dataset: a folder, a .zip file, a data.yaml or an annotation file. Repeat the flag for several "
    "sources. (default: the project's, else the one used in training)",
    "obj_list": "The names of the classes to evaluate. (default: all)",
    "class_map": "Rename, merge or drop classes of the ground truth. `none` changes none. (default: the checkpoint's)",
}


def add_arguments(parser: Parser) -> None:
    """Add the flags of `eval` to `parser`."""
    path = argument_type(parsers.path)
    add_model_flags(
        parser,
        "A checkpoint, a run folder or an exported model. (default: best.pth of the project's newest run)",
        required=False,
    )
    parser.group("Model").add_argument(
        "--results", metavar="FILE", type=path, help="Evaluate this COCO results file. It needs no model and no images."
    )
    add_ground_truth_flags(parser)
    parser.add_settings(["saved_path"])
    add_inference_flags(parser)
    add_tta_flag(parser)
    parser.group("Output").add_argument(
        "--output",
        metavar="DIR",
        type=path,
        help="Write detections.json, metrics.json and report.html to this folder. (default: only print)",
    )
    yaed = "As in Yet-Another-EfficientDet-Pytorch"
    parser.add_switch(yaed, "--cuda", "True: a GPU if there is one. False: the CPU. (default: follow --device)", None)
    parser.add_switch(yaed, "--float16", "The same as --precision fp16, but only on a GPU. (default: False)")
    parser.add_switch(yaed, "--override", "False: evaluate the detections.json in --output. (default: True)", True)


def add_ground_truth_flags(parser: Parser) -> None:
    """Add the flags that choose the split to score, which `compare` has too, to `parser`."""
    parser.add_project()
    data = parser.group("Data")
    path = argument_type(parsers.path)
    data.add_argument("--annotations", metavar="FILE", type=path, help="The ground truth, as one COCO JSON file.")
    data.add_argument("--split", metavar="NAME", help="train, val, test or the dataset's own name. (default: val)")
    for key, help in _DATA_HELP.items():
        parser.add_setting(key, "Data", help)
    parser.add_settings(key for key in DATA_SETTINGS if key not in _DATA_HELP)


def refuse_together(args: argparse.Namespace, *pairs: tuple[str, str]) -> None:
    """Raise InputError if `args` has both flags of one of the `pairs`."""
    for first, second in pairs:
        if getattr(args, first) is not None and getattr(args, second) is not None:
            raise InputError(f"--{first} and --{second} cannot be used together. Give one of them.")


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Evaluate as `args` says, print the tables, and return the content of metrics.json."""
    refuse_together(args, ("weights", "results"), ("tile", "results"), ("tta", "results"), ("annotations", "split"))
    values, flags = model_settings(args)

    from efficientdet.evaluation.evaluator import DETECTIONS, METRICS, REPORT, Evaluator

    evaluator = Evaluator(values, args.annotations, args.split or "val", args.output)
    if args.results is None:
        weights = resolve_model_path(args.weights or _default_weights(Settings(**values)))
        result = evaluator.evaluate_model(
            weights,
            flags,
            tile=args.tile,
            tta=bool(args.tta),
            cuda=args.cuda,
            float16=args.float16,
            override=args.override,
        )
    else:
        result = evaluator.evaluate_file(args.results)
    _print_metrics(result.evaluation.metrics)
    if args.output is None:
        print("\n--output DIR also writes the detections, and a report with the curves and the worst images.")
    else:
        result.write(args.output)
        print(f"\nWrote {printable(str(args.output / REPORT))}, with {METRICS} and {DETECTIONS} beside it.")
    return result.evaluation.metrics


def _default_weights(settings: Settings) -> Path:
    from efficientdet.training.run.run_folder import newest_run

    if not settings.has_dataset:
        raise InputError(
            "Nothing to evaluate. Give -w FILE or --results FILE, or name a trained project with -p or --data."
        )
    if (folder := newest_run(settings.runs_folder)) is None:
        raise InputError(f"{settings.runs_folder} holds no run. Give -w FILE or --results FILE, or train first.")
    return folder


def _print_metrics(metrics: dict[str, Any]) -> None:
    from efficientdet.evaluation.metrics import class_table, describe_map, format_metric

    print(
        "\nCOCO metrics (AP is mAP50-95, and AP50 is mAP50):",
        format_table([["", *COCO_METRICS], ["", *(format_metric(metrics[key]) for key in COCO_METRICS)]]),
        describe_map(metrics),
        "",
        format_table(class_table(metrics)),
        f"Precision and recall are at IoU 0.5 and score threshold {metrics['confusion']['threshold']:.2f}.",
        "",
        *map(printable, metrics["advice"]),
        sep="\n",
    )
