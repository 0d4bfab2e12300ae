"""The packed index that every reader produces: flat arrays, which workers share instead of copying."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

Id = int | str


@dataclass(frozen=True, eq=False)
class Split:
    """One split's images and boxes. Image `i` owns the rows `offsets[i]:offsets[i + 1]` of the box arrays."""

    name: str  # train, val or test
    sizes: np.ndarray  # images x 2 int32: width and height of what `read` returns
    offsets: np.ndarray  # images + 1, int64
    boxes: np.ndarray  # boxes x 4 float64: xyxy in original pixels
    labels: np.ndarray  # int32, from 0
    areas: np.ndarray  # float64, for scoring by size
    crowd: np.ndarray  # bool

    def __len__(self) -> int:
        return len(self.sizes)

    def path(self, image: int) -> Path:
        raise NotImplementedError

    def image_id(self, image: int) -> Id:
        """As the dataset's image list gave it."""
        raise NotImplementedError

    def objects(self, image: int) -> tuple[np.ndarray, np.ndarray]:
        """The float32 boxes and int64 labels to train on: crowds are left out."""
        rows = slice(self.offsets[image], self.offsets[image + 1])
        kept = ~self.crowd[rows]
        return self.boxes[rows][kept].astype(np.float32), self.labels[rows][kept].astype(np.int64)

    def read(self, image: int, white_level: int | None, at_least: tuple[int, int] | None = None) -> np.ndarray:
        """uint8 RGB pixels, height x width x 3. With `at_least`, a JPEG may come smaller, but not below that size."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Changes with the images' names and sizes and with the boxes, but not when the dataset moves."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class DatasetIndex:
    layout: str
    classes: tuple[str, ...]
    category_ids: tuple[Id, ...]  # the dataset's own id of each label
    splits: dict[str, Split]
    white_level: int | None  # the 16-bit value that becomes 255; None when the set has no deep images
