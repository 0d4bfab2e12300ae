"""Writing a model as ONNX or as a torch.export program. A file is written only once it has been run and agrees."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from efficientdet.common.files import atomic_write, make_folder, report_write_errors
from efficientdet.errors import EfficientDetError
from efficientdet.export.graph import Graph, RawGraph
from efficientdet.export.verify import ExportDifference, verify_export
from efficientdet.inference.backends import OnnxBackend, export_metadata
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.fuse import fuse_for_inference
from efficientdet.model.postprocess import EXPORT_OUTPUTS, RAW_EXPORT_OUTPUTS

OPSET = 18
METADATA_FILE = "efficientdet.json"  # among a .pt2's extra files

Run = Callable[[np.ndarray], Sequence[np.ndarray]]


def export(network: EfficientDet, path: Path, format: str, raw: bool) -> ExportDifference:
    make_folder(path.parent)
    folded = fuse_for_inference(network)
    graph = (RawGraph(folded) if raw else Graph(folded, for_onnx=format == "onnx")).eval()
    with (
        report_write_errors(path),
        atomic_write(path) as file,
    ):  # first, so that a bad path is known before the slow part
        with _quiet():
            content, run = (_to_onnx if format == "onnx" else _to_program)(graph, _traced(graph))
        agreement = verify_export(network, run)
        file.write(content)
    return agreement


def _traced(graph: RawGraph) -> torch.export.ExportedProgram:
    spec = graph.network.spec
    example = torch.zeros(2, *spec.image_size[::-1], 3, dtype=torch.uint8)  # a batch of 1 would be taken as fixed
    try:
        return torch.export.export(graph, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=False)
    except RuntimeError as error:
        raise EfficientDetError(f"torch cannot trace this model (backbone {spec.backbone}): {error!s:.600}") from error


def _to_onnx(graph: RawGraph, program: torch.export.ExportedProgram) -> tuple[bytes, Run]:
    spec, names = graph.network.spec, EXPORT_OUTPUTS if isinstance(graph, Graph) else RAW_EXPORT_OUTPUTS
    try:
        converted: Any = torch.onnx.export(
            program, input_names=["images"], output_names=names, opset_version=OPSET, dynamo=True, verbose=False
        )
    except torch.onnx.OnnxExporterError as error:
        raise EfficientDetError(
            f"torch cannot convert this model (backbone {spec.backbone}) to ONNX; try --format pt2. {error!s:.600}"
        ) from error
    model = converted.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this computer's paths
    del model.graph.value_info[:]  # runtimes infer shapes, and the one traced for NMS is a stand-in
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    for key, text in export_metadata(spec).items():
        model.metadata_props.add(key=key, value=text)
    content = model.SerializeToString()
    return content, OnnxBackend(content, "The exported model").outputs


def _to_program(graph: RawGraph, program: torch.export.ExportedProgram) -> tuple[bytes, Run]:
    entries = {key: json.loads(text) for key, text in export_metadata(graph.network.spec).items()}
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    saved = io.BytesIO()
    torch.export.save(program, saved, extra_files={METADATA_FILE: json.dumps(entries)})
    module = torch.export.load(io.BytesIO(saved.getvalue())).module()
    return saved.getvalue(), lambda images: [each.numpy() for each in module(torch.from_numpy(images))]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters remark on their own internals. Whether the result is right is checked by running it."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
