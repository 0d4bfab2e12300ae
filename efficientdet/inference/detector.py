"""The Python API for inference: `load` and `Detector`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from efficientdet.common.console import format_list
from efficientdet.config import parsers
from efficientdet.config.model_paths import resolve_model_path
from efficientdet.config.parsers import parse_value
from efficientdet.config.project import load_settings
from efficientdet.config.settings import DEFAULTS, OPTIONS
from efficientdet.data.live import LiveSource, parse_source
from efficientdet.errors import InputError
from efficientdet.inference.backends import Backend
from efficientdet.inference.image_input import (
    ImageInput,
    ImageSource,
    is_batch,
    single_image,
    skip_if_listed,
    stream_images,
)
from efficientdet.inference.model_loader import ModelLoader
from efficientdet.inference.pipeline import Pipeline
from efficientdet.inference.results import Detections
from efficientdet.inference.tracking.line import Line, parse_line
from efficientdet.inference.tracking.options import Tracking, resolve_tracking
from efficientdet.runtime.postprocess import ImageDetections
from efficientdet.runtime.thresholds import Thresholds, parse_thresholds, resolve_thresholds, select_classes

if TYPE_CHECKING:
    import torch

Threshold = float | str | Mapping[str, float]

_IMAGES_PER_SECOND = 30  # for tracking images, which have no time


class _DefaultInt(int):
    """A default value. Its type shows that the caller did not pass it, so an alias may replace it."""


class _DefaultStr(str):
    """The same as `_DefaultInt`, for a string."""


class Detector:
    """A trained model, as `efficientdet.load` returns it. Several threads may use it at once.

    Args:
        runner: The backend that runs the model.
        threshold: As for `load`.
        classes: As for `load`.

    Attributes:
        classes: The name of each label.
        threshold: The default score threshold.
        class_thresholds: By name, those of the classes that have their own instead.
    """

    def __init__(
        self, runner: Backend, *, threshold: Threshold | None = None, classes: str | Iterable[str] | None = None
    ) -> None:
        self._backend = runner
        self.classes: tuple[str, ...] = runner.spec.classes
        thresholds = resolve_thresholds(runner.spec.runtime, threshold)
        self.threshold: float = thresholds.shared
        self.class_thresholds: dict[str, float] = thresholds.by_class
        self._selected = select_classes(runner.spec.runtime, classes)

    def __repr__(self) -> str:
        spec = self._backend.spec
        classes = format_list(repr(name) for name in self.classes if name)
        return (
            f"Detector(model={spec.model!r}, image_size={spec.image_size}, classes=[{classes}], "
            f"threshold={self.threshold:.3g}, device={str(self._backend.device)!r})"
        )

    @overload
    def predict(  # type: ignore[overload-overlap]
        self,
        pictures: ImageInput,
        *,
        threshold: Threshold | None = ...,
        classes: str | Iterable[str] | None = ...,
        tile: int | None = ...,
        batch_size: int = ...,
        conf: Threshold | None = ...,
        batch: int | None = ...,
    ) -> Detections: ...

    @overload
    def predict(
        self,
        pictures: Iterable[ImageInput],
        *,
        threshold: Threshold | None = ...,
        classes: str | Iterable[str] | None = ...,
        tile: int | None = ...,
        batch_size: int = ...,
        conf: Threshold | None = ...,
        batch: int | None = ...,
    ) -> list[Detections]: ...

    def predict(
        self,
        pictures: Any,
        *,
        threshold: Threshold | None = None,
        classes: str | Iterable[str] | None = None,
        tile: int | None = None,
        batch_size: int = _DefaultInt(DEFAULTS.batch_size),
        conf: Threshold | None = None,
        batch: int | None = None,
    ) -> Detections | list[Detections]:
        """Detect objects. Return one `Detections` for one image, and a list for several.

        Args:
            pictures: A path, the bytes of an image file, a binary file object, a PIL image, an (H, W, C) array or a
                (C, H, W) tensor, or an iterable or a batch of them. Arrays and tensors are RGB, not OpenCV's BGR.
                They hold uint8, uint16, or floats from 0 to 1. For a folder or a video, use `predict_stream`.
            threshold: As for `load`, which sets the default.
            classes: As for `load`, which sets the default.
            tile: Split a large image into overlapping tiles of this many pixels. The default is the tile size of
                training, if there was one, and 0 turns tiling off.
            batch_size: Images per forward pass.
            conf: An alias of `threshold`.
            batch: An alias of `batch_size`.
        """
        pipeline = self._pipeline(threshold, classes, tile, batch_size, conf, batch)
        levels = self._backend.spec.levels
        if is_batch(pictures):
            return list(_detect(pipeline, (single_image(image, levels) for image in pictures)))
        (detections,) = _detect(pipeline, [single_image(pictures, levels)])
        return detections

    def predict_stream(
        self,
        source: ImageInput | Iterable[ImageInput],
        *,
        threshold: Threshold | None = None,
        classes: str | Iterable[str] | None = None,
        tile: int | None = None,
        batch_size: int = _DefaultInt(DEFAULTS.batch_size),
        conf: Threshold | None = None,
        batch: int | None = None,
        track: bool | None = None,
        line: str | Sequence[float] | None = None,
        frame_stride: int = 1,
    ) -> Iterator[Detections]:
        """Yield one `Detections` for each image or video frame, in order. Only about a batch is read ahead.

        A damaged file in a folder or a pattern is skipped with a warning. Any other bad input raises `InputError`,
        after the results that come before it.

        Args:
            source: A folder, a glob pattern, a video, an image as for `predict`, or an iterable of them. A string
                alone may also be a camera, such as "0", or the URL of a stream.
            threshold: As for `predict`.
            classes: As for `predict`.
            tile: As for `predict`.
            batch_size: Images per forward pass. With 1, and for a camera or a stream, nothing is read ahead.
            conf: An alias of `threshold`.
            batch: An alias of `batch_size`.
            track: Whether to track objects. It reads two more frames ahead, and takes images as frames.
            line: (x1, y1, x2, y2), as `--line`.
            frame_stride: Use every Nth frame.
        """
        pipeline = self._pipeline(threshold, classes, tile, batch_size, conf, batch)
        frame_stride = parse_value("frame_stride", frame_stride, parsers.integer(1))
        tracking = resolve_tracking(
            None if track is None else parse_value("track", track, parsers.boolean),
            None if line is None else parse_value("line", line, parse_line),
        )
        parsed: Any = parse_value("source", source, parse_source) if isinstance(source, str) else source
        is_live = isinstance(parsed, LiveSource)
        if is_live or pipeline.batch_size == 1:  # A frame must not wait for later ones, which have not arrived yet.
            pipeline = replace(pipeline, batch_size=1, num_workers=0)
        sources = parsed if is_batch(source) else [parsed]
        levels = self._backend.spec.levels
        images = (image for each in sources for image in stream_images(each, levels, frame_stride))
        return _detect(pipeline, images, tracking)

    def _pipeline(
        self,
        threshold: Threshold | None,
        classes: str | Iterable[str] | None,
        tile: int | None,
        batch_size: int,
        conf: Threshold | None,
        batch: int | None,
    ) -> Pipeline:
        """Each call has its own pipeline, so that threads share only the backend."""
        threshold = _resolve_alias("threshold", threshold, "conf", conf, parse_thresholds)
        selected = self._selected if classes is None else select_classes(self._backend.spec.runtime, classes)
        batch_size = _resolve_alias("batch_size", batch_size, "batch", batch, OPTIONS["batch_size"].parse)
        return Pipeline(
            self._backend,
            self._thresholds(threshold).by_label(self.classes, selected),
            None if tile is None else parse_value("tile", tile, parsers.tile),
            parse_value("batch_size", batch_size, OPTIONS["batch_size"].parse),
            agnostic_nms=self._backend.spec.agnostic_nms,
        )

    def _thresholds(self, threshold: object) -> Thresholds:
        """Values by name replace only those of their classes. The attributes are checked, as a program may set them."""
        shared, by_class = parse_value("threshold", {} if threshold is None else threshold, parse_thresholds)
        if shared is None:
            shared = parse_value("threshold", self.threshold, parsers.number(0, 1))
            by_class = parse_value("class_thresholds", self.class_thresholds, parse_thresholds).by_class | by_class
        return resolve_thresholds(self._backend.spec.runtime, Thresholds(shared, by_class))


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
    threshold: Threshold | None = None,
    classes: str | Iterable[str] | None = None,
    conf: Threshold | None = None,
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
        threshold: The score threshold: a number, "per_class" for each class's best in validation, or values by class
            name, such as `{"cat": 0.4}`. The default is the one with the best F1 in validation.
        classes: The names of the classes to report. The default is all.
        conf: An alias of `threshold`.
    """
    if not isinstance(weights, str | os.PathLike):
        raise InputError(f"weights cannot be a {type(weights).__name__}: give a checkpoint's path, such as run.best.")
    half_precision = None if half is None else "fp16" if parse_value("half", half, parsers.boolean) else "fp32"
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
        agnostic_nms = parse_value("agnostic_nms", agnostic_nms, parsers.boolean)
    threshold = _resolve_alias("threshold", threshold, "conf", conf, parse_thresholds)
    loader = ModelLoader.create(load_settings(project, flags), flags, agnostic_nms)
    path = resolve_model_path(parse_value("weights", os.fspath(weights), parsers.path))
    return Detector(loader.build_backend(path, loader.load_checkpoint(path)), threshold=threshold, classes=classes)


def _detect(
    pipeline: Pipeline, sources: Iterable[ImageSource], tracking: Tracking | None = None
) -> Iterator[Detections]:
    """Run `pipeline` on `sources`. The error of an image waits until the earlier ones in its batch are done."""
    errors: list[InputError] = []

    def until_error(items: Iterable[Any]) -> Iterator[Any]:
        try:
            yield from items
        except InputError as error:
            errors.append(error)

    def read(source: ImageSource) -> tuple[ImageSource, np.ndarray] | None:
        try:
            return source, source.read()
        except InputError as error:
            skip_if_listed(error, source.is_listed)
            return None

    images = until_error(filter(None, pipeline.prefetch(read, until_error(sources), ImageSource.decoded_bytes)))
    if tracking is None:
        yield from (_to_detections(pipeline, *each) for each in pipeline.detect(images))
    else:
        yield from _track(pipeline, images, tracking.line)
    if errors:
        raise errors[-1]  # The sources are listed ahead of their decoding, so this is the error of the earliest image.


def _track(
    pipeline: Pipeline, images: Iterable[tuple[ImageSource, np.ndarray]], line: Line | None
) -> Iterator[Detections]:
    """Each video gets its own tracker, and so does each run of still images."""
    from efficientdet.inference.tracking.tracker import track_video

    num_videos = 0

    def clip_of(item: tuple[ImageSource, np.ndarray]) -> tuple[int, str | None]:
        nonlocal num_videos
        source = item[0]
        if source.frame == 0:
            num_videos += 1
        return num_videos, None if source.frame is None else source.file

    for (_, file), clip in groupby(images, clip_of):
        frames = (
            (source, number / _IMAGES_PER_SECOND if source.time is None else source.time, image)
            for number, (source, image) in enumerate(clip)
        )
        for source, image, detections, tracks in track_video(pipeline, frames, line, file or "The images"):
            yield replace(
                _to_detections(pipeline, source, image, detections),
                track_ids=tracks.ids,
                objects=dict(tracks.counts.objects),
                crossings=tracks.counts.crossings_by_class(pipeline.backend.spec.classes, line),
                _line=line,
            )


def _to_detections(
    pipeline: Pipeline, source: ImageSource, image: np.ndarray, detections: ImageDetections
) -> Detections:
    spec = pipeline.backend.spec
    return Detections(
        *detections,
        [spec.classes[label] for label in detections.labels],
        [spec.category_ids[label] for label in detections.labels],
        source,
        image_size=(image.shape[1], image.shape[0]),
        file=source.file,
        frame=source.frame,
        time=source.time,
    )


def _resolve_alias(name: str, value: Any, alias: str, alias_value: Any, parser: parsers.Parser) -> Any:
    """Return the value of an argument that has two names. If both are given, they must agree."""
    if alias_value is None:
        return value
    parsed = parse_value(alias, alias_value, parser)
    if not isinstance(value, _DefaultInt | _DefaultStr | None) and parse_value(name, value, parser) != parsed:
        raise InputError(f"{alias} sets {name} to {alias_value!r}, but {name}={value!r} is given too. Give only one.")
    return parsed
