"""Score several models on one split, and tell whether each one's mAP really differs from that of the first."""

import argparse
from typing import Any

from efficientdet.cli.eval import add_ground_truth_flags, refuse_together
from efficientdet.cli.flags import Parser, argument_type
from efficientdet.cli.model_flags import add_inference_flags, model_settings
from efficientdet.config import parsers
from efficientdet.errors import InputError
from efficientdet.weights.paths import resolve_model_path

_MODEL_HELP = {
    "image_size": "The input size of every checkpoint. (default: each one's own)",
    "max_detections": "The most detections per image, or per tile. (default: each model's own, else 100)",
}


def add_arguments(parser: Parser) -> None:
    """Add the flags of `compare` to `parser`."""
    parser.usage = "%(prog)s A B... [options]"
    parser.group("Model").add_argument(
        "models",
        metavar="A B",
        nargs="+",
        type=argument_type(parsers.path),
        help="Run folders, checkpoints, exported models or COCO results files (.json). The first one is the baseline.",
    )
    for key, help in _MODEL_HELP.items():
        parser.add_setting(key, "Model", help)
    add_ground_truth_flags(parser)
    add_inference_flags(parser)


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Compare the models that `args` names, print the result, and return the `--json` document."""
    if len(args.models) < 2:
        raise InputError("compare needs at least two models or results files. To score one, use eval.")
    refuse_together(args, ("annotations", "split"))
    values, flags = model_settings(args)
    paths = [resolve_model_path(path) for path in args.models]

    from efficientdet.evaluation.comparison import compare, format_comparison, predict_all
    from efficientdet.evaluation.evaluator import Evaluator

    evaluator = Evaluator(values, args.annotations, args.split or "val")
    comparison = compare(*zip(*predict_all(evaluator, paths, flags, args.tile), strict=True))
    print(f"\n{format_comparison(comparison)}")
    return comparison
