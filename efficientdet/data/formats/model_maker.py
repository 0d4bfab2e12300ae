"""The CSV of TFLite Model Maker and Google's AutoML. It has no header, and its boxes are fractions of the image.

A row is `set,path,label,x1,y1,,,x2,y2,,`. The empty cells may hold the other two corners, and the set may be missing.
"""

import csv
import math
from itertools import islice

from efficientdet.common.files import read_text
from efficientdet.data.formats.csv_columns import MAX_TITLE_ROWS, read_rows
from efficientdet.data.formats.raw_annotations import NAN_BOX, bounding_box, parse_number
from efficientdet.data.formats.record_format import RecordFormat
from efficientdet.data.formats.records import BoxRecord, Document, ImageRecord, label_of
from efficientdet.data.images.image_io import IMAGE_SUFFIXES
from efficientdet.data.index.file_listing import FileListing, infer_split, suffix_of
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError


def _find_delimiter(head: str) -> str | None:
    """Return the delimiter with which the start of a file has rows of this format."""
    for delimiter in ",;\t|":
        try:
            rows = [row for _, row in islice(read_rows(head, delimiter), 10 * MAX_TITLE_ROWS)]
        except csv.Error:
            continue
        rows = [cells for cells in map(_with_set, rows) if any(cells[3:])]
        boxes = [_box(cells[3:]) for cells in rows]
        # Without a set, only fractions tell this format from other tables of eight numbers.
        has_set = any(infer_split(cells[0]) for cells in rows)
        fitting = [box for box in boxes if box is not NAN_BOX and (has_set or max(box) < 2)]
        if len(fitting) > len(boxes) / 2:
            return delimiter
    return None


def _with_set(row: list[str]) -> list[str]:
    """Return the cells of `row` from its set on, or none if it names no image."""
    for cells in (row, ["", *row]):
        if len(cells) > 1 and suffix_of(cells[1]) in IMAGE_SUFFIXES:
            return cells
    return []


def _box(cells: list[str]) -> list[float]:
    """Return the xyxy box of the eight `cells`. Spreadsheets drop empty cells at the end."""
    filled = "".join("x" if cell else "-" for cell in cells).rstrip("-")
    numbers = [parse_number(cell) for cell in cells if cell]
    if filled not in ("xx--xx", "xxxxxxxx") or any(map(math.isnan, numbers)):
        return NAN_BOX
    return bounding_box(numbers)


def _parse(listing: FileListing, file: str) -> Document:
    path = listing.root / file
    text = read_text(path)
    delimiter = _find_delimiter(listing.head(file))
    if delimiter is None:
        raise InputError(f"{path}: needs rows such as TRAIN,a.jpg,cat,0.1,0.2,,,0.5,0.6,, as in Model Maker's CSV.")
    images: dict[tuple[str, str], ImageRecord] = {}
    unassigned, skipped = [], []
    try:
        for line, row in read_rows(text, delimiter):
            cells = _with_set(row)
            if not cells:
                skipped += [f"line {line}"] if any(row) else []
                continue
            set_name, name, label, *corners = [*cells, ""]
            if any("\n" in cell for cell in cells):
                raise InputError(f"{path}, line {line}: a cell runs over several rows. Close its double quotes.")
            split = infer_split(set_name)
            if split is None:
                unassigned.append(f"line {line}")
            image = images.setdefault((name, split or ""), ImageRecord(name, subset=split or ""))
            if label or any(corners):
                image.boxes.append(BoxRecord(label_of(label), _box(corners), line))
    except csv.Error as error:
        raise InputError(f"{path}: not valid CSV ({error}). Check its double quotes.") from error
    problems = ProblemList(str(path))
    problems.add("skipped_row", "rows that name no image file are skipped", skipped)
    if any(image.subset for image in images.values()):
        message = "rows whose set is not TRAIN, VALIDATION or TEST are trained on"
        problems.add("unknown_split", message, unassigned, severity="note")
        for image in images.values():
            image.subset = image.subset or "train"
    return Document(list(images.values()), "normalized xyxy", position_name="line", problems=problems)


FORMAT = RecordFormat(
    "Model Maker CSV", (".csv", ".tsv"), lambda head: _find_delimiter(head) is not None, _parse, lambda _: True
)
