"""Choosing the validation images of a source that has none: whole scenes, or one run of a scene that is too long."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from efficientdet.data.index.array_store import digest
from efficientdet.data.index.cache import IndexedSplit
from efficientdet.data.index.dataset_index import Split
from efficientdet.data.index.file_listing import normalize_path, stem_key
from efficientdet.data.index.groups import Groups
from efficientdet.data.index.ids import unpack_text

VAL_FRACTION = 0.2  # of the images
MAX_VAL_IMAGES = 5000
_MAX_SCENE_SHARE = 0.35  # of the images. A longer scene is divided.
_MAX_CLASS_SHARE = 0.6  # of the images of a class. The rest must be trained on.
_MIN_CLASS_IMAGES = 5  # A class with this many should be in validation too.
_TOLERANCE = 0.25  # of the number of images to hold out, so that scenes and shots can stay whole
_CUT = 0.3  # Between two shots, the continuity is below this.
_MAX_CUTS_TRIED = 20
_MIN_RUN = 10  # A shorter run beside trained-on frames is mostly their neighbors.


def hold_out_scenes(full: IndexedSplit, groups: Groups, barred: np.ndarray, pinned: np.ndarray) -> np.ndarray:
    """Return the (N,) bool mask of the validation images of `full`. No seed, order or path changes it.

    Args:
        full: The training set of the source.
        groups: Its images that belong together.
        barred: (N,) bool: the images that must not validate.
        pinned: (N,) bool: those that have validated before, and so do again unless they are barred.
    """
    usable = full.listed["usable"]
    keys = _name_keys(full)
    fraction = min(VAL_FRACTION, MAX_VAL_IMAGES / len(keys))
    selection = _Selection(full.split, groups, barred, pinned)
    scenes = selection.scenes_by_hash([keys[index] for index in np.flatnonzero(usable).tolist()])
    num_wanted = fraction * (~barred).sum()
    long = [scene for scene in scenes if selection.is_too_long(scene)]
    whole = [scene for scene in scenes if not barred[scene].any() and not selection.is_too_long(scene)]
    for scene in whole if pinned.any() else ():
        if pinned[scene].any():
            selection.hold(scene)  # New frames and copies follow the ones that validate.
    whole = [scene for scene in whole if not selection.held[scene[0]]]

    # An image that is skipped keeps its place, so that losing a file moves no other between the splits.
    skipped_held = np.zeros_like(usable) if usable.all() else ~usable & _by_name(keys, full.listed["has_boxes"])
    for has_boxes in (True, False):
        candidates = [scene for scene in whole if selection.has_boxes(scene) == has_boxes]
        is_skipped = ~usable & (full.listed["has_boxes"] == has_boxes)
        size = round(fraction * (sum(map(len, candidates)) + is_skipped.sum())) - (skipped_held & is_skipped).sum()
        selection.hold_whole(candidates, int(size))
    for scene in long:
        selection.hold_run(scene, fraction, _MIN_RUN if barred[scene].any() else 1)

    # The scenes may all be too long for the quota, or each have classes of its own, or hold images that are barred.
    for scene in sorted(whole, key=len):
        if selection.is_enough(num_wanted):
            break
        if selection.has_boxes(scene) and not selection.held[scene[0]] and selection.leaves_classes(scene):
            selection.hold(scene)
    if not selection.is_enough(num_wanted):
        for scene in scenes:
            if not selection.held[scene].any():
                selection.hold_run(scene, fraction, 1)
    if not selection.is_enough(0):
        labeled = [scene for scene in whole if selection.has_boxes(scene)]
        selection.hold(min(labeled, key=len) if labeled else np.flatnonzero(~barred & selection.is_labeled)[-1:])
    return selection.held


def hold_out_by_name(full: IndexedSplit, saved_at: float, num_trained: int | None) -> np.ndarray:
    """Return the (N,) bool mask of the images of `full` that release 0.1 held out, by a hash of each name.

    Args:
        full: The training set of the source.
        saved_at: When that release saved its checkpoint, in seconds since the epoch. Newer files may have been added
            since, which shifts the choice. An older file is only held out if it would be without them too.
        num_trained: How many images it trained on, if that is known. Unlike the times, a copy does not change it.
    """
    usable, has_boxes = full.listed["usable"], full.listed["has_boxes"]
    keys = _name_keys(full)
    held = _by_name(keys, has_boxes)
    if (usable & ~held).sum() == num_trained:
        return held[usable]
    is_old = np.ones(len(keys), bool)
    for index, position in enumerate(np.flatnonzero(usable).tolist()):
        with suppress(FileNotFoundError):  # Scoring a results file needs no images.
            is_old[position] = full.split.path(index).stat().st_mtime <= saved_at
    if not is_old[usable].any():  # The dataset has been copied since.
        is_old[:] = True
    was_held = _by_name([key for key, old in zip(keys, is_old, strict=True) if old], has_boxes[is_old])
    held[is_old] &= was_held
    if num_trained is not None and (usable[is_old] & ~was_held).sum() > num_trained:
        # The times do not tell which files are new. Of as many lowest hashes as it held out, none was trained on.
        num_held = min(math.floor(num_trained * VAL_FRACTION / (1 - VAL_FRACTION)), MAX_VAL_IMAGES)
        held &= _by_name(keys, has_boxes, num_held)
    return held[usable]


def _name_keys(full: IndexedSplit) -> list[str]:
    """What is hashed for each listed image. Runs of release 0.1 depend on it."""
    names = list(map(unpack_text, full.listed["names"].tolist()))
    keys = [re.sub(r"\.rf\.\w+$", "", stem_key(name)) or str(i) for i, name in enumerate(names)]
    if len(set(keys)) < len(keys) / 2 and not any(".rf." in name for name in names):
        keys = [normalize_path(name.replace("\\", "/")) or str(i) for i, name in enumerate(names)]
    return keys


def _by_name(keys: Sequence[str], has_boxes: np.ndarray, max_images: int = MAX_VAL_IMAGES) -> np.ndarray:
    labeled = {keys[i] for i in np.flatnonzero(has_boxes).tolist()}
    background = set(keys) - labeled
    fraction = min(VAL_FRACTION, max_images / len(keys))
    held_out = {
        *sorted(labeled, key=digest)[: max(len(labeled) > 1, round(fraction * len(labeled)))],
        *sorted(background, key=digest)[: round(fraction * len(background))],
    }
    return np.array([key in held_out for key in keys], bool)


class _Selection:
    """The images that are held out so far. A scene is an array of image indices, in the order of `Groups.positions`."""

    def __init__(self, split: Split, groups: Groups, barred: np.ndarray, pinned: np.ndarray) -> None:
        self._groups = groups
        self._can_divide = ~np.isin(groups.copies, groups.copies[barred])
        self._classes: list[list[int]] = [[] for _ in range(len(split))]  # of each image
        self._num_classes = len(split.category_ids)
        pairs = np.unique((split.box_image_indices() * self._num_classes + split.labels)[~split.crowd])
        for pair in pairs.tolist():
            self._classes[pair // self._num_classes].append(pair % self._num_classes)
        self._class_totals = self._count_classes(np.arange(len(split)))
        self._class_counts = np.zeros_like(self._class_totals)
        self.is_labeled = split.boxes_per_image() > 0
        self.held = np.zeros(len(split), bool)
        self.hold(np.flatnonzero(pinned & ~barred))

    def scenes_by_hash(self, keys: Sequence[str]) -> list[np.ndarray]:
        order = np.lexsort((self._groups.positions, self._groups.scenes))
        scenes = np.split(order, np.flatnonzero(np.diff(self._groups.scenes[order])) + 1)
        return sorted(scenes, key=lambda scene: digest(min(keys[index] for index in scene.tolist())))

    def has_boxes(self, images: np.ndarray) -> bool:
        return bool(self.is_labeled[images].any())

    def is_too_long(self, scene: np.ndarray) -> bool:
        is_long = len(scene) > max(_MAX_SCENE_SHARE * len(self.held), 1 / VAL_FRACTION - 1)
        return is_long and len(np.unique(self._groups.copies[scene])) > 1

    def is_enough(self, num_wanted: float) -> bool:
        return bool(self.held.sum() >= num_wanted / 2 and self._class_counts.any())

    def leaves_classes(self, images: np.ndarray) -> bool:
        """Whether enough of each class is still trained on if `images` are held out too."""
        added = self._count_classes(images)
        return not ((added > 0) & (self._class_counts + added > _MAX_CLASS_SHARE * self._class_totals)).any()

    def hold(self, images: np.ndarray) -> None:
        self._class_counts += self._count_classes(images[~self.held[images]])
        self.held[images] = True

    def hold_whole(self, scenes: Sequence[np.ndarray], size: int) -> None:
        """Hold out the first of `scenes` that fit, up to about `size` images. Each class gets a turn first."""
        with_class: list[list[np.ndarray]] = [[] for _ in range(self._num_classes)]
        for scene in scenes:
            for label in {label for index in scene.tolist() for label in self._classes[index]}:
                with_class[label].append(scene)
        remaining = size

        def hold_if_it_fits(scene: np.ndarray) -> bool:
            nonlocal remaining
            if remaining <= 0 or len(scene) > remaining + _TOLERANCE * size:
                return False
            if self.held[scene[0]] or not self.leaves_classes(scene):
                return False
            self.hold(scene)
            remaining -= len(scene)
            return True

        for label in np.argsort(self._class_totals, kind="stable").tolist():
            if self._class_totals[label] >= _MIN_CLASS_IMAGES and not self._class_counts[label]:
                any(map(hold_if_it_fits, with_class[label]))
        for scene in scenes:
            hold_if_it_fits(scene)

    def hold_run(self, scene: np.ndarray, fraction: float, min_size: int) -> None:
        """Hold out `fraction` of the new images of `scene` in one run, or in as few as leave enough of each class."""
        images = scene[self._can_divide[scene] & ~self.held[scene]]
        copies = self._groups.copies[images]
        num_runs = 1
        while round(fraction * len(images) / num_runs) >= min_size:
            ranked = []
            for runs in zip(*(self._runs(part, fraction) for part in np.array_split(images, num_runs)), strict=False):
                chosen = images[np.isin(copies, self._groups.copies[np.concatenate([run for run, _ in runs])])]
                keeps_boxes = self.has_boxes(chosen) == self.has_boxes(images)
                if len(chosen) < len(images) and keeps_boxes and self.leaves_classes(chosen):
                    is_between_cuts = all(between_cuts for _, between_cuts in runs)
                    ranked.append(((np.count_nonzero(self._count_classes(chosen)), is_between_cuts), chosen))
            if ranked:
                self.hold(max(ranked, key=lambda each: each[0])[1])
                return
            num_runs *= 2

    def _runs(self, images: np.ndarray, fraction: float) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield runs of `images`, and whether each consists of whole shots. The ends have fewer neighbors, so lead."""
        size = round(fraction * len(images))
        continuity = self._groups.continuity[images]
        # In a video with seconds between its frames, a low continuity is usual, and no cut.
        is_cut = (continuity < _CUT) & (np.maximum(np.roll(continuity, 1), np.roll(continuity, -1)) > 2 * _CUT)
        cuts = np.unique([0, *np.flatnonzero(is_cut), len(images)])

        def snap(position: int) -> int:
            nearest = int(cuts[np.abs(cuts - position).argmin()])
            return nearest if abs(nearest - position) <= _TOLERANCE * size else position

        starts = [snap(len(images) - size), 0]
        if size >= 2 * _MIN_RUN:
            starts += [*cuts[cuts <= len(images) - size][:_MAX_CUTS_TRIED], *range(size, len(images) - size, size)]
        for number, start in enumerate(starts):
            end = snap(start + size) if number else len(images)
            yield images[start:end], start in cuts and end in cuts

    def _count_classes(self, images: np.ndarray) -> np.ndarray:
        labels = [label for index in images.tolist() for label in self._classes[index]]
        return np.bincount(np.array(labels, np.int64), minlength=self._num_classes)
