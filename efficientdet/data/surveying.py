"""Opening a split's images before training does: which are usable, their true sizes, and their depth."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from efficientdet.console import Progress
from efficientdet.data.images import ImageError, ImageFacts, inspect_image, read_white_level
from efficientdet.data.locating import locate
from efficientdet.data.problems import Problems
from efficientdet.data.records import Records, Source
from efficientdet.data.tree import Tree
from efficientdet.errors import InputError
from efficientdet.machine import usable_cores

MAX_LOST_SHARE, LOST_ALWAYS_ALLOWED = 0.1, 2
WHITE_LEVEL_SAMPLES = 200
_IMAGES_A_TASK = 32


@dataclass
class Survey:
    names: list[str]  # from the dataset's root
    sizes: np.ndarray
    usable: np.ndarray
    unrotated: np.ndarray
    white_level: int | None = None


def survey_declared(records: Records, problems: Problems) -> Survey:
    """What the annotations say of the images, taken on trust."""
    usable = np.ones(len(records.names), bool)
    usable[list(records.unreadable)] = False
    _report_unreadable(records, problems)
    _require_enough(usable, problems)
    return Survey(records.names, records.sizes, usable, np.zeros_like(usable))


def survey_files(tree: Tree, source: Source, records: Records, problems: Problems) -> Survey:
    found = locate(tree, records.names, source.folders, source.role)
    names = [files[0] if len(files) == 1 else name for name, files in zip(records.names, found, strict=True)]
    present = [place for place, files in enumerate(found) if len(files) == 1 and place not in records.unreadable]
    results = dict(zip(present, _inspect(tree.root, [names[place] for place in present]), strict=True))
    broken = {place: result for place, result in results.items() if isinstance(result, ImageError)}
    opened = [place for place in present if place not in broken]
    facts = np.zeros((len(names), len(ImageFacts._fields)), np.int32)
    facts[opened] = np.reshape([results[place] for place in opened], (-1, facts.shape[1]))
    usable = facts[:, 0] > 0

    _report_unreadable(records, problems)
    problems.add(
        "missing_image", "images that were not found are left out",
        (names[at] or f"image {records.ids[at]!r} has no file_name" for at, files in enumerate(found) if not files),
        f"Put them in {tree.shown(source.folders[0] if source.folders else '')}.",
    )  # fmt: skip
    problems.add(
        "ambiguous_image", "images whose name fits more than one file are left out",
        (f"{name} could be {' or '.join(files[:4])}" for name, files in zip(names, found, strict=True) if files[1:]),
        "Put the folder in the image's name, or remove the other file.",
    )  # fmt: skip
    problems.add(
        "broken_image", "images that cannot be used are left out",
        (f"{names[place]} {error.reason}" for place, error in broken.items()),
    )  # fmt: skip
    _require_enough(usable, problems)
    first: dict[str, int] = {}
    problems.add(
        "repeated_image", "images listed under two ids are used twice, each time with that id's boxes",
        (names[place] for place in opened if first.setdefault(names[place], place) != place), "List each image once.",
    )  # fmt: skip

    stored, turned = facts[:, :2], facts[:, 2].astype(bool)
    unrotated = turned & (records.sizes == stored).all(1) & (stored[:, 0] != stored[:, 1])
    problems.add(
        "exif_ignored", "EXIF rotation is not applied where the declared size shows labels drawn on the stored pixels",
        (names[place] for place in np.flatnonzero(unrotated)), severity="note",
    )  # fmt: skip
    deep = np.flatnonzero(facts[:, 3])
    sampled = deep[:: max(1, len(deep) // WHITE_LEVEL_SAMPLES)]
    white_level = max((read_white_level(tree.shown(names[place])) for place in sampled), default=None)
    sizes = np.where((turned & ~unrotated)[:, None], stored[:, ::-1], stored)
    return Survey(names, sizes, usable, unrotated, white_level)


def _inspect(root: Path, names: list[str]) -> list[ImageFacts | ImageError]:
    """Every file in full, however many there are: one that is damaged inside would stop a run hours later."""

    def inspect(name: str) -> ImageFacts | ImageError:
        try:
            return inspect_image(root / name)
        except ImageError as error:
            return ImageError(name, error.reason)  # without the traceback, which holds the pixels

    results: list[ImageFacts | ImageError] = []
    tasks = [names[start : start + _IMAGES_A_TASK] for start in range(0, len(names), _IMAGES_A_TASK)]
    with Progress("Checking images", len(names)) as progress, ThreadPoolExecutor(min(8, usable_cores())) as pool:
        for done in pool.map(lambda task: [inspect(name) for name in task], tasks):
            results += done
            progress.advance(len(done))
    return results


def _report_unreadable(records: Records, problems: Problems) -> None:
    reasons = (reason.rstrip(".") for reason in records.unreadable.values())
    problems.add("broken_annotation", "images whose annotation file cannot be read are left out", reasons)


def _require_enough(usable: np.ndarray, problems: Problems) -> None:
    lost = int((~usable).sum())
    if lost == len(usable) or lost > max(LOST_ALWAYS_ALLOWED, MAX_LOST_SHARE * len(usable)):
        causes = "".join(
            f"\n  {replace(each, file='', message=each.message.removesuffix(' are left out')).describe(3)}"
            for each in problems
            if each.kind in ("missing_image", "ambiguous_image", "broken_image", "broken_annotation")
        )
        raise InputError(
            f"{problems.file}: {lost:,} of its {len(usable):,} images cannot be used, and at most "
            f"{MAX_LOST_SHARE:.0%} may be left out.{causes}"
        )
