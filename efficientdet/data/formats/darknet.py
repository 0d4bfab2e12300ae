"""Darknet's description of a YOLO dataset: obj.data, and the lists of images that it names or that lie beside it."""

import posixpath
import re
from collections import defaultdict
from typing import NamedTuple

from efficientdet.common.files import read_text
from efficientdet.config.yaml_loader import MAX_BYTES
from efficientdet.data.formats.yolo_classes import DARKNET_STOCK_FILES, ClassNames, check_class_count, read_class_list
from efficientdet.data.images.image_io import IMAGE_SUFFIXES
from efficientdet.data.index.file_listing import (
    FileListing,
    infer_split,
    is_named_as_split,
    normalize_path,
    stem_of,
    suffix_of,
)
from efficientdet.errors import InputError

_SETTING = re.compile(r"(?:^|(?<=[\r\n]))[ \t]*(\w+)[ \t]*=([^\r\n]*)")
_COMMENT = re.compile(r"\s#.*")
_STOCK_CLASS_COUNTS = ("20", "80", "601", "1000", "9418", "21842")


class DataFile(NamedTuple):
    """What a file such as obj.data names, as far as it exists."""

    class_list: str | None
    class_names: ClassNames
    image_lists: dict[str, list[str]]  # by split


def find_data_file(listing: FileListing) -> DataFile | None:
    """Return the contents of the .data file in `listing`. Raise InputError if several name different classes."""
    files = [file for file in listing.files(".data") if is_data_file(listing, file)]
    own = [file for file in files if posixpath.basename(file).removesuffix(".data") not in DARKNET_STOCK_FILES]
    # People edit the coco.data or voc.data that comes with Darknet. Then it has another number of classes.
    files = own or [file for file in files if _settings(listing.head(file)).get("classes") not in _STOCK_CLASS_COUNTS]
    contents = {file: read_data_file(listing, file) for file in files}
    files = [file for file in files if contents[file].class_list or contents[file].image_lists]
    if not files:
        return None
    first = contents[files[0]]
    for other in files[1:]:
        if contents[other].class_names != first.class_names:
            raise InputError(f"{listing.root}: {files[0]} and {other} name different classes. Give one to --data.")
    # Several exports may lie side by side. Then their folders are read, and not the lists of one of them.
    has_same_lists = all(contents[file].image_lists == first.image_lists for file in files)
    return first if has_same_lists else first._replace(image_lists={})


def is_data_file(listing: FileListing, file: str) -> bool:
    """Return whether `file` of `listing` has Darknet's settings."""
    return not {"names", "train"}.isdisjoint(_settings(listing.head(file)))


def read_data_file(listing: FileListing, file: str) -> DataFile:
    """Read `file` of `listing`. What it names but is missing is added to the problems of `listing`."""
    settings = _settings(read_text(listing.root / file, MAX_BYTES))
    # CVAT writes the name of each subset as a key. Darknet's own `eval` names a metric.
    entries = {key: value for key, value in settings.items() if key == "names" or (key != "eval" and infer_split(key))}
    found = {key: _find_file(listing, file, entry) for key, entry in entries.items() if entry}
    listing.problems.add(
        "missing_list",
        f"files that {file} names were not found, and are not used",
        (f"{key} = {entries[key]:.200}" for key, path in found.items() if path is None),
    )
    class_list = found.pop("names", None)
    names = read_class_list(listing, class_list) if class_list else {}
    check_class_count(listing, file, "classes", settings.get("classes"), names)
    lists: dict[str, list[str]] = {}
    for split in ("train", "val", "test"):
        paths = [path for key, path in found.items() if path and infer_split(key) == split]
        # Darknet needs a validation list, so people who have none repeat the training list.
        if paths and paths not in lists.values():
            lists[split] = paths
    return DataFile(class_list, names, lists if "train" in lists else {})


def find_image_lists(listing: FileListing) -> dict[str, list[str]]:
    """Return the lists such as train.txt and valid.txt in `listing`, by their names. They divide a folder of images."""
    lists: dict[str, list[str]] = defaultdict(list)
    for file in filter(is_named_as_split, listing.files(".txt")):
        first_line = listing.head(file).strip().partition("\n")[0]
        if suffix_of(first_line.strip()) in IMAGE_SUFFIXES:
            lists[stem_of(file)].append(file)
    return dict(lists) if "train" in map(infer_split, lists) else {}


def _settings(text: str) -> dict[str, str]:
    return {key.lower(): _COMMENT.sub("", value).strip().strip("\"'") for key, value in _SETTING.findall(text)}


def _find_file(listing: FileListing, data_file: str, entry: str) -> str | None:
    """The paths are relative to the folder in which Darknet was started, so only their ends can be trusted."""
    known = {normalize_path(file): file for file in listing.files(".txt", ".list", ".names", ".labels")}
    parts = [part for part in entry.replace("\\", "/").split("/") if part not in ("", ".", "..")][-20:]
    folder = posixpath.dirname(data_file)
    for start in range(len(parts)):
        for base in (folder, posixpath.dirname(folder), ""):
            path = normalize_path(posixpath.join(base, *parts[start:]))
            if path in known:
                return known[path]
    namesakes = [file for key, file in known.items() if parts and posixpath.basename(key) == normalize_path(parts[-1])]
    return namesakes[0] if len(namesakes) == 1 else None
