"""What KITTI and DOTA share: one text file per image, with a row for each object, in a folder beside the images."""

import math
import posixpath
import re
from collections.abc import Callable

from efficientdet.common.files import read_text
from efficientdet.data.formats.raw_annotations import NAN_BOX
from efficientdet.data.formats.records import BoxRecord, ImageRecord
from efficientdet.data.formats.yolo_rows import MAX_LABEL_BYTES, split_fields
from efficientdet.data.index.file_listing import FileListing, without_suffix

_ROWS_SNIFFED = 20
_HEADER = re.compile(r"\W{0,3}[^\W\d][\w ]{0,30}\W?:")  # such as DOTA's `gsd:0.15`
# The folder of the labels, up to its last part that is named so, and the camera's number in KITTI's label_2.
_LABEL_FOLDER = re.compile(r"(?i)(.*/)?(?:label(_\d+)|label[^/]*|ann[^/]*)(?=/)")

RowParser = Callable[[list[str], int], BoxRecord | None]  # takes a row's fields and line; None if it is no such row


def has_rows(head: str, parse_row: RowParser) -> bool:
    """Return whether `parse_row` reads at least half of the first rows of `head`, the start of a file."""
    rows = _parse_rows("\n".join(head.splitlines()[:_ROWS_SNIFFED]), parse_row)
    return 0 < len(rows) <= 2 * sum(row.box is not NAN_BOX for row in rows)


def read_image_record(listing: FileListing, file: str, parse_row: RowParser) -> ImageRecord:
    """Return the image of the label `file` of `listing`, with a box for each of its rows that `parse_row` reads."""
    image = without_suffix(file)
    labels = _LABEL_FOLDER.match(image)
    if labels:
        image = (labels[1] or "") + (f"image{labels[2]}" if labels[2] else "images") + image[labels.end() :]
    name = posixpath.relpath(f"/{image}", f"/{posixpath.dirname(file)}")
    if posixpath.dirname(image) not in listing.folders:
        name = ""
    return ImageRecord(name, _parse_rows(read_text(listing.root / file, MAX_LABEL_BYTES), parse_row))


def are_numbers(values: list[float]) -> bool:
    """Return whether none of `values`, which come from `parse_number`, is NaN."""
    return not any(map(math.isnan, values))


def _parse_rows(text: str, parse_row: RowParser) -> list[BoxRecord]:
    """A row that cannot be read gets a box that is reported as invalid."""
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        fields = split_fields(line)
        row = parse_row(fields, number)
        if row or (fields and not _HEADER.match(line)):
            rows.append(row or BoxRecord("", NAN_BOX, number))
    return rows
