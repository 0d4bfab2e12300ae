"""One listing of a dataset's folder, which finding the layout, finding images and noticing changes all use."""

import hashlib
import marshal
import os
import re
import stat
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from efficientdet.data.images import IMAGE_SUFFIXES

MAX_FOLDER_DEPTH = 12
_ANNOTATION_SUFFIXES = frozenset({".json", ".xml", ".txt", ".yaml", ".yml", ".names", ".labels"})
_ROLES = {
    "train": ("train", "training", "trainval", "trainset"),
    "val": ("val", "valid", "validation", "validate", "valset", "minival", "eval", "dev"),
    "test": ("test", "testing", "testset"),
}


def folded(name: str) -> str:
    """Without what file systems and archives change: letter case, how accents are composed, and no-break spaces."""
    return unicodedata.normalize("NFC", name).casefold().replace("\xa0", " ").replace("\u202f", " ")


def suffix_of(name: str) -> str:
    dot = name.rfind(".")
    return name[dot:].lower() if dot >= 0 else ""


def stem_of(name: str) -> str:
    return without_suffix(name.replace("\\", "/").rpartition("/")[2])


def without_suffix(name: str) -> str:
    """`a.b` keeps its `.b`: only an image's or an annotation file's suffix goes."""
    suffix = suffix_of(name)
    return name[: -len(suffix)] if suffix in IMAGE_SUFFIXES or suffix in _ANNOTATION_SUFFIXES else name


def short_names(files: Sequence[str]) -> list[str]:
    """Stems, or whole paths where two would be alike. They are the image ids of formats that have none."""
    stems = [stem_of(file) for file in files]
    return stems if len(set(stems)) == len(stems) else list(files)


def role_of(path: str) -> str | None:
    """train, val or test, if a word of the path says so. The last part that has such a word decides."""
    for part in reversed(path.split("/")):
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", part)]
        for role, names in _ROLES.items():
            if any(word in names for word in words):
                return role
    return None


def is_named_as_split(file: str) -> bool:
    """train.txt or val2017.json, but not train_log.txt."""
    return re.fullmatch(r"(?i)(train|trainval|val|valid|validation|test)\d*", stem_of(file)) is not None


class Tree:
    """The images and possible annotation files under `root`, as relative paths with forward slashes."""

    def __init__(self, root: Path, folders: Iterable[str] = ("",)) -> None:
        self.root = root
        self.images: list[str] = []
        self.folders: set[str] = set()
        self._others: dict[str, list[str]] = {suffix: [] for suffix in _ANNOTATION_SUFFIXES}
        self._states: list[str | int] = []
        for folder in folders:
            self.add(folder)

    def files(self, *suffixes: str) -> list[str]:
        return [name for suffix in suffixes for name in self._others[suffix]]

    def shown(self, name: str) -> str:
        return str(self.root / name)

    def head(self, name: str) -> bytes:
        """A file's first bytes, to tell its format by. UTF-16 loses its zeros, and an unreadable file is empty."""
        try:
            with (self.root / name).open("rb") as file:
                return file.read(1 << 16).replace(b"\0", b"")
        except OSError:
            return b""

    def state(self) -> str:
        """Changes when a listed file is added, removed, renamed or written."""
        return hashlib.sha256(marshal.dumps(self._states, 2)).hexdigest()  # later versions depend on object identity

    def add(self, folder: str, above: tuple[str, ...] = ()) -> None:
        """List a folder too, which may lie outside the root."""
        real = os.path.realpath(self.root / folder)
        if folder in self.folders or real in above or len(above) > MAX_FOLDER_DEPTH:
            return
        try:
            with os.scandir(real) as listing:
                entries = {entry.name: entry for entry in listing if entry.name[0] != "." and entry.name != "__MACOSX"}
        except OSError:
            return  # such as lost+found; an image that is wanted from here is reported as missing
        if above and "config.yaml" in entries and entries.keys() & {"last.pth", "metrics.jsonl", "tensorboard"}:
            return  # one of our run folders
        self.folders.add(folder)
        prefix = f"{folder}/" if folder else ""
        for name in sorted(entries):
            try:
                if entries[name].is_dir():
                    self.add(prefix + name, (*above, real))
                else:
                    self._add_file(prefix + name, entries[name].stat)
            except OSError:
                continue  # a link that leads nowhere

    def watch(self, name: str) -> None:
        """Count a file in the state, whatever it is called."""
        status = (self.root / name).stat()
        self._states += name, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _add_file(self, name: str, read_status: Callable[[], os.stat_result]) -> None:
        suffix = suffix_of(name)
        files = self.images if suffix in IMAGE_SUFFIXES else self._others.get(suffix)
        if files is not None and stat.S_ISREG((status := read_status()).st_mode):  # reading a pipe would never end
            files.append(name)
            self._states += name, status.st_size, status.st_mtime_ns, status.st_ctime_ns
