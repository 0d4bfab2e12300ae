"""Finding the delimiter of a CSV file of boxes, and what each of its columns means."""

import csv
import io
import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from efficientdet.data.formats.raw_annotations import parse_number
from efficientdet.data.images.image_io import IMAGE_SUFFIXES
from efficientdet.data.index.file_listing import suffix_of

MAX_TITLE_ROWS = 20  # above the header

BoxColumns = Literal["corners", "corner and size", "center and size", "one cell", "four corners"]

# The names are as `column_key` spells them, the most specific one first.
_IMAGE = (
    "filename imagefilename imagename imagepath filepath imagefile imgname imgpath imgfile fname image file path img "
    "photo picture imageurl imageid imgid frame patientid id name"
)
_CLASS = (
    "classname categoryname displayname labelname class label category objectclass objectname species tag classes "
    "annotationtag labels object name type classid categoryid labelid cls"
)
_SIZES = ("w h", "width height")
_BOXES: list[tuple[BoxColumns, str]] = [
    *(("four corners", each) for each in ("x1 y1 x2 y2 x3 y3 x4 y4", "x0 y0 x1 y1 x2 y2 x3 y3")),
    *(("corners", each) for each in ("xmin ymin xmax ymax", "minx miny maxx maxy", "x1 y1 x2 y2", "x0 y0 x1 y1")),
    *(("corners", each) for each in ("left top right bottom", "xtl ytl xbr ybr")),
    ("corners", "upperleftcornerx upperleftcornery lowerrightcornerx lowerrightcornery"),
    *(
        ("center and size", f"{center} {size}")
        for center in ("xcenter ycenter", "centerx centery", "xcentre ycentre", "centrex centrey", "cx cy", "xc yc")
        for size in _SIZES
    ),
    *(
        ("corner and size", f"{corner} {size}")
        for corner in ("x y", "xmin ymin", "left top", "x1 y1", "x0 y0")
        for size in _SIZES
    ),
    *(("one cell", each) for each in ("bbox", "bboxes", "boxes", "box", "boundingbox", "boxesstring")),
]
_OTHERS = {
    "width": "imagewidth imgwidth imgw width",
    "height": "imageheight imgheight imgh height",
    "crowd": "iscrowd isgroupof",
    "difficult": "difficult",
    "subset": "split subset set",
    "score": "score confidence conf",
}
# Files without a header, by the kind of each cell: an image (i), a number (n) or other text (t).
_HEADERLESS = {
    "innnn[tn]": "filename xmin ymin xmax ymax class",  # Keras RetinaNet
    "innnntnn": "filename xmin ymin xmax ymax class width height",  # SKU-110K
    "inntnnnn": "filename width height class xmin ymin xmax ymax",  # TensorFlow
    "[tn]nnnninn": "class x y w h filename width height",  # makesense.ai
}


class Columns(NamedTuple):
    """The structure of a CSV file. Columns are given by their index."""

    delimiter: str
    first_row: int  # the index of the first row after the header
    header: list[str]  # from `column_key`
    image: int
    label: int | None
    box_kind: BoxColumns
    box: list[int]
    others: dict[str, int]  # by the keys of _OTHERS
    in_percent: bool  # The header gives % as the unit of the box.
    unused: list[str]  # the names of the other columns


def read_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each row of `text`. Raise csv.Error if it is invalid."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        yield reader.line_num, [cell.strip() for cell in row]


def column_key(cell: str) -> str:
    """Return the header `cell` in lower case, without punctuation or a unit in brackets."""
    return re.sub(r"\([^()]*\)|\[[^][]*]|[\W_]", "", cell.lower())


def find_columns(head: str) -> Columns | None:
    """Return the structure of the file that starts with `head`, or None if it is not a table of boxes."""
    for delimiter in ",;\t|":
        try:
            rows = [row for _, row in islice(read_rows(head, delimiter), MAX_TITLE_ROWS + 1)]
        except csv.Error:
            continue
        for number, row in enumerate(rows):
            if columns := _match_header(row, delimiter, number + 1):
                return columns
        # An unknown header may put its columns in any order, so the first row must already be data.
        filled = [kinds for row in rows if (kinds := "".join(map(_kind_of_cell, row)).rstrip("-"))]
        first_box = next((kinds for kinds in filled if kinds != "i"), "")
        for pattern, header in _HEADERLESS.items():
            if re.fullmatch(pattern, first_box):
                return _match_header(header.split(), delimiter, 0)
    return None


def _kind_of_cell(cell: str) -> str:
    if suffix_of(cell) in IMAGE_SUFFIXES:
        return "i"
    return "-" if not cell else "t" if math.isnan(parse_number(cell)) else "n"


def _match_header(cells: list[str], delimiter: str, first_row: int) -> Columns | None:
    header = list(map(column_key, cells))
    free = {key: index for index, key in reversed(list(enumerate(header)))}
    _separate_sizes(header, free)

    def take(names: str) -> int | None:
        return next((free.pop(name) for name in names.split() if name in free), None)

    for box_kind, names in _BOXES:
        # With bbox_width for the box, a plain width is the image's.
        spellings = [[name + each for name in ("bbox", "box", "roi", "")] for each in names.split()]
        keys = [next((each for each in options if each in free), "") for options in spellings]
        if all(keys):
            box = [free.pop(key) for key in keys]
            # AutoML's header names each coordinate twice, once for each corner that has it. pandas adds .1 to a name.
            corners = [index for index, key in enumerate(header) if key.removesuffix("1") in keys]
            if keys[0] == "xmin" and "".join(header[index][0] for index in corners) == "xyxyxyxy":
                box_kind, box = "four corners", corners
            if (image := take(_IMAGE)) is None:
                return None
            others = {role: index for role, each in _OTHERS.items() if (index := take(each)) is not None}
            in_percent = "%" in cells[box[0]]
            label = take(_CLASS)
            used = {image, label, *box, *(index for role, index in others.items() if role != "score")}
            unused = [cell for index, cell in enumerate(cells) if header[index] and index not in used]
            return Columns(delimiter, first_row, header, image, label, box_kind, box, others, in_percent, unused)
    return None


def _separate_sizes(header: list[str], free: dict[str, int]) -> None:
    """If `header` has two widths and heights, the box's follow its y column, and the others are the image's."""
    y_column = next((free[key] for key in ("y", "ymin", "top", "ycenter", "centery", "cy") if key in free), 0)
    for name in ("width", "height"):
        indices = [index for index, key in enumerate(header) if key in (name, f"{name}1")]  # pandas writes width.1.
        if len(indices) == 2:
            free[name], free[f"image{name}"] = indices if indices[0] > y_column else reversed(indices)
