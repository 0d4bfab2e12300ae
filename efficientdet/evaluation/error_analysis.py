"""Where a model goes wrong, at IoU 0.5. The kinds of error follow the idea of TIDE (Bolya et al., ECCV 2020)."""

import numpy as np

from efficientdet.data.index import Split
from efficientdet.evaluation.fast_coco_eval import Matches, Overlaps, overlaps, precision_curve

ERROR_TYPES = {
    "class": "a well-placed box with the wrong class",
    "position": "the right class, but too far off the object (IoU from 0.1 to 0.5)",
    "duplicate": "a second box on an object that was found already",
    "background": "a box on no object of its class, and not well placed on any other",
    "missed": "an object with no box, not even a misplaced or misnamed one",
}
NEAR_IOU = 0.1


class ErrorAnalysis:
    """Gives each wrong detection a kind, and the object that it was aimed at."""

    def __init__(self, split: Split, matches: Matches) -> None:
        self._split, self._results, self._found = split, matches.results, matches.found
        self._objects = matches.objects[0]
        self._hit = matches.hit[0, 0]
        self._wrong = ~self._hit & ~matches.ignored[0, 0]
        wrong = np.flatnonzero(self._wrong)
        near = overlaps(
            split, split.box_image_indices(), self._results.boxes[wrong], self._results.images[wrong], NEAR_IOU
        )
        near = Overlaps(wrong[near.detections], near.truths, near.ious)[~split.crowd[near.truths]]
        same_class, close = self._results.labels[near.detections] == split.labels[near.truths], near.ious >= 0.5
        self._misnamed = near[~same_class & close]

        self._kinds = np.where(self._wrong, "background", "")
        self._targets = np.full(len(self._results), -1)
        for kind, pairs in (  # where several explanations fit, the later one holds
            ("position", near[same_class & ~close]),
            ("class", self._misnamed),
            ("duplicate", near[same_class & close]),
        ):
            closest = pairs[_first_of_each(pairs.detections, by=-pairs.ious)]
            self._kinds[closest.detections], self._targets[closest.detections] = kind, closest.truths

    def count(self, kind: str, threshold: float) -> int:
        kept = self._results.scores >= threshold
        return int(np.count_nonzero(self._missed(kept) if kind == "missed" else kept & (self._kinds == kind)))

    def ap50_lost(self, kind: str) -> float:
        """What AP50 would gain if this kind of error alone were mended."""
        labels, hit, objects = self._results.labels.copy(), self._hit.copy(), self._objects
        before = self._ap50(labels, hit, self._hit | self._wrong, objects)
        everything = np.ones(len(hit), bool)
        if kind == "missed":
            objects = objects - np.bincount(self._split.labels[self._missed(everything)], minlength=len(objects))
        elif kind in ("class", "position"):  # the best one on each unfound object becomes right; the rest just go
            aimed = np.flatnonzero(self._kinds == kind)
            aimed = aimed[self._unfound(everything)[self._targets[aimed]]]
            mended = aimed[_first_of_each(self._targets[aimed], by=-self._results.scores[aimed])]
            labels[mended], hit[mended] = self._split.labels[self._targets[mended]], True
        return max(0.0, self._ap50(labels, hit, hit | (self._wrong & (self._kinds != kind)), objects) - before)

    def confusion(self, threshold: float) -> np.ndarray:
        """Counts with a row for each true class and a column for each predicted one. Background comes last in both."""
        kept, background = self._results.scores >= threshold, len(self._objects)
        unfound = self._unfound(kept)
        true_labels = np.where(self._hit, self._results.labels, background)
        pairs = self._misnamed[kept[self._misnamed.detections] & unfound[self._misnamed.truths]]
        pairs = pairs[np.lexsort((-pairs.ious, -self._results.scores[pairs.detections]))]
        for detection, truth in zip(pairs.detections.tolist(), pairs.truths.tolist(), strict=True):
            if unfound[truth] and true_labels[detection] == background:
                unfound[truth], true_labels[detection] = False, self._split.labels[truth]
        counted = kept & (self._hit | self._wrong)
        matrix = np.zeros((background + 1, background + 1), np.int64)
        np.add.at(matrix, (true_labels[counted], self._results.labels[counted]), 1)
        np.add.at(matrix, (self._split.labels[unfound], background), 1)
        return matrix

    def by_image(self, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """How many wrong boxes each image has, and how many objects that were not found."""
        kept = self._results.scores >= threshold
        return (
            np.bincount(self._results.images[kept & self._wrong], minlength=len(self._split)),
            np.bincount(self._split.box_image_indices()[self._unfound(kept)], minlength=len(self._split)),
        )

    def _unfound(self, kept: np.ndarray) -> np.ndarray:
        unfound = ~self._split.crowd
        unfound[self._found[kept & self._hit]] = False
        return unfound

    def _missed(self, kept: np.ndarray) -> np.ndarray:
        missed = self._unfound(kept)
        missed[self._targets[kept & np.isin(self._kinds, ("class", "position"))]] = False
        return missed

    def _ap50(self, labels: np.ndarray, hit: np.ndarray, counted: np.ndarray, objects: np.ndarray) -> float:
        """A class whose every object was excused as missed has nothing left to lose, and scores 1."""
        order = np.flatnonzero(counted)
        order = order[np.lexsort((-self._results.scores[order], labels[order]))]
        hits = np.split(hit[order], np.searchsorted(labels[order], np.arange(1, len(objects))))
        each = [
            precision_curve(hits[label], objects[label]).mean() if objects[label] else 1.0
            for label in np.flatnonzero(self._objects)
        ]
        return float(np.mean(each)) if each else 0.0


def _first_of_each(keys: np.ndarray, by: np.ndarray) -> np.ndarray:
    """For each distinct key, the row with the least `by`."""
    order = np.argsort(by, kind="stable")
    return order[np.unique(keys[order], return_index=True)[1]]
