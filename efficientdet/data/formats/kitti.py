"""KITTI's object labels, as CVAT, FiftyOne and NVIDIA TAO write them too.

A row is the class, truncation, occlusion, viewing angle, the corners in pixels, seven 3D values and maybe a score.
"""

from collections.abc import Sequence
from functools import partial

from efficientdet.common.files import read_text
from efficientdet.data.formats.raw_annotations import parse_number
from efficientdet.data.formats.record_format import RecordFormat
from efficientdet.data.formats.records import BoxRecord, Document, label_of
from efficientdet.data.formats.split_folders import group_by_split
from efficientdet.data.formats.text_labels import are_numbers, has_rows, read_image_record
from efficientdet.data.index.file_listing import FileListing, infer_split, is_named_as_split, stem_key, stem_of
from efficientdet.data.index.problems import ProblemList

_NUM_VALUES = 14  # after the class, without a score


def _parse_row(fields: list[str], line: int) -> BoxRecord | None:
    """A class may have several words, and the last may be a number, so the values must also make sense."""
    fitting = []
    for start in range(len(fields) - _NUM_VALUES, max(0, len(fields) - _NUM_VALUES - 2), -1):
        values = [parse_number(field) for field in fields[start:]]
        name = " ".join(fields[:start])
        box = values[3:7]
        # YOLO's polygons are within 0 to 1, and a row of KITTI's tracking labels starts with two numbers.
        is_other = are_numbers([parse_number(fields[0])]) and (start > 1 or max(box) <= 2)
        if are_numbers(values) and values[1] in (-1, 0, 1, 2, 3) and not is_other:
            fitting.append(BoxRecord(label_of(name), box, line))
    has_area = (each for each in fitting if each.box and each.box[0] < each.box[2] and each.box[1] < each.box[3])
    return next(has_area, fitting[0] if fitting else _parse_short_row(fields, line))


def _parse_short_row(fields: list[str], line: int) -> BoxRecord | None:
    """Converters for 2D detectors leave out some or all of the 3D values, or write the occlusion as a fraction."""
    values = [parse_number(field) for field in fields[1:]]
    if not 7 <= len(values) <= _NUM_VALUES or are_numbers([parse_number(fields[0])]) or not are_numbers(values):
        return None
    is_kitti = max(values[:2]) <= 3 and max(values[3:7]) > 2
    return BoxRecord(label_of(fields[0]), values[3:7], line) if is_kitti else None


def _parse(listing: FileListing, file: str) -> Document:
    image = read_image_record(listing, file, _parse_row)
    problems = ProblemList(listing.full_path(file))
    regions = []
    for index, each in enumerate(image.boxes):
        if each.label.lower() == "dontcare":
            image.boxes[index] = each._replace(label="", crowd=True, of_every_class=True)
            regions.append(f"{file}, line {each.position}")
    problems.add("dont_care", "DontCare regions are crowd regions of every class", regions, severity="note")
    return Document([image], position_name="line", problems=problems)


def _divide(listing: FileListing, files: Sequence[str]) -> dict[str, list[str]]:
    """KITTI has no validation folder, so people divide training/ with ImageSets/train.txt and val.txt."""
    groups = group_by_split(listing, files)
    if "val" in groups:
        return groups
    lists = sorted(filter(is_named_as_split, listing.files(".txt")), key=lambda file: stem_of(file) != "train")
    split_of: dict[str, str] = {}
    for split in ("val", "train"):
        for file in [each for each in lists if infer_split(stem_of(each)) == split][:1]:
            for line in read_text(listing.root / file).splitlines():
                split_of.setdefault(stem_key(line.strip()), split)
    rest = groups.get("train") or groups.get("all") or []
    val = [file for file in rest if split_of.get(stem_key(file)) == "val"]
    if not val:
        return groups
    default = "unlisted" if "train" in split_of.values() else "train"
    divided = {name: group for name, group in groups.items() if group is not rest}
    for file in rest:
        divided.setdefault(split_of.get(stem_key(file), default), []).append(file)
    return divided


FORMAT = RecordFormat(
    "KITTI", (".txt",), partial(has_rows, parse_row=_parse_row), _parse, always_per_image=True, divide=_divide
)
