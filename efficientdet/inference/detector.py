"""The Python interface to a trained model."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from PIL import Image

from efficientdet.config import parsers
from efficientdet.config.settings import DEFAULTS, OPTIONS
from efficientdet.data.image_io import read_image, to_rgb, white_level_of
from efficientdet.errors import InputError
from efficientdet.inference.backends import Backend, ModelLoader
from efficientdet.inference.pipeline import Pipeline, default_threshold
from efficientdet.weights.paths import model_file

Picture = str | os.PathLike[str] | Image.Image | np.ndarray | torch.Tensor

_CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True, eq=False)
class Detections:
    """What was found in one picture, best first."""

    boxes: np.ndarray  # float32, n x 4: x1, y1, x2, y2 in the upright picture's pixels
    scores: np.ndarray  # float32, from 0 to 1
    labels: np.ndarray  # int64: places in `Detector.classes`
    names: list[str]
    category_ids: list[int | str]  # as in the training set's annotations
    _picture: Path | np.ndarray = field(repr=False)  # a file is read again, so that many results take little memory
    _white_level: int | None = field(repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    def draw(self) -> Image.Image:
        """A copy of the picture with the boxes, names and scores on it."""
        from efficientdet.common.drawing import draw_boxes, format_captions

        pixels = _pixels(self._picture, self._white_level)
        return draw_boxes(pixels, self.boxes, format_captions(self.names, self.scores), self.labels)


class Detector:
    """A trained model, as `efficientdet.load` returns it."""

    def __init__(self, runner: Backend) -> None:
        self._runner = runner
        self.classes: tuple[str, ...] = runner.spec.classes
        self.threshold: float = default_threshold(runner)

    @overload
    def predict(  # type: ignore[overload-overlap]
        self, pictures: Picture, *, threshold: float | None = ..., tile: int | None = ..., batch_size: int = ...
    ) -> Detections: ...

    @overload
    def predict(
        self,
        pictures: Iterable[Picture],
        *,
        threshold: float | None = ...,
        tile: int | None = ...,
        batch_size: int = ...,
    ) -> list[Detections]: ...

    def predict(
        self, pictures: Any, *, threshold: float | None = None, tile: int | None = None,
        batch_size: int = DEFAULTS.batch_size,
    ) -> Detections | list[Detections]:  # fmt: skip
        """Detect in a path, a PIL image, an array (H x W x C) or a tensor (C x H x W), or in several of them.

        Arrays and tensors are RGB, not OpenCV's BGR: uint8, uint16, or floats from 0 to 1. `threshold` defaults to the
        best one in validation. `tile` cuts a large picture into overlapping squares of that many pixels.
        """
        pipeline = Pipeline(
            self._runner,
            _checked("threshold", parsers.number(0, 1), self.threshold if threshold is None else threshold),
            None if tile is None else _checked("tile", parsers.integer(parsers.MIN_IMAGE_SIDE), tile),
            _checked("batch_size", OPTIONS["batch_size"].parse, batch_size),
        )
        spec = self._runner.spec
        many = _is_many(pictures)
        # Only files are left to other threads: an iterator may refill or close a picture once it is asked for the next.
        held = (
            Path(each).absolute() if isinstance(each, str | os.PathLike) else _pixels(each, spec.white_level)
            for each in (pictures if many else [pictures])
        )
        read = pipeline.ahead(
            lambda each: (each, read_image(each, spec.white_level) if isinstance(each, Path) else each), held
        )
        results = [
            Detections(
                *found,
                [spec.classes[label] for label in found.labels],
                [spec.category_ids[label] for label in found.labels],
                source,
                spec.white_level,
            )
            for source, _, found in pipeline.detect(read)
        ]
        return results if many else results[0]


def load(
    weights: str | os.PathLike[str], *, device: str | torch.device = "auto", precision: str = "fp32",
    max_detections: int | None = None, nms_threshold: float | None = None,
    image_size: int | tuple[int, int] | None = None, compound_coef: int | None = None,
    project: str | Path | None = None,
) -> Detector:  # fmt: skip
    """Open a checkpoint, a run folder or an exported .onnx file. The options are the flags of `efficientdet predict`.

    `compound_coef` and `project` supply what YAED's and effdet's checkpoints do not hold.
    """
    flags = {
        "device": device, "precision": precision, "max_detections": max_detections, "nms_threshold": nms_threshold,
        "image_size": image_size, "compound_coef": compound_coef,
    }  # fmt: skip
    if not isinstance(weights, str | os.PathLike):
        raise InputError(f"weights cannot be a {type(weights).__name__}: give a checkpoint's path, such as run.best.")
    request, path = ModelLoader.of(project, flags), model_file(_checked("weights", parsers.path, os.fspath(weights)))
    return Detector(request.runner(path, request.checkpoint(path)))


def _checked(name: str, parse: parsers.Parser, value: object) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise InputError(f"{name} cannot be {value!r:.80}: {error}.") from None


def _is_many(pictures: object) -> bool:
    if isinstance(pictures, np.ndarray | torch.Tensor):
        return pictures.ndim == 4
    return isinstance(pictures, Iterable) and not isinstance(pictures, str | bytes | os.PathLike)


def _pixels(picture: object, white_level: int | None) -> np.ndarray:
    if isinstance(picture, str | os.PathLike):
        return read_image(Path(picture), white_level)
    if isinstance(picture, Image.Image) and min(picture.size):
        return to_rgb(picture, white_level)
    if isinstance(picture, torch.Tensor):
        picture = (picture.float() if picture.is_floating_point() else picture).numpy(force=True)
        channels_first = picture.ndim == 3 and picture.shape[0] in _CHANNEL_COUNTS
    elif isinstance(picture, np.ndarray):
        channels_first = picture.ndim == 3 and picture.shape[2] not in _CHANNEL_COUNTS
    else:
        raise InputError(f"Cannot detect in {picture!r:.80}. Give a path, a PIL image, an array or a tensor.")
    array = np.atleast_3d(picture.transpose(1, 2, 0) if channels_first else picture)
    if picture.ndim not in (2, 3) or array.shape[2] not in _CHANNEL_COUNTS or not array.size:
        raise InputError(f"An array of shape {picture.shape} is not a picture. Give height x width x 3, in RGB.")
    array = _as_bytes(array, white_level)
    if array.shape[2] == 3:
        return np.array(array, order="C")  # a copy: cameras and decoders fill one buffer again and again
    return to_rgb(Image.fromarray(array[..., 0] if array.shape[2] == 1 else array))


def _as_bytes(array: np.ndarray, white_level: int | None) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype == np.uint16:
        white = white_level or white_level_of(array.max())
    elif array.dtype.kind == "f" and array.min() > -0.01 and array.max() < 1.01:
        white = 1
    else:
        raise InputError(
            f"These pixels are {array.dtype}. Give uint8, uint16, or floats from 0 to 1 that are not normalized: "
            "the model applies its own mean and std."
        )
    return (array.astype(np.float32) * (255 / white)).clip(0, 255).round().astype(np.uint8)
