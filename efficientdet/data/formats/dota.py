"""DOTA, which is also Roboflow's "YOLOv5 OBB". A row is four corners in pixels, the class, and maybe a difficulty."""

from functools import partial

from efficientdet.data.formats.raw_annotations import bounding_box, parse_number
from efficientdet.data.formats.record_format import RecordFormat
from efficientdet.data.formats.records import BoxRecord, Document, label_of
from efficientdet.data.formats.text_labels import are_numbers, has_rows, read_image_record
from efficientdet.data.index.file_listing import FileListing
from efficientdet.data.index.problems import ProblemList


def _parse_row(fields: list[str], line: int) -> BoxRecord | None:
    corners = [parse_number(field) for field in fields[:8]]
    words = fields[8:]
    if not words or not are_numbers(corners):
        return None
    difficulty = parse_number(words[-1]) if len(words) > 1 else None
    has_difficulty = difficulty in (0, 1, 2)
    name = words[:-1] if has_difficulty else words
    # A class may be a number. YOLO's rows have only numbers too, but all after the first are small.
    if are_numbers([parse_number(name[0])]) and not (has_difficulty and len(name) == 1 and max(corners[1:]) > 2):
        return None
    return BoxRecord(label_of(" ".join(name)), bounding_box(corners), line, difficult=difficulty in (1, 2))


def _parse(listing: FileListing, file: str) -> Document:
    image = read_image_record(listing, file, _parse_row)
    problems = ProblemList(listing.full_path(file))
    message = "files give each object as four corners, and the axis-aligned box around them is used"
    problems.add("turned_box", message, [file] if image.boxes else [], severity="note")
    return Document([image], position_name="line", problems=problems)


FORMAT = RecordFormat("DOTA", (".txt",), partial(has_rows, parse_row=_parse_row), _parse, always_per_image=True)
