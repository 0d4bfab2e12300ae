"""Export a model to ONNX, TFLite or torch.export, and compare the result with the checkpoint."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from efficientdet.cli.flags import DATA_SETTINGS, Parser, argument_type
from efficientdet.cli.model_flags import PROJECT_PURPOSE, add_model_flags, model_settings
from efficientdet.common.console import format_command, format_table, log, printable
from efficientdet.config import parsers
from efficientdet.errors import InputError, require_extra
from efficientdet.exporters.options import PRECISIONS, ExportOptions
from efficientdet.weights.paths import EXPORT_FORMATS, export_format, resolve_model_path

if TYPE_CHECKING:
    from efficientdet.exporters.accuracy import ExportDataset, Measurement
    from efficientdet.exporters.verify import ExportDifference
    from efficientdet.weights.checkpoint import Checkpoint

MAX_BATCH_SIZE = 256
_EXTRA_MODULES = {"onnx": ("onnx", "onnxscript", "onnxruntime"), "tflite": ("ai_edge_litert", "flatbuffers")}


def add_arguments(parser: Parser) -> None:
    """Add the flags of `export` to `parser`."""
    parser.usage = "%(prog)s -w FILE [options]"
    add_model_flags(parser, "A checkpoint or a run folder.")
    output = parser.group("Output")
    output.add_argument(
        "--format",
        metavar="|".join(EXPORT_FORMATS),
        type=argument_type(parsers.choice(*EXPORT_FORMATS)),
        help="pt2 is a torch.export program. (default: the suffix of --output, else onnx)",
    )
    output.add_argument(
        "--output",
        metavar="FILE",
        type=argument_type(parsers.path),
        help="The file to write, or an existing folder. (default: beside the checkpoint)",
    )
    output.add_argument(
        "--precision",
        dest="export_precision",
        metavar="|".join(PRECISIONS["onnx"]),
        type=argument_type(parsers.choice(*PRECISIONS["onnx"])),
        default="fp32",
        help="int8 is for TFLite and ONNX, and is calibrated on training images. fp16 is for ONNX. Both are scored on "
        "the validation split. (default: fp32)",
    )
    parser.add_half("Output", "export_precision")
    output.add_argument(
        "--batch_size",
        "--batch",
        dest="export_batch_size",
        metavar="N",
        type=argument_type(parsers.integer(1, MAX_BATCH_SIZE)),
        help="Fix the batch size, for runtimes that need static shapes. (default: dynamic, or 1 for TFLite)",
    )
    parser.add_switch("Output", "--raw", "Export without NMS, for runtimes that lack it. (default: False)")
    parser.add_switch(
        "Output",
        "--agnostic_nms",
        "Give each object only its best label. A graph with NMS gets class-agnostic NMS too. For --raw and TFLite, "
        "this only sets the metadata. (default: False)",
        None,
    )
    parser.add_project(PROJECT_PURPOSE)
    parser.add_setting(
        "data", "Data", "The labeled dataset for int8 and fp16. (default: the one that trained the checkpoint)"
    )
    parser.add_settings(key for key in DATA_SETTINGS if key != "data")


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Export as `args` says, and return the file's name and how it compares with the checkpoint."""
    values, flags = model_settings(args)
    weights = resolve_model_path(args.weights, allow_pickle=True)
    if export_format(weights):
        raise InputError(f"{weights}: this model is already exported. Give the checkpoint that it came from.")
    path, format = _output_path_and_format(weights, args.output, args.format, args.export_precision)
    options = ExportOptions(format, args.export_precision, args.raw, args.export_batch_size, bool(args.agnostic_nms))
    if options.precision == "fp32" and "data" in flags:
        log.warning("--data is not used, because only int8 and fp16 exports are calibrated or scored.")
    if format in _EXTRA_MODULES:
        require_extra(format, f"Export to .{format}", *_EXTRA_MODULES[format])

    from efficientdet.exporters.exporter import export, metadata_path
    from efficientdet.inference.model_loader import ModelLoader
    from efficientdet.weights.checkpoint import load_checkpoint

    loader = ModelLoader.create(values, flags, args.agnostic_nms)
    checkpoint = load_checkpoint(weights, loader.settings)
    network = loader.build_network(checkpoint)
    dataset = None if options.precision == "fp32" else _load_dataset(values, checkpoint, weights, options.precision)
    log.info("Exporting. This may take a minute or two.")
    difference, measurements = export(network, path, options, dataset)

    print(printable(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB), and its metadata to {metadata_path(path)}."))
    result = {"file": str(path), "format": format, "raw": options.graph_nms is None, "precision": options.precision}
    if difference:
        _print_difference(difference)
        result |= difference._asdict()
    if measurements:
        _print_measurements(measurements, options.precision)
        result |= {name: measurement._asdict() for name, measurement in measurements.items()}
    elif format != "pt2":
        print(printable(f"To evaluate it: {format_command('eval', '-w', path, '--data', 'DATASET')}"))
    if network.spec.agnostic_nms and options.graph_nms == "per_class":
        print("Its NMS is per class. For one label per object in other runtimes too, add --agnostic_nms.")
    if options.agnostic_nms and options.graph_nms is None:
        print("It contains no NMS. Its metadata asks for class-agnostic NMS, which predict applies.")
    if tile := network.spec.tile:
        print(f"It takes one tile of {tile} x {tile} pixels at a time. In other runtimes, split large images yourself.")
    return result


def _output_path_and_format(weights: Path, output: Path | None, format: str | None, precision: str) -> tuple[Path, str]:
    if output is None or os.path.isdir(output):  # noqa: PTH112  (Path.is_dir raises on a long name)
        format = format or EXPORT_FORMATS[0]
        stem = weights.stem if precision == "fp32" else f"{weights.stem}_{precision}"
        return (output or weights.parent) / f"{stem}.{format}", format
    if export_format(output) not in ([format] if format else EXPORT_FORMATS):
        raise InputError(f"--output {output}: the name must end in .{format or ' or .'.join(EXPORT_FORMATS)}.")
    return output, export_format(output)


def _load_dataset(
    values: dict[str, Any], checkpoint: "Checkpoint", weights: Path, precision: str
) -> "ExportDataset | None":
    """fp16 can do without a dataset, unless the user has named one."""
    from efficientdet.exporters.accuracy import ExportDataset

    try:
        return ExportDataset.load(values, checkpoint, weights)
    except InputError as error:
        if values.keys() & {"data", "data_path"}:
            raise
        if precision == "int8":
            raise InputError(f"int8 needs a dataset for calibration, so give --data. {error}") from error
        log.warning("The export is not scored, because there is no dataset. Give --data for that. %s", error)
        return None


def _print_difference(difference: "ExportDifference") -> None:
    if difference.boxes:
        print(
            f"It agrees with the checkpoint on test images: {difference.boxes:,} boxes differ by at most "
            f"{difference.box_difference:.2g} pixels, and their scores by {difference.score_difference:.2g}."
        )
    else:
        log.warning(
            "Neither the export nor the checkpoint detects anything in the test images, so no box was compared."
        )


def _print_measurements(measurements: "dict[str, Measurement]", precision: str) -> None:
    from efficientdet.evaluation.report.diagnosis import MAX_EXPORT_LOSS

    checkpoint, exported = measurements["checkpoint"], measurements["export"]
    rows = [
        [name, f"{each.AP:.3f}", f"{each.AP50:.3f}", f"{each.megabytes:.1f}", f"{each.milliseconds:.1f}"]
        for name, each in (("Checkpoint", checkpoint), (f"Export, {precision}", exported))
    ]
    print(format_table([["Validation split", "mAP50-95", "mAP50", "MB", "ms per image on this CPU"], *rows]))
    if precision == "fp16":
        print("On an x86 CPU, ONNX Runtime computes most of this model in fp32. Score and time it on your GPU too.")
    if (loss := checkpoint.AP - exported.AP) > MAX_EXPORT_LOSS:
        advice = "Train a Lite model, such as --model lite0, which is designed for int8, or use --precision fp32."
        log.warning(
            "The export has lost %.3f of mAP50-95. %s", loss, advice if precision == "int8" else "Use --precision fp32."
        )
