"""Where the paths in a YOLO data.yaml or image list lead. Ultralytics' rules come first, then paths that have moved.

A location is a folder of images or a text file that lists images, under its name in the listing.
"""

import os
import posixpath
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from efficientdet.common.files import read_text
from efficientdet.data.formats.raw_annotations import MAX_NAME_LENGTH
from efficientdet.data.index.file_listing import FileListing, infer_split, normalize_path
from efficientdet.data.index.name_matching import find_image_files

# Path.is_dir and Path.is_file raise on a long name, and Path.absolute keeps "..".
# ruff: noqa: PTH100, PTH110, PTH112, PTH113


@lru_cache(maxsize=1024)
def labels_folder(image_folder: str) -> str:
    """Return the folder with the label files of `image_folder`: its last `images` becomes `labels`."""
    return re.sub(r"(?i)^(.*/)?(?:jpeg)?images(?=/|$)", r"\1labels", image_folder)


def resolve_location(listing: FileListing, yaml_file: str, base: Any, entry: Any) -> str | None:
    """Return the location that `entry` of a YAML file means, or None. One outside `listing` is added to it.

    Args:
        listing: The files of the dataset.
        yaml_file: The YAML file.
        base: The YAML's `path`.
        entry: Its `train`, `val` or `test`, or one item if that is a list.
    """
    if not isinstance(entry, str):
        return None
    entry = entry.replace("\\", "/")
    base = posixpath.expanduser(base.replace("\\", "/")) if isinstance(base, str) and "\0" not in base else ""
    joined = posixpath.join(base, entry)
    yaml_folder, yaml_name = posixpath.split(yaml_file)
    folder = listing.root / yaml_folder
    known = {normalize_path(name): name for name in (*listing.folders, *listing.files(".txt"))}
    beside = known.get(normalize_path(posixpath.normpath(posixpath.join(yaml_folder, entry))))
    if beside and _are_different(listing.root / beside, folder / joined):
        # A dataset that was copied still has the `path` of the original, where the same YAML is.
        if os.path.isfile(folder / base / yaml_name):
            listing.alternatives[beside] = folder / joined
            joined = entry
        elif (location := _add_location(listing, folder / joined)) is not None:
            listing.alternatives[location] = listing.root / beside
    for path in (joined, entry):
        if location := known.get(normalize_path(posixpath.normpath(posixpath.join(yaml_folder, path)))):
            return _add_location(listing, listing.root / location) if _is_linked_set(listing, location) else location
        if (location := _add_location(listing, listing.root / yaml_folder / path)) is not None:
            return location
    # The path often comes from another computer, and then only its end matches.
    parts = [part for part in joined.split("/") if part not in ("", ".", "..")]
    for ending in ("/".join(parts[start:]) for start in range(max(0, len(parts) - 20), len(parts))):
        location = known.get(normalize_path(posixpath.join(yaml_folder, ending)))
        if location and infer_split(ending) == infer_split(entry):
            return location
    # Ultralytics takes a relative `path` from the working folder or from its datasets folder, and drops a first "../".
    for start in (folder, Path(), folder / "datasets", folder / "../datasets", folder / "..") if base else ():
        for path in (entry, entry.removeprefix("../")):
            if (location := _add_location(listing, start / base / path)) is not None:
                return location
    return None


def find_own_copy(listing: FileListing, file: str, path: Path) -> str | None:
    """Return the folder of `listing` that is a copy of the folder `path`, which the YAML or image list `file` names.

    That is so if `path` is in another dataset that also has `file`, and this dataset has a folder in the same place.
    """
    path = Path(os.path.abspath(path))
    for original in path.parents:
        name = path.relative_to(original).as_posix()
        if name in listing.folders and _are_different(listing.root / file, original / file):
            return name if _are_different(listing.root / name, path) else None
    return None


def add_listed_folders(listing: FileListing, list_file: str) -> dict[str, str]:
    """Add to `listing` the folders of the images in `list_file`. Return their locations, by their spelling there."""
    start = (listing.root / list_file).parent
    examples = dict(posixpath.split(line) for line in _read_lines(listing, list_file))
    paths = {}
    for folder, name in examples.items():
        options = (start / folder, start.parent / folder, Path(folder))
        if path := next((each for each in options if os.path.isfile(each / name)), None):
            paths[folder] = path
    listed = {path.resolve() for path in paths.values()}
    locations = {}
    for folder, path in paths.items():
        copy = find_own_copy(listing, list_file, path)
        if copy and (listing.root / copy).resolve() in listed:
            copy = None  # The list joins its own images with those of another dataset.
        if copy and os.path.isfile(listing.root / copy / examples[folder]):
            listing.alternatives[copy] = path
            locations[folder] = copy
        elif (location := _add_location(listing, path)) is not None:
            locations[folder] = location
            if copy:
                listing.alternatives[location] = listing.root / copy
    return locations


def read_image_list(listing: FileListing, list_file: str, split: str | None) -> list[str]:
    """Return the images of `split` that `list_file` names. One that is not found keeps its spelling."""
    locations = add_listed_folders(listing, list_file)
    lines = _read_lines(listing, list_file)
    names = [posixpath.join(locations.get(folder, folder), name) for folder, name in map(posixpath.split, lines)]
    images = set(listing.images)
    matches = find_image_files(listing, names, (posixpath.dirname(list_file), ""), split)
    return [
        name if len(files) != 1 or (name in images and posixpath.dirname(line) in locations) else files[0]
        for line, name, files in zip(lines, names, matches, strict=True)
    ]


def _read_lines(listing: FileListing, list_file: str) -> list[str]:
    lines = read_text(listing.root / list_file).replace("\\", "/").splitlines()
    return [line.strip()[:MAX_NAME_LENGTH] for line in lines if line.strip()]


def _are_different(first: Path, second: Path) -> bool:
    """Return whether both paths exist and lead to different files or folders."""
    return os.path.exists(first) and os.path.exists(second) and not first.samefile(second)


def _has_labels_folder(folder: Path) -> bool:
    labels = labels_folder(folder.as_posix())
    return labels != folder.as_posix() and os.path.isdir(labels)


def _is_linked_set(listing: FileListing, location: str) -> bool:
    """Return whether `location` is a link to images whose labels are only at the other end of the link."""
    path = listing.root / location
    return location in listing.folders and not _has_labels_folder(path) and _has_labels_folder(path.resolve())


def _add_location(listing: FileListing, path: Path) -> str | None:
    is_list = path.suffix.lower() == ".txt" and os.path.isfile(path)
    if not (is_list or os.path.isdir(path)):
        return None
    # The labels of a linked folder may be next to the link or next to its target.
    link, target = Path(os.path.abspath(path)), path.resolve()
    is_same = os.path.realpath(link) == str(target)
    path = link if is_same and (is_list or _has_labels_folder(link)) else target
    roots = (Path(os.path.abspath(listing.root)), listing.root.resolve())
    if roots[1].is_relative_to(target) and roots[1] != target:
        return None  # "/" or ".." is a mistake, and far too much to list.
    relative = next((path.relative_to(root) for root in roots if path.is_relative_to(root)), path)
    name = "" if relative == Path() else relative.as_posix()
    if is_list:
        listing.watch(name)
        return name
    listing.add_folder(name)
    listing.add_folder(labels_folder(name))
    return name if name in listing.folders else None
