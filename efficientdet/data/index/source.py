"""One value of `--data`: opening the folder, archive or file, and choosing and indexing its splits."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from efficientdet.common.files import cache_folder
from efficientdet.config.settings import Settings
from efficientdet.data.formats import open_path
from efficientdet.data.formats.raw_annotations import AnnotationSource
from efficientdet.data.index.archive import unpack_zip
from efficientdet.data.index.cache import IndexedSplit, ReadOptions, index_source
from efficientdet.data.index.file_listing import (
    FileListing,
    infer_split,
    is_named_as_split,
    normalize_path,
    stem_key,
)
from efficientdet.data.index.prediction_folder import COCO_ANNOTATIONS, PREDICTIONS, find_clean_dataset
from efficientdet.data.index.problems import Problem, ProblemList
from efficientdet.errors import InputError

_SPLIT_OF_NAME = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}

SetNames = Mapping[str, str | None]  # the settings train_set, val_set and test_set, keyed by train, val and test


class DataSource:
    """One dataset, whose splits are indexed on demand. They never depend on which other sources are used with it.

    Args:
        path: A folder, a .zip file, a data.yaml or an annotation file.
        settings: They name the sets to use and the cache folder.
    """

    def __init__(self, path: Path, settings: Settings) -> None:
        self.path = path
        self.problems = ProblemList(str(path))
        if path.suffix.lower() == ".zip" and os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on a long name)
            path = unpack_zip(path, cache_folder(settings.cache_dir, "archives"), self.problems)
        if path.name == COCO_ANNOTATIONS and os.path.isfile(path.with_name(PREDICTIONS)):  # noqa: PTH113
            path = path.parent  # The file describes the images that `predict` drew on.
        self.listing, self._sets = open_path(find_clean_dataset(path) if path.is_dir() else path)
        self._is_one_file = len(self._sets) == 1 and not path.is_dir()
        if self._is_one_file and self._sets[0].split is None and (split := _split_of_folder(self.listing.root)):
            self._sets = [replace(self._sets[0], name=split, split=split)]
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
        self._cache = cache_folder(settings.cache_dir, "index")
        self._options = ReadOptions(settings.exif, settings.ignore_difficult)
        self._indexed: dict[str, IndexedSplit] = {}
        self._used: list[AnnotationSource] = []

    @property
    def layout(self) -> str:
        """The name of the format."""
        return (self._used or self._sets)[0].layout

    def has_set(self, name: str) -> bool:
        """Return whether `name`, a value of --train_set, --val_set or --test_set, selects a set of this source."""
        return bool(_sources_named(self._sets, name))

    def has_split(self, name: str) -> bool:
        """Return whether the source has its own split `name`, without holding out images."""
        return _has_split(self._sets, name, self.set_names)

    def index_splits(
        self, required: Sequence[str], optional: Sequence[str], with_images: bool, *, is_alone: bool = True
    ) -> dict[str, IndexedSplit]:
        """Index splits, and hold out validation images if the source has none.

        Args:
            required: As for `load_dataset`.
            optional: As for `load_dataset`.
            with_images: As for `load_dataset`.
            is_alone: If False, other sources can supply a split, so one that this source lacks is left out.
        """
        is_test_file = self._is_one_file and self._sets[0].split == "test" and not any(self.set_names.values())
        if is_test_file and is_alone and list(required) == ["val"]:  # The user has named the file to score.
            return {"val": self._index("test", with_images)}
        held_out = {}
        if {"train", "val"} & set(required) and not self.has_split("val") and (is_alone or self.has_split("train")):
            empty = (each.file for each in self._sets if each.split == "val" and each.is_empty())
            self.problems.add("empty_split", "validation sets with no images are ignored", empty)
            full = self._index("train", with_images)
            name = self._used[-1].file or self._used[-1].name
            is_scoring = is_alone and "train" not in required
            fix = f"If the model was not trained on these images, score all with --split {name!r}." * is_scoring
            held_out = self._hold_out_validation(full, is_alone, fix)
            if not is_alone and "train" in required and self._used[-1].split is None:
                self.problems.add(
                    "trains_on_split",
                    "this source is named like a validation or test split, but is trained on",
                    [str(self.listing.root)] if _split_of_folder(self.listing.root) else [],
                    "To keep it out of training, give --data the folder that holds all the splits.",
                )
        present = [name for name in required if is_alone or name in held_out or self.has_split(name)]
        indexed = {name: held_out.get(name) or self._index(name, with_images) for name in present}
        indexed |= self._index_if_usable(optional, with_images)
        if "train" in required:
            unused = (each.file for each in self._sets if each not in self._used and each.split is None)
            self.problems.add(
                "unused_file", "other annotations are not used", unused, "Choose with --train_set.", "note"
            )
        return indexed

    def index_for_classes(self, names: Sequence[str]) -> dict[str, IndexedSplit]:
        """Return those of the splits `names` that exist, to learn their classes. Images are opened only if needed."""
        return self._index_if_usable(names, with_images=False)

    def _index(self, name: str, with_images: bool) -> IndexedSplit:
        if with_images or name not in self._indexed:
            self._used.append(_choose_source(self.listing, self._sets, name, self.set_names))
            self._indexed[name] = index_source(self.listing, self._used[-1], self._cache, with_images, self._options)
        return self._indexed[name]

    def _index_if_usable(self, names: Iterable[str], with_images: bool) -> dict[str, IndexedSplit]:
        indexed: dict[str, IndexedSplit] = {}
        for name in names:
            try:
                indexed |= {name: self._index(name, with_images)} if self.has_split(name) else {}
            except InputError as error:
                self.problems.append(
                    Problem("unusable_split", "warning", "", f"the {name} split is skipped", str(error))
                )
        return indexed

    def _hold_out_validation(self, full: IndexedSplit, is_alone: bool, fix: str) -> dict[str, IndexedSplit]:
        train, val = full.split.subset(~full.held_out), full.split.subset(full.held_out)
        if train.class_counts().any() and val.class_counts().any():
            self.problems.add(
                "held_out",
                f"there is no validation split, so {len(val):,} of the {len(full.split):,} images are held out, "
                "the same ones every time",
                map(val.file_name, range(len(val))),
                fix,
                "note",
            )
            return {"train": replace(full, split=train), "val": replace(full, split=val)}
        if not is_alone:
            message = "too few images have boxes to hold any out, so this source is only trained on"
            self.problems.add("train_only", message, [full.split.source], severity="note")
            return {"train": full}
        self.problems.add(
            "no_validation",
            "too few images have boxes to hold any out, so validation uses the training images",
            [full.split.source],
            "This mAP does not predict the accuracy on new images. Label more images.",
        )
        return {"train": full, "val": full}


def _split_of_folder(folder: Path) -> str | None:
    """Return val or test if `folder` is that split of a dataset. A lone folder named test is often just a trial."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100  (Path.absolute keeps "..")
    split = infer_split(folder.name) if is_named_as_split(folder.name) else None
    if split == "test" and any(os.path.isdir(folder.parent / name) for name in _SPLIT_OF_NAME if name != "test"):  # noqa: PTH112
        return split
    return split if split == "val" else None


def _has_split(sources: Sequence[AnnotationSource], split: str, set_names: SetNames) -> bool:
    """Return whether the dataset has this split, or the user has named a set for it. An empty set does not count."""
    if candidates := _sources_for_split(sources, split, set_names):
        return not all(source.is_empty() for source in candidates)
    return set_names.get(split) is not None


def _choose_source(
    listing: FileListing, sources: Sequence[AnnotationSource], split: str, set_names: SetNames
) -> AnnotationSource:
    """Return the only source of `split`, which is train, val, test or the dataset's own name for a set."""
    candidates = _sources_for_split(sources, split, set_names)
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        cause = f"the {split} split could be {_format_sources(candidates, ' or ')}"
    else:
        name = set_names.get(split, split)
        cause = f"there is no {split} split" if name is None else f"there is no set named {name!r}"
        cause += f". It has {_format_sources(sources, ', ')}"
    raise InputError(
        f"{listing.root}: {cause}. Choose with {f'--{split}_set' if split in set_names else '--split'} NAME."
    )


def _sources_for_split(sources: Sequence[AnnotationSource], split: str, set_names: SetNames) -> list[AnnotationSource]:
    if (set_name := set_names.get(split, split)) is not None:
        return _sources_named(sources, set_name)
    assigned = [source for name in set_names.values() if name is not None for source in _sources_named(sources, name)]
    unassigned = [source for source in sources if source not in assigned]
    return (
        [source for source in unassigned if _SPLIT_OF_NAME.get(normalize_path(source.name)) == split]
        or [source for source in unassigned if source.split == split]
        or [source for source in unassigned if source.split is None and split == "train"]
    )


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
