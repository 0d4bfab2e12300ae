"""Folders of images without labels. Some calibrate an export, and the checkpoint labels the others to score it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from efficientdet.common.console import Progress, log, printable
from efficientdet.data.formats import find_sources
from efficientdet.data.index.dataset_index import Split, unlabeled_arrays
from efficientdet.data.index.file_listing import FileListing
from efficientdet.data.index.prediction_folder import find_clean_dataset
from efficientdet.errors import InputError
from efficientdet.model.spec import ModelSpec
from efficientdet.runtime.decoding import read_image


def find_unlabeled_images(sources: Sequence[Path]) -> list[Path]:
    """Return the images in `sources` if each is a folder that has images and no annotations, and else nothing."""
    files = []
    for source in sources:
        if not source.is_dir() or find_clean_dataset(source) != source:
            return []
        listing = FileListing(source)
        if not listing.images or find_sources(listing):
            return []
        files += [source / name for name in sorted(listing.images)]
    return files


def sample_images(files: Sequence[Path], count: int, spec: ModelSpec, source: str) -> Split:
    """Return a split without boxes.

    Args:
        files: The images. One that cannot be read is skipped with a warning.
        count: The split has at most this many, in random order.
        spec: The model, whose classes the split gets.
        source: What messages call the folder.
    """
    sizes = {}
    with Progress("Reading images", min(count, len(files))) as progress:
        for index in np.random.default_rng(0).permutation(len(files)).tolist():
            try:
                sizes[str(files[index])] = read_image(files[index], spec.levels).shape[1::-1]
            except InputError as error:
                log.warning("%s", printable(str(error)))
            progress.advance()
            if len(sizes) == count:
                break
    if not sizes:
        raise InputError(f"{source}: none of its images can be read. The warnings above say why.")
    return Split(
        name="val",
        source=source,
        root=Path(),
        category_ids=tuple(spec.category_ids),
        extra_categories=(),
        **unlabeled_arrays(list(sizes), np.array(list(sizes.values()), np.int32)),
    )
