"""Which folders are splits. One name is not enough to tell: beside bus/ and tram/, train/ holds a class."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial

from efficientdet.data.formats.raw_annotations import AnnotationSource
from efficientdet.data.index.file_listing import (
    FileListing,
    infer_split,
    is_named_as_split,
    split_words,
    stem_of,
    suffix_of,
)

_MAX_FILES_SNIFFED = 50
# Words that say nothing about what a folder's images show.
_PLAIN_WORD = re.compile(r"(image|img|photo|label|annotation|ann|data|dataset|set|split|file|frame|xml|json|txt|v)s?")
# A folder with such a word is not to be trained on, so a folder beside it that is named as train is a split.
_SET_ASIDE_WORD = re.compile(r"hold(out)?|held(out)?|unseen|unused|backup|old|raw|original|excluded?|rejected")
# A class in Pascal VOC, in JSON, in CVAT's XML and in KITTI.
_CLASS_NAME = re.compile(
    r'(?m)(?:<object>\s*<name>|"(?:name|label)"\s*:\s*"|\blabel=")([^"<]{1,100})|^([^\W\d]{1,100}) (?=-?\d)'
)


def group_by_split(listing: FileListing, files: Sequence[str]) -> dict[str, list[str]]:
    """Divide the annotation `files` of `listing` by the splits of their folders. Those in none are under "all"."""
    folders = list(map(posixpath.dirname, files))
    split_of = find_split_folders(listing, folders, partial(_sniff_classes, listing, files))
    groups = defaultdict(list)
    for file, folder in zip(files, folders, strict=True):
        groups[split_of[folder] or "all"].append(file)
    return dict(groups)


def correct_splits(listing: FileListing, sources: list[AnnotationSource]) -> list[AnnotationSource]:
    """Return `sources`, of which each has one file, with the splits that their folders mean beside each other."""
    files = [source.file for source in sources]
    split_of = {file: split for split, group in group_by_split(listing, files).items() for file in group}
    corrected = []
    for source in sources:
        stem = stem_of(source.file)
        split: str | None = split_of[source.file]
        if infer_split(stem):
            split = _legacy_split(stem) if listing.legacy_splits else infer_split(stem)
        split = None if split == "all" else split
        if source.split == infer_split(source.file) != split:
            source = replace(source, split=split, name=source.file if is_named_as_split(source.name) else source.name)
        corrected.append(source)
    return corrected


def find_split_folders(
    listing: FileListing, folders: Iterable[str], get_classes: Callable[[], Iterable[str]]
) -> dict[str, str | None]:
    """Return the split of each of `folders`, or None. Names that are not taken for splits are reported in `listing`.

    Args:
        listing: The files of the dataset.
        folders: All folders that hold its labeled images, or all that hold its annotations.
        get_classes: Returns class names of the dataset. It is called only if the folders' names leave a doubt.
    """
    folders = list(dict.fromkeys(folders))
    if listing.legacy_splits:
        return {folder: _legacy_split(folder) for folder in folders}
    children: dict[str, dict[str, None]] = defaultdict(dict)
    for folder in folders:
        parts = folder.split("/")
        for depth, name in enumerate(parts):
            children["".join(f"{part}/" for part in parts[:depth])][name] = None
    classes = cache(lambda: set(map(_singular, get_classes())))
    split_of: dict[str, str | None] = {"": None}
    certain = set()  # the folders in a split that has another split beside it
    look_alikes, doubtful = [], []
    has_branched = False
    for parent in sorted(children, key=lambda each: each.count("/")):
        names = children[parent]
        has_branched = has_branched or len(names) > 1
        splits = _splits_among(names, classes, is_top_folder=not has_branched)
        are_splits = len(set(splits.values())) > 1
        if parent in certain and not are_splits:  # train/val/ may be a split, but val/train/ is none.
            splits = {name: split for name, split in splits.items() if split != "train" and is_named_as_split(name)}
        for name in names:
            path = f"{parent}{name}/"
            split_of[path] = splits.get(name) or split_of[parent]
            if parent in certain or (are_splits and name in splits):
                certain.add(path)
            if name not in splits and infer_split(name) not in (None, split_of[path]):
                look_alikes.append(parent + name)
            if name in splits and path not in certain and len(splits) < len(names) and not is_named_as_split(name):
                doubtful.append(f"{parent}{name} is {splits[name]}")
    listing.problems.add(
        "split_by_name",
        "folders are taken for splits because of a word in their name, though the folders beside them have none",
        doubtful,
        "If one is not a split, rename it.",
        "note",
    )
    listing.problems.add(
        "not_a_split",
        "folders have a split's word in their name, but seem to be named after their contents, so they are not splits",
        look_alikes,
        "If one is a split, put the images in folders named train and val.",
        "note",
    )
    return {folder: split_of[f"{folder}/"] for folder in folders}


def _splits_among(
    names: Collection[str], classes: Callable[[], set[tuple[str, ...]]], is_top_folder: bool
) -> dict[str, str]:
    """Return the splits of those among the sibling folders `names` that are splits."""
    words = {name: split_words(name) for name in names}
    splits = {name: split for name in names if (split := infer_split(name))}
    if len(splits) > 1:  # train_cars_val/ beside train_cars_train/ is val.
        shared = len(posixpath.commonprefix([words[name] for name in splits]))
        own = {name: infer_split("_".join(words[name][shared:])) for name in splits}
        if len(set(own.values()) - {None}) > 1:
            splits = {name: own[name] or split for name, split in splits.items()}
    others = [name for name in names if name not in splits and not all(map(_PLAIN_WORD.fullmatch, words[name]))]
    if not splits or not (others or is_top_folder):
        return splits
    other_words = {word for name in others for word in words[name]}
    is_lone_train = (
        others and set(splits.values()) == {"train"} and not any(map(_SET_ASIDE_WORD.fullmatch, other_words))
    )

    def is_look_alike(name: str) -> bool:
        if others and (_singular(name) in classes() or (words[name] == ["valid"] and "invalid" in other_words)):
            return True
        # A training split has a plain name, or a counterpart beside it. freight_train beside bus has neither.
        topic = [word for word in words[name] if not (infer_split(word) or _PLAIN_WORD.fullmatch(word))]
        if is_lone_train and topic and other_words.isdisjoint(topic):
            return True
        # In test_track and train_station, the word describes another one.
        last = words[name][-1]
        is_adjective = not (infer_split(last) or _PLAIN_WORD.fullmatch(last) or last in other_words)
        if is_top_folder:
            return is_adjective and not any(word.startswith(("train", "val")) for word in words[name])
        return is_adjective and (len(others) > 1 or words[name][0] in ("dev", "eval"))

    real = {name: split for name, split in splits.items() if not is_look_alike(name)}
    if real and len(set(splits.values())) > 1:
        return splits  # A dataset with the class `train` may still have train/ and val/.
    if set(real.values()) == {"train"} and any(_singular(name) in classes() for name in others):
        return {}
    return real


def _singular(name: str) -> tuple[str, ...]:
    """The folder of the class `test tube` may be test_tubes."""
    return tuple(word.removesuffix("s") for word in split_words(name))


def _sniff_classes(listing: FileListing, files: Sequence[str]) -> set[str]:
    """Return class names from the start of some `files`. Parsing them all would slow down every use of the index."""
    one_per_folder = list({posixpath.dirname(file): file for file in files}.values())
    one_per_folder.sort(key=lambda file: infer_split(file) is None)
    names = set()
    for file in (*one_per_folder[:_MAX_FILES_SNIFFED], *files[:: max(1, len(files) // _MAX_FILES_SNIFFED)]):
        head = listing.head(file)
        names |= {"".join(groups) for groups in _CLASS_NAME.findall(head)}
        if suffix_of(file) in (".csv", ".tsv"):
            names |= {cell for cell in re.split(r'[,;\t|"\r\n]', head) if not is_named_as_split(cell)}
    return names


def _legacy_split(path: str) -> str | None:
    """In version 0.1.0, the last name with a split's word decided, and test-dev was val."""
    name = next(filter(infer_split, reversed(path.split("/"))), "")
    splits = set(map(infer_split, split_words(name)))
    return next((split for split in ("train", "val", "test") if split in splits), None)
