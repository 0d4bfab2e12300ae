"""Running a model over a split, whose classes it may order, number or name in its own way."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from efficientdet.common.console import Progress, format_list, log
from efficientdet.data.ids import EXCLUDED
from efficientdet.data.index import Split
from efficientdet.errors import InputError
from efficientdet.evaluation.results import Results
from efficientdet.inference.pipeline import Pipeline
from efficientdet.inference.tiling import tile_windows
from efficientdet.model.spec import ModelSpec


@dataclass(frozen=True, eq=False)
class ClassMapping:
    split: Split
    classes: tuple[str, ...]
    labels: np.ndarray  # the split's label for each of the model's, or LEFT_OUT


def map_classes(spec: ModelSpec, split: Split, classes: tuple[str, ...], had_obj_list: bool) -> ClassMapping:
    """Match by name. An `obj_list` in training may have renamed classes, which keeps their ids, or chosen only some."""
    places = {name: label for label, name in enumerate(classes)}
    labels = np.array([places.get(name, EXCLUDED) for name in spec.classes])
    named = [bool(name) for name in spec.classes]
    by_id = np.where(named, split.find_labels(spec.category_ids), EXCLUDED).clip(EXCLUDED)
    names = list(classes)
    if spec.classes == tuple(f"class {number}" for number in spec.category_ids):  # another project's, with no names
        labels = by_id
    elif had_obj_list and _is_renaming(spec, labels, by_id, len(classes)):
        labels = by_id
        names = [spec.classes[labels.tolist().index(label)] for label in range(len(classes))]
    if (labels < 0).all():
        raise InputError(
            f"The model's classes ({_quoted(spec.classes)}) are not among those of {split.source} "
            f"({_quoted(classes)}). Score it on its own dataset, or rename the dataset's classes with obj_list."
        )
    if extra := [name for name, label in zip(spec.classes, labels, strict=True) if name and label < 0]:
        log.info("Classes that only the model has are not scored: %s.", _quoted(extra))
    unknown = [label for label in range(len(names)) if label not in labels]
    if unknown and had_obj_list:
        log.info("Classes that obj_list left out of training are not scored: %s.", _quoted(names[n] for n in unknown))
        kept = [label for label in range(len(names)) if label not in unknown]
        renumbered = [kept.index(label) if label in kept else EXCLUDED for label in range(len(names))]
        split = split.remap_labels(renumbered, [split.category_ids[label] for label in kept])
        return ClassMapping(split, tuple(names[label] for label in kept), np.array([*renumbered, EXCLUDED])[labels])
    if failing := [names[label] for label in unknown if split.class_counts()[label]]:
        log.warning("Classes that the model lacks score 0: %s. --obj_list chooses what is scored.", _quoted(failing))
    return ClassMapping(split, tuple(names), labels)


def _is_renaming(spec: ModelSpec, by_name: np.ndarray, by_id: np.ndarray, class_count: int) -> bool:
    """The ids pair every class of each side with one of the other, and no name says otherwise."""
    one_to_one = len(set(by_id[by_id >= 0].tolist())) == class_count == sum(map(bool, spec.classes))
    return one_to_one and bool(((by_name == by_id) | (by_name < 0)).all())


def detection_limit(pipeline: Pipeline, split: Split) -> int:
    """The model's limit holds for each tile, so a tiled image may have that many times more."""
    sizes = np.unique(split.sizes, axis=0).tolist()
    tiles = max(len(tile_windows(width, height, pipeline.tile)) - 1 for width, height in sizes)
    return pipeline.runner.spec.max_detections * max(1, tiles)


def inference_on_dataset(pipeline: Pipeline, pairing: ClassMapping) -> Results:
    split, white_level = pairing.split, pipeline.runner.spec.white_level
    pictures = pipeline.ahead(lambda row: (row, split.read(row, white_level)), range(len(split)))
    each_image = []
    with Progress("Detecting", len(split)) as progress:
        for _, _, found in pipeline.detect(pictures):
            found = found._replace(labels=pairing.labels[found.labels])
            each_image.append(found.take(found.labels >= 0)._asdict())
            progress.advance()
    return Results.from_images(range(len(split)), each_image)


def _quoted(names: Iterable[str]) -> str:
    return format_list(repr(name) for name in names if name)
