"""The annotation formats. To add one, add a module with `find(listing) -> list[AnnotationSource]` and list it here."""

from efficientdet.data.file_listing import FileListing
from efficientdet.data.formats import coco, voc, yolo
from efficientdet.data.formats.raw_annotations import AnnotationSource

FINDERS = (coco.find, yolo.find_with_yaml, voc.find, yolo.find_without_yaml, coco.find_any_json)


def find_sources(listing: FileListing) -> list[AnnotationSource]:
    """Return the splits of the first format that is found in `listing`."""
    return next(filter(None, (find(listing) for find in FINDERS)), [])
