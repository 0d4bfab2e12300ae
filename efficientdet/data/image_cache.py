"""Decoding and shrinking each image once. Where the result is kept never changes it."""

import hashlib
import os
import platform
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock

from efficientdet.common.console import Progress
from efficientdet.common.files import atomic_write, cache_folder, remove_partial_files
from efficientdet.common.system import available_memory, usable_cores
from efficientdet.data.index import Split
from efficientdet.data.transforms import fitted_size, resize_image
from efficientdet.errors import InputError

SHARD_BYTES = 1 << 30
MAX_RAM_FRACTION, MAX_DISK_FRACTION = 0.35, 0.5  # of what is free, that `auto` will take
_FORMAT = 1


class ImageCache:
    """A split's images, shrunk to fit `bounds`. `rough` lets JPEG's decoder do part of that, which is faster."""

    def __init__(
        self, split: Split, white_level: int | None, bounds: tuple[float, float] | None, rough: bool = False
    ) -> None:
        self._split, self._white_level, self._bounds, self._rough = split, white_level, bounds, rough
        self._sizes = np.array(split.sizes, np.int64)
        if bounds is not None and len(split):
            distinct, which = np.unique(self._sizes, axis=0, return_inverse=True)
            shrunk = [min(tuple(size), fitted_size(size, bounds), key=sum) for size in distinct.tolist()]
            self._sizes = np.array(shrunk, np.int64)[which.reshape(-1)]
        self._offsets = np.concatenate([[0], np.cumsum(self._sizes.prod(1) * 3)])
        self._files: list[Path] = []  # the shards, if the images are kept
        self._firsts: list[int] = []  # the first image of each
        self._maps: dict[int, np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_maps": {}}  # a worker maps the files itself

    @property
    def nbytes(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, image: int) -> np.ndarray:
        if not self._files:
            return self._decode(image)
        shard = int(np.searchsorted(self._firsts, image, "right")) - 1
        if shard not in self._maps:
            try:
                with open(self._files[shard], "rb", opener=_sharing) as file:
                    self._maps[shard] = np.asarray(np.memmap(file, np.uint8, "r"))
            except FileNotFoundError:  # another run has replaced it, or the cache was cleared
                return self._decode(image)
        start, end = self._offsets[image : image + 2] - self._offsets[self._firsts[shard]]
        return self._maps[shard][start:end].reshape(*self._sizes[image, ::-1], 3)

    def _decode(self, image: int) -> np.ndarray:
        width, height = self._sizes[image].tolist()
        pixels = self._split.read(image, self._white_level, (width, height) if self._rough else None)
        return resize_image(pixels, (width, height))

    def fill(self, mode: str, cache_dir: Path | None) -> str:
        """Keep the images as `--cache` says, and tell where."""
        if mode == "none" or not len(self._split):
            return "none"
        identity = (_FORMAT, self._split.path(0).resolve().parent, self._split.name, self._bounds, self._rough)
        folder = cache_folder(cache_dir, f"images/{_digest(identity)}")
        # One process decodes; the others wait here, and then use its work.
        with FileLock(folder / "lock"):
            try:
                return self._keep(mode, folder)
            except FileNotFoundError as error:
                raise InputError(f"{error.filename}: gone since the dataset was read. Start again.") from error
            except OSError as error:
                mend = "Free some space, or use --cache_dir or --cache none."
                raise InputError(f"{folder}: cannot keep the decoded images ({error.strerror}). {mend}") from error

    def _keep(self, mode: str, folder: Path) -> str:
        everything, free = range(len(self._split)), available_memory()
        if mode != "disk":
            name, note = f"efficientdet-{self._content_key(everything)}", folder / f"ram-{_digest(platform.node())}"
            if (file := _open_shared(note, name)) is not None:
                return self._hold(file)
            if mode == "ram" and self.nbytes > free:
                sizes = f"need {format_bytes(self.nbytes)}, and {format_bytes(free)} is free"
                raise InputError(f"--cache ram: the images {sizes}. Use --cache disk.")
            if mode == "ram" or self.nbytes <= MAX_RAM_FRACTION * free:
                file = _memory_file(name)
                with Progress("Decoding", len(everything)) as progress:
                    self._write(file, everything, progress)
                note.write_text(str(_path_of(file)))
                return self._hold(file)
        shards = {folder / f"{self._content_key(images)}.shard": images for images in self._shards()}
        missing = {file: images for file, images in shards.items() if not self._is_whole(file, images)}
        remove_partial_files(folder)
        for stale in set(folder.glob("*.shard")) - shards.keys():
            stale.unlink()
        if (
            mode == "auto"
            and sum(map(self._bytes_of, missing.values())) > MAX_DISK_FRACTION * shutil.disk_usage(folder).free
        ):
            return "none"
        with Progress("Decoding", sum(map(len, missing.values()))) as progress:
            for path, images in missing.items():
                with atomic_write(path) as file:
                    self._write(file, images, progress)
        self._files, self._firsts = list(shards), [images.start for images in shards.values()]
        return "disk"

    def _hold(self, file: BinaryIO) -> str:
        weakref.finalize(self, file.close)
        self._files, self._firsts = [_path_of(file)], [0]
        self._maps = {0: np.asarray(np.memmap(file, np.uint8, "r"))}
        return "ram"

    def _shards(self) -> Iterator[range]:
        firsts = np.unique(self._offsets[:-1] // SHARD_BYTES, return_index=True)[1].tolist()
        return (range(start, end) for start, end in pairwise([*firsts, len(self._split)]))

    def _bytes_of(self, images: range) -> int:
        return int(self._offsets[images.stop] - self._offsets[images.start])

    def _is_whole(self, file: Path, images: range) -> bool:
        return file.exists() and file.stat().st_size == self._bytes_of(images)

    def _content_key(self, images: range) -> str:
        stamps = [
            (str(path.resolve()), (stat := path.stat()).st_size, stat.st_mtime_ns)
            for path in map(self._split.path, images)
        ]
        return _digest((stamps, self._sizes[images].tobytes(), self._white_level, self._bounds, self._rough))

    def _write(self, file: BinaryIO, images: range, progress: Progress) -> None:
        threads = min(usable_cores(), 16)
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(images), 8 * threads):  # in runs, so that few images are in memory at once
                for pixels in pool.map(self._decode, images[start : start + 8 * threads]):
                    file.write(pixels.tobytes())
                    progress.advance()
        file.flush()


def format_bytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _memory_file(name: str) -> Any:
    """Memory that other processes can map. On Linux it needs no room in /dev/shm, and a kill leaves nothing behind."""
    if sys.platform == "linux":
        return os.fdopen(os.memfd_create(name), "w+b")
    return tempfile.NamedTemporaryFile(prefix=name)


def _sharing(path: str, flags: int) -> int:
    """Windows opens a temporary file only for those who also declare it temporary."""
    return os.open(path, flags if str(path).endswith(".shard") else flags | getattr(os, "O_TEMPORARY", 0))


def _path_of(file: BinaryIO) -> Path:
    return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}" if sys.platform == "linux" else file.name)


def _open_shared(note: Path, name: str) -> BinaryIO | None:
    """The memory file that `note` points to, if its process still lives and it holds these very images."""
    try:
        path = Path(note.read_text())
        return open(path, "rb", opener=_sharing) if name in os.path.realpath(path) else None
    except OSError:  # no note, or its process has ended or is someone else's
        return None
