"""Write a model that holds its normalization, decoding and NMS. It is run and compared with the checkpoint first."""

import argparse
import os
from pathlib import Path
from typing import Any

from efficientdet.cli.flags import Parser, argument_type
from efficientdet.cli.model_flags import FOR_OTHER_PROJECTS, add_model_flags, model_settings
from efficientdet.common.console import format_command, log, printable
from efficientdet.config import parsers
from efficientdet.errors import InputError, require_extra
from efficientdet.weights.paths import is_onnx, model_file

FORMATS = ("onnx", "pt2")


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s -w FILE [options]"
    add_model_flags(parser, "A checkpoint or a run folder.")
    parser.add_project(FOR_OTHER_PROJECTS)
    output = parser.group("Output")
    output.add_argument(
        "--format", metavar="|".join(FORMATS), type=argument_type(parsers.choice(*FORMATS)),
        help="pt2 is a torch.export program. (default: the suffix of --output, else onnx)",
    )  # fmt: skip
    output.add_argument(
        "--output", metavar="FILE", type=argument_type(parsers.path),
        help="The file to write, or a folder that exists. (default: beside the checkpoint)",
    )  # fmt: skip
    parser.add_switch("Output", "--raw", "Leave NMS out, for runtimes that lack it. (default: False)")


def run(args: argparse.Namespace) -> dict[str, Any]:
    (flags, _), weights = model_settings(args), model_file(args.weights)
    if is_onnx(weights):
        raise InputError(f"{weights}: exported already. Give the checkpoint that it came from.")
    path, format = _destination(weights, args.output, args.format)
    if format == "onnx":
        require_extra("onnx", "Export to ONNX", "onnx", "onnxscript", "onnxruntime")

    from efficientdet.export.exporter import export
    from efficientdet.inference.backends import ModelLoader
    from efficientdet.weights.checkpoint import load_checkpoint

    request = ModelLoader.of(args.project, flags)
    network = request.network(load_checkpoint(weights, request.settings))
    log.info("Exporting, which may take a minute or two.")
    agreement = export(network, path, format, args.raw)

    print(printable(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB)."))
    if agreement.boxes:
        print(
            f"It agrees with the checkpoint at batch sizes 1 and 3: {agreement.boxes:,} boxes differ by at most "
            f"{agreement.box_difference:.2g} pixels, and their scores by {agreement.score_difference:.2g}."
        )
    else:
        log.warning("It and the checkpoint both find nothing in the test pictures, so no box could be compared.")
    if format == "onnx":
        print(printable(f"To score it: {format_command('eval', '-w', path, '--data', 'DATASET')}"))
    return {"file": str(path), "format": format, "raw": args.raw, **agreement._asdict()}


def _destination(weights: Path, output: Path | None, format: str | None) -> tuple[Path, str]:
    if output is None or os.path.isdir(output):  # noqa: PTH112  (Path.is_dir raises on a long name)
        format = format or FORMATS[0]
        return (output or weights.parent) / f"{weights.stem}.{format}", format
    suffix = output.suffix.lower()[1:]
    if suffix not in ([format] if format else FORMATS):
        raise InputError(f"--output {output}: the name must end in .{format or ' or .'.join(FORMATS)}.")
    return output, suffix
