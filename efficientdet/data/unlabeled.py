"""Finding unlabeled images and video frames, without damaged files, duplicates and near-identical frames.

The result is a `Split` without boxes, so it is cached, tiled and compared like any other. The frames that are kept
are written to the cache folder as JPEG files, because a video cannot be read in a random order.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from PIL import Image

from efficientdet.common.console import Progress, format_count, format_list, log, printable
from efficientdet.common.files import cache_error, cache_folder, write_text
from efficientdet.common.system import usable_cores
from efficientdet.data.images.image_io import ImageError, read_header
from efficientdet.data.images.levels import Levels
from efficientdet.data.index.array_store import MAX_UNUSED_DAYS, StoreContents, age_in_days, digest, load_or_create
from efficientdet.data.index.cache import code_fingerprint
from efficientdet.data.index.dataset_index import Split, unlabeled_arrays
from efficientdet.data.index.image_names import find_originals, find_sequences, is_named_as_video
from efficientdet.data.index.leaks import find_copies_by_name, find_near_copies
from efficientdet.data.index.similarity import (
    NEAR_COPY,
    THUMBNAIL_SIZE,
    describe,
    has_new_foreground,
    hash_file,
    make_thumbnail,
)
from efficientdet.data.media import is_video, list_media
from efficientdet.errors import InputError, require_extra
from efficientdet.runtime.decoding import read_image

MIN_FRAME_INTERVAL = 0.5  # in seconds, between the frames that are kept of one scene
_GRID_SIZE = 64  # Frames are compared on a grid of this many cells a side, so that a small object counts.
_MIN_CELL_CHANGE = 16  # of 255. Noise and compression change the mean of a cell by less.
_JPEG_QUALITY = 95
_CHUNK_SIZE = 256  # files that are handed to the threads at once
_FRAMES_VERSION = 1
_FRAME_LIST = "frames.json"


@dataclass(frozen=True, eq=False)
class UnlabeledImages:
    """The N images and frames that `find_unlabeled` has kept."""

    split: Split  # with absolute paths, thumbnails and file hashes
    files: tuple[Path, ...]  # the images and videos that were found, as the user named them
    origins: np.ndarray  # (N, 2) int64: the index in `files`, and the number of the frame from 0, or -1 for an image
    num_thinned: int  # the duplicates and near-identical frames that were left out
    unreadable: tuple[str, ...]  # one message for each damaged file

    def __len__(self) -> int:
        return len(self.split)

    def origin(self, index: int) -> tuple[Path, int | None]:
        """Return the file that image `index` comes from, and its frame number if that is a video."""
        file, frame = self.origins[index].tolist()
        return self.files[file], None if frame < 0 else frame

    def copies_of(self, split: Split, near: bool = True) -> np.ndarray:
        """Return the (N,) bool mask of the images whose file is in `split`. With `near`, near-copies count too."""
        is_copy = np.isin(np.asarray(self.split.file_hashes), np.asarray(split.file_hashes))
        if not (near and len(split)):
            return is_copy
        is_similar = find_near_copies(self.split, split) >= 0
        similar = self.split.subset(is_similar)
        is_new = has_new_foreground(describe(np.asarray(similar.thumbnails)), describe(np.asarray(split.thumbnails)))
        is_copy[is_similar] |= ~is_new | (find_copies_by_name(similar, split) >= 0)
        # The slices and augmented copies of a copy are named after it, but it has made their original ambiguous.
        originals = find_originals([self.split.file_name(index) for index in range(len(self))])
        copied = set(compress(originals, is_copy))
        return np.array([original in copied for original in originals], bool)


class FrameThinner:
    """Chooses among the frames of one video, which it sees in order. A frame is compared with the last one kept."""

    _last: tuple[np.ndarray, np.ndarray, float | None] | None = None  # its grid, its descriptor and its time

    def keeps(self, image: np.ndarray, seconds: float | None = None) -> bool:
        """Return whether to keep the (H, W, 3) uint8 `image`, which is shown at `seconds` if that is known.

        Some part of it must have changed. Within `MIN_FRAME_INTERVAL`, it must also show another scene.
        """
        grid = _to_grid(image)
        descriptor = describe(make_thumbnail(grid)[None])[0]
        if self._last is not None:
            last_grid, last_descriptor, last_seconds = self._last
            if np.abs(grid.astype(np.int16) - last_grid).max() < _MIN_CELL_CHANGE:
                return False
            is_soon = seconds is not None and last_seconds is not None and seconds - last_seconds < MIN_FRAME_INTERVAL
            if is_soon and (descriptor * last_descriptor).sum() >= NEAR_COPY:
                return False
        self._last = grid, descriptor, seconds
        return True


def find_unlabeled(
    paths: Sequence[Path], levels: Levels | None, cache_dir: Path | None, skipped: Collection[Path] = ()
) -> UnlabeledImages:
    """Find the images and video frames in `paths`, and warn about damaged files. The result is cached.

    Args:
        paths: Images, videos, folders of them, or glob patterns.
        levels: See `read_image`.
        cache_dir: None is the default cache folder.
        skipped: Resolved folders that are not searched.

    Raises:
        InputError: A path has no image or video, or none of them can be read.
    """
    files = _list_files(paths, skipped)
    candidates: list[_Candidate] = []
    unreadable = []
    num_thinned = 0
    for number, file in enumerate(files):
        if is_video(file):
            frames = _extract_frames(file, cache_folder(cache_dir, "frames"))
            candidates += [_Candidate(path, number, frame) for frame, path in frames.paths.items()]
            num_thinned += frames.num_read - len(frames.paths)
            unreadable += [frames.problem] if frames.problem else []
        else:
            candidates.append(_Candidate(file.absolute(), number, -1))
    key = digest(code_fingerprint(), "unlabeled", levels, [(*each, _stamp(each.path)) for each in candidates])
    store = load_or_create(cache_folder(cache_dir, "index"), key, partial(_scan, candidates, levels))
    unreadable += store.metadata["unreadable"]
    if unreadable:
        problems = format_list([each.removesuffix(".") for each in unreadable], 3)
        log.warning("Skipped what cannot be read in %s: %s.", format_count(len(unreadable), "file"), problems)
    arrays = dict(store.arrays)
    origins = arrays.pop("origins")
    source = printable(", ".join(map(str, paths)))
    if not len(origins):
        raise InputError(f"{source}: no image or video can be read.")
    split = Split("unlabeled", source, Path(), category_ids=(), extra_categories=(), store=store, **arrays)  # type: ignore[arg-type]
    return UnlabeledImages(split, files, origins, num_thinned + store.metadata["num_thinned"], tuple(unreadable))


class _Candidate(NamedTuple):
    path: Path  # absolute
    file: int
    frame: int


class _Appearance(NamedTuple):
    size: tuple[int, int]
    file_hash: int
    thumbnail: np.ndarray
    grid: np.ndarray


class _Frames(NamedTuple):
    paths: dict[int, Path]  # by frame number
    num_read: int
    problem: str  # why the rest of the video cannot be read, or ""


def _list_files(paths: Sequence[Path], skipped: Collection[Path]) -> tuple[Path, ...]:
    files: dict[str, Path] = {}
    for path in paths:
        found = list_media(path, skipped)
        if not found:
            raise InputError(f"{printable(str(path))}: no image or video was found. Check the path.")
        for file in found:
            files.setdefault(os.path.realpath(file), file)
    return tuple(files.values())


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _to_grid(image: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize((_GRID_SIZE, _GRID_SIZE), Image.Resampling.BOX))


def _scan(candidates: Sequence[_Candidate], levels: Levels | None) -> StoreContents:
    """Read each image once, and return the arrays of the `Split` of those that are kept."""
    order, sequences = find_sequences([each.path.as_posix() for each in candidates])
    is_kept = np.zeros(len(candidates), bool)
    sizes = np.zeros((len(candidates), 2), np.int32)
    hashes = np.zeros(len(candidates), np.uint64)
    thumbnails = np.zeros((len(candidates), THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), np.uint8)
    unreadable = []
    seen = set()
    thinner, sequence = FrameThinner(), None
    appearances = _read_appearances([candidates[index].path for index in order], levels)
    for index, appearance in zip(order, appearances, strict=True):
        if isinstance(appearance, ImageError):
            unreadable.append(str(appearance))
            continue
        if sequences[index] != sequence:
            thinner, sequence = FrameThinner(), sequences[index]
        # Photos of a fixed camera may differ only in a tiny defect, so only files that are named as frames are thinned.
        is_frame_file = candidates[index].frame < 0 and is_named_as_video(sequences[index])
        is_kept[index] = appearance.file_hash not in seen and (not is_frame_file or thinner.keeps(appearance.grid))
        seen.add(appearance.file_hash)
        sizes[index], hashes[index], thumbnails[index] = appearance.size, appearance.file_hash, appearance.thumbnail
    kept = list(compress(candidates, is_kept))
    arrays = {
        "origins": np.array([(each.file, each.frame) for each in kept], np.int64).reshape(-1, 2),
        "file_hashes": hashes[is_kept],
        "thumbnails": thumbnails[is_kept],
        **unlabeled_arrays([str(each.path) for each in kept], sizes[is_kept]),
    }
    return arrays, {"unreadable": unreadable, "num_thinned": len(candidates) - len(kept) - len(unreadable)}


def _read_appearances(paths: Sequence[Path], levels: Levels | None) -> Iterator[_Appearance | ImageError]:
    def read(path: Path) -> _Appearance | ImageError:
        try:
            info = read_header(path)[1]
            image = read_image(path, levels, min_size=(_GRID_SIZE, _GRID_SIZE))
        except ImageError as error:
            return error
        size = (info.height, info.width) if info.orientation > 4 else (info.width, info.height)
        return _Appearance(size, hash_file(path), make_thumbnail(image), _to_grid(image))

    with Progress("Reading images", len(paths)) as progress, ThreadPoolExecutor(min(4, usable_cores())) as pool:
        for start in range(0, len(paths), _CHUNK_SIZE):
            for appearance in pool.map(read, paths[start : start + _CHUNK_SIZE]):
                yield appearance
                progress.advance()


def _extract_frames(video: Path, cache: Path) -> _Frames:
    """Return the thinned frames of `video` in `cache`. One process writes them, and the others wait."""
    require_extra("video", f"{printable(str(video))}: video", "av")
    folder = cache.absolute() / digest(_FRAMES_VERSION, video.resolve(), _stamp(video))
    try:
        with FileLock(folder.with_suffix(".lock")):
            frames = _find_frames(folder)
            if frames is None:
                _remove_unused(cache)
                frames = _write_frames(video, folder)
    except OSError as error:
        raise cache_error(cache, f"cannot store the frames of {printable(str(video))}", error) from error
    with suppress(OSError):  # The cache may belong to another user.
        os.utime(folder)
    return frames


def _frame_path(folder: Path, number: int) -> Path:
    return folder / f"{folder.name[:8]}-{number:07}.jpg"


def _find_frames(folder: Path) -> _Frames | None:
    """A cleaner of old files may have removed some of them."""
    if not (folder / _FRAME_LIST).exists():
        return None
    num_read, numbers, problem = json.loads((folder / _FRAME_LIST).read_bytes())
    paths = {number: _frame_path(folder, number) for number in numbers}
    return _Frames(paths, num_read, problem) if all(map(Path.exists, paths.values())) else None


def _write_frames(video: Path, folder: Path) -> _Frames:
    from efficientdet.data.video import VideoReader

    folder.mkdir(exist_ok=True)
    thinner = FrameThinner()
    paths = {}
    num_read = 0
    problem = ""
    try:
        with closing(VideoReader(video)) as reader, Progress("Reading video", reader.num_frames, "frames") as progress:
            for position, image in reader:
                if thinner.keeps(image, position.time):
                    paths[num_read] = _frame_path(folder, num_read)
                    Image.fromarray(image).save(paths[num_read], quality=_JPEG_QUALITY)
                num_read += 1
                progress.advance()
    except InputError as error:  # The frames before the damage are still good.
        problem = str(error)
    write_text(folder / _FRAME_LIST, json.dumps([num_read, list(paths), problem]))  # This makes the folder complete.
    return _Frames(paths, num_read, problem)


def _remove_unused(cache: Path) -> None:
    for folder in cache.iterdir():
        with suppress(OSError):  # Another process removed it first, or it belongs to another user.
            if folder.is_dir() and age_in_days(folder) > MAX_UNUSED_DAYS:
                shutil.rmtree(folder)
