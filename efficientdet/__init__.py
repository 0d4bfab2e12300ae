"""Train an EfficientDet object detector on your own images. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from efficientdet.errors import EfficientDetError, InputError, Interrupted, TrainingError

if TYPE_CHECKING:
    from efficientdet.data.dataset import CocoDataset
    from efficientdet.data.transforms import Augmenter, Normalizer, Resizer
    from efficientdet.inference.detector import Detections, Detector, load
    from efficientdet.training.api import create_model, save, train
    from efficientdet.training.parallel.data_parallel import CustomDataParallel
    from efficientdet.training.run.run_folder import Run

__all__ = [
    "Augmenter",
    "CocoDataset",
    "CustomDataParallel",
    "Detections",
    "Detector",
    "EfficientDetError",
    "InputError",
    "Interrupted",
    "Normalizer",
    "Resizer",
    "Run",
    "TrainingError",
    "create_model",
    "load",
    "save",
    "train",
]

# The module that defines each name. It is imported on first use, so that `--help` does not wait for torch.
_LAZY_IMPORTS = {
    "Augmenter": "data.transforms",
    "CocoDataset": "data.dataset",
    "CustomDataParallel": "training.parallel",
    "Detections": "inference.detector",
    "Detector": "inference.detector",
    "Normalizer": "data.transforms",
    "Resizer": "data.transforms",
    "Run": "training.run.run_folder",
    "create_model": "training.api",
    "load": "inference.detector",
    "save": "training.api",
    "train": "training.api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'efficientdet' has no attribute {name!r}")
    return getattr(import_module(f"efficientdet.{_LAZY_IMPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
