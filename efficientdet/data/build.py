"""From a folder to its index: find the layout, choose the splits, and give them one list of classes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from efficientdet.common.console import log
from efficientdet.common.files import cache_folder
from efficientdet.config.settings import Settings
from efficientdet.data.classes import choose_classes, report_unshared, with_classes
from efficientdet.data.file_listing import FileListing, normalize_path, stem_of
from efficientdet.data.formats import coco, find_sources
from efficientdet.data.formats.raw_annotations import AnnotationSource
from efficientdet.data.ids import unpack_text
from efficientdet.data.index import DatasetIndex
from efficientdet.data.index_cache import IndexedSplit, index_source, memory_map_split
from efficientdet.data.problems import Problem, Problems
from efficientdet.errors import InputError

RECORDS_LOGGED = 5


def load_dataset(
    settings: Settings,
    needs: Sequence[str] = ("train", "val"),
    *,
    optional: Sequence[str] = (),
    with_images: bool = True,
) -> DatasetIndex:
    """The splits that `needs` names, and those of `optional` that exist. Only the needed ones decide the classes.

    A split is train, val or test, or the dataset's own name for one. Without images, sizes are taken on trust.
    """
    tree, sources = _find(settings)
    cache = cache_folder(settings.cache_dir, "index")
    problems = Problems(str(tree.root))
    named = {"train": settings.train_set, "val": settings.val_set, "test": settings.test_set}
    used: list[AnnotationSource] = []

    def indexed(name: str) -> IndexedSplit:
        used.append(choose_source(tree, sources, name, named))
        return index_source(tree, used[-1], cache, with_images)

    parts = {}
    if {"train", "val"} & set(needs) and not has_split(sources, "val", named):
        empty = (each.file for each in sources if each.role == "val" and each.is_empty())
        problems.add("empty_split", "validation sets with no images are passed over", empty)
        parts = _hold_out(indexed("train"), problems)
    parts = {name: parts.get(name) or indexed(name) for name in needs}
    for name in optional:
        try:
            parts |= {name: indexed(name)} if has_split(sources, name, named) else {}
        except InputError as error:
            problems.append(Problem("unusable_split", "warning", "", f"the {name} split is left out", str(error)))
    if "train" in needs:
        unused = (each.file for each in sources if each not in used and each.role is None)
        problems.add("unused_file", "other annotations are not used", unused, "--train_set chooses.", "note")
    if with_images and {"train", "val"} <= parts.keys() and parts["train"] is not parts["val"]:
        shared = sorted(set(parts["val"].split.names.tolist()).intersection(parts["train"].split.names.tolist()))
        message = "image files are in both train and val, which flatters AP"
        problems.add("same_picture", message, map(unpack_text, shared), "Keep each in one split.")
    return _assemble(used[0].layout, parts, needs, settings.obj_list, cache, problems)


def load_coco_annotations(
    file: Path, cache_dir: Path | None = None, *, with_images: bool = False, obj_list: Sequence[str] | None = None
) -> DatasetIndex:
    """One COCO JSON file as the split "val". Its images, if wanted, are looked for in the folders near it."""
    if not os.path.isfile(file):  # noqa: PTH113  (Path.is_file raises on a long name)
        raise InputError(f"{file}: there is no such file. Name a COCO JSON file of annotations.")
    tree, name = _tree_around(file) if with_images else (FileListing(file.parent, ()), file.name)
    tree.watch(name)
    source, cache = coco.source_of(tree, name), cache_folder(cache_dir, "index")
    parts = {"val": index_source(tree, source, cache, with_images)}
    return _assemble(source.layout, parts, ["val"], obj_list, cache, Problems(str(file)))


def log_problems(index: DatasetIndex) -> None:
    """Say briefly what was mended or left out. `efficientdet check` says more."""
    for problem in index.problems:
        (log.info if problem.severity == "note" else log.warning)("%s", problem.describe(RECORDS_LOGGED))


def dataset_folder(settings: Settings) -> Path:
    """A folder that can be read. The demo's is drawn first, if need be."""
    folder = settings.data_folder
    if settings.data is None and settings.project_name == "shapes" and not folder.exists():
        from efficientdet.data.synthetic import generate_shapes

        log.info("Generating the shapes dataset in %s", folder)
        generate_shapes(folder)
    if os.path.isfile(folder):  # noqa: PTH113
        raise InputError(f"{folder} is a file. Give the dataset's folder, unpacked if it came as an archive.")
    if not os.path.isdir(folder):  # noqa: PTH112
        mend = "Check the path." if settings.data else "Put the dataset there, or give --data DIR or --data_path DIR."
        raise InputError(f"{folder}: there is no such folder. {mend}")
    if not os.access(folder, os.R_OK | os.X_OK):
        raise InputError(f"{folder}: this folder cannot be read. Check its permissions.")
    return folder


def _find(settings: Settings) -> tuple[FileListing, list[AnnotationSource]]:
    tree = FileListing(folder := dataset_folder(settings))
    if sources := find_sources(tree):
        return tree, sources
    other = f", and {xml[0]} is not Pascal VOC" if (xml := tree.files(".xml")) else ""
    raise InputError(
        f"{folder}: no annotations were found beside its {len(tree.images):,} images{other}. Expected COCO JSON "
        "(such as annotations/instances_train.json), Pascal VOC XML files, or YOLO's data.yaml with labels/."
        + ("" if tree.images else " If it is an export, make it again with its images.")
    )


def _tree_around(file: Path) -> tuple[FileListing, str]:
    folder = file.absolute().parent
    tree = FileListing(file.parent)
    if tree.images or len(folder.parts) <= 2:
        return tree, file.name
    return FileListing(folder.parent), f"{folder.name}/{file.name}"


def _hold_out(whole: IndexedSplit, problems: Problems) -> dict[str, IndexedSplit]:
    train, val = whole.split.subset(~whole.held_out), whole.split.subset(whole.held_out)
    if not (train.class_counts().any() and val.class_counts().any()):
        problems.add(
            "no_validation", "too few images have boxes to hold any out, so validation uses the training images",
            [whole.split.source], "Its AP says nothing of new images: label more.",
        )  # fmt: skip
        return {"train": whole, "val": whole}
    problems.add(
        "held_out", f"there is no validation split, so {len(val):,} of the {len(whole.split):,} images are held out, "
        "the same ones every time", map(val.file_name, range(len(val))), severity="note",
    )  # fmt: skip
    return {"train": replace(whole, split=train), "val": replace(whole, split=val)}


def _assemble(
    layout: str,
    parts: Mapping[str, IndexedSplit],
    needs: Sequence[str],
    obj_list: Sequence[str] | None,
    cache: Path,
    problems: Problems,
) -> DatasetIndex:
    needed = [parts[name] for name in needs]
    classes = choose_classes(needed, obj_list, problems)
    report_unshared(parts, classes, problems)
    splits = {name: replace(with_classes(part, classes, needed), name=name) for name, part in parts.items()}
    for name in needs:
        if not splits[name].class_counts().any():
            causes = "".join(f"\n  {each.describe(3)}" for each in parts[name].problems if each.severity != "note")
            among = " of the classes in obj_list" if obj_list and parts[name].split.class_counts().any() else ""
            raise InputError(f"{splits[name].source}: the {name} split has no usable box{among}. Label some.{causes}")
    white_level = max(filter(None, (part.white_level for part in needed)), default=None)
    found = dict.fromkeys([*(problem for part in parts.values() for problem in part.problems), *problems])
    splits = {name: memory_map_split(split, cache) for name, split in splits.items()}
    return DatasetIndex(
        layout, tuple(classes.values()), splits[needs[0]].category_ids, splits, white_level, tuple(found)
    )


_ROLE_WORDS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}

Named = Mapping[str, str | None]  # train_set, val_set and test_set, by their splits


def has_split(sources: Sequence[AnnotationSource], split: str, named: Named) -> bool:
    """Whether the dataset has this split, or the user says so. A set with nothing in it does not count."""
    if fitting := _fitting(sources, split, named):
        return not all(source.is_empty() for source in fitting)
    return named.get(split) is not None


def choose_source(tree: FileListing, sources: Sequence[AnnotationSource], split: str, named: Named) -> AnnotationSource:
    """The source of train, val or test, or of a split that goes by the dataset's own name for it."""
    fitting = _fitting(sources, split, named)
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        cause = f"the {split} split could be {_listed(fitting, ' or ')}"
    else:
        wanted = named.get(split, split)
        cause = f"there is no {split} split" if wanted is None else f"there is no set named {wanted!r}"
        cause += f". It has {_listed(sources, ', ')}"
    raise InputError(f"{tree.root}: {cause}. Choose with {f'--{split}_set' if split in named else '--split'} NAME.")


def _fitting(sources: Sequence[AnnotationSource], split: str, named: Named) -> list[AnnotationSource]:
    if (wanted := named.get(split, split)) is not None:
        return _called(sources, wanted)
    taken = [source for name in named.values() if name is not None for source in _called(sources, name)]
    free = [source for source in sources if source not in taken]
    return (
        [source for source in free if _ROLE_WORDS.get(normalize_path(source.name)) == split]
        or [source for source in free if source.role == split]
        or [source for source in free if source.role is None and split == "train"]
    )


def _called(sources: Sequence[AnnotationSource], name: str) -> list[AnnotationSource]:
    name = name.replace("\\", "/")
    return (
        [source for source in sources if name in (source.name, source.file)]
        or [
            source
            for source in sources
            if normalize_path(name) in (normalize_path(source.name), normalize_path(stem_of(source.file)))
        ]
        or [source for source in sources if normalize_path(name) == normalize_path(source.name.rpartition("/")[2])]
        or [source for source in sources if source.role == _ROLE_WORDS.get(normalize_path(name), "")]
    )


def _listed(sources: Sequence[AnnotationSource], between: str) -> str:
    shown = between.join(f"{source.name!r} ({source.file})" for source in sources[:10])
    return shown + (f" and {len(sources) - 10} more" if len(sources) > 10 else "")
