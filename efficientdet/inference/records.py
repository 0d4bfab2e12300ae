"""predictions.json and the COCO file, written as detections come, so that memory does not grow with them."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from efficientdet.files import replacing
from efficientdet.inference.runners import Found
from efficientdet.inference.sources import Source
from efficientdet.model.spec import ModelSpec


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
    with replacing(path) as file:
        entries = JsonList(file)
        yield entries
        entries.end()


def predictions(source: Source, found: Found, spec: ModelSpec, frame: int | None = None) -> Iterator[dict[str, Any]]:
    where = {"file": str(source.path)} | ({} if frame is None else {"frame": frame})
    for box, score, label in zip(_rounded(found.boxes), found.scores, found.labels, strict=True):
        what = {"label": spec.classes[label], "category_id": spec.category_ids[label]}
        yield {**where, **what, "score": float(str(score)), "box": box}  # the digits that a float32 really has


class CocoFile:
    """A dataset that labelling tools import, to be corrected there."""

    def __init__(self, images: JsonList, annotations: JsonList, spec: ModelSpec) -> None:
        self._images, self._annotations, self._spec = images, annotations, spec

    def add(self, source: Source, pixels: np.ndarray, found: Found) -> None:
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
    with replacing(path) as file, tempfile.TemporaryFile(dir=path.parent) as waiting:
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
