"""The order of the training images. It depends only on the seed and the epoch, so a resumed run can repeat it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_ORDER_STREAM = 0  # keeps these random numbers independent of the augmentation's


@dataclass(frozen=True)
class BatchSampler:
    """Shuffles a dataset for each epoch and cuts it into batches. The last batch of an epoch may be smaller."""

    num_images: int
    batch_size: int  # over all devices
    seed: int

    def batches(self, epoch: int, images_used: int = 0) -> Iterator[tuple[list[int], float]]:
        """Yield the batches of `epoch` that follow its first `images_used` images.

        Each batch is its dataset indices, and the position of its middle in the run, in epochs.
        """
        order = np.random.default_rng([self.seed, _ORDER_STREAM, epoch]).permutation(self.num_images)
        for start in range(images_used, self.num_images, self.batch_size):
            indices = order[start : start + self.batch_size].tolist()
            yield indices, epoch + (start + len(indices) / 2) / self.num_images
