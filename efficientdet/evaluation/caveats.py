"""What a score does not say, as sentences for the line that prints it. Each is "" if it does not apply."""

from collections.abc import Sequence

import numpy as np

from efficientdet.common.console import format_count
from efficientdet.data.index.dataset_index import Split
from efficientdet.data.index.groups import find_groups

MIN_IMAGES_TO_CHOOSE = 20  # with boxes. On fewer, luck has a large share in which validation is the best.
_MIN_IMAGES_PER_SCENE = 2  # on average, before the images count as dependent


def join_sentences(*sentences: str) -> str:
    """Return those of the `sentences` that are not empty, as one text."""
    return " ".join(filter(None, sentences))


def describe_unscored_classes(class_counts: Sequence[int]) -> str:
    """Say that mAP is a mean over only some classes, if any of the scored split's `class_counts` is 0."""
    num_scored = np.count_nonzero(class_counts)
    if num_scored in (0, len(class_counts)):
        return ""
    return f"It covers {num_scored:,} of the {len(class_counts):,} classes: the others have no box in these images."


def describe_few_images(val: Split) -> str:
    """Say that the best of several scores on the split `val` is too high, if it is small."""
    num_images = int(np.count_nonzero(val.boxes_per_image()))
    if num_images >= MIN_IMAGES_TO_CHOOSE:
        return ""
    return f"It is the best score on only {format_count(num_images, 'labeled image')}, so it may be too high by chance."


def describe_dependent_images(split: Split) -> str:
    """Say that an interval is too narrow, if the images of `split` are frames of videos or copies of each other."""
    if split.thumbnails is None:
        return ""
    num_scenes = len(np.unique(find_groups(split).scenes))
    if len(split) < _MIN_IMAGES_PER_SCENE * num_scenes:
        return ""
    scenes = format_count(num_scenes, "video or scene", "videos or scenes")
    return f"These {len(split):,} images seem to come from {scenes}, so the true uncertainty is larger."
