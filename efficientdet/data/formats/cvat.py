"""CVAT's XML: "CVAT for images" has the shapes of each `<image>`, and "CVAT for video" those of each `<track>`."""

import bisect
import re
from itertools import pairwise
from xml.etree.ElementTree import Element

from efficientdet.data.formats.cvat_video import FrameFinder, Video, find_videos
from efficientdet.data.formats.raw_annotations import bounding_box, is_true, parse_number
from efficientdet.data.formats.record_format import RecordFormat
from efficientdet.data.formats.records import BoxRecord, Document, ImageRecord, ellipse_box, label_of, merge_parts
from efficientdet.data.formats.xml_files import read_xml
from efficientdet.data.index.file_listing import FileListing
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError

MAX_INTERPOLATED_BOXES = 2_000_000  # CVAT's own exports list every frame, and need none.
_SHAPES = ("box", "polygon", "ellipse", "mask", "cuboid", "polyline", "points", "skeleton")
_LABEL_TYPES_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton")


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
    videos = find_videos(root, problems.file)
    finder = FrameFinder(listing, file, videos)
    for video in videos:
        images += _parse_video(root, video, finder.find(video, problems), problems)
    unused = [f"the tag {each.get('label')}" for each in root.iter("tag")]
    unused += [f"the attribute {each.get('name')}" for each in root.iter("attribute") if each.get("name")]
    message = "a shape's label is its class, and other values are not used"
    problems.add("unused_value", message, dict.fromkeys(unused), severity="note")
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


def _parse_video(root: Element, video: Video, names: dict[int, str], problems: ProblemList) -> list[ImageRecord]:
    """Return every frame, whose images are `names`. One that no track crosses is a background image."""
    subset = video.subset
    size = [
        parse_number(video.meta.findtext(path) or root.findtext(f"meta/{path}"))
        for path in ("original_size/width", "original_size/height")
    ]
    frames = {number: ImageRecord(name, [], size, subset) for number, name in names.items()}
    numbers = sorted(frames)
    num_interpolated = 0
    unfinished = []
    for position, track in enumerate(video.tracks, 1):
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
                    turn = (last.rotation - first.rotation + 180) % 360 - 180  # CVAT turns the shorter way.
                    frames[number].boxes.append(first._replace(box=box, rotation=first.rotation + turn * weight))
        if visible and numbers and max(shapes) in visible and max(shapes) < numbers[-1]:
            unfinished.append(f"track {position} ({track.get('label')}) ends in frame {max(shapes)}")
        if not video.is_alone and visible and not (numbers[0] <= min(visible) and max(visible) <= numbers[-1]):
            raise InputError(
                f"{problems.file}: a track of the task {video.meta.findtext('name')!r:.100} has frames outside of "
                f'that task\'s, which are {numbers[0]} to {numbers[-1]}. Export the project as "CVAT for images".'
            )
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


FORMAT = RecordFormat("CVAT XML", (".xml",), _recognizes, _parse, _has_subsets, exif_rule="declared size")
