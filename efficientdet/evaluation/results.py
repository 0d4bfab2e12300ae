"""The detections of a whole split, in flat arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Results:
    """Ordered by image, so that how the images were shared among batches or processes leaves no trace."""

    images: np.ndarray  # int64: the image's row in the split
    boxes: np.ndarray  # detections x 4 float64: xyxy in original pixels
    scores: np.ndarray  # float64
    labels: np.ndarray  # int64, from 0

    @classmethod
    def from_images(cls, rows: Sequence[int], found: Sequence[Mapping[str, Any]]) -> "Results":
        """`found` has the `boxes`, `scores` and `labels` of each image in `rows`, as arrays or tensors.

        A box that clipping has left with no area lay on the canvas's padding, and is not a detection.
        """
        whole = cls.concatenate(
            [
                cls(np.full(len(each["scores"]), int(row)), *(_array(each[k]) for k in ("boxes", "scores", "labels")))
                for row, each in zip(rows, found, strict=True)
            ]
        )
        return whole[(whole.boxes[:, 2:] - whole.boxes[:, :2]).min(axis=1) > 0]

    @classmethod
    def concatenate(cls, parts: Sequence["Results"]) -> "Results":
        whole = cls(
            np.concatenate([np.empty(0), *(part.images for part in parts)]).astype(np.int64),
            np.concatenate([np.empty((0, 4)), *(part.boxes.reshape(-1, 4) for part in parts)]),
            np.concatenate([np.empty(0), *(part.scores for part in parts)]),
            np.concatenate([np.empty(0), *(part.labels for part in parts)]).astype(np.int64),
        )
        return whole[np.argsort(whole.images, kind="stable")]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Results":
        return Results(self.images[chosen], self.boxes[chosen], self.scores[chosen], self.labels[chosen])


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values)
