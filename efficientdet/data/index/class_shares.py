"""Noticing splits that number their classes differently. The files cannot prove it, but the classes' shares show it."""

from collections.abc import Mapping, Sequence

import numpy as np

from efficientdet.data.index.dataset_index import Split
from efficientdet.data.index.problems import ProblemList

MIN_Z_SCORE = 4.5  # By chance, one class in 150,000 differs this much.
MIN_RATIO = 3.0  # of a class's two shares. Large splits differ beyond chance for harmless reasons.


def report_class_shares(splits: Mapping[str, Split], classes: Sequence[str], problems: ProblemList) -> None:
    """Add to `problems` the `classes` whose share in train is far from that in another of `splits`."""
    if "train" not in splits:
        return
    train_counts, train_total = _count_images(splits["train"], len(classes))
    for name, split in splits.items():
        if split.source == splits["train"].source:
            continue  # One file has one numbering.
        counts, total = _count_images(split, len(classes))
        if not (total and train_total):
            continue
        ours, theirs = train_counts / train_total, counts / total
        pooled = (train_counts + counts) / (train_total + total)
        error = np.sqrt(pooled * (1 - pooled) * (1 / train_total + 1 / total))
        is_far = np.maximum(ours, theirs) > MIN_RATIO * np.minimum(ours, theirs)
        differs = is_far & (np.abs(ours - theirs) > MIN_Z_SCORE * error)
        # What one class loses by a wrong number, another gains. A class that is just missing is no sign of that.
        moves = is_far & (np.abs(ours - theirs) > MIN_Z_SCORE / 2 * error)
        if not ((moves & (ours > theirs)).any() and (moves & (ours < theirs)).any()):
            continue
        problems.add(
            "class_shares",
            f"the shares of the classes in train and {name} differ far beyond chance",
            (
                f"{classes[label]} is in {ours[label]:.0%} of train's images and {theirs[label]:.0%} of {name}'s"
                for label in np.flatnonzero(differs).tolist()
            ),
            "If the splits were exported separately, they may number their classes differently. Look at their boxes.",
        )


def _count_images(split: Split, num_classes: int) -> tuple[np.ndarray, int]:
    """Return the number of images with each class, and with any. The boxes of one image are not independent."""
    images = split.box_image_indices().astype(np.int64)[~split.crowd]
    pairs = np.unique(images * num_classes + split.labels[~split.crowd])
    return np.bincount(pairs % num_classes, minlength=num_classes), len(np.unique(images))
