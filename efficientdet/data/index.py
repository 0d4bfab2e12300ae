"""The packed index that every reader produces: flat arrays, which workers share instead of copying."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from efficientdet.data.array_store import ArrayStore, digest
from efficientdet.data.ids import EXCLUDED, Id, lookup_ids, unpack_id, unpack_text
from efficientdet.data.image_io import read_image
from efficientdet.data.problems import Problem

SAME_BOX_TOLERANCE = 0.011  # pixels: results files round to two places


@dataclass(frozen=True, eq=False)
class Split:
    """One split's images and boxes. Image `i` owns the rows `offsets[i]:offsets[i + 1]` of the box arrays."""

    name: str  # train, val or test
    source: str  # the annotation file or folder, for messages
    root: Path
    names: np.ndarray  # packed paths, from `root`
    ids: np.ndarray  # packed image ids
    sizes: np.ndarray  # images x 2 int32: width and height of what `read` returns; 0 if unknown without the images
    unrotated: np.ndarray  # bool: labeled on the stored pixels, so EXIF is not applied
    offsets: np.ndarray  # images + 1, int64
    boxes: np.ndarray  # boxes x 4 float64: xyxy in original pixels
    labels: np.ndarray  # int32, from 0
    areas: np.ndarray  # float64, for scoring by size
    crowd: np.ndarray  # bool
    category_ids: tuple[Id, ...]  # this split's own id of each label

    # What the annotations say and the index does not, so that results can be mended in the same way.
    other_categories: tuple[tuple[Id, int], ...]  # further ids, each with its label or LEFT_OUT
    left_out_ids: np.ndarray  # packed image ids
    mended_owners: np.ndarray  # mended boxes x 3 int64: image, label, and whether the box repeats another
    mended_boxes: np.ndarray  # mended boxes x 2 x 4: as given and as kept (NaN when left out)

    stored: ArrayStore | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.sizes)

    def path(self, image: int) -> Path:
        return self.root / unpack_text(self.names[image])

    def file_name(self, image: int) -> str:
        """The image's path in the dataset, with forward slashes. It is relative and never leads upwards."""
        parts = unpack_text(self.names[image]).replace("\\", "/").split("/")
        return "/".join(part for part in parts if part not in ("", ".", "..") and not part.endswith(":"))

    def image_id(self, image: int) -> Id:
        """As the dataset's image list gave it."""
        return unpack_id(self.ids[image])

    def objects(self, image: int) -> tuple[np.ndarray, np.ndarray]:
        """The float32 boxes and int64 labels to train on: crowds are left out."""
        rows = slice(self.offsets[image], self.offsets[image + 1])
        kept = ~self.crowd[rows]
        return self.boxes[rows][kept].astype(np.float32), self.labels[rows][kept].astype(np.int64)

    def box_image_indices(self) -> np.ndarray:
        """The image that owns each box."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def class_counts(self) -> np.ndarray:
        """The boxes to train on, by label."""
        return np.bincount(self.labels[~self.crowd], minlength=len(self.category_ids))

    def box_sizes_at(self, canvas: tuple[int, int]) -> np.ndarray:
        """The width and height of each box to train on, once its image is fitted to the canvas."""
        scales = (np.array(canvas) / self.sizes).min(1)[self.box_image_indices()]
        return ((self.boxes[:, 2:] - self.boxes[:, :2]) * scales[:, None])[~self.crowd]

    def mosaic_fraction(self, input_size: tuple[int, int]) -> float:
        """Return the fraction of the boxes that usually stay whole in a mosaic of `input_size`, to one decimal."""
        is_small = (self.box_sizes_at(input_size) / input_size < 0.4).all(1)
        return round(float(is_small.mean()), 1) if len(is_small) else 0.0

    def boxes_per_image(self) -> np.ndarray:
        """The boxes to train on, by image."""
        return np.bincount(self.box_image_indices()[~self.crowd], minlength=len(self))

    def read(self, image: int, white_level: int | None, at_least: tuple[int, int] | None = None) -> np.ndarray:
        """uint8 RGB pixels, height x width x 3. With `at_least`, a JPEG may come smaller, but not below that size."""
        return read_image(self.path(image), white_level, apply_exif=not self.unrotated[image], at_least=at_least)

    def fingerprint(self) -> str:
        """Changes with the images' names and sizes and with the boxes, but not when the dataset moves."""
        return digest(self.names, self.sizes, self.offsets, self.boxes, self.labels, self.crowd)

    def find_images(self, ids: Sequence[object]) -> np.ndarray:
        """The image of each id: LEFT_OUT for one that only the annotations have, and UNKNOWN for any other."""
        left_out = [(unpack_id(each), EXCLUDED) for each in self.left_out_ids.tolist()]
        return lookup_ids(left_out + [(unpack_id(each), image) for image, each in enumerate(self.ids.tolist())], ids)

    def find_labels(self, ids: Sequence[object]) -> np.ndarray:
        """The label of each category id, or LEFT_OUT or UNKNOWN as in `find_images`."""
        return lookup_ids(
            [*self.other_categories, *((each, label) for label, each in enumerate(self.category_ids))], ids
        )

    def sanitize_results(
        self, images: np.ndarray, labels: np.ndarray, boxes: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which detections to score, and their xyxy boxes. One that copies a mended annotation shares its fate."""
        kept, mended = (images >= 0) & (labels >= 0), np.array(boxes, np.float64)
        order = np.lexsort((-scores, images))
        starts = np.searchsorted(images[order], np.arange(len(self) + 1))
        for repeats in (False, True):  # a repeat is known by its mended box, so those come second
            chosen = self.mended_owners[:, 2] == repeats
            for (image, label, _), (given, now) in zip(
                self.mended_owners[chosen], self.mended_boxes[chosen], strict=True
            ):
                rows = order[starts[image] : starts[image + 1]]
                rows = rows[kept[rows] & (labels[rows] == label)]
                same = np.isclose((mended if repeats else boxes)[rows], given, 0, SAME_BOX_TOLERANCE, equal_nan=True)
                rows = rows[same.all(1)]
                if repeats:
                    kept[rows[1:][-1:]] = False
                elif np.isnan(now).any():
                    kept[rows] = False
                else:
                    mended[rows] = now
        return kept, mended

    def subset(self, images: np.ndarray) -> "Split":
        """The images that a boolean mask chooses."""
        rows, mended = images[self.box_image_indices()], images[self.mended_owners[:, 0]]
        owners = self.mended_owners[mended]
        owners[:, 0] = (np.cumsum(images) - 1)[owners[:, 0]]
        return replace(
            self._with_boxes(rows),
            names=self.names[images], ids=self.ids[images], sizes=self.sizes[images], unrotated=self.unrotated[images],
            offsets=offsets_of(np.diff(self.offsets)[images]),
            left_out_ids=np.concatenate([self.left_out_ids, self.ids[~images]]),
            mended_owners=owners, mended_boxes=self.mended_boxes[mended],
        )  # fmt: skip

    def remap_labels(self, labels: Sequence[int], category_ids: Sequence[Id]) -> "Split":
        """With `labels[old]` for each old label. The boxes of a class that becomes LEFT_OUT go."""
        new = np.array([*labels, EXCLUDED], np.int32)  # the last entry keeps LEFT_OUT as it is
        others = [(each, int(new[label])) for each, label in self.other_categories]
        others += [(each, EXCLUDED) for each, label in zip(self.category_ids, labels, strict=True) if label == EXCLUDED]
        split = replace(self, category_ids=tuple(category_ids), other_categories=tuple(others))
        if list(labels) == list(range(len(labels))):
            return split
        rows, owners = new[self.labels] != EXCLUDED, self.mended_owners.copy()
        owners[:, 1] = new[owners[:, 1]]
        offsets = offsets_of(np.bincount(self.box_image_indices()[rows], minlength=len(self)))
        return replace(split._with_boxes(rows), labels=new[self.labels[rows]], offsets=offsets, mended_owners=owners)

    def _with_boxes(self, rows: np.ndarray) -> "Split":
        columns: dict[str, Any] = {name: getattr(self, name)[rows] for name in ("boxes", "labels", "areas", "crowd")}
        return replace(self, **columns, stored=None)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def __getstate__(self) -> dict[str, Any]:
        mapped = self.stored.arrays if self.stored else {}
        return {name: value for name, value in vars(self).items() if name not in mapped or mapped[name] is not value}

    def __setstate__(self, state: dict[str, Any]) -> None:
        mapped = state["stored"].arrays if state["stored"] else {}
        vars(self).update({name: mapped[name] for name in mapped.keys() & self.__dataclass_fields__}, **state)


def offsets_of(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


@dataclass(frozen=True, eq=False)
class DatasetIndex:
    layout: str
    classes: tuple[str, ...]
    category_ids: tuple[Id, ...]  # the dataset's own id of each label, as its first split numbers them
    splits: dict[str, Split]
    white_level: int | None  # the 16-bit value that becomes 255; None when the set has no deep images
    problems: tuple[Problem, ...] = ()
