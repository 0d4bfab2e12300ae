"""One module a format. Each has `find(tree) -> list[Source]`; to add a format, write one and list it here."""

from efficientdet.data.file_listing import FileListing
from efficientdet.data.formats import coco, voc, yolo
from efficientdet.data.formats.raw_annotations import AnnotationSource

FINDERS = (coco.find, yolo.find_described, voc.find, yolo.find_bare, coco.find_any_json)


def find_sources(tree: FileListing) -> list[AnnotationSource]:
    """The splits of the first format that the folder holds."""
    return next(filter(None, (find(tree) for find in FINDERS)), [])
