"""Comparing model sizes before training: the parameters, the FLOPs, the file size and the latency of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from efficientdet import kernels
from efficientdet.autoconfig.fingerprint import Fingerprint
from efficientdet.autoconfig.planner import NMS_THRESHOLD_WITH_VOTING, make_plan
from efficientdet.benchmark.untrained import CANDIDATE_SCORE, untrained_network
from efficientdet.common import device as devices
from efficientdet.common.console import log
from efficientdet.config.export_formats import EXPORT_FORMATS
from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset
from efficientdet.data.transforms import Resizer
from efficientdet.exporters.exporter import silence_exporters
from efficientdet.exporters.options import ExportOptions
from efficientdet.exporters.verify import synthetic_images
from efficientdet.inference.backends import Backend
from efficientdet.inference.export_metadata import export_metadata
from efficientdet.inference.latency import measure_latency
from efficientdet.inference.torch_backend import TorchBackend
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.flops import count_flops
from efficientdet.model.spec import ModelSpec


@dataclass(frozen=True)
class Target:
    """How the models run."""

    export: ExportOptions | None  # None runs the checkpoint with PyTorch.
    precision: str
    device: str
    batch_size: int


def planned_specs(models: Sequence[str], settings: Settings, num_classes: int) -> list[ModelSpec]:
    """Return each of `models` as `train` builds it with `settings`. `num_classes` applies if they name no classes."""
    if settings.has_dataset:
        index = load_dataset(settings)
        fingerprint = Fingerprint.of(index, settings.cache_dir)
        initial = [ModelSpec.standard(model, index.classes).with_overrides(settings) for model in models]
        return [make_plan(fingerprint, settings, spec).spec for spec in initial]
    classes = settings.obj_list or [f"class {label}" for label in range(num_classes)]
    # What the planner chooses for most datasets.
    nms: dict[str, Any] = {"box_voting": True, "agnostic_nms": len(classes) > 1}
    nms["nms_threshold"] = NMS_THRESHOLD_WITH_VOTING
    return [replace(ModelSpec.standard(model, classes), **nms).with_overrides(settings) for model in models]


def compare_sizes(
    specs: Sequence[ModelSpec], target: Target, steps: int, source_size: tuple[int, int]
) -> dict[str, Any]:
    """Measure each of `specs` on `target`, and return the document for `--json`.

    Each one is timed for `steps` batches, from an image of `source_size`, or from one tile, to its boxes.
    """
    device = devices.choose_device(target.device)
    precision = target.precision
    if precision == "auto":
        precision = devices.fastest_precision(device, kernels.available_on(device))
    rows = []
    for spec in specs:
        log.info("Measuring %s.", spec.model)
        image = synthetic_images((spec.tile, spec.tile) if spec.tile else source_size)[0]
        letterboxed = Resizer(spec.image_size, spec.mean).letterbox(image)
        network = untrained_network(replace(spec, score_threshold=CANDIDATE_SCORE), letterboxed)
        backend, num_bytes = build_backend(network, replace(target, precision=precision), device, letterboxed)
        latency = measure_latency(backend, image, steps, target.batch_size)
        rows.append(
            {
                "model": spec.model,
                "image_size": spec.image_size,
                "tile": spec.tile,
                "parameters": sum(parameter.numel() for parameter in network.parameters()),
                "flops": count_flops(network),
                "megabytes": num_bytes / 1e6,
                **latency._asdict(),
                "images_per_second": 1000 / latency.total_ms,
            }
        )
    return {
        "format": target.export.format if target.export else "pth",
        "precision": precision,
        "device": str(backend.device),  # An export's runtime may not support the requested one.
        "threads": torch.get_num_threads(),
        "batch_size": target.batch_size,
        "classes": len(specs[0].classes),
        "models": rows,
    }


def build_backend(
    network: EfficientDet, target: Target, device: torch.device, image: np.ndarray
) -> tuple[Backend, int]:
    """Return a backend that runs `network` as `target` says on `device`, and the size of its file in bytes.

    The letterboxed `image` calibrates int8.
    """
    if target.export is None:
        num_bytes = sum(tensor.nbytes for tensor in network.state_dict().values())
        return TorchBackend(network, device, target.precision), num_bytes
    options = replace(target.export, agnostic_nms=network.spec.agnostic_nms)
    format = EXPORT_FORMATS[options.format]
    metadata = export_metadata(network.spec, options.precision, options.graph_nms)
    with kernels.disabled(), silence_exporters():
        content, _ = format.convert(network, options, metadata, [torch.from_numpy(image[None])])
        return format.load(content, "The exported model", device), len(content)
