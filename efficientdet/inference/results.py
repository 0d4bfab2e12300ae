"""What the Python API returns for an image: `Detections`, and `Detection` for one of its rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, overload

import numpy as np
from PIL import Image

from efficientdet.common.console import format_count, format_list
from efficientdet.inference.image_input import ImageSource


class Detection(NamedTuple):
    """One detected object, in plain Python values."""

    box: tuple[float, float, float, float]  # xyxy in pixels
    score: float
    label: int  # an index into `Detector.classes`
    name: str
    category_id: int | str


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """The K detections of one image, sorted by descending score.

    An integer index gives a `Detection`, and so does iterating. A slice, a mask or a list of indices gives
    `Detections`, as in `detections[detections.scores > 0.5]`.

    Attributes:
        boxes: (K, 4) float32 xyxy, in pixels of the image after its EXIF rotation.
        scores: (K,) float32, from 0 to 1.
        labels: (K,) int64 indices into `Detector.classes`.
        names: The class name of each detection.
        category_ids: The id of each class in the annotations of the training set.
        image_size: The (width, height) of the image.
        file: The path of the image or the video, or None if the image was in memory.
        frame: The number of the frame in its video, from 0, or None for an image.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    names: list[str]
    category_ids: list[int | str]
    _source: ImageSource
    _: KW_ONLY
    image_size: tuple[int, int] | None = None
    file: str | None = None
    frame: int | None = None

    def __len__(self) -> int:
        return len(self.scores)

    @overload
    def __getitem__(self, index: int) -> Detection: ...

    @overload
    def __getitem__(self, index: slice | np.ndarray | Sequence[int]) -> "Detections": ...

    def __getitem__(self, index: Any) -> "Detection | Detections":
        if isinstance(index, bool):  # `names` is a list, so comparing it with a name gives one bool.
            raise TypeError("A mask needs one bool per detection, as in [name == 'cat' for name in detections.names].")
        if not isinstance(index, slice | tuple):
            index = np.asarray(index)  # NumPy would take a tensor with one bool for an integer.
            if not index.size:  # A mask that was built from no detections has the type float.
                index = index.astype(int)
        rows = np.arange(len(self))[index]
        if rows.ndim == 0:
            box = tuple(self.boxes[rows].tolist())
            return Detection(
                box, float(self.scores[rows]), int(self.labels[rows]), self.names[rows], self.category_ids[rows]
            )
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            labels=self.labels[rows],
            names=[self.names[row] for row in rows],
            category_ids=[self.category_ids[row] for row in rows],
        )

    def __iter__(self) -> Iterator[Detection]:
        boxes = map(tuple, self.boxes.tolist())
        return map(Detection, boxes, self.scores.tolist(), self.labels.tolist(), self.names, self.category_ids)

    def __repr__(self) -> str:
        counts = format_list(f"{count} {name}" for name, count in Counter(self.names).most_common())
        origin = {"file": self.file, "frame": self.frame, "image_size": self.image_size}
        details = ", ".join(f"{key}={value!r}" for key, value in origin.items() if value is not None)
        return f"Detections({format_count(len(self), 'object')}{f': {counts}' if counts else ''}; {details})"

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as lists, numbers and strings, ready for JSON."""
        return {
            "boxes": self.boxes.tolist(),
            "scores": self.scores.tolist(),
            "labels": self.labels.tolist(),
            "names": list(self.names),
            "category_ids": list(self.category_ids),
            "image_size": self.image_size and list(self.image_size),
            "file": self.file,
            "frame": self.frame,
        }

    def draw(self) -> Image.Image:
        """Return a copy of the image with the boxes, class names and scores drawn on it. A file is read again."""
        from efficientdet.common.drawing import draw_boxes, format_captions

        return draw_boxes(self._source.read(), self.boxes, format_captions(self.names, self.scores), self.labels)
