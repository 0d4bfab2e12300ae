"""The images that a teacher labels: choosing the unlabeled ones, and a part of them for each round."""

from dataclasses import dataclass, replace

import numpy as np

from efficientdet.common.console import format_count, log
from efficientdet.common.files import cache_folder
from efficientdet.config.settings import Settings, as_paths
from efficientdet.data.dataset import CocoDataset
from efficientdet.data.index.build import load_test_splits
from efficientdet.data.index.cache import memory_map_split
from efficientdet.data.index.dataset_index import DatasetIndex, SourceInfo, Split
from efficientdet.data.index.history import SplitHistory
from efficientdet.data.tiled_dataset import build_train_set
from efficientdet.data.unlabeled import find_unlabeled
from efficientdet.training.semi_supervised.pseudo_labels import PseudoLabels
from efficientdet.training.semi_supervised.student_set import SubsetCache

UNLABELED = "unlabeled"  # the name of that pool
# A run has no time to learn from more unlabeled images than this, so the others are not decoded and cached.
MAX_UNLABELED_PER_LABELED = 100
MIN_UNLABELED_LIMIT = 10_000
_POOL_STREAM = 5  # keeps these random numbers independent of the sampler's and the augmentation's


@dataclass(frozen=True, eq=False)
class Pool:
    """Images for a teacher to label. `dataset` reads them for the student, from a cache that the caller fills."""

    index: DatasetIndex  # of the run
    dataset: CocoDataset
    tile: int | None  # the student's
    is_labeled: bool  # They are the training images.

    @classmethod
    def of_unlabeled(cls, split: Split, index: DatasetIndex, train_set: CocoDataset, tile: int | None) -> "Pool":
        """Return the pool of `split`, for a run on `index` that reads its labeled images as `train_set` does."""
        return cls(index, _dataset_like(train_set, split, index, tile), tile, is_labeled=False)

    @property
    def name(self) -> str:
        """Its key in a checkpoint."""
        return "labeled" if self.is_labeled else UNLABELED

    @property
    def split(self) -> Split:
        """The images."""
        return self.dataset.split

    def choose_images(self, count: int, round_number: int) -> np.ndarray:
        """Return the sorted indices of `count` images. Each `round_number` takes the next ones in a random order."""
        order = np.random.default_rng([self.dataset.seed, _POOL_STREAM]).permutation(len(self.split))
        return np.sort(np.roll(order, -round_number * count)[:count])

    def student_dataset(self, labels: PseudoLabels, images: np.ndarray, known_classes: np.ndarray) -> CocoDataset:
        """Return the sorted `images`, with their boxes in `labels`.

        In unlabeled images, the classes outside the (K,) bool `known_classes` of the teacher are masked.
        """
        split = labels.apply_to(self.split, images)
        if not (self.is_labeled or known_classes.all()):
            unknown = tuple(np.flatnonzero(~known_classes).tolist())
            source = SourceInfo(self.name, split.root, split.root, self.name, unknown, is_masked=True)
            split = replace(split, sources=(source,), source_indices=np.zeros(len(split), np.int32))
        dataset = _dataset_like(self.dataset, split, self.index, self.tile)
        dataset.image_cache = SubsetCache(self.dataset.image_cache, images, split)
        return dataset


def load_unlabeled(settings: Settings, index: DatasetIndex, history: SplitHistory) -> Split:
    """Return the images of `settings.unlabeled` that a run on `index` with this `history` may use, if any."""
    found = find_unlabeled(as_paths(settings.unlabeled), index.levels, settings.cache_dir)
    is_scored = history.find_images(found.split)[1]  # The next model is compared with earlier ones on their images.
    for split in (index.splits["val"], *load_test_splits(settings, history).values()):
        is_scored |= found.copies_of(split)
    is_labeled = found.copies_of(index.splits["train"], near=False) & ~is_scored
    usable = np.flatnonzero(~is_scored & ~is_labeled)
    limit = max(MAX_UNLABELED_PER_LABELED * len(index.splits["train"]), MIN_UNLABELED_LIMIT)
    chosen = np.random.default_rng([settings.seed, _POOL_STREAM]).permutation(usable)[:limit]
    left_out = {
        "copies or near-copies of validation or test images": int(is_scored.sum()),
        "training images": int(is_labeled.sum()),
        "duplicates and near-identical frames": found.num_thinned,
        "more than the run can use": len(usable) - len(chosen),
    }
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in left_out.items() if count)
    summary = f"Unlabeled: {format_count(len(chosen), 'image')}." + (f" Left out, as {reasons}." if reasons else "")
    if len(chosen):
        log.info("%s", summary)
    else:
        log.warning("%s Without --unlabeled, the run would be shorter.", summary)
    split = replace(found.split.subset(np.isin(np.arange(len(found)), chosen)), category_ids=index.category_ids)
    return memory_map_split(split, cache_folder(settings.cache_dir, "index")) if len(split) else split


def _dataset_like(model: CocoDataset, split: Split, index: DatasetIndex, tile: int | None) -> CocoDataset:
    assert model.resizer is not None
    return build_train_set(replace(index, splits={"train": split}), tile, model.augmenter, model.resizer, model.seed)
