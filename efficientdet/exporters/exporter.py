"""Converting a model to an export format, checking the result, and writing it."""

import contextlib
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from efficientdet import kernels
from efficientdet.common.files import atomic_write, make_folder, report_write_errors, write_text
from efficientdet.common.leftovers import remove_leftovers
from efficientdet.exporters import pt2
from efficientdet.exporters.accuracy import ExportDataset, Measurement
from efficientdet.exporters.options import ExportOptions
from efficientdet.exporters.quantize import calibrate
from efficientdet.exporters.trace import trace
from efficientdet.exporters.verify import ExportDifference, require_finite_outputs, verify_export
from efficientdet.inference.backends import TorchBackend
from efficientdet.inference.export_backends import EXPORT_BACKENDS
from efficientdet.inference.export_metadata import export_metadata
from efficientdet.model.efficientdet import EfficientDet


class ExportReport(NamedTuple):
    """How an export compares with its checkpoint."""

    difference: ExportDifference | None = None  # for fp32
    measurements: dict[str, Measurement] | None = None  # of "checkpoint" and "export", for reduced precision


def export(network: EfficientDet, path: Path, options: ExportOptions, dataset: ExportDataset | None) -> ExportReport:
    """Export a model. An fp32 file is written only if it agrees with the model.

    Args:
        network: The model, on the CPU.
        path: The file to write. Its metadata is also written to `metadata_path(path)`.
        options: What to export.
        dataset: int8 needs it for calibration. Any reduced precision is scored on it.
    """
    make_folder(path.parent)
    remove_leftovers([path, metadata_path(path)])
    # Report a bad path before the slow part. No file stays open during it, so even SIGKILL leaves nothing there.
    with (
        report_write_errors(path),
        tempfile.NamedTemporaryFile(prefix=f".{metadata_path(path).name}.", suffix=".partial", dir=path.parent),
    ):
        pass
    with kernels.disabled():  # Compiling them would take longer than these few passes.
        require_finite_outputs(network, torch.float32, "The checkpoint", "Use an earlier one.")
        if options.precision == "fp16":
            require_finite_outputs(network, torch.float16, "The model in fp16", "Use --precision fp32.")
        with _silence_exporters():
            content, metadata = _convert(network.eval(), options, dataset)
            backend = EXPORT_BACKENDS[options.format](content, "The exported model")
        report = ExportReport(verify_export(network, backend) if options.precision == "fp32" else None)
    if options.precision != "fp32" and dataset is not None:
        agnostic_nms = options.graph_nms == "agnostic"
        num_bytes = sum(tensor.nbytes for tensor in network.state_dict().values())
        models = {"checkpoint": (TorchBackend(network), num_bytes), "export": (backend, len(content))}
        report = ExportReport(None, {name: dataset.measure(*model, agnostic_nms) for name, model in models.items()})
    with report_write_errors(path), atomic_write(path) as file:
        file.write(content)
    with report_write_errors(metadata_path(path)):
        write_text(metadata_path(path), json.dumps(metadata, indent=2) + "\n")
    return report


def metadata_path(path: Path) -> Path:
    """Return the JSON file beside the export `path`. It is for runtimes that cannot read the metadata inside."""
    return path.with_name(f"{path.name}.json")


def _convert(
    network: EfficientDet, options: ExportOptions, dataset: ExportDataset | None
) -> tuple[bytes, dict[str, Any]]:
    """Return the content of the file and its metadata. The modules of ONNX and TFLite each need their extra."""
    spec = network.spec
    metadata = export_metadata(spec, options.precision, options.graph_nms)
    if options.format == "pt2":
        return pt2.convert(network, options, metadata), metadata
    if options.format == "onnx" and options.precision != "int8":
        from efficientdet.exporters import onnx

        return onnx.convert(network, options, metadata), metadata
    graph = trace(network)
    calibration = None
    if options.precision == "int8" and dataset is not None:
        calibration = calibrate(graph, dataset.calibration_batches(spec.image_size))
    if options.format == "onnx" and calibration is not None:
        from efficientdet.exporters import onnx

        return onnx.convert_int8(graph, calibration, spec, options, metadata), metadata
    from efficientdet.exporters import tflite

    metadata |= {"grid_sizes": graph.grid_sizes, "anchor_shapes": spec.anchors.shapes()}
    return tflite.convert(graph, calibration, spec, metadata), metadata


@contextlib.contextmanager
def _silence_exporters() -> Iterator[None]:
    """The exporters warn about their own internals. The result is checked by running it instead."""
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
