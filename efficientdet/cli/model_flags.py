"""The flags that choose a trained model and how to run it. Several commands share them."""

import argparse
from typing import Any

from efficientdet.cli.flags import Parser, argument_type, flag_settings
from efficientdet.config import parsers
from efficientdet.config.project import load_settings
from efficientdet.config.settings import DEFAULTS

PROJECT_PURPOSE = "The classes and anchors of a YAED or effdet checkpoint"
_MODEL_HELP = {
    "model": "The model size of a YAED or effdet checkpoint, such as d7. (default: from its shapes or its file name)",
    "compound_coef": "The model size as a number, instead of --model: 0 to 7 are d0 to d7, and 8 is d7x.",
    "image_size": "The input size, if it should differ from the one in training. (default: the checkpoint's)",
    "max_detections": "The most detections per image, or per tile. (default: the checkpoint's, else 100)",
    "nms_threshold": "The IoU threshold of NMS. (default: the checkpoint's, else 0.5)",
}
_HARDWARE_HELP = {
    "precision": "bf16 and fp16 use mixed precision. auto is the fastest that is safe. (default: fp32)",
    "batch_size": f"Images per forward pass. (default: {DEFAULTS.batch_size})",
    "num_workers": "Threads that decode images. (default: auto)",
}


def add_model_flags(parser: Parser, weights_help: str, *, required: bool = True) -> None:
    """Add the model's settings and `--weights` to `parser`. `weights_help` and `required` apply to `--weights`."""
    parser.group("Model").add_argument(
        "-w", "--weights", metavar="FILE", type=argument_type(parsers.path), required=required, help=weights_help
    )
    for key, help in _MODEL_HELP.items():
        parser.add_setting(key, "Model", help)


def add_inference_flags(parser: Parser) -> None:
    """Add the flags for tiling and hardware to `parser`."""
    parser.group("Model").add_argument(
        "--tile",
        metavar="N",
        type=argument_type(parsers.tile),
        help="Split large images into overlapping tiles of N pixels, and merge their detections. 0 turns that off. "
        "(default: as in training)",
    )
    parser.add_settings(["device"])
    for key, help in _HARDWARE_HELP.items():
        parser.add_setting(key, "Hardware", help)


def add_tta_flag(parser: Parser) -> None:
    """Add `--tta` to `parser`. Its value is None if it is not given."""
    help = "Test-time augmentation: also run a checkpoint on the mirror image, and average. (default: False)"
    parser.add_switch("Model", "--tta", help, None)


def model_settings(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the parsed settings of the project and the flags in `args`, and the flags alone, as they were typed.

    This reports a bad value before the slow import of torch. `--output` is skipped, because in these commands it is
    not the setting that names a run folder.
    """
    flags = flag_settings(args, exclude=["output"])
    return load_settings(args.project, flags), flags
