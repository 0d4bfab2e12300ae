"""The files of a dataset folder, and what their names say.

The folder is listed once. Format detection, image lookup and the index cache all use that listing.
"""

import hashlib
import json
import marshal
import os
import re
import stat
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from efficientdet.data.images.image_io import IMAGE_SUFFIXES
from efficientdet.data.index.prediction_folder import is_prediction_folder
from efficientdet.data.index.problems import ProblemList

MAX_FOLDER_DEPTH = 12
SNIFF_BYTES = 1 << 16  # how much of a file is read to detect its format
MAX_LEVELS_ABOVE_FILE = 4  # where the images of an annotation file are looked for
_FEW_IMAGES = 10  # So many may be previews or plots.
_IMAGE_FOLDER_WORD = re.compile(r"(jpeg)?(image|img|photo|picture|pic|frame)s?")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_ANNOTATION_SUFFIXES = frozenset(
    {".json", ".xml", ".txt", ".yaml", ".yml", ".names", ".labels", ".csv", ".tsv", ".jsonl"}
)
# A dataset card, Darknet's settings and lists, and formats that are recognized only to be refused by name.
_OTHER_SUFFIXES = frozenset(
    [
        ".md",
        ".data",
        ".list",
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
_KINDS_OF_TEST = ("dev", "eval")  # as in COCO's test-dev


class FileListing:
    """The images and possible annotation files in the `folders` of `root`, as relative paths with forward slashes."""

    def __init__(self, root: Path, folders: Iterable[str] = ("",)) -> None:
        self.root = root
        self.images: list[str] = []
        self.folders: set[str] = set()
        self.alternatives: dict[str, Path] = {}  # a folder or list that is read: another one that could be meant
        self.problems = ProblemList(str(root))  # from listing the files and finding the splits
        self.legacy_splits = False  # whether to read the dataset as version 0.1.0 did, for a run of that version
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

    def sample_heads(self, names: Sequence[str], count: int) -> list[str]:
        """Return the starts of `count` of the files `names` that are not empty, evenly spread if there are enough."""
        step = max(1, len(names) // count)
        heads = (self.head(name) for start in range(step) for name in names[start::step])
        return list(islice(filter(str.strip, heads), count))

    def fingerprint(self) -> str:
        """Return a hash that changes when a listed file is added, removed, renamed or written."""
        # After version 2, marshal's output depends on object identity.
        return hashlib.sha256(marshal.dumps((self._file_stats, self.legacy_splits), 2)).hexdigest()

    def add_folder(self, folder: str, ancestors: tuple[str, ...] = ()) -> None:
        """List `folder` recursively. It may be outside the root. The real paths in `ancestors` stop symlink loops."""
        real_path = os.path.realpath(self.root / folder)
        if folder in self.folders or real_path in ancestors:
            return
        if len(ancestors) > MAX_FOLDER_DEPTH:
            self._skip_folder(folder, f"is deeper than the limit of {MAX_FOLDER_DEPTH} levels")
            return
        try:
            with os.scandir(real_path) as scan:
                entries = {entry.name: entry for entry in scan if entry.name[0] != "." and entry.name != "__MACOSX"}
        except OSError as error:
            if ancestors and not folder.endswith("lost+found"):
                self._skip_folder(folder, f"cannot be read ({error.strerror})")
            return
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

    def _skip_folder(self, folder: str, reason: str) -> None:
        self.problems.add("skipped_folder", "the files in these folders are not used", [f"{folder} {reason}"])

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
    listing, name = FileListing(file.parent), file.name
    if not listing.images or (
        path.parent.name.lower() in ("annotations", "labels") and not listing.images[_FEW_IMAGES:]
    ):
        listing, name = FileListing(path.parents[levels]), "/".join(path.parts[-levels - 1 :])
    if _may_have_images_of(listing, name):
        return listing, name
    # Further up there may be other datasets, so only the folders that are named as images are listed.
    head = listing.head(name)
    for level in range(levels, min(MAX_LEVELS_ABOVE_FILE, len(path.parents) - 2) + 1):
        try:
            folders = [each.name for each in path.parents[level].iterdir() if _is_image_folder(each.name, head)]
        except OSError:
            break
        if folders:
            wider = FileListing(path.parents[level], sorted({*folders, "/".join(path.parts[-level - 1 : -1])}))
            wider_name = "/".join(path.parts[-level - 1 :])
            if _may_have_images_of(wider, wider_name):
                return wider, wider_name
    return listing, name


def _may_have_images_of(listing: FileListing, file: str) -> bool:
    if listing.images[_FEW_IMAGES:] or suffix_of(file) not in (".json", ".jsonl", ".csv", ".tsv"):
        return bool(listing.images)
    head = listing.head(file)
    return any(stem_of(image) in head for image in listing.images)


def _is_image_folder(name: str, head: str) -> bool:
    """`head` is the start of an annotation file, whose paths may name the folder."""
    is_in_paths = any(f"{before}{name}/" in head for before in '",;\t\n')
    return is_in_paths or is_named_as_split(name) or any(map(_IMAGE_FOLDER_WORD.fullmatch, split_words(name)))


def files_by_folder(files: Iterable[str], folders: Iterable[str]) -> dict[str, list[str]]:
    """Return those of `files` that are in each of `folders`, at any depth."""
    groups: dict[str, list[str]] = {folder: [] for folder in folders}
    for file in files if groups else ():
        folder = file
        while folder:
            folder = folder.rpartition("/")[0]
            if folder in groups:
                groups[folder].append(file)
    return groups


def describe_shared_stems(listing: FileListing, names: Iterable[str]) -> list[str]:
    """Describe each group of images in `listing` that differ from one of `names` only in their extension."""
    groups: dict[str, list[str]] = {without_suffix(name): [] for name in names}
    for image in listing.images:
        groups.get(without_suffix(image), []).append(image)
    return [" and ".join(group[:4]) for group in groups.values() if group[1:]]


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
        words = set(split_words(part))
        if not words.isdisjoint(_SPLIT_WORDS["test"]):
            words.difference_update(_KINDS_OF_TEST)
        for split, own_words in _SPLIT_WORDS.items():
            if not words.isdisjoint(own_words):
                return split
    return None


def split_words(name: str) -> list[str]:
    """Return the words of `name` in lower case. Digits, punctuation and a capital letter divide them."""
    return [word.lower() for word in _WORD.findall(name)]


def without_split_words(path: str) -> str:
    """Return `path` with * for each word that names a split, so that the paths of two splits become equal."""
    return _WORD.sub(lambda word: "*" if infer_split(word[0]) else word[0], path)


def is_named_as_split(file: str) -> bool:
    """Return True if `file` has a name such as train.txt or val2017.json, and False for train_log.txt."""
    return re.fullmatch(r"(?i)(train|trainval|val|valid|validation|test)\d*", stem_of(file)) is not None
