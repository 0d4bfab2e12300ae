"""Finding the input files of `predict`, and choosing a unique output path for the annotated copy of each."""

import glob
import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from efficientdet.common.console import log, printable
from efficientdet.data.images.image_io import IMAGE_SUFFIXES
from efficientdet.data.index.prediction_folder import DATASET, is_predicted_dataset
from efficientdet.errors import InputError
from efficientdet.inference.predict.live import LiveSource

VIDEO_SUFFIXES = frozenset(".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .mts .m2ts .ts .wmv .flv .3gp .ogv".split())  # noqa: SIM905
_WRITABLE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff")  # Other images are written as JPEG.


class Source(NamedTuple):
    """An input image or video, or a camera or a stream."""

    path: Path  # as the user gave it; empty for a camera or a stream
    name: str  # relative to the common folder of all sources, with forward slashes
    output_path: Path  # of the annotated copy
    live: LiveSource | None = None

    @property
    def label(self) -> str:
        """What messages and predictions.json call the source."""
        return self.live.label if self.live else str(self.path)

    @property
    def is_video(self) -> bool:
        """Whether the source is a camera, a stream, or a file with the suffix of a video."""
        return self.live is not None or self.path.suffix.lower() in VIDEO_SUFFIXES


def find_sources(arguments: Sequence[Path | LiveSource], output: Path) -> list[Source]:
    """Expand `arguments`, which are files, folders, glob patterns and at most one camera or stream, which comes last.

    Earlier results in `output` are skipped.
    """
    live = [argument for argument in arguments if isinstance(argument, LiveSource)]
    if len(live) > 1:
        raise InputError("Give only one camera or stream. For several, run one command each, with its own --output.")
    used_names: set[str] = set()
    sources = _find_files([argument for argument in arguments if isinstance(argument, Path)], output, used_names)
    for each in live:
        # Unlike an annotated copy, an earlier recording cannot be made again.
        used_names |= {name.casefold() for name in glob.glob("*.mp4", root_dir=output)}  # noqa: PTH207  (it never raises)
        name = make_unique(PurePosixPath("camera.mp4" if each.format else "stream.mp4"), used_names)
        sources.append(Source(Path(), each.label, output / name, each))
    if not sources:
        raise InputError("No input was found. Give images, videos, folders of them, or a pattern such as '*.jpg'.")
    return sources


def list_media(argument: Path) -> list[Path]:
    """Return the images and videos of `argument`, a file, a folder or a glob pattern, in the order of the command."""
    return list(dict.fromkeys(file for path in _expand(argument, ()) for file in _files_in(path, ())))


def is_pattern(argument: Path) -> bool:
    """Return whether `argument` is a glob pattern. A file of that name takes precedence."""
    return not os.path.lexists(argument) and glob.has_magic(str(argument))


def _find_files(arguments: Sequence[Path], output: Path, used_names: set[str]) -> list[Source]:
    files: dict[Path, Path] = {}  # by absolute path
    roots = []
    earlier_results = {output.resolve(), *_earlier_datasets(output)}
    for argument in arguments:
        paths = _expand(argument, earlier_results)
        new_files = [file for path in paths for file in _files_in(path, earlier_results)]
        if not new_files:
            log.warning("%s: no image or video was found.", printable(str(argument)))
        files |= {_absolute(file): file for file in new_files if _absolute(file) not in files}
        roots += [_absolute(path if os.path.isdir(path) else path.parent) for path in paths if new_files]  # noqa: PTH112

    levels = zip(*(root.parts for root in roots), strict=False)
    common_depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    sources = []
    for absolute, file in files.items():
        name = PurePosixPath(
            *(part.strip("\\/:") if part == absolute.anchor else part for part in absolute.parts[common_depth:])
        )
        sources.append(Source(file, str(name), output / make_unique(_output_name(name), used_names)))
    return sources


def check_no_overwrite(sources: Sequence[Source]) -> None:
    """Raise an error if an output would replace one of `sources`, a file beside its source, or a clean image."""
    for folder in {parent for each in {source.output_path.parent for source in sources} for parent in _lineage(each)}:
        if folder.name == "images" and is_predicted_dataset(folder.parent):
            raise InputError(
                f"Annotated copies would go into {printable(str(folder))}, which holds the clean images of a dataset. "
                "Choose another --output."
            )
    source_ids = {_file_id(source.path) for source in sources if not source.live}
    for path, _, target, live in sources:
        if not os.path.exists(target):  # noqa: PTH110
            continue
        if _file_id(target) in source_ids or (not live and target.parent.samefile(path.parent)):
            raise InputError(f"An annotated copy would replace {printable(str(target))}. Choose another --output.")


def _lineage(folder: Path) -> list[Path]:
    """`folder` and all of its parents, with links resolved."""
    return [folder.resolve(), *folder.resolve().parents]


def _earlier_datasets(output: Path) -> set[Path]:
    """The datasets that earlier runs wrote in `output`. They hold copies of the sources."""
    folders = glob.glob(os.path.join(glob.escape(str(output)), f"{DATASET}*"))  # noqa: PTH118, PTH207  (it never raises)
    return {folder.resolve() for folder in map(Path, folders) if is_predicted_dataset(folder)}


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  (`resolve` would follow links, and so lose the user's names)


def _file_id(path: Path) -> tuple[int, int | str]:
    """A value that is equal for all paths of one file."""
    stat = path.stat()
    return stat.st_dev, stat.st_ino or str(path.resolve())


def _is_media(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES and not path.name.startswith(".")


def _expand(pattern: Path, earlier_results: Collection[Path]) -> list[Path]:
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


def _files_in(path: Path, earlier_results: Collection[Path]) -> Iterator[Path]:
    if os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on a long name)
        yield path
    elif os.path.isdir(path):  # noqa: PTH112
        visited = {path.resolve(), *earlier_results}
        for folder, subfolders, file_names in os.walk(path, onerror=_warn_unreadable, followlinks=True):
            name_by_real_path = {
                Path(folder, name).resolve(): name
                for name in sorted(subfolders)
                if not name.startswith((".", "__MACOSX"))
            }
            subfolders[:] = [name for real_path, name in name_by_real_path.items() if real_path not in visited]
            visited |= name_by_real_path.keys()
            for file in filter(_is_media, (Path(folder, name) for name in sorted(file_names))):
                if os.path.isfile(file):  # noqa: PTH113
                    yield file
                else:
                    log.warning("%s: not a file. Is it a broken link?", printable(str(file)))


def _warn_unreadable(error: OSError) -> None:
    log.warning("%s: cannot be read (%s).", printable(str(error.filename)), error.strerror)


def _output_name(name: PurePosixPath) -> PurePosixPath:
    suffix = name.suffix.lower()
    return name if suffix in _WRITABLE_SUFFIXES else name.with_suffix(".mp4" if suffix in VIDEO_SUFFIXES else ".jpg")


def make_unique(name: PurePosixPath, used_names: set[str]) -> PurePosixPath:
    """Number `name` if it is in `used_names`, and add it. Case is ignored, because some file systems ignore it."""
    numbered = (name.with_stem(f"{name.stem}-{number}") for number in itertools.count(2))
    unique = next(option for option in itertools.chain([name], numbered) if str(option).casefold() not in used_names)
    used_names.add(str(unique).casefold())
    return unique
