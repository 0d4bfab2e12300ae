"""The Python API for inference: `load`, `Detector` and `Detections`."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from PIL import Image

from efficientdet.config import parsers
from efficientdet.config.project import load_settings
from efficientdet.config.settings import DEFAULTS, OPTIONS
from efficientdet.data.images.image_io import decoded_bytes, read_image, to_rgb
from efficientdet.data.images.levels import Levels, scale_to_uint8
from efficientdet.errors import InputError
from efficientdet.inference.backends import Backend
from efficientdet.inference.model_loader import ModelLoader
from efficientdet.inference.pipeline import Pipeline, default_threshold
from efficientdet.weights.paths import resolve_model_path

ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray | torch.Tensor

_CHANNEL_COUNTS = (1, 3, 4)


class _DefaultInt(int):
    """A default value. Its type shows that the caller did not pass it, so an alias may replace it."""


class _DefaultStr(str):
    """The same as `_DefaultInt`, for a string."""


@dataclass(frozen=True, eq=False)
class Detections:
    """The K detections of one image, sorted by descending score."""

    boxes: np.ndarray  # (K, 4) float32 xyxy, in pixels of the image after its EXIF rotation
    scores: np.ndarray  # (K,) float32, from 0 to 1
    labels: np.ndarray  # (K,) int64: indices into `Detector.classes`
    names: list[str]
    category_ids: list[int | str]  # as in the annotations of the training set
    _image: Path | np.ndarray = field(repr=False)  # `draw` reads a file again, so that results need little memory.
    _levels: Levels | None = field(repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    def draw(self) -> Image.Image:
        """Return a copy of the image with the boxes, class names and scores drawn on it."""
        from efficientdet.common.drawing import draw_boxes, format_captions

        pixels = _to_rgb_array(self._image, self._levels)
        return draw_boxes(pixels, self.boxes, format_captions(self.names, self.scores), self.labels)


class Detector:
    """A trained model, as `efficientdet.load` returns it. `runner` is the backend that runs it."""

    def __init__(self, runner: Backend) -> None:
        self._backend = runner
        self.classes: tuple[str, ...] = runner.spec.classes
        self.threshold: float = default_threshold(runner)

    @overload
    def predict(  # type: ignore[overload-overlap]
        self,
        pictures: ImageInput,
        *,
        threshold: float | None = ...,
        tile: int | None = ...,
        batch_size: int = ...,
        conf: float | None = ...,
        batch: int | None = ...,
    ) -> Detections: ...

    @overload
    def predict(
        self,
        pictures: Iterable[ImageInput],
        *,
        threshold: float | None = ...,
        tile: int | None = ...,
        batch_size: int = ...,
        conf: float | None = ...,
        batch: int | None = ...,
    ) -> list[Detections]: ...

    def predict(
        self,
        pictures: Any,
        *,
        threshold: float | None = None,
        tile: int | None = None,
        batch_size: int = _DefaultInt(DEFAULTS.batch_size),
        conf: float | None = None,
        batch: int | None = None,
    ) -> Detections | list[Detections]:
        """Detect objects. Return one `Detections` for one image, and a list for several.

        Args:
            pictures: A path, a PIL image, an (H, W, C) array or a (C, H, W) tensor, or an iterable or a batch of them.
                Arrays and tensors are RGB, not OpenCV's BGR. They hold uint8, uint16, or floats from 0 to 1.
            threshold: The score threshold. The default is the one with the best F1 in validation.
            tile: Split a large image into overlapping tiles of this many pixels. The default is the tile size of
                training, if there was one, and 0 turns tiling off.
            batch_size: Images per forward pass.
            conf: An alias of `threshold`.
            batch: An alias of `batch_size`.
        """
        threshold = _resolve_alias("threshold", threshold, "conf", conf, parsers.number(0, 1))
        batch_size = _resolve_alias("batch_size", batch_size, "batch", batch, OPTIONS["batch_size"].parse)
        pipeline = Pipeline(
            self._backend,
            _parse("threshold", self.threshold if threshold is None else threshold, parsers.number(0, 1)),
            None if tile is None else _parse("tile", tile, parsers.tile),
            _parse("batch_size", batch_size, OPTIONS["batch_size"].parse),
            agnostic_nms=self._backend.spec.agnostic_nms,
        )
        spec = self._backend.spec
        is_batch = _is_batch(pictures)
        # Only files are read in other threads. An iterator may overwrite or close an image when it yields the next.
        sources = (
            Path(image).absolute() if isinstance(image, str | os.PathLike) else _to_rgb_array(image, spec.levels)
            for image in (pictures if is_batch else [pictures])
        )
        images = pipeline.prefetch(
            lambda source: (source, read_image(source, spec.levels) if isinstance(source, Path) else source),
            sources,
            lambda source: decoded_bytes(source) if isinstance(source, Path) else source.nbytes,
        )
        results = [
            Detections(
                *detections,
                [spec.classes[label] for label in detections.labels],
                [spec.category_ids[label] for label in detections.labels],
                source,
                spec.levels,
            )
            for source, _, detections in pipeline.detect(images)
        ]
        return results if is_batch else results[0]


def load(
    weights: str | os.PathLike[str],
    *,
    device: str | torch.device = "auto",
    precision: str = _DefaultStr("fp32"),
    max_detections: int | None = None,
    nms_threshold: float | None = None,
    agnostic_nms: bool | None = None,
    image_size: int | tuple[int, int] | None = None,
    model: str | None = None,
    compound_coef: int | None = None,
    project: str | Path | None = None,
    imgsz: int | tuple[int, int] | None = None,
    iou: float | None = None,
    half: bool | None = None,
) -> Detector:
    """Load a trained model for inference. The options are the flags of `efficientdet predict`.

    Args:
        weights: A checkpoint, a run folder or an exported .onnx or .tflite file.
        device: Where to run the model, such as "cpu" or "cuda:1".
        precision: "fp32", "bf16", "fp16", or "auto" for the fastest that is safe.
        max_detections: The most detections per image, or per tile. The default is the checkpoint's.
        nms_threshold: The IoU threshold of NMS. The default is the checkpoint's.
        agnostic_nms: Whether NMS also works across classes, so that an object gets one label. The default is the
            checkpoint's.
        image_size: The input size, as one side or (width, height). The default is the checkpoint's.
        model: The model size of a YAED or effdet checkpoint, which does not store it, such as "d7".
        compound_coef: That size as a number, instead of `model`.
        project: A project file with the classes and anchors of such a checkpoint.
        imgsz: An alias of `image_size`.
        iou: An alias of `nms_threshold`.
        half: True means `precision="fp16"`, and False means `precision="fp32"`.
    """
    if not isinstance(weights, str | os.PathLike):
        raise InputError(f"weights cannot be a {type(weights).__name__}: give a checkpoint's path, such as run.best.")
    half_precision = None if half is None else "fp16" if _parse("half", half, parsers.boolean) else "fp32"
    flags = {
        "device": device,
        "precision": _resolve_alias("precision", precision, "half", half_precision, OPTIONS["precision"].parse),
        "max_detections": max_detections,
        "nms_threshold": _resolve_alias("nms_threshold", nms_threshold, "iou", iou, OPTIONS["nms_threshold"].parse),
        "image_size": _resolve_alias("image_size", image_size, "imgsz", imgsz, OPTIONS["image_size"].parse),
        "model": model,
        "compound_coef": compound_coef,
    }
    if agnostic_nms is not None:
        agnostic_nms = _parse("agnostic_nms", agnostic_nms, parsers.boolean)
    loader = ModelLoader.create(load_settings(project, flags), flags, agnostic_nms)
    path = resolve_model_path(_parse("weights", os.fspath(weights), parsers.path))
    return Detector(loader.build_backend(path, loader.load_checkpoint(path)))


def _resolve_alias(name: str, value: Any, alias: str, alias_value: Any, parser: parsers.Parser) -> Any:
    """Return the value of an argument that has two names. If both are given, they must agree."""
    if alias_value is None:
        return value
    parsed = _parse(alias, alias_value, parser)
    if not isinstance(value, _DefaultInt | _DefaultStr | None) and _parse(name, value, parser) != parsed:
        raise InputError(f"{alias} sets {name} to {alias_value!r}, but {name}={value!r} is given too. Give only one.")
    return parsed


def _parse(name: str, value: object, parser: parsers.Parser) -> Any:
    try:
        return parser(value)
    except ValueError as error:
        raise InputError(f"{name} cannot be {value!r:.80}: {error}.") from None


def _is_batch(images: object) -> bool:
    if isinstance(images, np.ndarray | torch.Tensor):
        return images.ndim == 4
    return isinstance(images, Iterable) and not isinstance(images, str | bytes | os.PathLike)


def _to_rgb_array(image: object, levels: Levels | None) -> np.ndarray:
    """Convert any `ImageInput` to (H, W, 3) uint8 RGB."""
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image), levels)
    if isinstance(image, Image.Image) and min(image.size):
        return to_rgb(image, levels)
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        channels_first = image.ndim == 3 and image.shape[0] in _CHANNEL_COUNTS
    elif isinstance(image, np.ndarray):
        channels_first = image.ndim == 3 and image.shape[2] not in _CHANNEL_COUNTS
    else:
        raise InputError(f"{image!r:.80} is not an image. Give a path, a PIL image, an array or a tensor.")
    array = np.atleast_3d(image.transpose(1, 2, 0) if channels_first else image)
    if image.ndim not in (2, 3) or array.shape[2] not in _CHANNEL_COUNTS or not array.size:
        raise InputError(f"An array of shape {image.shape} is not an image. Give (height, width, 3), in RGB.")
    array = _to_uint8(array, levels)
    if array.shape[2] == 3:
        return np.array(array, order="C")  # Copy it, because cameras and decoders reuse their buffers.
    return to_rgb(Image.fromarray(array[..., 0] if array.shape[2] == 1 else array))


def _to_uint8(array: np.ndarray, levels: Levels | None) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype == np.uint16:
        return scale_to_uint8(array.astype(np.float32), levels)
    if array.dtype.kind == "f" and array.min() > -0.01 and array.max() < 1.01:
        # Levels above 1 are for integers, and do not apply.
        return scale_to_uint8(array.astype(np.float32), levels if levels and levels[1] < 1.2 else (0, 1))
    raise InputError(
        f"These pixels are {array.dtype}. Give uint8, uint16, or floats from 0 to 1 that are not normalized: "
        "the model applies its own mean and std."
    )
