"""`efficientdet.export`, the function of the command `export`."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from efficientdet.commands import flags
from efficientdet.commands.arguments import Arguments, parse_arguments
from efficientdet.commands.result import Result
from efficientdet.common.console import log
from efficientdet.config import parsers
from efficientdet.config.command_line import format_command
from efficientdet.config.export_formats import EXPORT_FORMATS
from efficientdet.config.model_paths import can_run_code, export_format, resolve_model_path
from efficientdet.config.settings import Settings
from efficientdet.errors import InputError, require_extra
from efficientdet.evaluation.stored_dataset import dataset_flags, names_dataset, with_stored_dataset
from efficientdet.exporters.bundle import bundle_model_path, copy_export, write_bundle
from efficientdet.exporters.options import ExportOptions
from efficientdet.inference.export_metadata import metadata_path

MAX_BATCH_SIZE = 256
_PRECISIONS = dict.fromkeys(precision for format in EXPORT_FORMATS.values() for precision in format.precisions)

FLAGS = [
    flags.weights_flag("A checkpoint or a run folder. With --bundle, also an export.", required=True),
    *flags.MODEL_FLAGS,
    flags.tile_flag("The tile size that its metadata asks for. 0 turns tiling off. (default: as in training)"),
    flags.Flag(
        "format",
        "Output",
        parsers.choice(*EXPORT_FORMATS),
        "|".join(EXPORT_FORMATS),
        "pt2 is a torch.export program. (default: the suffix of --output, else onnx)",
    ),
    flags.Flag(
        "output",
        "Output",
        flags.path,
        "FILE",
        "The file to write, or an existing folder. (default: beside the checkpoint)",
    ),
    flags.Flag(
        "bundle",
        "Output",
        flags.path,
        "DIR",
        "Instead of --output, write a folder that runs without torch: the model, detector.py, requirements.txt and a "
        "README.",
    ),
    flags.Flag(
        "precision",
        "Output",
        parsers.choice(*_PRECISIONS),
        "|".join(_PRECISIONS),
        "int8 is for TFLite and ONNX, and is calibrated on training images. fp16 is for ONNX. Both are scored on the "
        "validation split, and refused if they clearly lose accuracy. (default: fp32)",
        default="fp32",
        stored_as="export_precision",
    ),
    flags.switch(
        "accept_loss",
        "Output",
        "Write an int8 or fp16 export even if it clearly loses accuracy. (default: False)",
        False,
    ),
    flags.switch(
        "float_input",
        "Output",
        "Give a TFLite file a float32 input, from 0 to 255, as MediaPipe needs on a GPU. (default: False)",
        False,
    ),
    flags.Flag(
        "batch_size",
        "Output",
        parsers.integer(1, MAX_BATCH_SIZE),
        "N",
        "Fix the batch size, for runtimes that need static shapes. (default: dynamic, or 1 for TFLite)",
        aliases=("batch",),
        stored_as="export_batch_size",
    ),
    flags.switch("raw", "Output", "Export without NMS, for runtimes that lack it. (default: False)", False),
    flags.switch(
        "agnostic_nms",
        "Output",
        "Class-agnostic NMS: give each object only its best label. For --raw and TFLite, this only sets the metadata. "
        "(default: the checkpoint's)",
    ),
    flags.THIRD_PARTY_PROJECT_FLAG,
    flags.setting(
        "data",
        help="The dataset for int8 and fp16, or a folder of images without labels. (default: the dataset that trained "
        "the checkpoint)",
    ),
    *map(flags.setting, ("obj_list", "class_map")),
    *flags.DATASET_FLAGS,
    flags.WORKERS_FLAG,
]


@dataclass(frozen=True, repr=False, eq=False)
class ExportResult(Result):
    """The result of `export`. `to_dict()` says how the file compares with the checkpoint.

    Attributes:
        file: The exported model.
        metadata_file: A JSON copy of its metadata.
        notes: What a program that runs it must know.
        eval_command: The command that scores it, if its dataset is known.
    """

    file: Path
    metadata_file: Path
    notes: list[str]
    eval_command: str | None

    def __repr__(self) -> str:
        score = ""
        if "agreement" in self._document:
            score = f", agreement {self._document['agreement']:.3f}"
        elif "export" in self._document:
            score = f", mAP50-95 {self._document['export']['AP']:.3f}"
        return f"<ExportResult: {self.file}, {self._document['precision']}{score}>"


def export(
    weights: str | os.PathLike[str],
    *,
    format: str | None = None,
    precision: str | None = None,
    output: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> ExportResult:
    """Export a model, and compare the result with the checkpoint. A file that is clearly worse is not written.

    Args:
        weights: A checkpoint or a run folder.
        format: "onnx", "tflite" or "pt2". The default is the suffix of `output`, or else "onnx".
        precision: "fp32", which is the default, "fp16" or "int8". The last two are scored on the validation split.
        output: The file to write, or an existing folder. By default, the file goes beside the checkpoint.
        **keywords: Any other flag of `efficientdet export`, such as `bundle`, `raw`, `image_size` or `data`.
    """
    from efficientdet.data.index.build import require_data

    args = parse_arguments(FLAGS, keywords, weights=weights, format=format, precision=precision, output=output)
    source = resolve_model_path(args.weights, allow_pickle=True)
    args.refuse_together("bundle", "output")
    if export_format(source):
        return _bundle_export(source, args)
    if args.bundle is None:
        path = _output_path(source, args.output, args.format, args.export_precision)
    else:
        path = bundle_model_path(args.bundle, args.format or next(iter(EXPORT_FORMATS)))
    format = export_format(path)
    options = ExportOptions(
        format,
        args.export_precision,
        args.raw,
        args.export_batch_size,
        float_input=args.float_input,
        accept_loss=args.accept_loss,
    )
    if "data" in args.flags or (options.precision != "fp32" and "data" in args.values):
        require_data(Settings(**args.values))
    if options.precision == "fp32" and "data" in args.flags:
        log.warning("--data is not used, because only int8 and fp16 exports are calibrated or scored.")
    require_extra(format, f"Export to .{format}", *EXPORT_FORMATS[format].modules)

    from efficientdet.exporters import exporter
    from efficientdet.exporters.dataset import load_export_dataset
    from efficientdet.inference.model_loader import ModelLoader
    from efficientdet.weights.checkpoint import load_checkpoint

    loader = ModelLoader.create(args.values, args.flags, args.agnostic_nms)
    checkpoint = load_checkpoint(source, loader.settings)
    network = loader.build_network(checkpoint)
    network.spec = network.spec.with_overrides(Settings(tile=args.tile))
    options = replace(options, agnostic_nms=network.spec.agnostic_nms)
    dataset = load_export_dataset(args.values, replace(checkpoint, spec=network.spec), source, options.precision)
    log.info("Exporting. This may take a few minutes.")
    train_values = checkpoint.settings | {"splits": checkpoint.splits.for_export()}
    provenance = checkpoint.find_provenance(source).after_changes(checkpoint.spec, network.spec)
    comparison = exporter.export(network, path, options, dataset, train_values, provenance)
    document = {"file": str(path), "format": format, "raw": options.graph_nms is None, "precision": options.precision}
    notes = exporter.usage_notes(network.spec, options)
    if args.bundle is not None:
        write_bundle(path)
        document["bundle"] = str(args.bundle)
    values = with_stored_dataset(args.values, checkpoint.settings, source, names_dataset(args.values))
    eval_command = _eval_command(path, values) if dataset is None or dataset.has_labels else None
    return ExportResult(document | comparison, path, exporter.metadata_path(path), notes, eval_command)


def _bundle_export(source: Path, args: Arguments) -> ExportResult:
    """Put the export `source` into a bundle as it is, so that the file that was evaluated is the one that ships."""
    if args.bundle is None:
        raise InputError(f"{source}: this model is already exported. Give the checkpoint that it came from.")
    format = export_format(source)
    given = [flag.name for flag in FLAGS if not flag.is_setting and getattr(args, flag.dest) != flag.default]
    allowed = ("weights", "bundle", "format") if args.format == format else ("weights", "bundle")
    unused = [name for name in (*given, *args.flags) if name not in allowed]
    if unused:
        raise InputError(f"{source} is already exported, so --{unused[0]} cannot change it. Give its checkpoint.")
    path = bundle_model_path(args.bundle, format)
    backend = copy_export(source, path)
    write_bundle(path)
    document = {"file": str(path), "format": format, "raw": backend.graph_nms is None}
    document |= {"precision": backend.export_precision, "bundle": str(args.bundle)}
    return ExportResult(document, path, metadata_path(path), [], None)


def _eval_command(path: Path, values: dict[str, Any]) -> str | None:
    settings = Settings(**values)
    if can_run_code(path) or not settings.has_dataset or not all(map(os.path.exists, settings.data_sources)):
        return None
    return format_command("eval", weights=path, **dataset_flags(settings))


def _output_path(weights: Path, output: Path | None, format: str | None, precision: str) -> Path:
    if output is None or os.path.isdir(output):  # noqa: PTH112  (Path.is_dir raises on a long name)
        stem = weights.stem if precision == "fp32" else f"{weights.stem}_{precision}"
        return (output or weights.parent) / f"{stem}.{format or next(iter(EXPORT_FORMATS))}"
    if export_format(output) not in ([format] if format else EXPORT_FORMATS):
        raise InputError(f"--output {output}: the name must end in .{format or ' or .'.join(EXPORT_FORMATS)}.")
    return output
