"""Tracing a model and writing it in an export format. A file is written only after it has been verified.

Each format is a module with a function `convert(program, spec, raw)`.
"""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from efficientdet import kernels
from efficientdet.common.files import atomic_write, make_folder, report_write_errors
from efficientdet.common.leftovers import remove_leftovers
from efficientdet.errors import EfficientDetError
from efficientdet.export import onnx, pt2
from efficientdet.export.graph import Graph, RawGraph
from efficientdet.export.verify import ExportDifference, verify_export
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.fuse import fuse_for_inference

CONVERTERS = {"onnx": onnx.convert, "pt2": pt2.convert}


def export(network: EfficientDet, path: Path, format: str, raw: bool) -> ExportDifference:
    """Export a model, and return how much its outputs differ from the original's.

    Args:
        network: The model, on the CPU.
        path: The file to write.
        format: A key of `CONVERTERS`.
        raw: Whether to export without NMS.
    """
    make_folder(path.parent)
    remove_leftovers([path])
    # Report a bad path before the slow part. No file stays open during it, so even SIGKILL leaves nothing there.
    with (
        report_write_errors(path),
        tempfile.NamedTemporaryFile(prefix=f".{path.name}.", suffix=".partial", dir=path.parent),
    ):
        pass
    fused = fuse_for_inference(network)
    graph = (RawGraph(fused) if raw else Graph(fused, for_onnx=format == "onnx")).eval()
    with _silence_exporters():
        content, run = CONVERTERS[format](_trace(graph), fused.spec, raw)
    with kernels.disabled():  # Compiling them would take longer than these few passes.
        difference = verify_export(network, run)
    with report_write_errors(path), atomic_write(path) as file:
        file.write(content)
    return difference


def _trace(graph: RawGraph) -> torch.export.ExportedProgram:
    spec = graph.network.spec
    example = torch.zeros(2, *spec.image_size[::-1], 3, dtype=torch.uint8)  # A batch size of 1 would become static.
    try:
        return torch.export.export(graph, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=False)
    except RuntimeError as error:
        raise EfficientDetError(f"torch cannot trace this model (backbone {spec.backbone}): {error!s:.600}") from error


@contextlib.contextmanager
def _silence_exporters() -> Iterator[None]:
    """The exporters warn about their own internals. The result is checked by running it instead."""
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
