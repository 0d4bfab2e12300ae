"""Checking a split before training: which images are usable, and which boxes must be clipped, rescaled or dropped."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from efficientdet.common.console import Progress
from efficientdet.common.system import usable_cores
from efficientdet.data.formats.raw_annotations import AnnotationSource, RawAnnotations
from efficientdet.data.images.image_io import ImageError, ImageInfo, inspect_image, read_value_range
from efficientdet.data.images.levels import ValueRange, join_ranges
from efficientdet.data.index.dataset_index import counts_to_offsets
from efficientdet.data.index.exif import choose_ignore_exif
from efficientdet.data.index.file_listing import FileListing, stem_key
from efficientdet.data.index.name_matching import find_image_files
from efficientdet.data.index.problems import ProblemList, Severity
from efficientdet.errors import InputError

MAX_SKIPPED_FRACTION = 0.1  # of a split's images
ALWAYS_SKIPPABLE_IMAGES = 2  # allowed even if that is more than the fraction
VALUE_RANGE_SAMPLES = 200
SILENT_CLIP_PIXELS = 0.5  # Clipping a box by this much is rounding, and is not reported.
FORMAT_EVIDENCE_FRACTION = 0.95  # of the boxes must fit another box format before that format is suspected
_IMAGES_PER_TASK = 32


@dataclass
class ImageScan:
    """What is known about the N images that the annotations list."""

    names: list[str]  # relative to the dataset's root
    sizes: np.ndarray  # (N, 2) int32 width and height
    usable: np.ndarray  # (N,) bool
    ignore_exif: np.ndarray  # (N,) bool: the image was labeled without its EXIF rotation
    declared_sideways: np.ndarray  # (N,) bool: it was labeled upright, but its declared size is the stored one
    value_range: ValueRange | None = None  # of the images with more than 8 bits


def scan_declared_sizes(raw: RawAnnotations, problems: ProblemList) -> ImageScan:
    """Describe the images as `raw` declares them, without opening any. Skipped images are added to `problems`."""
    usable = np.ones(len(raw.file_names), bool)
    usable[list(raw.unreadable)] = False
    _report_unreadable(raw, problems)
    _require_enough_images(usable, problems)
    return ImageScan(raw.file_names, raw.sizes, usable, np.zeros_like(usable), np.zeros_like(usable))


def scan_images(
    listing: FileListing, source: AnnotationSource, raw: RawAnnotations, exif: str, problems: ProblemList
) -> ImageScan:
    """Find and check every image of a split. Raise InputError if too many are unusable.

    Args:
        listing: The files of the dataset.
        source: The split, which says where its images are likely to be.
        raw: Its annotations.
        exif: The setting of that name.
        problems: Missing, ambiguous and corrupt images are added to it.
    """
    matches = find_image_files(listing, raw.file_names, source.image_folders, source.split, source.file)
    names = [files[0] if len(files) == 1 else name for name, files in zip(raw.file_names, matches, strict=True)]
    present = [i for i, files in enumerate(matches) if len(files) == 1 and i not in raw.unreadable]
    results = dict(zip(present, _inspect_images(listing.root, [names[i] for i in present]), strict=True))
    corrupt = {i: result for i, result in results.items() if isinstance(result, ImageError)}
    readable = [i for i in present if i not in corrupt]
    info = np.zeros((len(names), len(ImageInfo._fields)), np.int32)  # one ImageInfo in each row
    info[readable] = np.reshape([results[i] for i in readable], (-1, info.shape[1]))
    usable = info[:, 0] > 0

    _report_unreadable(raw, problems)
    problems.add(
        "missing_image",
        "images that were not found are skipped",
        (names[i] or f"image {raw.image_ids[i]!r} has no file_name" for i, files in enumerate(matches) if not files),
        f"Put them in {listing.full_path(source.image_folders[0] if source.image_folders else '')}.",
    )
    problems.add(
        "ambiguous_image",
        "images whose name matches more than one file are skipped",
        (f"{name} could be {' or '.join(files[:4])}" for name, files in zip(names, matches, strict=True) if files[1:]),
        "Put the folder in the image's name, or remove the other file.",
    )
    problems.add(
        "changed_name",
        "images are matched to files with a slightly different name",
        (
            f"{raw.file_names[i]} is {names[i]}"
            for i in present
            if not names[i].endswith(raw.file_names[i]) and stem_key(names[i]) != stem_key(raw.file_names[i])
        ),
        severity="note",
    )
    problems.add(
        "broken_image",
        "images that cannot be used are skipped",
        (f"{names[i]} {error.reason}" for i, error in corrupt.items()),
    )
    _require_enough_images(usable, problems)
    first_index: dict[str, int] = {}
    problems.add(
        "repeated_image",
        "images listed under two ids are used twice, each time with that id's boxes",
        (names[i] for i in readable if first_index.setdefault(names[i], i) != i),
        "List each image once.",
    )

    stored_sizes = info[:, :2]
    transposed = info[:, 2] > 4
    ignore_exif = choose_ignore_exif(raw, names, stored_sizes, info[:, 2], exif, problems)
    high_bit_depth = np.flatnonzero(info[:, 3])
    sampled = high_bit_depth[:: max(1, len(high_bit_depth) // VALUE_RANGE_SAMPLES)]
    return ImageScan(
        names=names,
        sizes=np.where((transposed & ~ignore_exif)[:, None], stored_sizes[:, ::-1], stored_sizes),
        usable=usable,
        ignore_exif=ignore_exif,
        declared_sideways=transposed & ~ignore_exif & (raw.sizes == stored_sizes).all(1),
        value_range=join_ranges(read_value_range(listing.full_path(names[i])) for i in sampled),
    )


@np.errstate(invalid="ignore", over="ignore")  # The input may have NaN and infinite boxes.
def sanitize_boxes(
    raw: RawAnnotations, scan: ImageScan, ignore_difficult: bool, problems: ProblemList
) -> dict[str, np.ndarray]:
    """Return the box fields of a `Split`, from the boxes of `raw` and the image sizes of `scan`.

    Clipped and dropped boxes are added to `problems`, except those of unusable images, which are already reported.
    With `ignore_difficult`, difficult objects become crowd regions, which are neither trained on nor scored.
    """

    def report(kind: str, mask: np.ndarray, message: str, fix: str = "", severity: Severity = "warning") -> None:
        problems.add(kind, message, map(raw.describe_box, np.flatnonzero(mask).tolist()), fix, severity)

    images = raw.image_indices.clip(0)
    known = (raw.image_indices >= 0) & scan.usable[images]
    report("unknown_image", raw.image_indices < 0, "boxes of an unlisted image are skipped", "List the image.")
    is_garbled = known & (raw.labels < 0) & np.isnan(raw.boxes).all(1)  # It has no box, and so its class is no issue.
    unknown_class = known & (raw.labels < 0) & ~is_garbled
    report("unknown_category", unknown_class, "boxes of an unknown class are skipped", "List the class.")
    known &= raw.labels >= 0
    _report_similar_classes([raw.classes[label] for label in np.unique(raw.labels[known]).tolist()], problems)

    limits = np.tile(np.where(scan.sizes > 0, scan.sizes, np.inf), 2)[images]  # width, height, width, height
    annotated = raw.boxes * limits if raw.box_format == "normalized xyxy" else raw.boxes.copy()
    if raw.box_format == "xywh":
        annotated[:, 2:] += annotated[:, :2]
    if raw.in_declared_size is not None:
        stretched = raw.in_declared_size & scan.declared_sideways[images]
        annotated[stretched] *= limits[stretched] / np.tile(raw.sizes[images[stretched]], 2)
    finite = np.isfinite(annotated).all(1)
    valid = known & finite & (annotated[:, 2:] > annotated[:, :2]).all(1)
    scales = _box_scales(raw, scan, annotated, valid, problems)[images]
    _check_box_format(raw, known & finite, limits / np.tile(scales, 2), problems)
    scaled = annotated * np.tile(scales, 2)
    rotated = np.zeros_like(valid)
    if raw.rotations is not None:
        rotated = valid & (raw.rotations % 180 > 0)
        scaled[rotated] = _enclose_rotated_boxes(scaled[rotated], raw.rotations[rotated])
    boxes = scaled.clip(0, limits)
    inside = valid & (boxes[:, 2:] > boxes[:, :2]).all(1)
    crowd = np.zeros_like(valid) if raw.crowd is None else raw.crowd
    duplicate = _duplicate_rows(np.column_stack([images, raw.labels, crowd, boxes]), inside)
    keep = inside & ~duplicate

    relabel = "Draw them again or delete them."
    report("invalid_box", (known & ~finite) | is_garbled, "boxes that are not four finite numbers are skipped", relabel)
    report("empty_box", known & finite & ~valid, "boxes of zero or negative size are skipped", relabel)
    report("outside_box", valid & ~inside, "boxes that lie outside their image are skipped", relabel)
    report("duplicate_box", duplicate, "duplicate boxes are skipped", "Delete the copies.")
    clipped = (np.abs(boxes - scaled) > SILENT_CLIP_PIXELS).any(1)
    report("clipped_box", keep & clipped, "boxes that cross the image border are clipped")
    report("turned_box", keep & rotated, "rotated boxes are replaced by axis-aligned boxes", severity="note")
    # A region that is a crowd of every class counts once.
    num_crowds = len(np.unique(np.column_stack([images[keep & crowd], boxes[keep & crowd]]), axis=0))
    if num_crowds > (keep & ~crowd).sum():
        report(
            "mostly_crowds",
            keep & crowd,
            "most boxes are crowds, which are not trained on",
            "If they are single objects, set their `iscrowd` to 0.",
        )

    if ignore_difficult and raw.difficult is not None:
        report("difficult_box", keep & raw.difficult, "difficult objects are ignore regions", severity="note")
        crowd = crowd | raw.difficult

    areas = _box_area(boxes)
    if raw.areas is not None:
        declared = raw.areas * scales.prod(1)
        too_large = declared > _box_area(scaled) * 1.01 + 1  # The margin allows for rounding.
        report("large_area", keep & too_large, "an `area` larger than its box is replaced by the box's area")
        declared = np.where((boxes != scaled).any(1), np.minimum(declared, areas), declared)
        areas = np.where((declared > 0) & ~too_large, declared, areas)

    changed = known & (~inside | (boxes != annotated).any(1))
    info = np.column_stack([images, raw.labels, np.zeros_like(images)])
    rows = np.flatnonzero(keep)[np.argsort(images[keep], kind="stable")]
    return {
        "offsets": counts_to_offsets(np.bincount(images[rows], minlength=len(scan.sizes))),
        "boxes": boxes[rows],
        "labels": raw.labels[rows].astype(np.int32),
        "areas": areas[rows],
        "crowd": crowd[rows],
        "fixed_box_info": np.concatenate([info[changed], info[duplicate] + np.array([0, 0, 1])]),
        "fixed_boxes": np.concatenate(
            [
                np.stack([annotated[changed], np.where(inside[changed, None], boxes[changed], np.nan)], 1),
                np.stack([boxes[duplicate]] * 2, 1),
            ]
        ),
    }


def _inspect_images(root: Path, names: list[str]) -> list[ImageInfo | ImageError]:
    """Check every file in full, however many there are. A corrupt one would otherwise stop a run hours later."""

    def inspect(name: str) -> ImageInfo | ImageError:
        try:
            return inspect_image(root / name)
        except ImageError as error:
            return ImageError(name, error.reason)  # The original's traceback would keep the pixels in memory.

    results: list[ImageInfo | ImageError] = []
    tasks = [names[start : start + _IMAGES_PER_TASK] for start in range(0, len(names), _IMAGES_PER_TASK)]
    with Progress("Checking images", len(names)) as progress, ThreadPoolExecutor(min(8, usable_cores())) as pool:
        for done in pool.map(lambda task: [inspect(name) for name in task], tasks):
            results += done
            progress.advance(len(done))
    return results


def _report_unreadable(raw: RawAnnotations, problems: ProblemList) -> None:
    reasons = (reason.rstrip(".") for reason in raw.unreadable.values())
    problems.add("broken_annotation", "images whose annotation file cannot be read are skipped", reasons)


def _report_similar_classes(classes: list[str], problems: ProblemList) -> None:
    """Where people type the class of each box, they also type it differently. Single letters may be meant to differ."""
    spellings = defaultdict(list)
    for name in classes:
        spellings[unicodedata.normalize("NFKC", name).casefold().rstrip(".,;")].append(name)
    problems.add(
        "similar_class",
        "classes differ only in their spelling, and stay separate",
        (" and ".join(names[:4]) for key, names in spellings.items() if len(names) > 1 and len(key) > 1),
        "If they are one class, merge them with --class_map OLD=NEW.",
    )


def _require_enough_images(usable: np.ndarray, problems: ProblemList) -> None:
    skipped = int((~usable).sum())
    if skipped == len(usable) or skipped > max(ALWAYS_SKIPPABLE_IMAGES, MAX_SKIPPED_FRACTION * len(usable)):
        causes = "".join(
            f"\n  {replace(problem, file='', message=problem.message.removesuffix(' are skipped')).describe(3)}"
            for problem in problems
            if problem.kind in ("missing_image", "ambiguous_image", "broken_image", "broken_annotation")
        )
        raise InputError(
            f"{problems.file}: {skipped:,} of its {len(usable):,} images cannot be used, and at most "
            f"{MAX_SKIPPED_FRACTION:.0%} may be skipped.{causes}"
        )


def _box_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _enclose_rotated_boxes(boxes: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    centers, half_sizes = (boxes[:, 2:] + boxes[:, :2]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    angles = np.radians(degrees)[:, None]
    extents = half_sizes * np.abs(np.cos(angles)) + half_sizes[:, ::-1] * np.abs(np.sin(angles))
    return np.hstack([centers - extents, centers + extents])


def _duplicate_rows(table: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return a mask of the rows in `mask` that equal an earlier one."""
    rows = np.flatnonzero(mask)
    hashes = (table[rows] * np.sqrt([2, 3, 5, 7, 11, 13, 17])).sum(1)  # One column sorts much faster than seven.
    _, group, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    candidates = rows[counts[group] > 1]
    duplicate = np.zeros(len(table), bool)
    duplicate[np.delete(candidates, np.unique(table[candidates], axis=0, return_index=True)[1])] = True
    return duplicate


def _box_scales(
    raw: RawAnnotations, scan: ImageScan, boxes: np.ndarray, valid: np.ndarray, problems: ProblemList
) -> np.ndarray:
    """Return (N, 2) x and y factors for each image's boxes. They are 1 unless it was downscaled after labeling."""
    scales = np.ones((len(scan.sizes), 2))
    differs = raw.sizes.all(1) & (raw.sizes != scan.sizes).any(1) & ~scan.declared_sideways
    mismatched = np.flatnonzero(scan.usable & differs)
    if not len(mismatched) or raw.box_format == "normalized xyxy":
        return scales
    max_xy = np.zeros_like(scales)
    np.maximum.at(max_xy, raw.image_indices[valid], boxes[valid, 2:])
    declared, actual = raw.sizes[mismatched], scan.sizes[mismatched]
    ratios = actual / declared
    fits_only_declared = (max_xy[mismatched] <= declared * 1.02).all(1) & (max_xy[mismatched] > actual * 1.02).any(1)
    evidence = fits_only_declared & np.isclose(ratios[:, 0], ratios[:, 1], rtol=0.02)
    group = np.unique(np.hstack([declared, actual]), axis=0, return_inverse=True)[1].ravel()
    downscaled = np.isin(group, group[evidence])  # Images with the same declared and actual size are treated alike.
    scales[mismatched[downscaled]] = ratios[downscaled]

    def describe(indices: np.ndarray) -> Iterator[str]:
        return ("{} is {}x{}, declared {}x{}".format(scan.names[i], *scan.sizes[i], *raw.sizes[i]) for i in indices)

    problems.add(
        "resized_image",
        "images are smaller than their declared size, so their boxes are scaled to fit",
        describe(mismatched[downscaled]),
        "Look at the boxes with `check --output DIR`.",
    )
    problems.add(
        "wrong_size",
        "the declared size differs from the image's, and the boxes are assumed to be in the image's pixels",
        describe(mismatched[~downscaled]),
        "If the images were resized or rotated after labeling, restore them.",
    )
    return scales


def _check_box_format(raw: RawAnnotations, mask: np.ndarray, limits: np.ndarray, problems: ProblemList) -> None:
    """Refuse a file whose boxes are in another format. It would train without an error, and learn nothing."""
    mask = mask & raw.boxes.any(1)
    if not mask.any():
        return
    boxes = raw.boxes[mask]
    image_sizes = limits[mask, :2]
    xy, wh = boxes[:, :2], boxes[:, 2:]  # They are the two corners, if the format is xyxy.
    example = f"such as {raw.describe_box(int(mask.argmax()))}"

    def nearly_all(conditions: np.ndarray) -> bool:
        return conditions.all(1).mean() >= FORMAT_EVIDENCE_FRACTION

    if raw.box_format == "normalized xyxy":
        if (wh > 2).all(1).mean() > 0.5:
            raise InputError(
                f"{problems.file}: the boxes look like pixels, {example}. In this format they are normalized: "
                "divide them by the image's width and height."
            )
        return
    expected = "[x, y, width, height] in pixels" if raw.box_format == "xywh" else "corners in pixels"
    suspected = None
    if nearly_all(np.abs(boxes) <= 1.01) and (boxes % 1).any():
        suspected = "fractions of the image size"
    elif raw.box_format == "xywh":
        num_overflowing = (xy + wh > image_sizes * 1.05).any(1).sum()
        could_be_xyxy = nearly_all((wh > xy) & (wh <= image_sizes * 1.02))
        could_be_cxcywh = nearly_all((xy - wh / 2 >= -1) & (xy + wh / 2 <= image_sizes + 1))
        # Large objects also look like xyxy. But xyxy that is read as xywh would not reach both borders and stop there.
        stop_at_borders = not num_overflowing and (xy + wh > image_sizes * 0.9).mean(0).min() >= 0.05
        if could_be_xyxy and num_overflowing >= max(2, 0.1 * len(boxes)):
            suspected = "corners [x1, y1, x2, y2]"
        elif could_be_cxcywh and num_overflowing >= max(5, 0.1 * len(boxes)):
            suspected = "[center x, center y, width, height]"
        elif could_be_xyxy and len(boxes) >= 10 and not stop_at_borders:
            problems.add(
                "maybe_corners",
                f"nearly every box could be corners [x1, y1, x2, y2], but is read as {expected}",
                [example],
                "Look at the boxes with `check --output DIR`.",
            )
    if suspected:
        raise InputError(f"{problems.file}: the boxes look like {suspected}, {example}. Convert them to {expected}.")
