"""Describe signatures, and build one of each object that the public API returns."""

import inspect

import efficientdet
from tests.support import TINY_BACKBONE


def parameters(function):
    """Return the kind and the default of each public parameter, in order."""
    described = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if not name.startswith("_"):
            described[name] = {"kind": parameter.kind.name.lower()}
            if parameter.default is not parameter.empty:
                described[name]["default"] = repr(parameter.default)
    return described


def public_objects(data, run):
    """Return the objects by the names that the snapshot uses. Those in lowercase have no public class name."""
    dataset = efficientdet.CocoDataset(data, resizer=efficientdet.Resizer(64))
    batch = dataset.collate([dataset[0], dataset[1]])
    model = efficientdet.create_model(dataset.classes, backbone=TINY_BACKBONE, pretrained="none", image_size=64).eval()
    normalizer = efficientdet.Normalizer()
    detector = efficientdet.load(run.best, device="cpu")
    return {
        "CocoDataset": dataset,
        "CustomDataParallel": efficientdet.CustomDataParallel(model, "cpu"),
        "Detections": detector.predict(min((data / "val").iterdir())),
        "Detector": detector,
        "Normalizer": normalizer,
        "Run": run,
        "batch": batch,
        "model": model,
        "losses": model(normalizer(batch.images), batch.boxes, batch.labels),
        "model detections": model(normalizer(batch.images))[0],
    }
