"""From boxes as they were written to boxes that can be trained on and scored. Every change is reported."""

from collections.abc import Iterator

import numpy as np

from efficientdet.data.index import offsets_of
from efficientdet.data.problems import Problems, Severity
from efficientdet.data.records import Records
from efficientdet.data.surveying import Survey
from efficientdet.errors import InputError

ROUNDING = 0.5  # pixels over an edge that are clipped without a word
NEARLY_ALL = 0.95


@np.errstate(invalid="ignore", over="ignore")  # NaN and infinite boxes are among the input
def mend_boxes(records: Records, survey: Survey, problems: Problems) -> dict[str, np.ndarray]:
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
    centres, halves = (boxes[:, 2:] + boxes[:, :2]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    angles = np.radians(degrees)[:, None]
    reach = halves * np.abs(np.cos(angles)) + halves[:, ::-1] * np.abs(np.sin(angles))
    return np.hstack([centres - reach, centres + reach])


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


def _scales(records: Records, survey: Survey, boxes: np.ndarray, valid: np.ndarray, problems: Problems) -> np.ndarray:
    """Factors for each image's boxes. They are 1 unless the image is seen to have been shrunk after labelling."""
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
        described(wrong[~shrunk]), "If the images were resized or turned after labelling, restore them.",
    )  # fmt: skip
    return scales


def _refuse_other_forms(records: Records, rows: np.ndarray, limits: np.ndarray, problems: Problems) -> None:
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
                f"{problems.file}: the boxes look like pixels, {example}. YOLO's are fractions: divide the centre "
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
        could_be_centres = share((first - second / 2 >= -1) & (first + second / 2 <= sizes + 1)) >= NEARLY_ALL
        # Large objects pass for corners. But corners that are misread would not come up to both edges and stop there.
        stop_at_the_edges = not overflowing.any() and (first + second > sizes * 0.9).mean(0).min() >= 0.05
        if could_be_corners and overflowing.sum() >= max(2, 0.1 * len(boxes)):
            looks = "corners [x1, y1, x2, y2]"
        elif could_be_centres and overflowing.sum() >= max(5, 0.1 * len(boxes)):
            looks = "[centre x, centre y, width, height]"
        elif could_be_corners and len(boxes) >= 10 and not stop_at_the_edges:
            problems.add(
                "maybe_corners", f"nearly every box could be corners [x1, y1, x2, y2], but is read as {expected}",
                [example], "See that they fit with `check --output DIR`.",
            )  # fmt: skip
    if looks:
        raise InputError(f"{problems.file}: the boxes look like {looks}, {example}. Convert them to {expected}.")
