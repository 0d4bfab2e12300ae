"""One listing of a dataset's folder, which finding the layout, finding images and noticing changes all use."""

import hashlib
import marshal
import os
import posixpath
import re
import stat
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from efficientdet.data.image_io import IMAGE_SUFFIXES

MAX_FOLDER_DEPTH = 12
_ANNOTATION_SUFFIXES = frozenset({".json", ".xml", ".txt", ".yaml", ".yml", ".names", ".labels"})
_ROLES = {
    "train": ("train", "training", "trainval", "trainset"),
    "val": ("val", "valid", "validation", "validate", "valset", "minival", "eval", "dev"),
    "test": ("test", "testing", "testset"),
}


def normalize_path(name: str) -> str:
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


def infer_split(path: str) -> str | None:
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


class FileListing:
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


_EXACT = 1000  # more than any count of matching folders


def find_image_files(
    tree: FileListing, names: Sequence[str], folders: Sequence[str], role: str | None
) -> list[list[str]]:
    """The files that each name could mean, from the root. One is a find, none is missing and more are ambiguous."""
    listed = set(tree.images)
    prefixes = [f"{folder}/" if folder else "" for folder in folders]
    spelled = [posixpath.normpath(name.strip().replace("\\", "/")) for name in names]
    found = [next(([prefix + name] for prefix in prefixes if prefix + name in listed), []) for name in spelled]
    if all(found):
        return found
    search = _Search(tree, role, prefixes)
    closeness = [_EXACT] * len(names)
    for place, name in enumerate(spelled):
        if not found[place]:
            closeness[place], found[place] = search.nearest(name)

    # Where two names lead to one file, it belongs to the closer: b/1.jpg is missing, not a second a/1.jpg.
    claims: dict[str, dict[str, float]] = defaultdict(dict)
    for name, files, close in zip(spelled, found, closeness, strict=True):
        if len(files) == 1:
            claims[files[0]][name] = close
    for place, (name, files) in enumerate(zip(spelled, found, strict=True)):
        rivals = claims[files[0]] if len(files) == 1 and closeness[place] < _EXACT else {}
        if any(other != name and close >= closeness[place] for other, close in rivals.items()):
            found[place] = []
    return found


def _key(name: str, with_suffix: bool) -> list[str]:
    return normalize_path(name if with_suffix else without_suffix(name)).split("/")


class _Search:
    def __init__(self, tree: FileListing, role: str | None, prefixes: list[str]) -> None:
        self._tree, self._prefixes = tree, prefixes
        self._tails: dict[tuple[int, bool], dict[str, list[str]]] = {}
        roles = {folder: infer_split(folder) for folder in tree.folders}
        homes = {posixpath.dirname(image) for image in tree.images}
        self._own = {home for home in homes if role and roles.get(home) == role}
        # A split with a folder of its own never borrows another split's 0001.jpg.
        self._foreign = {home for home in homes - self._own if self._own and roles.get(home)}
        self._depth = 1 + max((image.count("/") for image in tree.images), default=0)

    def nearest(self, name: str) -> tuple[int, list[str]]:
        """The files whose paths end most like `name`, and how closely. Another extension is the last resort."""
        spellings = dict.fromkeys([name, unquote(name).replace("?d=", "/")])  # Label Studio writes URLs
        for with_suffix in (True, False):
            for spelling in spellings:
                parts = _key(spelling, with_suffix)
                for depth in range(min(len(parts), self._depth), 0, -1):
                    files = self._ending(depth, with_suffix).get("/".join(parts[-depth:]), [])
                    if not infer_split("/".join(parts[-depth:-1])):
                        files = [file for file in files if posixpath.dirname(file) not in self._foreign]
                    if files:
                        return depth + self._depth * with_suffix, self._likeliest(files, spelling)
            for prefix in self._prefixes if with_suffix else ():
                unlisted = posixpath.normpath(posixpath.join(prefix, name))
                if os.path.isfile(self._tree.root / unlisted):  # noqa: PTH113  (Path.is_file raises on a long name)
                    return _EXACT, [unlisted]
        return 0, []

    def _ending(self, depth: int, with_suffix: bool) -> dict[str, list[str]]:
        if (depth, with_suffix) not in self._tails:
            tails = self._tails[depth, with_suffix] = defaultdict(list)
            for image in self._tree.images:
                tails["/".join(_key(image, with_suffix)[-depth:])].append(image)
        return self._tails[depth, with_suffix]

    def _likeliest(self, files: list[str], name: str) -> list[str]:
        if len(files) > 1:
            files = [file for file in files if posixpath.dirname(file) in self._own] or files
            within = ([file for file in files if file.startswith(prefix)] for prefix in self._prefixes)
            files = next(filter(None, within), files)
            files = [file for file in files if posixpath.basename(file) == posixpath.basename(name)] or files
        return files
