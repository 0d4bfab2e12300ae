"""Choosing images one at a time, each for what it adds to the labeled images and to those chosen before it.

An image's gain is a sum over its objects. That of an object is the product of:

- its objectness and its uncertainty,
- the weight of its class, which falls with the square root of the boxes that the class has so far,
- its novelty: one minus its similarity to the nearest labeled or chosen object,
- its typicality: its similarity to its nearest unlabeled neighbors, because an outlier teaches little about others.

The model may detect nothing in a kind of scene that it has never seen. So an image also gains if it resembles other
unlabeled images much more than any labeled or chosen one.

Class-weighted uncertainty with class-conditioned diversity follows PPAL (arXiv 2211.11612). Preferring typical examples
at small budgets follows Uncertainty Herding (arXiv 2412.20644).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from efficientdet.selection.objects import Objects

_OTHER_CLASS_FACTOR = 0.5  # on the similarity of two objects of different classes
_MAX_PRIOR = 0.9
_NUM_NEIGHBORS = 5
_MAX_REFERENCES = 2048  # the unlabeled objects or scenes among which neighbors are sought
_BLOCK_SIZE = 512
_TIE_BREAK = 0.01  # The weight of a scene's novelty alone. It keeps the choice varied once nothing else gains.


class Candidate(NamedTuple):
    """An unlabeled image."""

    image: int  # its index among the unlabeled images
    scene: np.ndarray  # (D,) from `scene_crops`
    objects: Objects


class Labeled(NamedTuple):
    """What the training images show."""

    scenes: np.ndarray  # (N, D) from `scene_crops`
    objects: Objects
    class_counts: np.ndarray | None  # (C,) boxes per label, or None if the training images are unknown


class Choice(NamedTuple):
    """A chosen image, and the facts that explain it."""

    candidate: Candidate
    gain: float
    main_object: int | None  # the row in its objects that gains most, or None if its scene gains more than they do
    similarity: float  # of that object or scene to the nearest labeled one


def choose(candidates: Sequence[Candidate], labeled: Labeled, count: int, num_classes: int) -> list[Choice]:
    """Return the `count` best of `candidates`, or all of them if they are fewer, by descending gain.

    Args:
        candidates: The images to choose from.
        labeled: The training images.
        count: How many to choose.
        num_classes: The number of the model's labels.
    """
    if not candidates:
        return []
    objects = Objects.concatenate([each.objects for each in candidates])
    owners = np.repeat(np.arange(len(candidates)), [len(each.objects.crops) for each in candidates])
    objects = objects._replace(objectness=_with_image_prior(objects.objectness, owners, len(candidates)))
    starts = np.searchsorted(owners, np.arange(len(candidates) + 1))
    object_looks, labeled_looks = _Looks.of_objects(objects, labeled.objects)
    scene_looks, labeled_scenes = _Looks.of_scenes(np.stack([each.scene for each in candidates]), labeled.scenes)
    object_cover = object_start = object_looks.cover(labeled_looks)
    scene_cover = scene_start = scene_looks.cover(labeled_scenes)
    scene_typicality = scene_looks.typicality(np.arange(len(candidates)))
    values = objects.objectness * objects.uncertainty() * (1 + object_looks.typicality(owners)) / 2

    shares = objects.class_shares()
    expected_boxes = shares * objects.objectness[:, None]
    if labeled.class_counts is None:  # The training images probably resemble a random choice.
        counts = np.bincount(objects.labels.ravel(), expected_boxes.ravel(), num_classes).astype(float)
        counts *= min(1, count / len(candidates))
    else:
        counts = labeled.class_counts.astype(float)

    choices: list[Choice] = []
    is_chosen = np.zeros(len(candidates), bool)
    scene_weight = 1.0
    for _ in range(min(count, len(candidates))):
        class_weights = np.einsum("kg,kg->k", shares, ((counts + 1) ** -0.5)[objects.labels])
        object_gains = values * class_weights * (1 - object_cover)
        sums = np.bincount(owners, object_gains, len(candidates))
        if not choices:  # A kind of scene that is quite new is worth as much as the objects of a good image.
            scene_weight = float(np.sort(sums)[-count:].mean()) or 1.0
        excess = (scene_typicality - scene_cover).clip(0)
        scene_gains = scene_weight * ((2 * excess) ** 2 + _TIE_BREAK * (1 - scene_cover))
        best = int(np.where(is_chosen, -1, sums + scene_gains).argmax())
        rows = slice(starts[best], starts[best + 1])
        gain = float(sums[best] + scene_gains[best])
        if sums[best] > scene_gains[best]:
            main = int(object_gains[rows].argmax())
            choices.append(Choice(candidates[best], gain, main, float(object_start[rows][main])))
        else:
            choices.append(Choice(candidates[best], gain, None, float(scene_start[best])))

        is_chosen[best] = True
        np.add.at(counts, objects.labels[rows], expected_boxes[rows])
        object_cover = np.maximum(object_cover, object_looks.cover(object_looks.select(rows)))
        scene_cover = np.maximum(scene_cover, scene_looks.cover(scene_looks.select(slice(best, best + 1))))
    return choices


def _with_image_prior(objectness: np.ndarray, owners: np.ndarray, num_images: int) -> np.ndarray:
    """Raise that of each image's best guess. If most images show an object, a weak guess is probably a missed one."""
    best = np.zeros(num_images, np.float32)
    np.maximum.at(best, owners, objectness)
    prior = min(float((best > 0.5).mean()), _MAX_PRIOR)
    return np.where(objectness == best[owners], objectness / (objectness + (1 - prior) * (1 - objectness)), objectness)


@dataclass(frozen=True)
class _Looks:
    """The appearance of K objects or scenes. Their similarity, from 0 to 1, is a cosine."""

    vectors: np.ndarray  # (K, D) float32, of length 1
    labels: np.ndarray  # (K,)
    strengths: np.ndarray  # (K,) float32. A box that is probably background stands in for little else.

    @classmethod
    def of_objects(cls, unlabeled: Objects, labeled: Objects) -> Iterator["_Looks"]:
        center = unlabeled.objectness @ unlabeled.crops / max(unlabeled.objectness.sum(), 1e-9)
        for each in (unlabeled, labeled):
            yield cls(_unit_vectors(each.crops, center), each.labels[:, 0], (2 * each.objectness).clip(max=1))

    @classmethod
    def of_scenes(cls, unlabeled: np.ndarray, labeled: np.ndarray) -> Iterator["_Looks"]:
        for each in (unlabeled, labeled):
            yield cls(_unit_vectors(each, unlabeled.mean(0)), np.zeros(len(each), int), np.ones(len(each), np.float32))

    def select(self, rows: slice | np.ndarray) -> "_Looks":
        return _Looks(self.vectors[rows], self.labels[rows], self.strengths[rows])

    def cover(self, others: "_Looks") -> np.ndarray:
        """The (K,) similarity of each to the nearest of `others`. A weak box fully covers only boxes as weak."""
        cover = np.zeros(len(self.labels), np.float32)
        for rows, similarities in self._compare(others):
            similarities /= np.maximum(others.strengths[:, None], self.strengths[rows].clip(min=1e-6))
            cover[rows] = similarities.max(0, initial=0)
        return cover.clip(max=1)

    def typicality(self, owners: np.ndarray) -> np.ndarray:
        """The (K,) mean similarity of each to its nearest neighbors in other images. `owners` has the image of each."""
        sample = np.random.default_rng(0).permutation(len(owners))[:_MAX_REFERENCES]
        typicality = np.zeros(len(owners), np.float32)
        for rows, similarities in self._compare(self.select(sample)):
            similarities[owners[sample, None] == owners[rows]] = 0
            first = max(0, len(sample) - _NUM_NEIGHBORS)
            nearest = np.partition(similarities.T, first)[:, first:]
            typicality[rows] = nearest.clip(0).sum(1) / _NUM_NEIGHBORS
        return typicality

    def _compare(self, others: "_Looks") -> Iterator[tuple[slice, np.ndarray]]:
        """Yield blocks of rows, each with the (len(others), B) similarities. A block takes a few megabytes."""
        step = _BLOCK_SIZE * max(1, _MAX_REFERENCES // max(1, len(others.labels)))
        weighted = others.vectors * others.strengths[:, None]
        for start in range(0, len(self.labels), step):
            rows = slice(start, start + step)
            similarities = weighted @ self.vectors[rows].T
            is_same_class = others.labels[:, None] == self.labels[rows]
            similarities *= np.where(is_same_class, np.float32(1), np.float32(_OTHER_CLASS_FACTOR))
            yield rows, similarities


def _unit_vectors(crops: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Without the `center` of the unlabeled images, all crops would be similar, above all those of a fixed camera."""
    vectors = crops - center.astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1)
