"""Listing the images and videos that a file, a folder or a glob pattern names."""

import glob
import itertools
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from efficientdet.common.console import format_count, log, printable
from efficientdet.data.images.image_io import IMAGE_SUFFIXES
from efficientdet.errors import InputError

VIDEO_SUFFIXES = frozenset(".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .mts .m2ts .ts .wmv .flv .3gp .ogv".split())  # noqa: SIM905
_HEIF_SUFFIXES = (".heic", ".heif")  # Phones save these beside JPEG files, and Pillow cannot read them.


def list_media(argument: Path, skipped: Collection[Path] = ()) -> list[Path]:
    """Return the media of `argument`, a file, a folder or a glob pattern, outside the resolved folders `skipped`."""
    return list(dict.fromkeys(file for path in expand_pattern(argument, skipped) for file in files_in(path, skipped)))


def is_pattern(argument: Path) -> bool:
    """Return whether `argument` is a glob pattern. A file of that name takes precedence."""
    return not os.path.lexists(argument) and glob.has_magic(str(argument))


def require_source(argument: Path) -> None:
    """Raise InputError unless `argument` is a file, a folder or a glob pattern."""
    if not (os.path.exists(argument) or is_pattern(argument)):  # noqa: PTH110  (Path.exists raises on a long name)
        raise InputError(f"{printable(str(argument))}: there is no such file or folder. Check the path.")


def is_video(path: Path) -> bool:
    """Return whether `path` has the suffix of a video."""
    return path.suffix.lower() in VIDEO_SUFFIXES


def expand_pattern(pattern: Path, earlier_results: Collection[Path]) -> list[Path]:
    """Return the folders and media that `pattern` matches, outside the resolved folders `earlier_results`."""
    if not is_pattern(pattern):
        return [pattern]
    matches = map(Path, sorted(glob.glob(str(pattern), recursive=True)))  # noqa: PTH207  (it may be absolute)
    # Skip the results of an earlier run, unless the pattern starts inside them.
    prefix = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), pattern.parts))
    skipped = [each for each in earlier_results if not prefix.resolve().is_relative_to(each)]
    return [
        path
        for path in matches
        if (path.is_dir() or _is_media(path)) and not any(map(path.resolve().is_relative_to, skipped))
    ]


def files_in(path: Path, earlier_results: Collection[Path]) -> Iterator[Path]:
    """Yield the file `path`, or the media under that folder, outside the resolved folders `earlier_results`."""
    if os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on a long name)
        yield path
    elif os.path.isdir(path):  # noqa: PTH112
        visited = {path.resolve(), *earlier_results}
        num_heif = 0
        for folder, subfolders, file_names in os.walk(path, onerror=_warn_unreadable, followlinks=True):
            name_by_real_path = {
                Path(folder, name).resolve(): name
                for name in sorted(subfolders)
                if not name.startswith((".", "__MACOSX"))
            }
            subfolders[:] = [name for real_path, name in name_by_real_path.items() if real_path not in visited]
            visited |= name_by_real_path.keys()
            num_heif += sum(name.lower().endswith(_HEIF_SUFFIXES) and not name.startswith(".") for name in file_names)
            for file in filter(_is_media, (Path(folder, name) for name in sorted(file_names))):
                if os.path.isfile(file):  # noqa: PTH113
                    yield file
                else:
                    log.warning("%s: not a file. Is it a broken link?", printable(str(file)))
        if num_heif:
            count = format_count(num_heif, "HEIF image")
            log.warning("%s: skipping %s. Convert that format to JPEG.", printable(str(path)), count)


def _is_media(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES and not path.name.startswith(".")


def _warn_unreadable(error: OSError) -> None:
    log.warning("%s: cannot be read (%s).", printable(str(error.filename)), error.strerror)
