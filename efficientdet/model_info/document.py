"""The document of `info --json`, which has the same keys for every kind of file. None means unknown or absent."""

from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from efficientdet.config.model_paths import export_format
from efficientdet.model.spec import ModelSpec
from efficientdet.weights.provenance import Provenance

OUR_PROJECT = "efficientdet"


def describe_file(path: Path, format_version: int | None, spec: ModelSpec, provenance: Provenance) -> dict[str, Any]:
    """Return the document for the file `path`, which holds the model `spec` in our `format_version`."""
    status = path.stat()
    width, height = spec.image_size
    return {
        "file": str(path),
        "format": export_format(path) or "pth",
        "format_version": format_version,
        "project": OUR_PROJECT,
        "megabytes": status.st_size / 1e6,
        "modified": datetime.fromtimestamp(status.st_mtime, timezone.utc).isoformat(timespec="seconds"),
        "model": str(spec.model),
        "backbone": str(spec.backbone),
        "classes": [str(name) for name in spec.classes],
        "num_classes": sum(map(bool, spec.classes)),
        "image_size": [int(width), int(height)],
        "tile": None if spec.tile is None else int(spec.tile),
        "levels": None if spec.levels is None else [float(level) for level in spec.levels],
        "score_threshold": None if spec.score_threshold is None else float(spec.score_threshold),
        "class_thresholds": _thresholds_by_name(spec),
        "nms_threshold": float(spec.nms_threshold),
        "agnostic_nms": bool(spec.agnostic_nms),
        "max_detections": int(spec.max_detections),
        **provenance.to_dict(),
        "step": None,
        "run": None,
        "export": None,
    }


def _thresholds_by_name(spec: ModelSpec) -> dict[str, float] | None:
    pairs = zip(spec.classes, spec.class_thresholds or (), strict=False)
    return {str(name): float(threshold) for name, threshold in pairs if threshold is not None} or None
