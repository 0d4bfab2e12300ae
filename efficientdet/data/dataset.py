"""A split of a dataset as samples that are ready to be batched."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch.utils.data

from efficientdet.config.settings import Settings
from efficientdet.data.build import load_dataset
from efficientdet.data.collate import Batch, collate
from efficientdet.data.image_cache import ImageCache
from efficientdet.data.index import DatasetIndex
from efficientdet.data.transforms import Augmenter, Resizer, Sample, rescale_boxes
from efficientdet.errors import InputError

_AUGMENTATION_STREAM = 1  # keeps these random numbers apart from the order's


class CocoDataset(torch.utils.data.Dataset[Sample]):
    """One split (`train`, `val` or `test`) of a dataset folder, in any layout that `--data` reads.

    Augmentation is a function of `seed`, `epoch` and the image's index. Set `epoch` before each pass.
    """

    def __init__(
        self, data: str | Path | DatasetIndex, split: str = "train", *,
        augmenter: Augmenter | None = None, resizer: Resizer | None = None, seed: int = 0,
    ) -> None:  # fmt: skip
        index = data if isinstance(data, DatasetIndex) else load_dataset(Settings(data=Path(data)), needs=(split,))
        if split not in index.splits:
            raise InputError(f"The dataset has no {split!r} split. It has: {', '.join(index.splits)}.")
        self.classes, self.category_ids = index.classes, index.category_ids
        self.augmenter, self.resizer, self.seed, self.epoch = augmenter, resizer, seed, 0
        self.split = index.splits[split]
        if augmenter is None:
            self.image_cache = ImageCache(self.split, index.white_level, resizer.size if resizer else None)
        else:
            width, height = (side * augmenter.scale_jitter[1] for side in augmenter.size)
            self.image_cache = ImageCache(self.split, index.white_level, (width, height), rough=True)

    @property
    def pixels(self) -> ImageCache:
        """The former name of `image_cache`."""
        return self.image_cache

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> Sample:
        return self.sample(range(len(self))[index], self.epoch)

    def sample(self, index: int, epoch: int, mosaic: bool = True) -> Sample:
        sample = self._plain(index)
        if self.augmenter is not None:
            rng = np.random.default_rng([self.seed, _AUGMENTATION_STREAM, epoch, index])
            another = (lambda: self._plain(int(rng.integers(len(self))))) if mosaic else None
            sample = self.augmenter(sample, rng, another)
        return sample if self.resizer is None else self.resizer(sample)

    def _plain(self, index: int) -> Sample:
        image, (boxes, labels) = self.image_cache[index], self.split.objects(index)
        return Sample(image, rescale_boxes(boxes, self.split.sizes[index], image.shape[1::-1]), labels, index)

    @staticmethod
    def collate(samples: Sequence[Sample]) -> Batch:
        """The `collate_fn` for a DataLoader. It keeps every box."""
        return collate(samples)
