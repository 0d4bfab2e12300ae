"""One module a format. Each has `find(tree) -> list[Source]`; to add a format, write one and list it here."""

from efficientdet.data.readers import coco, voc, yolo
from efficientdet.data.records import Source
from efficientdet.data.tree import Tree

FINDERS = (coco.find, yolo.find_described, voc.find, yolo.find_bare, coco.find_any_json)


def find_sources(tree: Tree) -> list[Source]:
    """The splits of the first format that the folder holds."""
    return next(filter(None, (find(tree) for find in FINDERS)), [])
