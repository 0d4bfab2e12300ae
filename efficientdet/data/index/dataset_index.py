"""The dataset index: each split's images and boxes as flat arrays, which workers share instead of copying."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from efficientdet.data.images.levels import Levels
from efficientdet.data.index.array_store import ArrayStore, digest
from efficientdet.data.index.ids import EXCLUDED, Id, lookup_ids, pack_ids, pack_texts, unpack_id, unpack_text
from efficientdet.data.index.problems import Problem
from efficientdet.runtime.box_index import box_areas
from efficientdet.runtime.decoding import read_image

if TYPE_CHECKING:
    from efficientdet.data.index.fixes_file import Fix

SAME_BOX_TOLERANCE = 0.011  # in pixels; results files are rounded to two decimals


@dataclass(frozen=True)
class SourceInfo:
    """One of the several sources that a split was merged from."""

    name: str  # the prefix of its image ids and file names
    path: Path  # as the user gave it
    root: Path  # the folder that its image paths are relative to
    layout: str  # the name of its format
    unlisted: tuple[int, ...]  # the labels that its list of classes lacks
    is_masked: bool  # Its images say nothing about those labels. If False, they count as background.


@dataclass(frozen=True, eq=False)
class Split:
    """The N images and B boxes of one split. The boxes of image `i` are the rows `offsets[i]:offsets[i + 1]`."""

    name: str  # train, val or test
    source: str  # the annotation file or folder, for messages
    root: Path
    names: np.ndarray  # (N,) image paths relative to `root` or to their source's, from `pack_texts`
    ids: np.ndarray  # (N,) image ids, from `pack_ids`
    sizes: np.ndarray  # (N, 2) int32 width and height of what `read` returns; 0 if unknown without the images
    ignore_exif: np.ndarray  # (N,) bool: the image was labeled without its EXIF rotation
    offsets: np.ndarray  # (N + 1,) int64
    boxes: np.ndarray  # (B, 4) float64 xyxy in original pixels
    labels: np.ndarray  # (B,) int32 from 0
    areas: np.ndarray  # (B,) float64, for the mAP of small, medium and large objects
    crowd: np.ndarray  # (B,) bool: COCO's `iscrowd`
    category_ids: tuple[Id, ...]  # this split's own id for each label

    # How the index differs from the annotations, so that `sanitize_results` can treat detections in the same way.
    extra_categories: tuple[tuple[Id, int], ...]  # further category ids, each with its label or EXCLUDED
    excluded_ids: np.ndarray  # the ids of skipped images, from `pack_ids`
    fixed_box_info: np.ndarray  # (F, 3) int64 for each changed box: image index, label, and 1 if it is a duplicate
    fixed_boxes: np.ndarray  # (F, 2, 4) float64 xyxy: as annotated, and as kept (NaN if it was dropped)

    store: ArrayStore | None = field(default=None, repr=False)  # where the arrays are memory-mapped from

    # Only if the images were opened.
    file_hashes: np.ndarray | None = None  # (N,) uint64, of each file's bytes
    thumbnails: np.ndarray | None = None  # (N, S, S, 3) uint8, for comparing images

    # Only in a dataset of several sources.
    sources: tuple[SourceInfo, ...] = ()
    source_indices: np.ndarray | None = None  # (N,) int32: the position of each image's source in `sources`

    def __len__(self) -> int:
        return len(self.sizes)

    def path(self, index: int) -> Path:
        """Return the file of image `index`."""
        root = self.root if self.source_indices is None else self.sources[self.source_indices[index]].root
        return root / unpack_text(self.names[index])

    def file_name(self, index: int) -> str:
        """Return the path of image `index` in the dataset. It is relative, with forward slashes and without `..`.

        With several sources, it starts with the name of the image's source.
        """
        source = "" if self.source_indices is None else self.sources[self.source_indices[index]].name
        parts = f"{source}/{unpack_text(self.names[index])}".replace("\\", "/").split("/")
        return "/".join(part for part in parts if part not in ("", ".", "..") and not part.endswith(":"))

    def image_id(self, index: int) -> Id:
        """Return the id of image `index`, as the dataset's image list gives it."""
        return unpack_id(self.ids[index])

    def ground_truth(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return image `index`'s non-crowd objects: (M, 4) float32 xyxy in original pixels, (M,) int64 labels."""
        rows = slice(self.offsets[index], self.offsets[index + 1])
        keep = ~self.crowd[rows]
        return self.boxes[rows][keep].astype(np.float32), self.labels[rows][keep].astype(np.int64)

    def images_of_source(self, number: int) -> np.ndarray:
        """Return the (N,) bool mask of the images that come from `sources[number]`."""
        return np.asarray(self.source_indices == number)

    def class_masks(self) -> np.ndarray | None:
        """Return (len(sources), C) bool, with True where a source labels a class. None if no class is masked."""
        masks = np.ones((len(self.sources), len(self.category_ids)), bool)
        for mask, source in zip(masks, self.sources, strict=True):
            mask[list(source.unlisted)] = not source.is_masked
        return None if masks.all() else masks

    def is_labeled(self, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return (D,) bool: whether each of the (D,) image indices `images` is labeled for its entry of `labels`."""
        if (masks := self.class_masks()) is None or self.source_indices is None:
            return np.ones(len(images), bool)
        return masks[self.source_indices[images], labels]

    def shares_files_with(self, other: "Split") -> np.ndarray:
        """Return the (N,) bool mask of the images whose file is also in `other`, a split of the same dataset."""
        if not self.sources:
            return np.isin(self.names, other.names)
        files = {os.path.normpath(other.path(index)) for index in range(len(other))}
        return np.array([os.path.normpath(self.path(index)) in files for index in range(len(self))], bool)

    def box_image_indices(self) -> np.ndarray:
        """Return the (B,) image index of each box."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def class_counts(self) -> np.ndarray:
        """Return the number of non-crowd boxes of each label."""
        return np.bincount(self.labels[~self.crowd], minlength=len(self.category_ids))

    def needs_tiles(self, tile: int | None) -> bool:
        """Return whether there is a `tile` size, and an image that is larger."""
        return tile is not None and bool((self.sizes > tile).any())

    def window_sizes(self, tile: int | None) -> np.ndarray:
        """Return the (N, 2) width and height of the part of each image that the network sees at once, with `tile`."""
        return self.sizes if tile is None else np.minimum(self.sizes, tile)

    def box_sizes_at(self, input_size: tuple[int, int], tile: int | None = None) -> np.ndarray:
        """Return the (M, 2) float64 width and height of the non-crowd boxes, after letterboxing to `input_size`.

        With `tile`, it is a window of that size that is letterboxed.
        """
        scales = (np.array(input_size) / self.window_sizes(tile)).min(1)[self.box_image_indices()]
        return ((self.boxes[:, 2:] - self.boxes[:, :2]) * scales[:, None])[~self.crowd]

    def mosaic_fraction(self, input_size: tuple[int, int], tile: int | None = None) -> float:
        """Return the fraction of the boxes that usually stay whole in a mosaic, to one decimal. See `box_sizes_at`."""
        is_small = (self.box_sizes_at(input_size, tile) / input_size < 0.4).all(1)
        return round(float(is_small.mean()), 1) if len(is_small) else 0.0

    def boxes_per_image(self) -> np.ndarray:
        """Return the (N,) number of non-crowd boxes in each image."""
        return np.bincount(self.box_image_indices()[~self.crowd], minlength=len(self))

    def read(self, index: int, levels: Levels | None, min_size: tuple[int, int] | None = None) -> np.ndarray:
        """Decode image `index` to (H, W, 3) uint8 RGB. See `read_image` for `levels` and `min_size`."""
        return read_image(self.path(index), levels, apply_exif=not self.ignore_exif[index], min_size=min_size)

    def fingerprint(self) -> str:
        """Return a hash of the image names, the image sizes and the boxes. Moving the dataset does not change it."""
        masking = () if (masks := self.class_masks()) is None else (masks, self.source_indices)
        return digest(self.names, self.sizes, self.offsets, self.boxes, self.labels, self.crowd, *masking)

    def find_images(self, ids: Sequence[object]) -> np.ndarray:
        """Return the int64 image index of each of `ids`: EXCLUDED for a skipped image, and UNKNOWN for any other id."""
        excluded = [(unpack_id(each), EXCLUDED) for each in self.excluded_ids.tolist()]
        return lookup_ids(excluded + [(unpack_id(each), index) for index, each in enumerate(self.ids.tolist())], ids)

    def find_labels(self, ids: Sequence[object]) -> np.ndarray:
        """Return the int64 label of each category id in `ids`, or EXCLUDED or UNKNOWN as in `find_images`."""
        return lookup_ids(
            [*self.extra_categories, *((each, label) for label, each in enumerate(self.category_ids))], ids
        )

    def sanitize_results(
        self, images: np.ndarray, labels: np.ndarray, boxes: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Clip or drop each detection that equals an annotation which was clipped or dropped.

        So the ground truth, given as results, scores an mAP of 1.

        Args:
            images: (D,) image indices, from `find_images`.
            labels: (D,) labels, from `find_labels`.
            boxes: (D, 4) xyxy in original pixels.
            scores: (D,) confidence scores.

        Returns:
            A (D,) bool mask of the detections to evaluate, and the (D, 4) float64 xyxy boxes.
        """
        keep = (images >= 0) & (labels >= 0)
        fixed = np.array(boxes, np.float64)
        order = np.lexsort((-scores, images))
        starts = np.searchsorted(images[order], np.arange(len(self) + 1))
        # A duplicate is recognized by its fixed box, so duplicates come last.
        for i in np.argsort(self.fixed_box_info[:, 2], kind="stable"):
            image, label, is_duplicate = self.fixed_box_info[i]
            before, after = self.fixed_boxes[i]
            rows = order[starts[image] : starts[image + 1]]
            rows = rows[keep[rows] & (labels[rows] == label)]
            same = np.isclose((fixed if is_duplicate else boxes)[rows], before, 0, SAME_BOX_TOLERANCE, equal_nan=True)
            rows = rows[same.all(1)]
            if is_duplicate:
                keep[rows[1:][-1:]] = False  # Drop the copy with the lowest score, unless it is the only one.
            elif np.isnan(after).any():
                keep[rows] = False
            else:
                fixed[rows] = after
        return keep, fixed

    def subset(self, mask: np.ndarray) -> "Split":
        """Return the images that the (N,) bool `mask` selects."""
        fixed_rows = mask[self.fixed_box_info[:, 0]]
        info = self.fixed_box_info[fixed_rows]
        info[:, 0] = (np.cumsum(mask) - 1)[info[:, 0]]
        return replace(
            self.select_boxes(mask[self.box_image_indices()]),
            names=self.names[mask],
            ids=self.ids[mask],
            sizes=self.sizes[mask],
            ignore_exif=self.ignore_exif[mask],
            offsets=counts_to_offsets(np.diff(self.offsets)[mask]),
            excluded_ids=np.concatenate([self.excluded_ids, self.ids[~mask]]),
            fixed_box_info=info,
            fixed_boxes=self.fixed_boxes[fixed_rows],
            file_hashes=None if self.file_hashes is None else self.file_hashes[mask],
            thumbnails=None if self.thumbnails is None else self.thumbnails[mask],
            source_indices=None if self.source_indices is None else self.source_indices[mask],
        )

    def remap_labels(self, labels: Sequence[int], category_ids: Sequence[Id]) -> "Split":
        """Replace each label `i` by `labels[i]`, and drop its boxes if that is EXCLUDED. Set the new `category_ids`."""
        mapping = np.array([*labels, EXCLUDED], np.int32)  # The last entry maps EXCLUDED (-1) to itself.
        extra = [(each, int(mapping[label])) for each, label in self.extra_categories]
        old_ids = zip(self.category_ids, labels, strict=True)
        extra += [(each, label) for each, label in old_ids if label == EXCLUDED or each != category_ids[label]]
        sources = tuple(
            replace(source, unlisted=tuple(sorted({labels[label] for label in source.unlisted} - {EXCLUDED})))
            for source in self.sources
        )
        split = replace(self, category_ids=tuple(category_ids), extra_categories=tuple(extra), sources=sources)
        if list(labels) == list(range(len(labels))):
            return split
        keep = mapping[self.labels] != EXCLUDED
        info = self.fixed_box_info.copy()
        info[:, 1] = mapping[info[:, 1]]
        return replace(split.select_boxes(keep), labels=mapping[self.labels[keep]], fixed_box_info=info)

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the fields that are arrays, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def select_boxes(self, mask: np.ndarray) -> "Split":
        """Return the boxes that the (B,) bool `mask` selects. Every image is kept."""
        return replace(
            self,
            offsets=counts_to_offsets(np.bincount(self.box_image_indices()[mask], minlength=len(self))),
            boxes=self.boxes[mask],
            labels=self.labels[mask],
            areas=self.areas[mask],
            crowd=self.crowd[mask],
            store=None,
        )

    def with_boxes(
        self, image_indices: np.ndarray, boxes: np.ndarray, labels: np.ndarray, crowd: np.ndarray | None = None
    ) -> "Split":
        """Return the same images with other (B, 4) `boxes` and (B,) `labels`, sorted by their (B,) `image_indices`."""
        return replace(
            self,
            offsets=counts_to_offsets(np.bincount(image_indices, minlength=len(self))),
            boxes=boxes,
            labels=labels.astype(np.int32),
            areas=box_areas(boxes),
            crowd=np.zeros(len(boxes), bool) if crowd is None else crowd,
            store=None,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the memory-mapped arrays. The receiving process maps them again."""
        mapped = self.store.arrays if self.store else {}
        return {name: value for name, value in vars(self).items() if name not in mapped or mapped[name] is not value}

    def __setstate__(self, state: dict[str, Any]) -> None:
        mapped = state["store"].arrays if state["store"] else {}
        vars(self).update({name: mapped[name] for name in mapped.keys() & self.__dataclass_fields__}, **state)


@dataclass(frozen=True, eq=False)
class DatasetIndex:
    """The splits of a dataset, with one list of classes for all of them."""

    layout: str  # the name of the format, such as "COCO (Roboflow)"
    classes: tuple[str, ...]
    category_ids: tuple[Id, ...]  # the dataset's own id for each label, as its first split numbers them
    splits: dict[str, Split]
    levels: Levels | None  # the 16-bit values that become 0 and 255; None if all images have 8 bits
    problems: tuple[Problem, ...] = ()
    # For each set that images were held out of, by its fingerprint: the (N,) bool mask of those images.
    held_out: dict[str, np.ndarray] = field(default_factory=dict)
    fixes: tuple["Fix", ...] = ()  # every decision of the setting `fixes`, whether it has changed a label or not
    names_in_fixes: Sequence[tuple[str, ...]] = ()  # what a fix may call each label; a new one uses the first name


def unlabeled_arrays(names: Sequence[str], sizes: np.ndarray) -> dict[str, Any]:
    """Return the arrays of a `Split` of the images `names`, with the (N, 2) int32 `sizes` and without boxes."""
    return {
        "names": pack_texts(names),
        "ids": pack_ids(range(len(names))),
        "sizes": sizes,
        "ignore_exif": np.zeros(len(names), bool),
        "offsets": np.zeros(len(names) + 1, np.int64),
        "boxes": np.zeros((0, 4)),
        "labels": np.zeros(0, np.int32),
        "areas": np.zeros(0),
        "crowd": np.zeros(0, bool),
        "excluded_ids": pack_ids([]),
        "fixed_box_info": np.zeros((0, 3), np.int64),
        "fixed_boxes": np.zeros((0, 2, 4)),
    }


def counts_to_offsets(counts: np.ndarray) -> np.ndarray:
    """Return the (N + 1,) int64 start offsets of N groups of rows with the sizes `counts`."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
