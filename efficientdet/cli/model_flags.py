"""The flags that name a trained model and say how to run it, shared by eval, predict and export."""

import argparse
from collections.abc import Iterable
from typing import Any

from efficientdet.cli.flags import Parser, argument_type
from efficientdet.config import values
from efficientdet.config.settings import DEFAULTS, OPTIONS

_HELP = {
    "compound_coef": "The size of a YAED or effdet checkpoint. (default: from its file name)",
    "image_size": "Run on another canvas than the one trained on. (default: the checkpoint's)",
    "max_detections": "Detections kept for an image, or for each tile. (default: the checkpoint's, else 100)",
    "batch_size": f"Images in a pass. (default: {DEFAULTS.batch_size})",
    "num_workers": "Threads that decode images. (default: auto)",
    "precision": "auto is the fastest that is safe. (default: fp32)",
}


def add_model_flags(parser: Parser, weights_help: str, *, required: bool = True) -> None:
    parser.group("Model").add_argument(
        "-w", "--weights", metavar="FILE", type=argument_type(values.path), required=required, help=weights_help
    )
    _add(parser, "Model", ["compound_coef", "image_size", "max_detections"])
    parser.add_settings(["nms_threshold"])
    parser.add_project()


def add_running_flags(parser: Parser) -> None:
    parser.group("Model").add_argument(
        "--tile", metavar="N", type=argument_type(values.integer(values.MIN_IMAGE_SIDE)),
        help="Cut large pictures into overlapping tiles of N pixels, and merge across the seams. (default: no tiles)",
    )  # fmt: skip
    parser.add_settings(["device"])
    _add(parser, "Hardware", ["precision", "batch_size", "num_workers"])


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """These verbs' `--output` is not the run folder that the setting of that name is."""
    return {key: value for key, value in vars(args).items() if key in OPTIONS and key != "output"}


def _add(parser: Parser, group: str, keys: Iterable[str]) -> None:
    for key in keys:
        option = OPTIONS[key]
        parser.group(group).add_argument(
            *filter(None, [option.short, f"--{key}"]),
            default=argparse.SUPPRESS,
            metavar=option.metavar,
            help=_HELP[key],
        )
