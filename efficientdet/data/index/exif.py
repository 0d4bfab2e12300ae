"""Deciding whether a photo with an EXIF rotation was labeled upright, or as its pixels are stored."""

import numpy as np

from efficientdet.data.formats.raw_annotations import RawAnnotations
from efficientdet.data.index.problems import ProblemList

_OVERFLOW = 1.05  # A box that ends this far outside an image was not drawn on it.


@np.errstate(invalid="ignore", over="ignore")
def choose_ignore_exif(
    raw: RawAnnotations,
    names: list[str],
    stored_sizes: np.ndarray,
    orientations: np.ndarray,
    setting: str,
    problems: ProblemList,
) -> np.ndarray:
    """Return the (N,) bool mask of the images that were labeled without their EXIF rotation.

    Args:
        raw: The annotations of the N images.
        names: Their paths, for messages.
        stored_sizes: (N, 2) width and height before the rotation.
        orientations: (N,) EXIF orientations. 1 is upright, and 5 to 8 swap the width and the height.
        setting: The value of `exif`: auto, apply or ignore.
        problems: Images whose rotation is ignored or uncertain are added to it.
    """
    rotated = orientations > 1
    if setting != "auto" or raw.exif_rule == "upright" or not rotated.any():
        return rotated & (setting == "ignore")
    swapped = (orientations > 4) & (stored_sizes[:, 0] != stored_sizes[:, 1])
    declares_stored = swapped & (raw.sizes == stored_sizes).all(1)
    # A converter that reads the size with Pillow declares the stored size, even for boxes that were drawn upright.
    undecided = declares_stored & (raw.exif_rule == "guess") | swapped & ~raw.sizes.all(1)
    extents = _box_extents(raw)
    fits_stored = (extents <= stored_sizes * _OVERFLOW).all(1)
    fits_upright = (extents <= stored_sizes[:, ::-1] * _OVERFLOW).all(1)
    only_stored = undecided & fits_stored & ~fits_upright
    only_upright = undecided & fits_upright & ~fits_stored
    # One tool treats all its images alike, so the images with evidence decide for those without.
    votes = int(only_stored.sum() - only_upright.sum())
    unproven = undecided & ~only_stored & ~only_upright
    ignore = only_stored | (declares_stored & ~undecided) | unproven & (votes > 0 if votes else declares_stored)
    is_unanimous = only_stored.any() != only_upright.any()
    uncertain = unproven & (declares_stored | only_stored.any()) & (not is_unanimous)
    if ignore.any():  # The size of a square or upside-down photo is the same either way.
        ignore |= rotated & ~swapped & ignore[swapped].all()
        uncertain |= rotated & ~swapped & (uncertain.any() or not ignore[swapped].all())
    problems.add(
        "exif_ignored",
        "EXIF rotation is ignored for images whose declared size or boxes show that they were labeled without it",
        (names[i] for i in np.flatnonzero(ignore & ~uncertain)),
        severity="note",
    )
    problems.add(
        "exif_ambiguous",
        "it is unclear whether photos with an EXIF rotation were labeled upright or as they are stored",
        (f"{names[i]} is read {'as stored' if ignore[i] else 'upright'}" for i in np.flatnonzero(uncertain)),
        "Look at the boxes with `check --output DIR`, and choose with --exif apply (upright) or --exif ignore.",
    )
    return ignore


def _box_extents(raw: RawAnnotations) -> np.ndarray:
    """Return the (N, 2) largest x and y of each image's boxes. Normalized boxes fit any image, and give 0."""
    extents = np.zeros((len(raw.file_names), 2))
    if raw.box_format != "normalized xyxy":
        corners = raw.boxes[:, 2:] + (raw.boxes[:, :2] if raw.box_format == "xywh" else 0)
        rows = (raw.image_indices >= 0) & np.isfinite(corners).all(1)
        np.maximum.at(extents, raw.image_indices[rows], corners[rows])
    return extents
