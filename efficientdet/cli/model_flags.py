"""The flags that name a trained model and say how to run it, shared by eval, predict and export."""

import argparse
from typing import Any

from efficientdet.cli.flags import Parser, argument_type, flag_settings
from efficientdet.config import parsers
from efficientdet.config.project import load_settings
from efficientdet.config.settings import DEFAULTS

FOR_OTHER_PROJECTS = "The classes and anchors of a YAED or effdet checkpoint"
_MODEL_HELP = {
    "compound_coef": "The size of a YAED or effdet checkpoint. (default: from its shapes, else its file name)",
    "image_size": "Run on another canvas than the one trained on. (default: the checkpoint's)",
    "max_detections": "Detections kept for an image, or for each tile. (default: the checkpoint's, else 100)",
    "nms_threshold": "Boxes of one class that overlap by more are merged. (default: the checkpoint's, else 0.5)",
}
_HARDWARE_HELP = {
    "precision": "auto is the fastest that is safe. (default: fp32)",
    "batch_size": f"Images in a pass. (default: {DEFAULTS.batch_size})",
    "num_workers": "Threads that decode images. (default: auto)",
}


def add_model_flags(parser: Parser, weights_help: str, *, required: bool = True) -> None:
    parser.group("Model").add_argument(
        "-w", "--weights", metavar="FILE", type=argument_type(parsers.path), required=required, help=weights_help
    )
    for key, help in _MODEL_HELP.items():
        parser.add_setting(key, "Model", help)


def add_running_flags(parser: Parser) -> None:
    parser.group("Model").add_argument(
        "--tile", metavar="N", type=argument_type(parsers.integer(parsers.MIN_IMAGE_SIDE)),
        help="Cut large pictures into overlapping tiles of N pixels, and merge across the seams. (default: no tiles)",
    )  # fmt: skip
    parser.add_settings(["device"])
    for key, help in _HARDWARE_HELP.items():
        parser.add_setting(key, "Hardware", help)


def model_settings(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags that are settings, alone and over the project's. A slip is reported before torch takes seconds to load.

    These verbs' `--output` is not the run folder that the setting of that name is.
    """
    flags = flag_settings(args, but=["output"])
    return flags, load_settings(args.project, flags)
