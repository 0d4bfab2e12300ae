"""CVAT's XML: "CVAT for images" has the shapes of each `<image>`, and "CVAT for video" those of each `<track>`."""

import bisect
import posixpath
import re
from collections import defaultdict
from itertools import pairwise
from xml.etree.ElementTree import Element

from efficientdet.data.formats.raw_annotations import bounding_box, is_true, parse_number
from efficientdet.data.formats.record_format import RecordFormat
from efficientdet.data.formats.records import BoxRecord, Document, ImageRecord, ellipse_box, label_of, merge_parts
from efficientdet.data.formats.xml_files import read_xml
from efficientdet.data.index.file_listing import FileListing, stem_of
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError

MAX_INTERPOLATED_BOXES = 2_000_000  # CVAT's own exports list every frame, and need none.
_SHAPES = ("box", "polygon", "ellipse", "mask", "cuboid", "polyline", "points", "skeleton")
_LABEL_TYPES_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton")
_FRAME_NAME = re.compile(r"frame_([0-9]{6,9})")


def _recognizes(head: str) -> bool:
    return bool(re.search(r"<annotations[\s>]", head) and re.search(r"<(version|meta|image|track)[\s>]", head))


def _has_subsets(head: str) -> bool:
    return "<project>" in head or "subset=" in head


def _parse(listing: FileListing, file: str) -> Document:
    root = read_xml(listing.root / file)
    if root.tag != "annotations":
        raise InputError(f"{listing.full_path(file)}: not CVAT's XML, whose root element is <annotations>.")
    classes = [
        label_of(label.findtext("name"))
        for label in root.iterfind("meta/*/labels/label")
        if label.findtext("type", "").strip() not in _LABEL_TYPES_WITHOUT_AREA and label.find("parent") is None
    ]
    images = [_parse_image(element) for element in root.iterfind("image")]
    problems = ProblemList(listing.full_path(file))
    tracks_of_subset = defaultdict(list)
    for track in root.iterfind("track"):
        tracks_of_subset[track.get("subset", "")].append(track)
    for subset, tracks in tracks_of_subset.items():
        images += _parse_video(listing, file, root, subset, tracks, problems)
    return Document(images, classes=classes, problems=problems)


def _parse_image(element: Element) -> ImageRecord:
    shapes = [each for each in element if each.tag in _SHAPES and not is_true(each.get("outside"))]
    boxes = merge_parts(
        (
            _record(shape, shape.get("label"), position),
            shape.get("group_id") if shape.tag in ("polygon", "mask") and shape.get("group_id") != "0" else None,
        )
        for position, shape in enumerate(shapes, 1)
    )
    return ImageRecord(element.get("name", ""), boxes, _numbers(element, "width", "height"), element.get("subset", ""))


def _record(shape: Element, label: str | None, position: int) -> BoxRecord:
    rotation = parse_number(shape.get("rotation", 0))
    box: list[float] | None = None
    if shape.tag == "box":
        return BoxRecord(label_of(label), _numbers(shape, "xtl", "ytl", "xbr", "ybr"), position, rotation)
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = _numbers(shape, "cx", "cy", "rx", "ry")
        box = ellipse_box(x, y, radius_x, radius_y, rotation)
    elif shape.tag == "polygon":
        box = bounding_box([parse_number(each) for each in re.split("[,;]", shape.get("points", "").strip("; "))])
    elif shape.tag == "mask":
        left, top, width, height = _numbers(shape, "left", "top", "width", "height")
        box = [left, top, left + width, top + height]
    elif shape.tag == "cuboid":
        keys = (axis + corner + face for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy")
        box = bounding_box(_numbers(shape, *keys))
    return BoxRecord(label_of(label), box, position)


def _numbers(element: Element, *keys: str) -> list[float]:
    return [parse_number(element.get(key)) for key in keys]


def _parse_video(
    listing: FileListing, file: str, root: Element, subset: str, tracks: list[Element], problems: ProblemList
) -> list[ImageRecord]:
    """Return every frame. One that no track crosses is a background image."""
    task_ids = {track.get("task_id") for track in tracks}
    if len(task_ids) > 1:
        raise InputError(
            f"{problems.file}: has the tracks of several videos, and does not say which frames are whose. "
            'Export the project as "CVAT for images".'
        )
    tasks = (each for each in root.iterfind("meta/project/tasks/task") if each.findtext("id") in task_ids)
    meta = next(tasks, next((each for each in root.iterfind("meta/*") if each.tag in ("task", "job")), Element("task")))
    size = [
        parse_number(meta.findtext(path) or root.findtext(f"meta/{path}"))
        for path in ("original_size/width", "original_size/height")
    ]
    names = _find_frames(listing, file, subset, meta, problems)
    frames = {number: ImageRecord(name, [], size, subset) for number, name in names.items()}
    numbers = sorted(frames)
    num_interpolated = 0
    unfinished = []
    for position, track in enumerate(tracks, 1):
        shapes = {_frame_number(each, problems.file): each for each in track if each.tag in _SHAPES}
        records = {number: _record(shape, track.get("label"), position) for number, shape in shapes.items()}
        visible = {number for number, shape in shapes.items() if not is_true(shape.get("outside"))}
        for start, end in pairwise(sorted(shapes)):
            first, last = records[start], records[end]
            if start in visible and first.box and last.box:
                between = numbers[bisect.bisect_right(numbers, start) : bisect.bisect_left(numbers, end)]
                if (num_interpolated := num_interpolated + len(between)) > MAX_INTERPOLATED_BOXES:
                    raise InputError(
                        f"{problems.file}: its tracks need more than the limit of {MAX_INTERPOLATED_BOXES:,} "
                        "interpolated boxes. Export it again from CVAT, which writes the box of every frame."
                    )
                for number in between:
                    weight = (number - start) / (end - start)
                    box = [a + (b - a) * weight for a, b in zip(first.box, last.box, strict=True)]
                    frames[number].boxes.append(first._replace(box=box))
        if visible and numbers and max(shapes) in visible and max(shapes) < numbers[-1]:
            unfinished.append(f"track {position} ({track.get('label')}) ends in frame {max(shapes)}")
        for number in sorted(visible):
            missing = ImageRecord(f"frame_{number:06}", [], size, subset)
            frames.setdefault(number, missing).boxes.append(records[number])
    problems.add(
        "unfinished_track",
        "tracks end without being marked as outside, and the later frames do not get their boxes",
        unfinished,
        "If the objects are still there, export it again from CVAT, which writes the box of every frame.",
    )
    return [frames[number] for number in sorted(frames)]


def _frame_number(shape: Element, file: str) -> int:
    number = parse_number(shape.get("frame"))
    if not (number.is_integer() and 0 <= number < 1e9):
        raise InputError(f"{file}: a track has the frame number {shape.get('frame')!r:.60}. Export it again.")
    return int(number)


def _find_frames(listing: FileListing, file: str, subset: str, meta: Element, problems: ProblemList) -> dict[int, str]:
    """Return the image of each frame number, relative to the folder of `file`. The XML does not name the images."""
    base = posixpath.dirname(file)
    images: list[str] = []
    for folder in (f"images/{subset}", "images", subset, "", "../images", ".."):
        prefix = f"{posixpath.normpath(posixpath.join(base, folder))}/".removeprefix("./")
        if images := [image for image in listing.images if image.startswith(prefix)]:
            break
    if not images:
        raise InputError(
            f'{problems.file}: the frames of its video were not found. Export it again with "Save images" turned on.'
        )
    images = [posixpath.relpath(image, base or ".") for image in images]
    numbered = {int(match[1]): image for image in images if (match := _FRAME_NAME.fullmatch(stem_of(image)))}
    start, stop, count = (parse_number(meta.findtext(key)) for key in ("start_frame", "stop_frame", "size"))
    # ffmpeg numbers frames from 1, and CVAT from 0.
    is_from_one = not start > 0 and len(numbered) == count and sorted(numbered) == list(range(1, len(numbered) + 1))
    if numbered and not is_from_one:
        return {number: image for number, image in numbered.items() if not (number < start or number > stop)}
    if len(images) != count or start > 0 or "step" in meta.findtext("frame_filter", "").replace("step=1", ""):
        raise InputError(
            f"{problems.file}: its frames are not named frame_000000 and so on, so the tracks cannot be matched to "
            'them. Export it as "CVAT for images", or with "Save images" turned on.'
        )
    ordered = sorted(images, key=lambda image: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), image))
    problems.add(
        "frame_order",
        "the images are not named as CVAT names frames, and are matched to the frames in the order of their names",
        [f"frame 0 is {ordered[0]}"],
        "Look at the boxes with `check --output DIR`.",
    )
    return dict(enumerate(ordered))


FORMAT = RecordFormat("CVAT XML", (".xml",), _recognizes, _parse, _has_subsets, exif_rule="declared size")
