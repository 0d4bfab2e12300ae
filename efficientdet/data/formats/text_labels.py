"""What KITTI and DOTA share: one text file per image, with a row for each object, in a folder beside the images."""

import math
import posixpath
import re
from collections.abc import Callable

from efficientdet.common.files import read_text
from efficientdet.data.formats.raw_annotations import NAN_BOX
from efficientdet.data.formats.records import BoxRecord, ImageRecord
from efficientdet.data.formats.yolo_rows import MAX_LABEL_BYTES, split_fields
from efficientdet.data.index.file_listing import FileListing, is_named_as_split, without_suffix

_ROWS_SNIFFED = 20
_HEADER = re.compile(r"\W{0,3}[^\W\d][\w ]{0,30}\W?:")  # such as DOTA's `gsd:0.15`
_LABEL_FOLDER = re.compile(r"(?i)label(_\d+)|label.*|ann.*")  # The group is the camera's number in KITTI's label_2.

RowParser = Callable[[list[str], int], BoxRecord | None]  # takes a row's fields and line; None if it is no such row


def has_rows(head: str, parse_row: RowParser) -> bool:
    """Return whether `parse_row` reads at least half of the first rows of `head`, the start of a file."""
    rows = _parse_rows("\n".join(head.splitlines()[:_ROWS_SNIFFED]), parse_row)
    return 0 < len(rows) <= 2 * sum(row.box is not NAN_BOX for row in rows)


def read_image_record(listing: FileListing, file: str, parse_row: RowParser) -> ImageRecord:
    """Return the image of the label `file` of `listing`, with a box for each of its rows that `parse_row` reads."""
    folder, stem = posixpath.split(without_suffix(file))
    image_folder = next((each for each in _image_folders(folder) if each in listing.folders), None)
    name = "" if image_folder is None else posixpath.relpath(f"/{image_folder}/{stem}", f"/{folder}")
    return ImageRecord(name, _parse_rows(read_text(listing.root / file, MAX_LABEL_BYTES), parse_row))


def are_numbers(values: list[float]) -> bool:
    """Return whether none of `values`, which come from `parse_number`, is NaN."""
    return not any(map(math.isnan, values))


def _image_folders(label_folder: str) -> list[str]:
    """Return where the images may be, the most likely first. Each of DOTA's archives unpacks to a further folder."""
    parts = label_folder.split("/")
    mirrored, flat = [], []
    for depth, match in reversed(list(enumerate(map(_LABEL_FOLDER.fullmatch, parts)))):
        if match:
            images = [*parts[:depth], f"image{match[1]}" if match[1] else "images"]
            mirrored.append("/".join(images + parts[depth + 1 :]))
            if not any(map(is_named_as_split, parts[depth + 1 :])):  # The splits may use the same names.
                flat.append("/".join(images))
    return mirrored + flat or [label_folder]


def _parse_rows(text: str, parse_row: RowParser) -> list[BoxRecord]:
    """A row that cannot be read gets a box that is reported as invalid."""
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        fields = split_fields(line)
        row = parse_row(fields, number)
        if row or (fields and not _HEADER.match(line)):
            rows.append(row or BoxRecord("", NAN_BOX, number))
    return rows
