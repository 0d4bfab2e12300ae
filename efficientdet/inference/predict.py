"""The job of `efficientdet predict`: sources in, drawn copies and JSON out."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from efficientdet.common.console import Progress, log, printable
from efficientdet.common.drawing import draw_boxes, format_captions
from efficientdet.common.files import atomic_write, make_folder, report_write_errors
from efficientdet.common.process import GracefulStop
from efficientdet.data.image_io import read_image
from efficientdet.errors import InputError, Interrupted, require_extra
from efficientdet.inference.backends import ImageDetections
from efficientdet.inference.pipeline import Pipeline
from efficientdet.inference.sources import Source
from efficientdet.model.spec import ModelSpec

if TYPE_CHECKING:
    from efficientdet.inference.video import VideoReader

PREDICTIONS, COCO = "predictions.json", "annotations.coco.json"


@dataclass
class PredictionCounts:
    images: int = 0
    frames: int = 0
    found: Counter[str] = field(default_factory=Counter)
    unreadable: list[str] = field(default_factory=list)


def predict(pipeline: Pipeline, sources: Sequence[Source], output: Path, *, draw: bool, coco: bool) -> PredictionCounts:
    """A file that cannot be read is named, and the rest go on. A stop signal keeps what has been found so far."""
    images, videos = ([each for each in sources if each.is_video == wanted] for wanted in (False, True))
    if videos and coco:
        log.warning("%s lists picture files only, so video frames are left out of it.", COCO)
    make_folder(output)
    with report_write_errors(output), ExitStack() as stack:
        stop = stack.enter_context(GracefulStop())
        records = stack.enter_context(json_list(output / PREDICTIONS))
        dataset = stack.enter_context(coco_file(output / COCO, pipeline.runner.spec)) if coco else None
        job = _Job(pipeline, records, dataset, draw, stop)
        job.images(images)
        for video in takewhile(lambda _: not stop.signal_number, videos):
            job.video(video)
        if not (job.tally.images or job.tally.frames or stop.signal_number):
            raise InputError("None of the sources could be read. The warnings above say why.")
    if stop.signal_number:
        raise Interrupted(stop.signal_number, f"What was found so far is in {output / PREDICTIONS}.")
    if job.uncopied:
        raise InputError(
            f"{output}: {len(job.uncopied):,} of the drawn copies could not be written, but {PREDICTIONS} is complete. "
            "Choose another --output, or give --draw False."
        )
    return job.tally


@dataclass
class _Job:
    pipeline: Pipeline
    records: JsonList
    dataset: CocoFile | None
    draw: bool
    stop: GracefulStop
    tally: PredictionCounts = field(default_factory=PredictionCounts)
    uncopied: set[Source] = field(default_factory=set)

    def images(self, sources: Sequence[Source]) -> None:
        with Progress("Detecting", len(sources)) as progress:
            for source, pixels, found in self.pipeline.detect(self._readable(sources, progress)):
                self._record(source, found)
                if self.dataset is not None:
                    self.dataset.add(source, pixels, found)
                if self.draw:
                    drawn = self._drawn(pixels, found)
                    with self._copying(source):
                        self._save(drawn, source.copy)
                self.tally.images += 1
                progress.advance()
                if self.stop.signal_number:
                    return

    def video(self, source: Source) -> None:
        try:
            require_extra("video", f"{source.path}: video", "av")
            from efficientdet.inference.video import VideoReader, VideoWriter

            reader = VideoReader(source.path)
        except InputError as error:
            self._skip(source, error)
            return
        progress = Progress(printable(source.name), reader.frame_count, "frames")
        with closing(reader), progress, ExitStack() as copy:
            writer = None
            for number, (tick, pixels, found) in enumerate(self.pipeline.detect(self._frames(source, reader))):
                self._record(source, found, number)
                if self.draw and source not in self.uncopied:
                    drawn = np.asarray(self._drawn(pixels, found))
                    with self._copying(source), ExitStack() as on_failure:
                        on_failure.push(copy)  # discards the unfinished file
                        if writer is None:  # only now, so that a video with no frame leaves no file
                            make_folder(source.copy.parent)
                            file = copy.enter_context(atomic_write(source.copy))
                            writer = copy.enter_context(closing(VideoWriter(file, reader)))
                        writer.write(drawn, tick)
                        on_failure.pop_all()
                self.tally.frames += 1
                progress.advance()
                if self.stop.signal_number:
                    break
            with self._copying(source):
                copy.close()

    @contextmanager
    def _copying(self, source: Source) -> Iterator[None]:
        """A copy that cannot be written must not cost the detections, which may have taken hours."""
        try:
            yield
        except (OSError, InputError) as error:
            cause = getattr(error, "strerror", None) or error
            log.warning("%s", printable(f"{source.copy}: cannot be written ({cause})."))
            self.uncopied.add(source)

    def _readable(self, sources: Sequence[Source], progress: Progress) -> Iterator[tuple[Source, np.ndarray]]:
        def read(source: Source) -> np.ndarray | InputError:
            try:
                return read_image(source.path, self.pipeline.runner.spec.white_level)
            except InputError as error:
                return error

        for source, outcome in zip(sources, self.pipeline.ahead(read, sources), strict=True):
            if isinstance(outcome, InputError):
                self._skip(source, outcome)
                progress.advance()
            else:
                yield source, outcome

    def _frames(self, source: Source, reader: VideoReader) -> Iterator[tuple[int | None, np.ndarray]]:
        try:
            yield from reader
        except InputError as error:  # the frames before the damage still count
            self._skip(source, error)

    def _skip(self, source: Source, error: InputError) -> None:
        log.warning("%s", printable(str(error)))
        self.tally.unreadable.append(str(source.path))

    def _record(self, source: Source, found: ImageDetections, frame: int | None = None) -> None:
        for entry in prediction_entries(source, found, self.pipeline.runner.spec, frame):
            self.records.add(entry)
            self.tally.found[entry["label"]] += 1

    def _drawn(self, pixels: np.ndarray, found: ImageDetections) -> Image.Image:
        names = [self.pipeline.runner.spec.classes[label] for label in found.labels]
        return draw_boxes(pixels, found.boxes, format_captions(names, found.scores), found.labels)

    @staticmethod
    def _save(picture: Image.Image, path: Path) -> None:
        kind = Image.registered_extensions()[path.suffix.lower()]
        options = {"JPEG": {"quality": 90}, "PNG": {"compress_level": 1}}.get(kind, {})
        make_folder(path.parent)
        path.unlink(missing_ok=True)  # it may be a link to one of the user's files
        picture.save(path, kind, **options)


class JsonList:
    """A JSON list with an entry a line."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.count = file, 0
        file.write(b"[")

    def add(self, entry: dict[str, Any]) -> None:
        self._file.write((b",\n" if self.count else b"\n") + json.dumps(entry).encode())
        self.count += 1

    def end(self) -> None:
        self._file.write(b"\n]\n")


@contextmanager
def json_list(path: Path) -> Iterator[JsonList]:
    with atomic_write(path) as file:
        entries = JsonList(file)
        yield entries
        entries.end()


def prediction_entries(
    source: Source, found: ImageDetections, spec: ModelSpec, frame: int | None = None
) -> Iterator[dict[str, Any]]:
    where = {"file": str(source.path)} | ({} if frame is None else {"frame": frame})
    for box, score, label in zip(_rounded(found.boxes), found.scores, found.labels, strict=True):
        what = {"label": spec.classes[label], "category_id": spec.category_ids[label]}
        yield {**where, **what, "score": float(str(score)), "box": box}  # the digits that a float32 really has


class CocoFile:
    """A dataset that labeling tools import, to be corrected there."""

    def __init__(self, images: JsonList, annotations: JsonList, spec: ModelSpec) -> None:
        self._images, self._annotations, self._spec = images, annotations, spec

    def add(self, source: Source, pixels: np.ndarray, found: ImageDetections) -> None:
        image_id = self._images.count + 1
        self._images.add(
            {"id": image_id, "file_name": source.name, "width": pixels.shape[1], "height": pixels.shape[0]}
        )
        for (left, top, right, bottom), score, label in zip(_rounded(found.boxes), *found[1:], strict=True):
            width, height = round(right - left, 2), round(bottom - top, 2)
            self._annotations.add({
                "id": self._annotations.count + 1, "image_id": image_id, "category_id": self._spec.category_ids[label],
                "bbox": [left, top, width, height], "area": round(width * height, 2), "iscrowd": 0, "segmentation": [],
                "score": float(str(score)),
            })  # fmt: skip


@contextmanager
def coco_file(path: Path, spec: ModelSpec) -> Iterator[CocoFile]:
    named = zip(spec.category_ids, spec.classes, strict=True)
    categories = [{"id": number, "name": name, "supercategory": ""} for number, name in named if name]
    with atomic_write(path) as file, tempfile.TemporaryFile(dir=path.parent) as waiting:
        file.write(f'{{"info": {{}}, "licenses": [], "categories": {json.dumps(categories)},\n"images": '.encode())
        images, annotations = JsonList(file), JsonList(waiting)
        yield CocoFile(images, annotations, spec)
        images.end()
        annotations.end()
        file.write(b', "annotations": ')
        waiting.seek(0)
        shutil.copyfileobj(waiting, file)
        file.write(b"}\n")


def _rounded(boxes: np.ndarray) -> list[list[float]]:
    return boxes.astype(float).round(2).tolist()
