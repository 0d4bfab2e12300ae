"""CSV files with a row for each box, as TensorFlow, Roboflow, Open Images, Kaggle and spreadsheets write them."""

import csv
import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from efficientdet.common.files import read_text
from efficientdet.data.formats.csv_columns import (
    MAX_TITLE_ROWS,
    BoxColumns,
    Columns,
    column_key,
    find_columns,
    read_rows,
)
from efficientdet.data.formats.raw_annotations import NAN_BOX, BoxFormat, bounding_box, is_true, parse_number
from efficientdet.data.formats.record_format import RecordFormat
from efficientdet.data.formats.records import DEFAULT_CLASS, BoxRecord, Document, ImageRecord, label_of
from efficientdet.data.images.image_io import IMAGE_SUFFIXES
from efficientdet.data.index.file_listing import (
    SNIFF_BYTES,
    FileListing,
    infer_split,
    normalize_path,
    stem_key,
    stem_of,
    suffix_of,
)
from efficientdet.data.index.problems import ProblemList
from efficientdet.errors import InputError

_NO_VALUE = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "[]", "no_box"})
_TOTALS = ("total", "totals", "grand total")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_KEYED_NUMBER = re.compile(rf"""["'](x|y|w|h)(?:idth|eight)?["']\s*:\s*({_NUMBER.pattern})""")
_KEYED_CORNER = re.compile(rf"""["']([xy])_?(min|max|1|2)["']\s*:\s*({_NUMBER.pattern})""")
_ANGLE_COLUMN = re.compile(r"(bbox|box)?(angle|rotation|theta|rot)(deg|degrees|rad|radians)?")
_OPEN_IMAGES_CLASS = re.compile(r'(?m)^"?/[mg]/\w+"?,')


def _is_open_images(columns: Columns) -> bool:
    return {"imageid", "labelname"} <= set(columns.header) and columns.box_kind == "corners"


def _has_subsets(head: str) -> bool:
    return (columns := find_columns(head)) is not None and "subset" in columns.others


def _has_scores(head: str) -> bool:
    """Such a file usually holds a model's detections."""
    return (columns := find_columns(head)) is not None and "score" in columns.others and not _is_open_images(columns)


def _parse(listing: FileListing, file: str) -> Document:
    path = listing.root / file
    text = read_text(path)
    if (columns := find_columns(text[:SNIFF_BYTES])) is None:
        raise InputError(f"{path}: needs a header with columns such as filename, class, xmin, ymin, xmax and ymax.")
    # Open Images has one file for millions of images, and people download only those of some classes.
    downloaded = {stem_key(image) for image in listing.images} if _is_open_images(columns) else None
    class_names = _open_images_classes(listing) if _is_open_images(columns) else {}
    absent: dict[str, None] = {}
    images: dict[tuple[str, str], ImageRecord] = {}
    unknown_splits: dict[str, None] = {}
    without_box = []
    for line, row in _data_rows(path, text, columns):
        name = row[columns.image]
        boxes = _boxes(row, columns)
        if not name and boxes:
            raise InputError(f"{path}, line {line}: has a box, but no image. Put the image's name in every row.")
        if downloaded and stem_key(name) not in downloaded:
            absent[name] = None
        elif name:
            cells = {role: row[index] for role, index in columns.others.items()}
            subset = infer_split(cells.get("subset", "")) or ""
            if cells.get("subset") and not subset:
                unknown_splits[cells["subset"]] = None
            if not boxes and columns.label is not None and row[columns.label].lower() not in _NO_VALUE:
                without_box.append(f"line {line} ({row[columns.label]:.60})")
            if (name, subset) not in images:
                size = parse_number(cells.get("width")), parse_number(cells.get("height"))
                images[name, subset] = ImageRecord(name, [], size, subset)
            label = DEFAULT_CLASS if columns.label is None else _label(row[columns.label], class_names)
            crowd, difficult = is_true(cells.get("crowd")), is_true(cells.get("difficult"))
            images[name, subset].boxes += [BoxRecord(label, box, line, 0, crowd, difficult) for box in boxes]
    problems = ProblemList(str(path))
    problems.add("not_downloaded", "images of Open Images that are not in the folder are left out", absent, "", "note")
    if columns.label is None:
        message = f"there is no class column, so all boxes have the class {DEFAULT_CLASS!r}"
        problems.add("no_categories", message, [file], "To give them classes, add a column named class.")
    problems.add(
        "unknown_split",
        "values in the split column name no split, so their rows are trained on only if no row says train",
        unknown_splits,
        "Write train, val or test.",
    )
    problems.add("no_box", "rows have a class but no box, and only list their image", without_box, severity="note")
    angles = [name for name in columns.unused if _ANGLE_COLUMN.fullmatch(column_key(name))]
    message = "the boxes are not rotated by this column, whose unit and center are unknown"
    problems.add("unused_angle", message, angles, "Give a rotated box as x1, y1, x2, y2, x3, y3, x4, y4.")
    problems.add("unused_value", "columns are not used", columns.unused, severity="note")
    records = list(images.values())
    box_format = _convert_boxes(records, columns, problems)
    return Document(records, box_format, list(class_names.values()), position_name="line", problems=problems)


def _data_rows(path: Path, text: str, columns: Columns) -> Iterator[tuple[int, list[str]]]:
    """Yield each line number and row, padded to the header's length. Blank rows, remarks and totals are left out."""
    width = len(columns.header)
    line = 0
    try:
        for line, row in islice(read_rows(text, columns.delimiter), columns.first_row, None):
            is_remark = len(row) == 1 and suffix_of(row[0]) not in IMAGE_SUFFIXES
            is_remark |= bool(row) and (
                row[min(columns.image, len(row) - 1)].lower() in _TOTALS
                or (row[0].startswith("#") and not any(row[1:]))
            )
            row += [""] * (width - len(row))
            if not any(row) or is_remark or column_key(row[columns.box[0]]) == columns.header[columns.box[0]]:
                continue  # Files that were joined repeat their header.
            if any(row[width:]):
                raise InputError(
                    f"{path}, line {line}: has {len(row)} cells, but the header has {width}. "
                    f"Put a value that contains {columns.delimiter!r} in double quotes."
                )
            if "\n" in row[columns.image] or (columns.label is not None and row[columns.label].count("\n") > 1):
                raise InputError(f"{path}, line {line}: a cell runs over several rows. Close its double quotes.")
            yield line, row
    except csv.Error as error:
        raise InputError(f"{path}, after line {line}: not valid CSV ({error}). Check its double quotes.") from error


def _label(cell: str, class_names: dict[str, str]) -> str:
    # pandas writes the integers of a column that has empty cells as 1.0.
    return class_names.get(cell) or label_of(re.sub(r"^([0-9]+)\.0$", r"\1", cell))


def _boxes(row: list[str], columns: Columns) -> list[list[float]]:
    """Return the four numbers of each box in `row`. The row of a background image has none."""
    cells = [row[index] for index in columns.box]
    if all(cell.lower() in _NO_VALUE for cell in cells):
        return []
    if columns.box_kind == "four corners":
        return [list(bounding_box([parse_number(cell) for cell in cells if cell]))]
    if columns.box_kind != "one cell":
        return [[parse_number(cell) for cell in cells]]
    if "{" in cells[0]:
        return [_keyed_box(each) for each in cells[0].split("{")[1:]]
    boxes = (_NUMBER.findall(each) for each in re.split(r"[])]\s*,\s*[\[(]|;(?=\S+ +\S)", cells[0]))
    return [list(map(float, numbers)) if len(numbers) == 4 else list(NAN_BOX) for numbers in boxes]


def _keyed_box(text: str) -> list[float]:
    """Return the xywh box in `text`, a dict with x, y, width and height or with two corners."""
    corners = {(axis, end in ("max", "2")): float(value) for axis, end, value in _KEYED_CORNER.findall(text)}
    if len(corners) == 4:
        x, y = corners["x", False], corners["y", False]
        return [x, y, corners["x", True] - x, corners["y", True] - y]
    values = dict(_KEYED_NUMBER.findall(text))
    return [parse_number(values.get(key)) for key in "xywh"]


def _convert_boxes(images: list[ImageRecord], columns: Columns, problems: ProblemList) -> BoxFormat:
    """Bring the boxes into a `BoxFormat`, in place. A header gives no unit, but no box in pixels is within 0 to 1."""
    boxes = [each.box for image in images for each in image.boxes if each.box]
    for box in boxes if columns.in_percent else ():
        box[:] = (value / 100 for value in box)
    is_normalized = columns.in_percent or sum(max(box) <= 1.01 for box in boxes if any(box)) > sum(map(any, boxes)) / 2
    first_column = columns.header[columns.box[0]]
    kind: BoxColumns = (
        "corners" if first_column == "boxesstring" or columns.box_kind == "four corners" else columns.box_kind
    )
    if is_normalized and (kind == "one cell" or re.fullmatch("(b?box|roi)?x", first_column)):
        kind = _guess_box_kind(boxes, columns, problems)
    elif not is_normalized and kind in ("corner and size", "one cell"):
        return "xywh"
    for box in boxes:
        box[:] = _to_corners(box, kind)
    return "normalized xyxy" if is_normalized else "xyxy"


def _to_corners(box: list[float], kind: BoxColumns) -> list[float]:
    x, y, width, height = box
    if kind == "center and size":
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    return box if kind == "corners" else [x, y, x + width, y + height]


def _guess_box_kind(boxes: list[list[float]], columns: Columns, problems: ProblemList) -> BoxColumns:
    """Return the reading that keeps most of the normalized `boxes` in their images. YOLO's x and y are a center."""

    def count_inside(kind: BoxColumns) -> int:
        corners = (_to_corners(box, kind) for box in boxes)
        return sum(-0.01 <= x1 < x2 <= 1.01 and -0.01 <= y1 < y2 <= 1.01 for x1, y1, x2, y2 in corners)

    kinds: list[BoxColumns] = ["corner and size", "center and size"]
    if columns.box_kind == "one cell":
        kinds.insert(0, "corners")  # Sizes are rarely all larger than the positions.
    counts = {kind: count_inside(kind) for kind in kinds}
    best = max(counts, key=counts.__getitem__)
    is_clear = all(count < 0.95 * counts[best] for kind, count in counts.items() if kind != best)
    problems.add(
        "box_columns",
        "the header does not say what a box's four fractions are, so the reading that fits the images best is used",
        [best],
        "To choose, name the columns left, top, width, height or x_center, y_center, width, height.",
        "note" if is_clear else "warning",
    )
    return best


def refuse_unknown_columns(listing: FileListing, files: Iterable[str]) -> None:
    """Raise InputError if one of the CSV `files` of `listing` names its images, but has unknown columns."""
    names = {normalize_path(posixpath.basename(image)) for image in listing.images}
    names |= {stem for stem in map(stem_of, names) if not _NUMBER.fullmatch(stem)}  # Any table has the number 1.
    for file in files:
        header, *lines = listing.head(file).splitlines()[:MAX_TITLE_ROWS] or [""]
        rows = (re.split(r'[,;\t|"/\\]', line) for line in lines if len(_NUMBER.findall(line)) >= 4)
        if any(normalize_path(cell.strip()) in names for row in rows for cell in row):
            raise InputError(
                f"{listing.full_path(file)}: no annotations were found, and its header is not known: {header!r:.200}. "
                "If it has the boxes, name its columns filename, class, xmin, ymin, xmax and ymax."
            )


def _open_images_classes(listing: FileListing) -> dict[str, str]:
    """Return the display name of each class id, such as /m/01g317, from class-descriptions-boxable.csv or its like."""
    files = [
        file
        for file in listing.files(".csv")
        if "class" in posixpath.basename(file).lower() and _OPEN_IMAGES_CLASS.search(listing.head(file))
    ]
    if not files:
        return {}
    path = listing.root / min(files, key=lambda file: "boxable" not in file)
    try:
        rows = [row for _, row in read_rows(read_text(path), ",") if len(row) > 1]
    except csv.Error as error:
        raise InputError(f"{path}: not valid CSV ({error}). Download it again.") from error
    return {row[0]: label_of(row[1]) for row in rows if row[0].startswith("/")}


FORMAT = RecordFormat(
    "CSV", (".csv", ".tsv"), lambda head: find_columns(head) is not None, _parse, _has_subsets, _has_scores
)
