"""From a folder to its index: find the layout, choose the splits, and give them one list of classes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from efficientdet.config.settings import Settings
from efficientdet.console import log
from efficientdet.data.classes import choose_classes, report_unshared, with_classes
from efficientdet.data.ids import unpack_text
from efficientdet.data.index import DatasetIndex
from efficientdet.data.indexing import Indexed, index_source, mapped
from efficientdet.data.problems import Problem, Problems
from efficientdet.data.readers import coco, find_sources
from efficientdet.data.records import Source
from efficientdet.data.splits import choose_source, has_split
from efficientdet.data.tree import Tree
from efficientdet.errors import InputError
from efficientdet.files import cache_folder

RECORDS_LOGGED = 5


def open_dataset(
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
    used: list[Source] = []

    def indexed(name: str) -> Indexed:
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


def open_annotations(
    file: Path, cache_dir: Path | None = None, *, with_images: bool = False, obj_list: Sequence[str] | None = None
) -> DatasetIndex:
    """One COCO JSON file as the split "val". Its images, if wanted, are looked for in the folders near it."""
    if not os.path.isfile(file):  # noqa: PTH113  (Path.is_file raises on a long name)
        raise InputError(f"{file}: there is no such file. Name a COCO JSON file of annotations.")
    tree, name = _tree_around(file) if with_images else (Tree(file.parent, ()), file.name)
    tree.watch(name)
    source, cache = coco.source_of(tree, name), cache_folder(cache_dir, "index")
    parts = {"val": index_source(tree, source, cache, with_images)}
    return _assemble(source.layout, parts, ["val"], obj_list, cache, Problems(str(file)))


def report_problems(index: DatasetIndex) -> None:
    """Say briefly what was mended or left out. `efficientdet check` says more."""
    for problem in index.problems:
        (log.info if problem.severity == "note" else log.warning)("%s", problem.describe(RECORDS_LOGGED))


def dataset_folder(settings: Settings) -> Path:
    """A folder that can be read. The demo's is drawn first, if need be."""
    folder = settings.data_folder
    if settings.data is None and settings.project_name == "shapes" and not folder.exists():
        from efficientdet.data.shapes import draw_shapes

        draw_shapes(folder)
    if os.path.isfile(folder):  # noqa: PTH113
        raise InputError(f"{folder} is a file. Give the dataset's folder, unpacked if it came as an archive.")
    if not os.path.isdir(folder):  # noqa: PTH112
        mend = "Check the path." if settings.data else "Put the dataset there, or give --data DIR or --data_path DIR."
        raise InputError(f"{folder}: there is no such folder. {mend}")
    if not os.access(folder, os.R_OK | os.X_OK):
        raise InputError(f"{folder}: this folder cannot be read. Check its permissions.")
    return folder


def _find(settings: Settings) -> tuple[Tree, list[Source]]:
    tree = Tree(folder := dataset_folder(settings))
    if sources := find_sources(tree):
        return tree, sources
    other = f", and {xml[0]} is not Pascal VOC" if (xml := tree.files(".xml")) else ""
    raise InputError(
        f"{folder}: no annotations were found beside its {len(tree.images):,} images{other}. Expected COCO JSON "
        "(such as annotations/instances_train.json), Pascal VOC XML files, or YOLO's data.yaml with labels/."
        + ("" if tree.images else " If it is an export, make it again with its images.")
    )


def _tree_around(file: Path) -> tuple[Tree, str]:
    folder = file.absolute().parent
    tree = Tree(file.parent)
    if tree.images or len(folder.parts) <= 2:
        return tree, file.name
    return Tree(folder.parent), f"{folder.name}/{file.name}"


def _hold_out(whole: Indexed, problems: Problems) -> dict[str, Indexed]:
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
    parts: Mapping[str, Indexed],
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
    splits = {name: mapped(split, cache) for name, split in splits.items()}
    return DatasetIndex(
        layout, tuple(classes.values()), splits[needs[0]].category_ids, splits, white_level, tuple(found)
    )
