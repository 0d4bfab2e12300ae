"""Export to ONNX."""

from typing import Any

import torch

from efficientdet.errors import EfficientDetError
from efficientdet.export.verify import ExportedModel
from efficientdet.inference.backends import OnnxBackend, export_metadata
from efficientdet.model.postprocess import EXPORT_OUTPUTS, RAW_EXPORT_OUTPUTS
from efficientdet.model.spec import ModelSpec

OPSET = 18


def convert(program: torch.export.ExportedProgram, spec: ModelSpec, raw: bool) -> tuple[bytes, ExportedModel]:
    """Return the .onnx file for `program`, with `spec` as metadata, and a function that runs it. `raw` means no NMS."""
    try:
        onnx_program: Any = torch.onnx.export(
            program,
            input_names=["images"],
            output_names=RAW_EXPORT_OUTPUTS if raw else EXPORT_OUTPUTS,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise EfficientDetError(
            f"torch cannot convert this model (backbone {spec.backbone}) to ONNX. Try --format pt2. {error!s:.600}"
        ) from error
    model = onnx_program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # These are stack traces, which contain local paths.
    del model.graph.value_info[:]  # Runtimes infer the shapes, and the traced shape of NMS is only a placeholder.
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    for key, text in export_metadata(spec).items():
        model.metadata_props.add(key=key, value=text)
    content = model.SerializeToString()
    return content, OnnxBackend(content, "The exported model").run
