"""The files of a dataset folder, and matching the image names in annotations to them.

The folder is listed once. Format detection, image lookup and the index cache all use that listing.
"""

import hashlib
import json
import marshal
import os
import posixpath
import re
import stat
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from efficientdet.data.images.image_io import IMAGE_SUFFIXES
from efficientdet.data.index.prediction_folder import is_prediction_folder

MAX_FOLDER_DEPTH = 12
SNIFF_BYTES = 1 << 16  # how much of a file is read to detect its format
_EXACT_MATCH = 1000  # a match score above that of any partial match
_ANNOTATION_SUFFIXES = frozenset(
    {".json", ".xml", ".txt", ".yaml", ".yml", ".names", ".labels", ".csv", ".tsv", ".jsonl"}
)
# A dataset card, and formats that are recognized only to be refused by name.
_OTHER_SUFFIXES = frozenset(
    [
        ".md",
        ".ndjson",
        ".manifest",
        ".odgt",
        ".tfrecord",
        ".tfrecords",
        ".record",
        ".parquet",
        ".arrow",
        ".xlsx",
        ".xls",
        ".ods",
    ]
)
_SPLIT_WORDS = {
    "train": ("train", "training", "trainval", "trainset"),
    "val": ("val", "valid", "validation", "validate", "valset", "minival", "eval", "dev"),
    "test": ("test", "testing", "testset"),
}


class FileListing:
    """The images and possible annotation files in the `folders` of `root`, as relative paths with forward slashes."""

    def __init__(self, root: Path, folders: Iterable[str] = ("",)) -> None:
        self.root = root
        self.images: list[str] = []
        self.folders: set[str] = set()
        self.alternatives: dict[str, Path] = {}  # a folder or list that is read: another one that could be meant
        self._files_by_suffix: dict[str, list[str]] = {suffix: [] for suffix in _ANNOTATION_SUFFIXES | _OTHER_SUFFIXES}
        self._file_stats: list[str | int] = []
        for folder in folders:
            self.add_folder(folder)

    def files(self, *suffixes: str) -> list[str]:
        """Return the possible annotation files that have one of `suffixes`."""
        return [name for suffix in suffixes for name in self._files_by_suffix[suffix]]

    def full_path(self, name: str) -> str:
        """Return the path of the file `name`, including the root."""
        return str(self.root / name)

    def head(self, name: str) -> str:
        """Return the start of the text file `name`, to detect its format. It is empty if the file cannot be read."""
        try:
            with (self.root / name).open("rb") as file:
                return decode_leniently(file.read(SNIFF_BYTES))
        except OSError:
            return ""

    def fingerprint(self) -> str:
        """Return a hash that changes when a listed file is added, removed, renamed or written."""
        # After version 2, marshal's output depends on object identity.
        return hashlib.sha256(marshal.dumps(self._file_stats, 2)).hexdigest()

    def add_folder(self, folder: str, ancestors: tuple[str, ...] = ()) -> None:
        """List `folder` recursively. It may be outside the root. The real paths in `ancestors` stop symlink loops."""
        real_path = os.path.realpath(self.root / folder)
        if folder in self.folders or real_path in ancestors or len(ancestors) > MAX_FOLDER_DEPTH:
            return
        try:
            with os.scandir(real_path) as scan:
                entries = {entry.name: entry for entry in scan if entry.name[0] != "." and entry.name != "__MACOSX"}
        except OSError:
            return  # An example is lost+found. An image that is needed from here is reported as missing.
        if ancestors and "config.yaml" in entries and entries.keys() & {"last.pth", "metrics.jsonl", "tensorboard"}:
            return  # This is one of our run folders.
        if ancestors and is_prediction_folder(Path(real_path), entries):
            return  # Its images have boxes drawn on them, and its labels are a model's.
        self.folders.add(folder)
        prefix = f"{folder}/" if folder else ""
        for name in sorted(entries):
            try:
                if entries[name].is_dir():
                    self.add_folder(prefix + name, (*ancestors, real_path))
                else:
                    self._add_file(prefix + name, entries[name])
            except OSError:
                continue  # This is a broken symlink.

    def watch(self, name: str) -> None:
        """Include the file `name` in the fingerprint, whatever its suffix is."""
        status = (self.root / name).stat()
        self._file_stats += name, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _add_file(self, name: str, entry: os.DirEntry[str]) -> None:
        suffix = suffix_of(name)
        files = self.images if suffix in IMAGE_SUFFIXES else self._files_by_suffix.get(suffix)
        if files is not None and stat.S_ISREG((status := entry.stat()).st_mode):  # Reading a pipe would never end.
            files.append(name)
            self._file_stats += name, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def list_files_near(file: Path) -> tuple[FileListing, str]:
    """List the folder that should hold the images of the annotation `file`. Also return its name in the listing."""
    path = Path(os.path.abspath(file))  # noqa: PTH100  (Path.absolute keeps "..")
    levels = 2 if path.parent.parent.name.lower() == "imagesets" else 1
    if len(path.parts) <= levels + 2:  # The parent is the root of the file system.
        return FileListing(file.parent), file.name
    listing = FileListing(file.parent)
    if listing.images and (path.parent.name.lower() not in ("annotations", "labels") or listing.images[10:]):
        return listing, file.name
    return FileListing(path.parents[levels]), "/".join(path.parts[-levels - 1 :])


def describe_shared_stems(listing: FileListing, names: Iterable[str]) -> list[str]:
    """Describe each group of images in `listing` that differ from one of `names` only in their extension."""
    groups: dict[str, list[str]] = {without_suffix(name): [] for name in names}
    for image in listing.images:
        groups.get(without_suffix(image), []).append(image)
    return [" and ".join(group[:4]) for group in groups.values() if group[1:]]


def find_image_files(
    listing: FileListing, names: Sequence[str], folders: Sequence[str], split: str | None
) -> list[list[str]]:
    """Return the files that each name could mean: one if it is found, none if missing, and several if ambiguous.

    Args:
        listing: The files of the dataset. The results are relative to its root.
        names: The image names, as the annotations spell them.
        folders: The folders to try first, the most likely one first.
        split: train, val or test, if it is known.
    """
    images = set(listing.images)
    prefixes = [f"{folder}/" if folder else "" for folder in folders]
    paths = [posixpath.normpath(name.strip().replace("\\", "/")) for name in names]
    matches = [next(([prefix + path] for prefix in prefixes if prefix + path in images), []) for path in paths]
    if all(matches):
        return matches
    matcher = _FuzzyPathMatcher(listing, split, prefixes)
    scores = [_EXACT_MATCH] * len(names)
    for i, path in enumerate(paths):
        if not matches[i]:
            scores[i], matches[i] = matcher.best_match(path)

    # If two names match one file, the better match gets it: b/1.jpg is missing, and is not a second a/1.jpg.
    scores_by_file: dict[str, dict[str, float]] = defaultdict(dict)
    for path, files, score in zip(paths, matches, scores, strict=True):
        if len(files) == 1:
            scores_by_file[files[0]][path] = score
    for i, (path, files) in enumerate(zip(paths, matches, strict=True)):
        competitors = scores_by_file[files[0]] if len(files) == 1 and scores[i] < _EXACT_MATCH else {}
        if any(other != path and score >= scores[i] for other, score in competitors.items()):
            matches[i] = []
    return matches


def decode_leniently(data: bytes) -> str:
    """Decode `data`, a part of a UTF-8, UTF-16 or UTF-32 file that includes its start. Invalid bytes are dropped."""
    return data.decode(json.detect_encoding(data), "ignore")


def normalize_path(name: str) -> str:
    """Remove from `name` what file systems and archives change: letter case, Unicode form and no-break spaces."""
    return unicodedata.normalize("NFC", name).casefold().replace("\xa0", " ").replace("\u202f", " ")


def suffix_of(name: str) -> str:
    """Return the extension of `name` in lower case, with its dot."""
    dot = name.rfind(".")
    return name[dot:].lower() if dot >= 0 else ""


def stem_of(name: str) -> str:
    """Return the last part of the POSIX or Windows path `name`, without an image or annotation extension."""
    return without_suffix(name.replace("\\", "/").rpartition("/")[2])


def stem_key(name: str) -> str:
    """Return the normalized stem of `name`, which an image shares with its annotation file."""
    return normalize_path(stem_of(name))


def without_suffix(name: str) -> str:
    """Remove an image or annotation extension from `name`. Any other stays, as in `a.b`."""
    suffix = suffix_of(name)
    return name[: -len(suffix)] if suffix in IMAGE_SUFFIXES or suffix in _ANNOTATION_SUFFIXES else name


def image_ids_from_paths(files: Sequence[str]) -> list[int | str]:
    """Return image ids for a format that has none: the stems of `files`, or their paths if two stems are equal."""
    stems = [stem_of(file) for file in files]
    return list(stems if len(set(stems)) == len(stems) else files)


def infer_split(path: str) -> str | None:
    """Return train, val or test if a word in `path` names that split. The last part with such a word decides."""
    for part in reversed(path.split("/")):
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", part)]
        for split, split_words in _SPLIT_WORDS.items():
            if any(word in split_words for word in words):
                return split
    return None


def without_split_words(path: str) -> str:
    """Return `path` with * for each word that names a split, so that the paths of two splits become equal."""
    return re.sub(r"[A-Z]?[a-z]+|[A-Z]+", lambda word: "*" if infer_split(word[0]) else word[0], path)


def is_named_as_split(file: str) -> bool:
    """Return True if `file` has a name such as train.txt or val2017.json, and False for train_log.txt."""
    return re.fullmatch(r"(?i)(train|trainval|val|valid|validation|test)\d*", stem_of(file)) is not None


class _FuzzyPathMatcher:
    """Finds images by the last parts of their paths, since annotations often hold the paths of another computer."""

    def __init__(self, listing: FileListing, split: str | None, prefixes: list[str]) -> None:
        self._listing = listing
        self._prefixes = prefixes
        self._tables: dict[tuple[int, bool], dict[str, list[str]]] = {}
        split_of = {folder: infer_split(folder) for folder in {posixpath.dirname(image) for image in listing.images}}
        self._own_folders = {folder for folder in split_of if split and split_of[folder] == split}
        # A split that has its own folder must not use the 0001.jpg of another split.
        self._other_folders = {
            each for each in split_of.keys() - self._own_folders if self._own_folders and split_of[each]
        }
        self._max_depth = 1 + max((image.count("/") for image in listing.images), default=0)

    def best_match(self, name: str) -> tuple[int, list[str]]:
        """Return a score and the files whose paths end most like `name`. Other extensions are tried last."""
        for with_suffix in (True, False):
            for spelling in dict.fromkeys([name, unquote(name).replace("?d=", "/")]):  # Label Studio writes URLs.
                parts = _path_parts(spelling, with_suffix)
                for depth in range(min(len(parts), self._max_depth), 0, -1):
                    files = self._images_by_ending(depth, with_suffix).get("/".join(parts[-depth:]), [])
                    if not infer_split("/".join(parts[-depth:-1])):
                        files = [file for file in files if posixpath.dirname(file) not in self._other_folders]
                    if files:
                        return depth + self._max_depth * with_suffix, self._break_tie(files, spelling)
            for prefix in self._prefixes if with_suffix else ():
                unlisted = posixpath.normpath(posixpath.join(prefix, name))
                if os.path.isfile(self._listing.root / unlisted):  # noqa: PTH113  (Path.is_file raises on a long name)
                    return _EXACT_MATCH, [unlisted]
        return 0, []

    def _images_by_ending(self, depth: int, with_suffix: bool) -> dict[str, list[str]]:
        if (depth, with_suffix) not in self._tables:
            table = self._tables[depth, with_suffix] = defaultdict(list)
            for image in self._listing.images:
                table["/".join(_path_parts(image, with_suffix)[-depth:])].append(image)
        return self._tables[depth, with_suffix]

    def _break_tie(self, files: list[str], name: str) -> list[str]:
        """Prefer the split's own folders, then the most likely folder, then the exact spelling."""
        files = [file for file in files if posixpath.dirname(file) in self._own_folders] or files
        by_prefix = ([file for file in files if file.startswith(prefix)] for prefix in self._prefixes)
        files = next(filter(None, by_prefix), files)
        return [file for file in files if posixpath.basename(file) == posixpath.basename(name)] or files


def _path_parts(name: str, with_suffix: bool) -> list[str]:
    return normalize_path(name if with_suffix else without_suffix(name)).split("/")
