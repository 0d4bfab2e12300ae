"""One value of `--data`: opening the folder, archive or file, and finding and indexing its own splits."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from efficientdet.common.files import cache_folder
from efficientdet.config.settings import Settings
from efficientdet.data.formats import open_path
from efficientdet.data.formats.joined_sets import join_exports
from efficientdet.data.formats.raw_annotations import AnnotationSource
from efficientdet.data.index.archive import unpack_zip
from efficientdet.data.index.cache import IndexedSplit, ReadOptions, index_source
from efficientdet.data.index.corrected_labels import find_corrected
from efficientdet.data.index.file_listing import (
    infer_split,
    is_named_as_split,
    normalize_path,
    stem_key,
)
from efficientdet.data.index.prediction_folder import COCO_ANNOTATIONS, PREDICTIONS, find_clean_dataset
from efficientdet.data.index.problems import Problem, ProblemList, join_problems
from efficientdet.errors import InputError

_SPLIT_OF_NAME = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


class DataSource:
    """One dataset, whose splits are indexed on demand. They never depend on which other sources are used with it.

    Args:
        path: A folder, a .zip file, a data.yaml or an annotation file.
        settings: They name the sets to use and the cache folder.
        keeps_old_rules: Whether to find the splits that release 0.1 found, for a run that it began.
    """

    def __init__(self, path: Path, settings: Settings, keeps_old_rules: bool = False) -> None:
        self.path = path
        self.problems = ProblemList(str(path))
        self.is_train_only = os.path.realpath(path) in map(os.path.realpath, settings.train_only_sources)
        self.held_out: dict[str, np.ndarray] = {}  # as in DatasetIndex
        if path.suffix.lower() == ".zip" and os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on a long name)
            path = unpack_zip(path, cache_folder(settings.cache_dir, "archives"), self.problems)
        if path.name == COCO_ANNOTATIONS and os.path.isfile(path.with_name(PREDICTIONS)):  # noqa: PTH113
            path = path.parent  # The file describes the images that `predict` drew on.
        dataset = find_clean_dataset(path) if path.is_dir() else path
        if dataset != path:
            message = "this is an output of `predict`, so its clean images are used"
            self.problems.add("prediction_folder", message, [str(dataset)], severity="note")
        self.listing, self.sets = open_path(dataset, legacy_splits=keeps_old_rules)
        self.sets = find_corrected(dataset, self.listing) or self.sets
        self.problems.extend(join_problems(self.listing.problems))
        is_one_file = len(self.sets) == 1 and not path.is_dir()
        if is_one_file and self.sets[0].split is None and (split := _split_of_folder(self.listing.root)):
            self.sets = [replace(self.sets[0], name=split, split=split)]
        self.problems.add(
            "ambiguous_path",
            "paths in this dataset could mean its own files or those of another folder",
            (
                f"{self.listing.full_path(used)} is read, not {other}"
                for used, other in self.listing.alternatives.items()
            ),
            "Make the paths in its YAML or image lists relative, or move the files that are not meant.",
        )
        self.set_names = {"train": settings.train_set, "val": settings.val_set, "test": settings.test_set}
        self.is_test_file = is_one_file and self.sets[0].split == "test" and not any(self.set_names.values())
        self.cache = cache_folder(settings.cache_dir, "index")
        self._options = ReadOptions(settings.exif, settings.ignore_difficult)
        self._indexed: dict[str, IndexedSplit] = {}
        self._used: list[AnnotationSource] = []

    @property
    def layout(self) -> str:
        """The name of the format."""
        return (self._used or self.sets)[0].layout

    def has_set(self, name: str) -> bool:
        """Return whether `name`, a value of --train_set, --val_set or --test_set, selects a set of this source."""
        return bool(_sources_named(self.sets, name))

    def has_split(self, name: str) -> bool:
        """Return whether the source has a split `name` that is not empty, or the user has named a set for it."""
        if candidates := self._candidates(name):
            return not all(each.is_empty() for each in candidates)
        return self.set_names.get(name) is not None

    def index(self, name: str, with_images: bool) -> IndexedSplit:
        """Index the split `name`, which is train, val, test or the dataset's own name for a set."""
        if with_images or name not in self._indexed:
            self._used.append(self.choose_set(name))
            self._indexed[name] = index_source(self.listing, self._used[-1], self.cache, with_images, self._options)
        return self._indexed[name]

    def index_if_usable(self, names: Iterable[str], with_images: bool) -> dict[str, IndexedSplit]:
        """Index those of the splits `names` that exist. One that cannot be read becomes a problem."""
        indexed = {}
        for name in filter(self.has_split, names):
            try:
                indexed[name] = self.index(name, with_images)
            except InputError as error:
                self.problems.append(
                    Problem("unusable_split", "warning", "", f"the {name} split is skipped", str(error))
                )
        return indexed

    def report_unused_sets(self) -> None:
        """Report the annotations that training leaves out, and a folder such as val/ that it does not leave out."""
        used = [*self._used, *self._candidates("train")]
        unused = (
            each.file or "the folders that name no split" for each in self.sets if each not in used and not each.split
        )
        self.problems.add("unused_file", "other annotations are not used", unused, "Choose with --train_set.", "note")
        if _split_of_folder(self.listing.root) and any(each.split is None for each in self._candidates("train")):
            self.problems.add(
                "trains_on_split",
                "this source is named like a validation or test split, but is trained on",
                [str(self.listing.root)],
                "To keep it out of training, give --data the folder that holds all the splits.",
            )

    def choose_set(self, split: str) -> AnnotationSource:
        """Return the only set of `split`, or its exports joined into one. Otherwise raise InputError."""
        candidates = self._candidates(split)
        if len(candidates) == 1:
            return candidates[0]
        joined = join_exports(self.listing, candidates)
        if joined:
            return joined
        if candidates:
            cause = f"the {split} split could be {_format_sources(candidates, ' or ')}"
        else:
            name = self.set_names.get(split, split)
            cause = f"there is no {split} split" if name is None else f"there is no set named {name!r}"
            cause += f". It has {_format_sources(self.sets, ', ')}"
        flag = f"--{split}_set" if split in self.set_names else "--split"
        raise InputError(f"{self.listing.root}: {cause}. Choose with {flag} NAME.")

    def _candidates(self, split: str) -> list[AnnotationSource]:
        if (set_name := self.set_names.get(split, split)) is not None:
            return _sources_named(self.sets, set_name)
        assigned = [each for name in filter(None, self.set_names.values()) for each in _sources_named(self.sets, name)]
        unassigned = [each for each in self.sets if each not in assigned]
        return (
            [each for each in unassigned if _SPLIT_OF_NAME.get(normalize_path(each.name)) == split]
            or [each for each in unassigned if each.split == split]
            or [each for each in unassigned if each.split is None and split == "train"]
        )


def _split_of_folder(folder: Path) -> str | None:
    """Return val or test if `folder` is that split of a dataset. A lone folder named test is often just a trial."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100  (Path.absolute keeps "..")
    split = infer_split(folder.name) if is_named_as_split(folder.name) else None
    if split == "test" and any(os.path.isdir(folder.parent / name) for name in _SPLIT_OF_NAME if name != "test"):  # noqa: PTH112
        return split
    return split if split == "val" else None


def _sources_named(sources: Sequence[AnnotationSource], name: str) -> list[AnnotationSource]:
    """Return the sources that match `name`, by the strictest rule that matches any."""
    name = name.replace("\\", "/")
    key = normalize_path(name)
    return (
        [source for source in sources if name in (source.name, source.file)]
        or [source for source in sources if key in (normalize_path(source.name), stem_key(source.file))]
        or [source for source in sources if key == normalize_path(source.name.rpartition("/")[2])]
        or [source for source in sources if source.split == _SPLIT_OF_NAME.get(key, "")]
    )


def _format_sources(sources: Sequence[AnnotationSource], separator: str) -> str:
    text = separator.join(f"{source.name!r} ({source.file})" for source in sources[:10])
    return text + (f" and {len(sources) - 10} more" if len(sources) > 10 else "")
