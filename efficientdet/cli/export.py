"""Export a model with its normalization, box decoding and NMS. The export is verified against the checkpoint."""

import argparse
import os
from pathlib import Path
from typing import Any

from efficientdet.cli.flags import Parser, argument_type
from efficientdet.cli.model_flags import PROJECT_PURPOSE, add_model_flags, model_settings
from efficientdet.common.console import format_command, log, printable
from efficientdet.config import parsers
from efficientdet.errors import InputError, require_extra
from efficientdet.weights.paths import is_onnx, resolve_model_path

FORMATS = ("onnx", "pt2")


def add_arguments(parser: Parser) -> None:
    """Add the flags of `export` to `parser`."""
    parser.usage = "%(prog)s -w FILE [options]"
    add_model_flags(parser, "A checkpoint or a run folder.")
    parser.add_project(PROJECT_PURPOSE)
    parser.group("Output").add_argument(
        "--format",
        metavar="|".join(FORMATS),
        type=argument_type(parsers.choice(*FORMATS)),
        help="pt2 is a torch.export program. (default: the suffix of --output, else onnx)",
    )
    parser.group("Output").add_argument(
        "--output",
        metavar="FILE",
        type=argument_type(parsers.path),
        help="The file to write, or an existing folder. (default: beside the checkpoint)",
    )
    parser.add_switch("Output", "--raw", "Export without NMS, for runtimes that lack it. (default: False)")


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Export as `args` says, and return the file's name and its differences from the checkpoint."""
    values, flags = model_settings(args)
    weights = resolve_model_path(args.weights)
    if is_onnx(weights):
        raise InputError(f"{weights}: this model is already exported. Give the checkpoint that it came from.")
    path, format = _output_path_and_format(weights, args.output, args.format)
    if format == "onnx":
        require_extra("onnx", "Export to ONNX", "onnx", "onnxscript", "onnxruntime")

    from efficientdet.export.exporter import export
    from efficientdet.inference.backends import ModelLoader
    from efficientdet.weights.checkpoint import load_checkpoint

    loader = ModelLoader.create(values, flags)
    network = loader.build_network(load_checkpoint(weights, loader.settings))
    log.info("Exporting. This may take a minute or two.")
    difference = export(network, path, format, args.raw)

    print(printable(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB)."))
    if difference.boxes:
        print(
            f"It agrees with the checkpoint at batch sizes 1 and 3: {difference.boxes:,} boxes differ by at most "
            f"{difference.box_difference:.2g} pixels, and their scores by {difference.score_difference:.2g}."
        )
    else:
        log.warning(
            "Neither the export nor the checkpoint detects anything in the test images, so no box was compared."
        )
    if format == "onnx":
        print(printable(f"To evaluate it: {format_command('eval', '-w', path, '--data', 'DATASET')}"))
    return {"file": str(path), "format": format, "raw": args.raw, **difference._asdict()}


def _output_path_and_format(weights: Path, output: Path | None, format: str | None) -> tuple[Path, str]:
    if output is None or os.path.isdir(output):  # noqa: PTH112  (Path.is_dir raises on a long name)
        format = format or FORMATS[0]
        return (output or weights.parent) / f"{weights.stem}.{format}", format
    suffix = output.suffix.lower()[1:]
    if suffix not in ([format] if format else FORMATS):
        raise InputError(f"--output {output}: the name must end in .{format or ' or .'.join(FORMATS)}.")
    return output, suffix
