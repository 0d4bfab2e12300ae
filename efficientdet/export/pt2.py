"""Export to a torch.export program (.pt2)."""

import io
import json

import torch

from efficientdet.export.verify import ExportedModel
from efficientdet.inference.backends import export_metadata
from efficientdet.model.spec import ModelSpec

METADATA_FILE = "efficientdet.json"  # one of the program's extra files


def convert(program: torch.export.ExportedProgram, spec: ModelSpec, raw: bool) -> tuple[bytes, ExportedModel]:
    """Return the .pt2 file for `program`, with `spec` as metadata, and a function that runs it. `raw` is not needed."""
    metadata = {key: json.loads(text) for key, text in export_metadata(spec).items()}
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It contains local paths.
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={METADATA_FILE: json.dumps(metadata)})
    module = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return buffer.getvalue(), lambda images: [output.numpy() for output in module(torch.from_numpy(images))]
