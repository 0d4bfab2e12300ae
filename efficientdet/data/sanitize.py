"""Opening a split's images before training does: which are usable, their true sizes, and their depth."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from efficientdet.common.console import Progress
from efficientdet.common.system import usable_cores
from efficientdet.data.file_listing import FileListing, find_image_files
from efficientdet.data.formats.raw_annotations import AnnotationSource, RawAnnotations
from efficientdet.data.image_io import ImageError, ImageInfo, inspect_image, read_white_level
from efficientdet.data.index import offsets_of
from efficientdet.data.problems import Problems, Severity
from efficientdet.errors import InputError

MAX_LOST_SHARE, LOST_ALWAYS_ALLOWED = 0.1, 2
WHITE_LEVEL_SAMPLES = 200
_IMAGES_A_TASK = 32


@dataclass
class ImageScan:
    names: list[str]  # from the dataset's root
    sizes: np.ndarray
    usable: np.ndarray
    unrotated: np.ndarray
    white_level: int | None = None


def scan_declared_sizes(records: RawAnnotations, problems: Problems) -> ImageScan:
    """What the annotations say of the images, taken on trust."""
    usable = np.ones(len(records.names), bool)
    usable[list(records.unreadable)] = False
    _report_unreadable(records, problems)
    _require_enough(usable, problems)
    return ImageScan(records.names, records.sizes, usable, np.zeros_like(usable))


def scan_images(tree: FileListing, source: AnnotationSource, records: RawAnnotations, problems: Problems) -> ImageScan:
    found = find_image_files(tree, records.names, source.folders, source.role)
    names = [files[0] if len(files) == 1 else name for name, files in zip(records.names, found, strict=True)]
    present = [place for place, files in enumerate(found) if len(files) == 1 and place not in records.unreadable]
    results = dict(zip(present, _inspect(tree.root, [names[place] for place in present]), strict=True))
    broken = {place: result for place, result in results.items() if isinstance(result, ImageError)}
    opened = [place for place in present if place not in broken]
    facts = np.zeros((len(names), len(ImageInfo._fields)), np.int32)
    facts[opened] = np.reshape([results[place] for place in opened], (-1, facts.shape[1]))
    usable = facts[:, 0] > 0

    _report_unreadable(records, problems)
    problems.add(
        "missing_image", "images that were not found are left out",
        (names[at] or f"image {records.ids[at]!r} has no file_name" for at, files in enumerate(found) if not files),
        f"Put them in {tree.shown(source.folders[0] if source.folders else '')}.",
    )  # fmt: skip
    problems.add(
        "ambiguous_image", "images whose name fits more than one file are left out",
        (f"{name} could be {' or '.join(files[:4])}" for name, files in zip(names, found, strict=True) if files[1:]),
        "Put the folder in the image's name, or remove the other file.",
    )  # fmt: skip
    problems.add(
        "broken_image", "images that cannot be used are left out",
        (f"{names[place]} {error.reason}" for place, error in broken.items()),
    )  # fmt: skip
    _require_enough(usable, problems)
    first: dict[str, int] = {}
    problems.add(
        "repeated_image", "images listed under two ids are used twice, each time with that id's boxes",
        (names[place] for place in opened if first.setdefault(names[place], place) != place), "List each image once.",
    )  # fmt: skip

    stored, turned = facts[:, :2], facts[:, 2].astype(bool)
    unrotated = turned & (records.sizes == stored).all(1) & (stored[:, 0] != stored[:, 1])
    problems.add(
        "exif_ignored", "EXIF rotation is not applied where the declared size shows labels drawn on the stored pixels",
        (names[place] for place in np.flatnonzero(unrotated)), severity="note",
    )  # fmt: skip
    deep = np.flatnonzero(facts[:, 3])
    sampled = deep[:: max(1, len(deep) // WHITE_LEVEL_SAMPLES)]
    white_level = max((read_white_level(tree.shown(names[place])) for place in sampled), default=None)
    sizes = np.where((turned & ~unrotated)[:, None], stored[:, ::-1], stored)
    return ImageScan(names, sizes, usable, unrotated, white_level)


def _inspect(root: Path, names: list[str]) -> list[ImageInfo | ImageError]:
    """Every file in full, however many there are: one that is damaged inside would stop a run hours later."""

    def inspect(name: str) -> ImageInfo | ImageError:
        try:
            return inspect_image(root / name)
        except ImageError as error:
            return ImageError(name, error.reason)  # without the traceback, which holds the pixels

    results: list[ImageInfo | ImageError] = []
    tasks = [names[start : start + _IMAGES_A_TASK] for start in range(0, len(names), _IMAGES_A_TASK)]
    with Progress("Checking images", len(names)) as progress, ThreadPoolExecutor(min(8, usable_cores())) as pool:
        for done in pool.map(lambda task: [inspect(name) for name in task], tasks):
            results += done
            progress.advance(len(done))
    return results


def _report_unreadable(records: RawAnnotations, problems: Problems) -> None:
    reasons = (reason.rstrip(".") for reason in records.unreadable.values())
    problems.add("broken_annotation", "images whose annotation file cannot be read are left out", reasons)


def _require_enough(usable: np.ndarray, problems: Problems) -> None:
    lost = int((~usable).sum())
    if lost == len(usable) or lost > max(LOST_ALWAYS_ALLOWED, MAX_LOST_SHARE * len(usable)):
        causes = "".join(
            f"\n  {replace(each, file='', message=each.message.removesuffix(' are left out')).describe(3)}"
            for each in problems
            if each.kind in ("missing_image", "ambiguous_image", "broken_image", "broken_annotation")
        )
        raise InputError(
            f"{problems.file}: {lost:,} of its {len(usable):,} images cannot be used, and at most "
            f"{MAX_LOST_SHARE:.0%} may be left out.{causes}"
        )


ROUNDING = 0.5  # pixels over an edge that are clipped without a word
NEARLY_ALL = 0.95


@np.errstate(invalid="ignore", over="ignore")  # NaN and infinite boxes are among the input
def sanitize_boxes(records: RawAnnotations, survey: ImageScan, problems: Problems) -> dict[str, np.ndarray]:
    """A Split's box arrays. The boxes of unusable images go without a word, as those images are reported."""

    def report(kind: str, rows: np.ndarray, message: str, mend: str, severity: Severity = "warning") -> None:
        problems.add(kind, message, map(records.describe, np.flatnonzero(rows).tolist()), mend, severity)

    images, labels = records.images.clip(0), records.labels
    known = (records.images >= 0) & survey.usable[images]
    report("unknown_image", records.images < 0, "boxes of an image that is not listed are left out", "List the image.")
    report("unknown_category", known & (labels < 0), "boxes of an unknown class are left out", "List the class.")
    known &= labels >= 0

    limits = np.tile(np.where(survey.sizes > 0, survey.sizes, np.inf), 2)[images]
    given = records.boxes * limits if records.form == "xyxy fractions" else records.boxes.copy()
    if records.form == "xywh":
        given[:, 2:] += given[:, :2]
    finite = np.isfinite(given).all(1)
    valid = known & finite & (given[:, 2:] > given[:, :2]).all(1)
    scales = _scales(records, survey, given, valid, problems)[images]
    _refuse_other_forms(records, known & finite, limits / np.tile(scales, 2), problems)
    scaled = given * np.tile(scales, 2)
    turned = np.zeros_like(valid)
    if records.turns is not None:
        turned = valid & (records.turns % 180 > 0)
        scaled[turned] = _turned_bounds(scaled[turned], records.turns[turned])
    boxes = scaled.clip(0, limits)
    inside = valid & (boxes[:, 2:] > boxes[:, :2]).all(1)
    crowd = np.zeros_like(valid) if records.crowd is None else records.crowd
    repeated = _repeats(np.column_stack([images, labels, crowd, boxes]), inside)
    kept = inside & ~repeated

    relabel = "Draw them again or delete them."
    report("invalid_box", known & ~finite, "boxes that are not four finite numbers are left out", relabel)
    report("empty_box", known & finite & ~valid, "boxes of zero or negative size are left out", relabel)
    report("outside_box", valid & ~inside, "boxes that lie outside their image are left out", relabel)
    report("duplicate_box", repeated, "duplicate boxes are left out", "Delete the copies.")
    report("clipped_box", kept & (np.abs(boxes - scaled) > ROUNDING).any(1), "boxes over the edge are clipped", "")
    report("turned_box", kept & turned, "turned boxes are replaced by their upright bounds", "", "note")
    if (kept & crowd).sum() > kept.sum() / 2:
        mend = "If they are single objects, such as CVAT's masks, set their `iscrowd` to 0."
        report("mostly_crowds", kept & crowd, "most boxes are crowds, which are not trained on", mend)

    areas = _area(boxes)
    if records.areas is not None:
        stated = records.areas * scales.prod(1)
        too_large = stated > _area(scaled) * 1.01 + 1  # beyond rounding
        report("large_area", kept & too_large, "an `area` larger than its box is replaced by the box's", "")
        stated = np.where((boxes != scaled).any(1), np.minimum(stated, areas), stated)
        areas = np.where((stated > 0) & ~too_large, stated, areas)

    changed = known & (~inside | (boxes != given).any(1))
    owners = np.column_stack([images, labels, np.zeros_like(images)])
    rows = np.flatnonzero(kept)[np.argsort(images[kept], kind="stable")]
    return {
        "offsets": offsets_of(np.bincount(images[rows], minlength=len(survey.sizes))),
        "boxes": boxes[rows],
        "labels": labels[rows].astype(np.int32),
        "areas": areas[rows],
        "crowd": crowd[rows],
        "mended_owners": np.concatenate([owners[changed], owners[repeated] + np.array([0, 0, 1])]),
        "mended_boxes": np.concatenate([
            np.stack([given[changed], np.where(inside[changed, None], boxes[changed], np.nan)], 1),
            np.stack([boxes[repeated]] * 2, 1),
        ]),
    }  # fmt: skip


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _turned_bounds(boxes: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    centers, halves = (boxes[:, 2:] + boxes[:, :2]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    angles = np.radians(degrees)[:, None]
    reach = halves * np.abs(np.cos(angles)) + halves[:, ::-1] * np.abs(np.sin(angles))
    return np.hstack([centers - reach, centers + reach])


def _repeats(table: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The rows that equal an earlier one."""
    rows = np.flatnonzero(among)
    sums = (table[rows] * np.sqrt([2, 3, 5, 7, 11, 13, 17])).sum(1)  # sorting one column is far quicker than seven
    _, group, counts = np.unique(sums, return_inverse=True, return_counts=True)
    suspects = rows[counts[group] > 1]
    repeated = np.zeros(len(table), bool)
    repeated[suspects] = True
    repeated[suspects[np.unique(table[suspects], axis=0, return_index=True)[1]]] = False
    return repeated


def _scales(
    records: RawAnnotations, survey: ImageScan, boxes: np.ndarray, valid: np.ndarray, problems: Problems
) -> np.ndarray:
    """Factors for each image's boxes. They are 1 unless the image is seen to have been shrunk after labeling."""
    scales = np.ones((len(survey.sizes), 2))
    wrong = np.flatnonzero(survey.usable & records.sizes.all(1) & (records.sizes != survey.sizes).any(1))
    if not len(wrong):
        return scales
    reach = np.zeros_like(scales)
    np.maximum.at(reach, records.images[valid], boxes[valid, 2:])
    declared, actual = records.sizes[wrong], survey.sizes[wrong]
    ratios = actual / declared
    fits_only_declared = (reach[wrong] <= declared * 1.02).all(1) & (reach[wrong] > actual * 1.02).any(1)
    evidence = fits_only_declared & np.isclose(ratios[:, 0], ratios[:, 1], rtol=0.02)
    group = np.unique(np.hstack([declared, actual]), axis=0, return_inverse=True)[1].ravel()
    shrunk = np.isin(group, group[evidence])  # images of the same two sizes share their fate
    scales[wrong[shrunk]] = ratios[shrunk]

    def described(places: np.ndarray) -> Iterator[str]:
        for place in places:
            yield "{} is {}x{}, declared {}x{}".format(survey.names[place], *survey.sizes[place], *records.sizes[place])

    problems.add(
        "resized_image", "images are smaller than their declared size and their boxes, which are scaled to fit",
        described(wrong[shrunk]), "See that they fit with `check --output DIR`.",
    )  # fmt: skip
    problems.add(
        "wrong_size", "the declared size is not the file's, so boxes are taken to be in the file's pixels",
        described(wrong[~shrunk]), "If the images were resized or turned after labeling, restore them.",
    )  # fmt: skip
    return scales


def _refuse_other_forms(records: RawAnnotations, rows: np.ndarray, limits: np.ndarray, problems: Problems) -> None:
    """A whole file in another convention would train without an error, and learn nothing."""
    rows = rows & records.boxes.any(1)
    if not rows.any():
        return
    boxes, sizes = records.boxes[rows], limits[rows, :2]
    first, second = boxes[:, :2], boxes[:, 2:]
    example = f"such as {records.describe(int(rows.argmax()))}"

    def share(mask: np.ndarray) -> float:
        return float(mask.all(1).mean())

    if records.form == "xyxy fractions":
        if share(second > 2) > 0.5:
            raise InputError(
                f"{problems.file}: the boxes look like pixels, {example}. YOLO's are fractions: divide the center "
                "and the size by the image's width and height."
            )
        return
    expected = "[x, y, width, height] in pixels" if records.form == "xywh" else "corners in pixels"
    looks = None
    if share(np.abs(boxes) <= 1.01) >= NEARLY_ALL and (boxes % 1).any():
        looks = "fractions of the image"
    elif records.form == "xywh":
        overflowing = (first + second > sizes * 1.05).any(1)
        could_be_corners = share((second > first) & (second <= sizes * 1.02)) >= NEARLY_ALL
        could_be_centers = share((first - second / 2 >= -1) & (first + second / 2 <= sizes + 1)) >= NEARLY_ALL
        # Large objects pass for corners. But corners that are misread would not come up to both edges and stop there.
        stop_at_the_edges = not overflowing.any() and (first + second > sizes * 0.9).mean(0).min() >= 0.05
        if could_be_corners and overflowing.sum() >= max(2, 0.1 * len(boxes)):
            looks = "corners [x1, y1, x2, y2]"
        elif could_be_centers and overflowing.sum() >= max(5, 0.1 * len(boxes)):
            looks = "[center x, center y, width, height]"
        elif could_be_corners and len(boxes) >= 10 and not stop_at_the_edges:
            problems.add(
                "maybe_corners", f"nearly every box could be corners [x1, y1, x2, y2], but is read as {expected}",
                [example], "See that they fit with `check --output DIR`.",
            )  # fmt: skip
    if looks:
        raise InputError(f"{problems.file}: the boxes look like {looks}, {example}. Convert them to {expected}.")
