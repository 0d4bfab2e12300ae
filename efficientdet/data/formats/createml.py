"""Apple's Create ML JSON, as Roboflow and labelImg write it too. A box is its center and size, in pixels."""

import re

from efficientdet.common.files import read_text
from efficientdet.data.formats.json_files import as_objects, first_value, numbers_of, parse_json
from efficientdet.data.formats.record_format import RecordFormat
from efficientdet.data.formats.records import BoxRecord, Document, ImageRecord, label_of
from efficientdet.data.index.file_listing import FileListing

_IMAGE_KEYS = ("image", "imagefilename", "imageFilename", "imageFileName")


def _recognizes(head: str) -> bool:
    patterns = (r"^\s*\[", r'"coordinates"\s*:\s*\{', r'"annotations?"\s*:\s*\[', r'(?i)"image(filename)?"\s*:')
    return all(re.search(pattern, head) for pattern in patterns)


def _parse(listing: FileListing, file: str) -> Document:
    path = listing.root / file
    images = []
    for entry in as_objects(parse_json(read_text(path), path), path, "the file"):
        image = ImageRecord(str(first_value(entry, *_IMAGE_KEYS) or ""))
        annotations = as_objects(first_value(entry, "annotations", "annotation"), path, "`annotations`")
        for position, annotation in enumerate(annotations, 1):
            x, y, width, height = numbers_of(annotation.get("coordinates"), "x", "y", "width", "height")
            box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
            image.boxes.append(BoxRecord(label_of(annotation.get("label")), box, position))
        images.append(image)
    return Document(images)


FORMAT = RecordFormat("CreateML", (".json",), _recognizes, _parse)
