"""Finding COCO JSON files, as COCO itself, Roboflow, CVAT, Label Studio, FiftyOne and converters lay them out."""

import posixpath
import re
from collections import Counter
from functools import partial

from efficientdet.data.readers.coco_json import is_empty, read_coco
from efficientdet.data.records import Source
from efficientdet.data.tree import Tree, is_named_as_split, role_of, stem_of

MAX_FILES_SNIFFED = 200  # more JSON files than this in a folder are one an image, not one a split
_SNIFFED_BYTES = 1 << 16
_LAYOUT_OF_NAME = {"_annotations.coco": "Roboflow", "result": "Label Studio", "labels": "FiftyOne"}
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
_COCO_KEY = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')


def find(tree: Tree) -> list[Source]:
    files = _candidates(tree)
    found = [file for file in files if _is_surely_named(file) or _looks_like_coco(tree, file)]
    found = [file for file in found if not stem_of(file).startswith(_OTHER_TASKS)] or found
    if found:  # a damaged val.json must be refused, not passed over for a held-out share
        roles = {role_of(file) for file in found} | {None}
        kin = {posixpath.dirname(file) for file in found}, {posixpath.basename(file) for file in found}
        found += [
            file
            for file in files
            if role_of(file) not in roles
            and (posixpath.basename(file) in kin[1] or (posixpath.dirname(file) in kin[0] and is_named_as_split(file)))
        ]
    return [source_of(tree, file) for file in found]


def find_any_json(tree: Tree) -> list[Source]:
    """The last resort. Reading the file either works or says what it is instead."""
    return [source_of(tree, file) for file in tree.files(".json")[:1]]


def source_of(tree: Tree, file: str) -> Source:
    folder, stem = posixpath.dirname(file), stem_of(file)
    name = re.sub(r"(?i)^instances_", "", stem)
    if folder and (stem in _LAYOUT_OF_NAME or (role_of(folder) and not role_of(stem))):
        name = re.sub(r"(?i)/annotations$", "", folder)
    above = posixpath.dirname(folder)
    homes = [
        posixpath.join(base, *inner)
        for base in (folder, above)
        for inner in ([name], ["images", name], [name, "images"])
    ]
    homes += [posixpath.join(base, inner).rstrip("/") for base in (folder, above) for inner in ("", "data", "images")]
    folders = tuple(home for home in dict.fromkeys(homes) if home in tree.folders)
    layout = _LAYOUT_OF_NAME.get(stem, "CVAT" if name in ("default", "Train", "Validation", "Test") else "COCO")
    layout = layout if layout == "COCO" else f"COCO ({layout})"
    read, empty = partial(read_coco, tree.root / file), partial(is_empty, tree.root / file)
    return Source(layout, name, role_of(file), file, folders, read, is_empty=empty)


def _is_surely_named(file: str) -> bool:
    return stem_of(file).lower().startswith(("instances_", "_annotations.coco"))


def _candidates(tree: Tree) -> list[str]:
    """The JSON files that may hold a split. A converter leaves its output among labelme's files, one an image."""
    files = tree.files(".json")
    if len(files) <= MAX_FILES_SNIFFED:
        return files
    pictured = set(map(stem_of, tree.images))
    others = [file for file in files if stem_of(file) not in pictured]
    in_folder = Counter(map(posixpath.dirname, others))
    uncrowded = {file for file in others if in_folder[posixpath.dirname(file)] <= MAX_FILES_SNIFFED}
    return [file for file in files if file in uncrowded or _is_surely_named(file) or is_named_as_split(file)]


def _looks_like_coco(tree: Tree, file: str) -> bool:
    try:
        with (tree.root / file).open("rb") as stream:
            ends = stream.read(_SNIFFED_BYTES)
            size = stream.seek(0, 2)
            stream.seek(max(0, size - _SNIFFED_BYTES))
            ends += stream.read()
    except OSError:
        return True  # reading it will say why it cannot be read
    ends = ends.replace(b"\0", b"")  # UTF-16
    keys = set(_COCO_KEY.findall(ends))
    if size <= 2 * _SNIFFED_BYTES:  # seen whole: Label Studio's notes.json, beside YOLO labels, has only categories
        keys.discard(b"categories")
    return bool(keys) and not ends.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith(b"[")
