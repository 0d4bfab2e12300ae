"""Finding a YOLO dataset's splits and class names, from its data.yaml or from its folders alone."""

import os
import posixpath
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from efficientdet.config.yaml_text import read_yaml
from efficientdet.data.images import IMAGE_SUFFIXES
from efficientdet.data.readers.yolo_labels import (
    NAME_LISTS,
    Labelling,
    is_empty,
    label_finder,
    labels_folder,
    read_labels,
)
from efficientdet.data.records import Source, class_name
from efficientdet.data.tree import Tree, folded, is_named_as_split, role_of, stem_of, suffix_of
from efficientdet.errors import InputError
from efficientdet.files import read_text

_NAMES_KEY = re.compile(rb"""(?m)^(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s{]{0,8}["']?names["']?\s?:""")


def find_described(tree: Tree) -> list[Source]:
    files = tree.files(".yaml", ".yml")
    files = [file for file in files if stem_of(file) == "data" or _NAMES_KEY.search(tree.head(file))]
    if not files:
        return []
    files = [file for file in files if file.count("/") == min(each.count("/") for each in files)]
    file, *others = [file for file in files if stem_of(file) in ("data", "dataset")] or files
    if others:
        raise InputError(f"{tree.root}: both {file} and {others[0]} describe a YOLO dataset. Name one data.yaml.")
    description = read_yaml(tree.root / file)
    labelling = Labelling(_names(tree.shown(file), description) or _listed_names(tree), "kpt_shape" in description)
    by_folder = _folders_by_role(tree)
    sources: list[Source] = []
    named: set[str | None] = set()
    for role in ("train", "val", "test"):
        given = next((description[key] for key in description if role_of(key) == role and key.isalpha()), "")
        entries = [each for each in (given if isinstance(given, list) else [given]) if each not in ("", "null", "~")]
        places = [_resolve(tree, posixpath.dirname(file), description.get("path"), each) for each in entries]
        if None in places and (any(places) or (role == "train" and role not in by_folder)):
            raise InputError(
                f"{tree.shown(file)}: {role} names {entries[places.index(None)]!r:.200}, which is not there."
            )
        if places and None not in places:
            named.update(places)
            sources.append(_source(tree, role, [place for place in places if place is not None], labelling))
        elif free := [folder for folder in by_folder.get(role, []) if folder not in named]:
            sources.append(_source(tree, role, free, labelling))  # a split that the YAML misplaces or leaves out
    if tree.files(".xml") and not _folders_by_role(tree):
        return []  # a YAML beside Pascal VOC files that were never converted
    if "all" in by_folder and not sources:
        return [_source(tree, "all", by_folder["all"], labelling)]
    return sources


def find_bare(tree: Tree) -> list[Source]:
    """As labelImg, Label Studio, makesense and Darknet write it: no YAML, and perhaps a list of the names."""
    usual = _folders_by_role(tree)
    if not (by_folder := usual or _folders_by_role(tree, anywhere=True)):
        return []
    labelling = Labelling(_listed_names(tree), anywhere=not usual)
    places = (by_folder.keys() == {"all"} and _split_lists(tree)) or by_folder
    return [_source(tree, name, each, labelling) for name, each in places.items()]


def _split_lists(tree: Tree) -> dict[str, list[str]]:
    """Darknet's train.txt and valid.txt, which part one folder of images."""
    lists: dict[str, list[str]] = defaultdict(list)
    for file in filter(is_named_as_split, tree.files(".txt")):
        first_line = tree.head(file).decode(errors="ignore").strip().partition("\n")[0]
        if suffix_of(first_line.strip()) in IMAGE_SUFFIXES:
            lists[stem_of(file)].append(file)
    return dict(lists) if "train" in map(role_of, lists) else {}


def _source(tree: Tree, name: str, places: list[str], labelling: Labelling) -> Source:
    shown = labels_folder(places[0]) if labels_folder(places[0]) in tree.folders else places[0]
    read = partial(read_labels, tree, role_of(name), places, labelling)
    empty = partial(is_empty, tree, places)
    return Source("YOLO", name, role_of(name), shown, ("",), read, needs_images=True, is_empty=empty)


def _folders_by_role(tree: Tree, anywhere: bool = False) -> dict[str, list[str]]:
    """The folders whose images have label files."""
    label_of = label_finder(tree, anywhere)
    found: dict[str, list[str]] = defaultdict(list)
    seen = set()
    for image in tree.images if tree.files(".txt") else ():
        folder = posixpath.dirname(image)
        if folder not in seen and label_of(image):
            seen.add(folder)
            found[role_of(folder) or "all"].append(folder)
    return dict(found)


def _resolve(tree: Tree, home: str, base: Any, entry: Any) -> str | None:
    """The folder or list file that an entry means. Its path is often another computer's, of which the end is ours."""
    if not isinstance(entry, str):
        return None
    entry = entry.replace("\\", "/")
    whole = posixpath.join(base.replace("\\", "/") if isinstance(base, str) else "", entry)
    parts = [part for part in whole.split("/") if part not in ("", ".", "..")]
    endings = ["/".join(parts[start:]) for start in range(max(0, len(parts) - 20), len(parts))]
    known = {folded(name): name for name in (*tree.folders, *tree.files(".txt"))}
    for spelled in (entry, whole):
        if place := known.get(folded(posixpath.normpath(posixpath.join(home, spelled)))):
            return place
    for spelled in (whole, entry):
        if os.path.isdir(folder := tree.root / home / spelled):  # noqa: PTH112  (Path.is_dir raises on a long name)
            return _add_folder(tree, folder)
    for ending in endings:
        if role_of(ending) == role_of(entry) and (place := known.get(folded(posixpath.join(home, ending)))):
            return place
    return None


def _add_folder(tree: Tree, folder: Path) -> str | None:
    folder, root = folder.resolve(), tree.root.resolve()
    if root.is_relative_to(folder) and root != folder:
        return None  # "/" or "..": a slip, and far too much to list
    name = (folder.relative_to(root) if folder.is_relative_to(root) else folder).as_posix()
    name = "" if name == "." else name
    tree.add(name)
    tree.add(labels_folder(name))
    return name if name in tree.folders else None


def _names(file: str, description: dict[str, Any]) -> dict[int, str]:
    names = description.get("names") or []
    numbered = names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else None
    if numbered is not None:
        pairs = [(str(key), name) for key, name in numbered]
        if all(re.fullmatch(r"[0-9]{1,9}", key) and isinstance(name, str) for key, name in pairs):
            return dict(sorted((int(key), class_name(name) or key) for key, name in pairs))
    raise InputError(f"{file}: `names` must be a list of class names, or lines such as `0: cat`.")


def _listed_names(tree: Tree) -> dict[int, str]:
    lists = [file for file in tree.files(".txt") if posixpath.basename(file).lower() in NAME_LISTS]
    found = {
        file: read_text(tree.root / file).strip().splitlines() for file in tree.files(".names", ".labels") or lists
    }
    longest = max(found, key=lambda file: len(found[file]), default=None)
    if longest is None:
        return {}
    for file, lines in found.items():
        if lines != found[longest][: len(lines)]:
            raise InputError(f"{tree.root}: {file} and {longest} list different classes. Keep the one that is right.")
    return {number: class_name(line) or str(number) for number, line in enumerate(found[longest])}
