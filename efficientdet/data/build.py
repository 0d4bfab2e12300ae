"""Building a DatasetIndex from a folder: detect the format, choose the splits, and give them one list of classes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from efficientdet.common.console import log
from efficientdet.common.files import cache_folder
from efficientdet.config.settings import Settings
from efficientdet.data.classes import choose_classes, relabel_split, report_unshared_classes
from efficientdet.data.dataset_index import DatasetIndex
from efficientdet.data.file_listing import FileListing, normalize_path, stem_of
from efficientdet.data.formats import coco, find_sources
from efficientdet.data.formats.raw_annotations import AnnotationSource
from efficientdet.data.ids import unpack_text
from efficientdet.data.index_cache import IndexedSplit, index_source, memory_map_split
from efficientdet.data.prediction_folder import find_clean_dataset
from efficientdet.data.problems import Problem, ProblemList
from efficientdet.errors import InputError

MAX_RECORDS_LOGGED = 5
_SPLIT_OF_NAME = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}

SetNames = Mapping[str, str | None]  # the settings train_set, val_set and test_set, keyed by train, val and test


def load_dataset(
    settings: Settings,
    required: Sequence[str] = ("train", "val"),
    *,
    optional: Sequence[str] = (),
    with_images: bool = True,
) -> DatasetIndex:
    """Index a dataset folder in any supported format.

    Args:
        settings: They name the folder, the sets to use, the classes (`obj_list`) and the cache folder.
        required: The required splits: train, val, test, or the dataset's own name for one. They decide the classes.
        optional: Further splits, which are loaded if they exist.
        with_images: If False, the images are not opened, and their declared sizes are trusted.
    """
    listing = FileListing(dataset_folder(settings))
    sources = _require_sources(listing)
    cache = cache_folder(settings.cache_dir, "index")
    problems = ProblemList(str(listing.root))
    set_names = {"train": settings.train_set, "val": settings.val_set, "test": settings.test_set}
    used: list[AnnotationSource] = []

    def index_split(name: str) -> IndexedSplit:
        used.append(_choose_source(listing, sources, name, set_names))
        return index_source(listing, used[-1], cache, with_images)

    indexed = {}
    if {"train", "val"} & set(required) and not _has_split(sources, "val", set_names):
        empty = (source.file for source in sources if source.split == "val" and source.is_empty())
        problems.add("empty_split", "validation sets with no images are ignored", empty)
        indexed = _hold_out_validation(index_split("train"), problems)
    indexed = {name: indexed.get(name) or index_split(name) for name in required}
    for name in optional:
        try:
            indexed |= {name: index_split(name)} if _has_split(sources, name, set_names) else {}
        except InputError as error:
            problems.append(Problem("unusable_split", "warning", "", f"the {name} split is skipped", str(error)))
    if "train" in required:
        unused = (source.file for source in sources if source not in used and source.split is None)
        problems.add("unused_file", "other annotations are not used", unused, "Choose with --train_set.", "note")
    if with_images and {"train", "val"} <= indexed.keys() and indexed["train"] is not indexed["val"]:
        shared = sorted(set(indexed["val"].split.names.tolist()).intersection(indexed["train"].split.names.tolist()))
        message = "image files are in both train and val, which inflates mAP"
        problems.add("same_picture", message, map(unpack_text, shared), "Keep each image in one split.")
    return _build_index(used[0].layout, indexed, required, settings.obj_list, cache, problems)


def load_coco_annotations(
    file: Path, cache_dir: Path | None = None, *, with_images: bool = False, obj_list: Sequence[str] | None = None
) -> DatasetIndex:
    """Index one COCO JSON file as the split "val".

    Args:
        file: The annotation file.
        cache_dir: Where the index is cached. None is the default cache folder.
        with_images: Whether to find and check the images, in the folders near `file`.
        obj_list: The classes to keep. None keeps all.
    """
    if not os.path.isfile(file):  # noqa: PTH113  (Path.is_file raises on a long name)
        raise InputError(f"{file}: there is no such file. Name a COCO JSON file of annotations.")
    listing, name = _list_files_near(file) if with_images else (FileListing(file.parent, ()), file.name)
    listing.watch(name)
    source = coco.make_source(listing, name)
    cache = cache_folder(cache_dir, "index")
    indexed = {"val": index_source(listing, source, cache, with_images)}
    return _build_index(source.layout, indexed, ["val"], obj_list, cache, ProblemList(str(file)))


def log_problems(index: DatasetIndex) -> None:
    """Log one line for each problem of `index`. `efficientdet check` gives more detail."""
    for problem in index.problems:
        (log.info if problem.severity == "note" else log.warning)("%s", problem.describe(MAX_RECORDS_LOGGED))


def dataset_folder(settings: Settings) -> Path:
    """Return the dataset folder of `settings`, which must be readable. The `shapes` demo is generated if missing."""
    folder = settings.data_folder
    if settings.data is None and settings.project_name == "shapes" and not folder.exists():
        from efficientdet.data.synthetic import generate_shapes

        log.info("Generating the shapes dataset in %s", folder)
        generate_shapes(folder)
    if os.path.isfile(folder):  # noqa: PTH113
        raise InputError(f"{folder} is a file. Give the dataset's folder. If it is an archive, unpack it first.")
    if not os.path.isdir(folder):  # noqa: PTH112
        fix = "Check the path." if settings.data else "Put the dataset there, or give --data DIR or --data_path DIR."
        raise InputError(f"{folder}: there is no such folder. {fix}")
    if not os.access(folder, os.R_OK | os.X_OK):
        raise InputError(f"{folder}: this folder cannot be read. Check its permissions.")
    return find_clean_dataset(folder)


def _require_sources(listing: FileListing) -> list[AnnotationSource]:
    if sources := find_sources(listing):
        return sources
    not_voc = f", and {xml[0]} is not Pascal VOC" if (xml := listing.files(".xml")) else ""
    raise InputError(
        f"{listing.root}: no annotations were found beside its {len(listing.images):,} images{not_voc}. Expected COCO "
        "JSON (such as annotations/instances_train.json), Pascal VOC XML files, or YOLO's data.yaml with labels/."
        + ("" if listing.images else " If it is an export, export it again with its images.")
    )


def _list_files_near(file: Path) -> tuple[FileListing, str]:
    """List the folder of `file`, or its parent if it has no images. Also return the name of `file` in the listing."""
    folder = file.absolute().parent
    listing = FileListing(file.parent)
    if listing.images or len(folder.parts) <= 2:
        return listing, file.name
    return FileListing(folder.parent), f"{folder.name}/{file.name}"


def _hold_out_validation(full: IndexedSplit, problems: ProblemList) -> dict[str, IndexedSplit]:
    train, val = full.split.subset(~full.held_out), full.split.subset(full.held_out)
    if not (train.class_counts().any() and val.class_counts().any()):
        problems.add(
            "no_validation",
            "too few images have boxes to hold any out, so validation uses the training images",
            [full.split.source],
            "This mAP does not predict the accuracy on new images. Label more images.",
        )
        return {"train": full, "val": full}
    problems.add(
        "held_out",
        f"there is no validation split, so {len(val):,} of the {len(full.split):,} images are held out, "
        "the same ones every time",
        map(val.file_name, range(len(val))),
        severity="note",
    )
    return {"train": replace(full, split=train), "val": replace(full, split=val)}


def _build_index(
    layout: str,
    indexed: Mapping[str, IndexedSplit],
    required: Sequence[str],
    obj_list: Sequence[str] | None,
    cache: Path,
    problems: ProblemList,
) -> DatasetIndex:
    required_splits = [indexed[name] for name in required]
    classes = choose_classes(required_splits, obj_list, problems)
    report_unshared_classes(indexed, classes, problems)
    splits = {name: replace(relabel_split(each, classes, required_splits), name=name) for name, each in indexed.items()}
    for name in required:
        if not splits[name].class_counts().any():
            causes = "".join(f"\n  {each.describe(3)}" for each in indexed[name].problems if each.severity != "note")
            scope = " of the classes in obj_list" if obj_list and indexed[name].split.class_counts().any() else ""
            raise InputError(f"{splits[name].source}: the {name} split has no usable box{scope}. Label some.{causes}")
    return DatasetIndex(
        layout=layout,
        classes=tuple(classes.values()),
        category_ids=splits[required[0]].category_ids,
        splits={name: memory_map_split(split, cache) for name, split in splits.items()},
        white_level=max(filter(None, (each.white_level for each in required_splits)), default=None),
        problems=tuple(
            dict.fromkeys([*(problem for each in indexed.values() for problem in each.problems), *problems])
        ),
    )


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
        or [source for source in sources if key in (normalize_path(source.name), normalize_path(stem_of(source.file)))]
        or [source for source in sources if key == normalize_path(source.name.rpartition("/")[2])]
        or [source for source in sources if source.split == _SPLIT_OF_NAME.get(key, "")]
    )


def _format_sources(sources: Sequence[AnnotationSource], separator: str) -> str:
    text = separator.join(f"{source.name!r} ({source.file})" for source in sources[:10])
    return text + (f" and {len(sources) - 10} more" if len(sources) > 10 else "")
