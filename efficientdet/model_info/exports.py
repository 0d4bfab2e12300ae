"""Describing an export from its metadata. No model is loaded, so this needs no torch, and a .pt2 file runs no code."""

import io
import json
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from efficientdet.config.export_formats import EXPORT_FORMATS
from efficientdet.config.model_paths import export_format, open_weights
from efficientdet.errors import InputError, require_extra
from efficientdet.inference.export_metadata import spec_from_metadata
from efficientdet.model_info.document import describe_file
from efficientdet.runtime.sessions import METADATA_FILE, RAW_EXPORT_OUTPUTS, from_onnx_properties
from efficientdet.runtime.spec import missing_metadata_error
from efficientdet.weights.provenance import Provenance, read_provenance


def describe_export(path: Path) -> dict[str, Any]:
    """Return the document for the export `path`."""
    with open_weights(path) as file:
        content = file.read()
    format = export_format(path)
    metadata = _read_onnx(content, path) if format == "onnx" else _read_archive(content, path)
    spec = spec_from_metadata(metadata, path)
    trained = read_provenance(metadata.get("provenance"), path) or Provenance()
    exported = read_provenance(metadata.get("export_provenance"), path) or Provenance()
    precision = str(metadata.get("precision", "fp32"))
    # An fp32 export was verified to agree with its checkpoint. Any other has only the score that was measured on it.
    scored = trained if precision == "fp32" else exported
    own = replace(exported, dataset=trained.dataset, AP=scored.AP, AP50=scored.AP50, caveat=scored.caveat)
    document = describe_file(path, metadata["efficientdet_export_version"], spec, own)
    document["export"] = {
        "precision": precision,
        "graph_nms": metadata.get("graph_nms", "per_class") if EXPORT_FORMATS[format].has_nms else None,
        "input_type": "float32" if metadata.get("float_input") else "uint8",
        "scored_on": None if scored.AP is None else scored.dataset,
        "checkpoint": trained.to_dict(),
    }
    return document


def _read_onnx(content: bytes, path: Path) -> dict[str, Any]:
    require_extra("onnx", "An .onnx model", "onnx")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise InputError(f"{path}: not an ONNX model, or a damaged one. Copy or export it again.") from error
    metadata = from_onnx_properties({entry.key: entry.value for entry in model.metadata_props})
    if len(model.graph.output) == len(RAW_EXPORT_OUTPUTS):
        metadata["graph_nms"] = None  # Format 1 does not store that it is raw.
    return metadata


def _read_archive(content: bytes, path: Path) -> dict[str, Any]:
    """A .pt2 file is a zip archive, and a .tflite file ends with one."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            names = {name.rpartition("/")[2]: name for name in archive.namelist()}
            with archive.open(names[METADATA_FILE]) as file:
                return json.loads(file.read(len(content)))  # We never compress it, so it is not any longer.
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as error:
        raise missing_metadata_error(path) from error
