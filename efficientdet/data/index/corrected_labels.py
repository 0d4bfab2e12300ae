"""Finding the labels that the user has corrected, in a dataset that `predict` or `select` wrote.

Such a dataset may have its labels in two formats, and a labeling tool may add a third. A tool changes only one of them.
"""

from pathlib import Path

from efficientdet.common.files import read_text
from efficientdet.data.formats import RECORD_FORMATS, coco, voc, yolo
from efficientdet.data.formats.raw_annotations import AnnotationSource
from efficientdet.data.index.file_listing import FileListing
from efficientdet.data.index.prediction_folder import LABEL_HASHES, label_hashes
from efficientdet.errors import InputError

_FINDERS_OF_WRITTEN = {"coco": coco.find, "yolo": yolo.find_with_yaml}


def find_corrected(folder: Path, listing: FileListing) -> list[AnnotationSource]:
    """Return the splits of the format that has changed since `predict` wrote `folder`, whose files are in `listing`.

    There are none if no format has changed, or if `predict` did not write the folder.

    Raises:
        InputError: Several formats have changed.
    """
    if not (folder / LABEL_HASHES).is_file():
        return []
    written = read_text(folder / LABEL_HASHES).split()
    finders = [_FINDERS_OF_WRITTEN[name] for name, hashed in label_hashes(folder).items() if hashed not in written]
    finders += [voc.find, *(each.find for each in RECORD_FORMATS)]
    changed = [sources for find in finders if (sources := find(listing))]
    if len(changed) > 1:
        formats = " and ".join(sources[0].layout for sources in changed)
        raise InputError(
            f"{folder}: its labels were changed in several formats ({formats}), and only one can be read. Instead of "
            "the folder, give an annotation file of that format, or data.yaml for YOLO."
        )
    return changed[0] if changed else []
