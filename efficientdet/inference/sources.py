"""The files that `predict` was pointed at, and a name of its own for each one's drawn copy."""

import glob
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from efficientdet.common.console import log, printable
from efficientdet.data.image_io import IMAGE_SUFFIXES
from efficientdet.errors import InputError

VIDEO_SUFFIXES = frozenset(".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .mts .m2ts .ts .wmv .flv .3gp .ogv".split())  # noqa: SIM905
_KEPT_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff")  # a copy of any other picture is a JPEG


class Source(NamedTuple):
    path: Path  # as the user gave it
    name: str  # from the folder that holds all the sources, with forward slashes
    copy: Path  # where the drawn copy goes

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


def find_sources(given: Sequence[Path], output: Path) -> list[Source]:
    """Files, folders at any depth, and patterns. A search does not enter `output`, where earlier copies lie."""
    files: dict[Path, Path] = {}  # by their absolute paths
    roots = []
    for each in given:
        is_pattern = not os.path.lexists(each) and any(mark in str(each) for mark in "*?[")
        places = _matches(each, output) if is_pattern else [each]
        found = [file for place in places for file in _files_in(place, output)]
        if not found:
            log.warning("%s: no picture or video is there.", printable(str(each)))
        files |= {_absolute(file): file for file in found if _absolute(file) not in files}
        roots += [_absolute(place if os.path.isdir(place) else place.parent) for place in places if found]  # noqa: PTH112
    if not files:
        raise InputError("Nothing to detect in. Give pictures, videos, folders of them, or a pattern such as '*.jpg'.")

    levels = zip(*(root.parts for root in roots), strict=False)
    depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    sources, taken = [], set[str]()
    for absolute, file in files.items():
        name = PurePosixPath(
            *(part.strip("\\/:") if part == absolute.anchor else part for part in absolute.parts[depth:])
        )
        sources.append(Source(file, str(name), output / _unused(_copy_name(name), taken)))
    return sources


def require_safe_copies(sources: Sequence[Source]) -> None:
    """A copy may replace an earlier copy, but never a source, nor another file in a source's own folder."""
    originals = {_identity(source.path) for source in sources}
    for path, _, copy in sources:
        if os.path.exists(copy) and (_identity(copy) in originals or copy.parent.samefile(path.parent)):  # noqa: PTH110
            raise InputError(f"A drawn copy would replace {printable(str(copy))}. Choose another --output.")


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  (`resolve` would follow links, and so lose the user's names)


def _identity(path: Path) -> tuple[int, int | str]:
    """The same for two names of one file."""
    facts = path.stat()
    return facts.st_dev, facts.st_ino or str(path.resolve())


def _is_media(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES and not path.name.startswith(".")


def _matches(pattern: Path, output: Path) -> list[Path]:
    matched = map(Path, sorted(glob.glob(str(pattern), recursive=True)))  # noqa: PTH207  (it may be absolute)
    # A pattern that starts above the output folder does not mean the copies that an earlier run left there.
    fixed = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), pattern.parts))
    skipped = None if fixed.resolve().is_relative_to(output.resolve()) else output.resolve()
    wanted = (path for path in matched if path.is_dir() or _is_media(path))
    return [path for path in wanted if skipped is None or not path.resolve().is_relative_to(skipped)]


def _files_in(place: Path, output: Path) -> Iterator[Path]:
    if os.path.isfile(place):  # noqa: PTH113  (Path.is_file raises on a long name)
        yield place
    elif os.path.isdir(place):  # noqa: PTH112
        visited = {output.resolve(), place.resolve()}
        for folder, inner, names in os.walk(place, onerror=_report_unreadable, followlinks=True):
            real = {
                Path(folder, name).resolve(): name for name in sorted(inner) if not name.startswith((".", "__MACOSX"))
            }
            inner[:] = [name for path, name in real.items() if path not in visited]
            visited |= real.keys()
            for file in filter(_is_media, (Path(folder, name) for name in sorted(names))):
                if os.path.isfile(file):  # noqa: PTH113
                    yield file
                else:
                    log.warning("%s: not a file; is it a broken link?", printable(str(file)))


def _report_unreadable(error: OSError) -> None:
    log.warning("%s: cannot be read (%s).", printable(str(error.filename)), error.strerror)


def _copy_name(name: PurePosixPath) -> PurePosixPath:
    suffix = name.suffix.lower()
    return name if suffix in _KEPT_SUFFIXES else name.with_suffix(".mp4" if suffix in VIDEO_SUFFIXES else ".jpg")


def _unused(name: PurePosixPath, taken: set[str]) -> PurePosixPath:
    """Letter case does not count, because on some disks it does not."""
    numbered = (name.with_stem(f"{name.stem}-{number}") for number in itertools.count(2))
    free = next(each for each in itertools.chain([name], numbered) if str(each).casefold() not in taken)
    taken.add(str(free).casefold())
    return free
