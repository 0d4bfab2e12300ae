"""What to export. This module does not import torch."""

from dataclasses import dataclass

from efficientdet.errors import InputError

PRECISIONS = {"onnx": ("fp32", "fp16", "int8"), "tflite": ("fp32", "int8"), "pt2": ("fp32",)}


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `export` that decide the content of the file."""

    format: str = "onnx"
    precision: str = "fp32"
    raw: bool = False  # without NMS
    batch_size: int | None = None  # None means dynamic.
    agnostic_nms: bool = False

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS[self.format]:
            choices = " or ".join(PRECISIONS[self.format])
            raise InputError(f"--format {self.format} takes --precision {choices}. For {self.precision}, export ONNX.")
        if self.format == "tflite" and self.batch_size not in (None, 1):
            raise InputError("A TFLite export always has batch size 1. Leave out --batch_size.")

    @property
    def graph_nms(self) -> str | None:
        """The NMS that the file computes. TFLite has no standard operator that MediaPipe would accept."""
        if self.raw or self.format == "tflite":
            return None
        return "agnostic" if self.agnostic_nms else "per_class"
