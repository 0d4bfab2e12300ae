"""Checks for rare classes, small boxes and poor anchors. They open no image, so training runs them too."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from efficientdet.data.build import log_problems
from efficientdet.data.dataset_index import DatasetIndex
from efficientdet.data.problems import Problem, ProblemList
from efficientdet.model.autoanchor import MIN_BOX_SIDE, coverage, fit_anchors, image_size_for_small_boxes
from efficientdet.model.spec import ModelSpec

MIN_BOXES_PER_CLASS = 10  # in the training split
MIN_ANCHOR_COVERAGE = 0.8
_MIRRORED = {"left": "right", "right": "left"}


def log_quick_checks(index: DatasetIndex, spec: ModelSpec) -> None:
    """Log the problems of `index`, and those that `run_quick_checks` finds for the model `spec`."""
    log_problems(replace(index, problems=(*index.problems, *run_quick_checks(index, spec))))


def run_quick_checks(index: DatasetIndex, spec: ModelSpec) -> list[Problem]:
    """Return the problems that would limit the accuracy of the model `spec` on the dataset `index`."""
    return [*_check_class_counts(index), *_check_box_sizes(index, spec)]


def left_right_classes(classes: Sequence[str]) -> list[str]:
    """Return the `classes` whose names differ only by left and right. A horizontal flip would mislabel them."""
    words_of = {
        name: tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]", name))
        for name in classes
    }
    mirrored = {name: tuple(_MIRRORED.get(word, word) for word in words) for name, words in words_of.items()}
    known = set(words_of.values())
    return [name for name in classes if mirrored[name] != words_of[name] and mirrored[name] in known]


def _check_class_counts(index: DatasetIndex) -> Iterator[Problem]:
    for name, split in index.splits.items():
        counts = dict(zip(index.classes, split.class_counts().tolist(), strict=True))
        problems = ProblemList(split.source)
        problems.add(
            "missing_class",
            f"classes with no box in {name} {'cannot be learned' if name == 'train' else 'are not evaluated'}",
            (class_name for class_name, count in counts.items() if not count),
            "Add examples, or leave them out of obj_list.",
        )
        if name == "train":
            problems.add(
                "rare_class",
                f"classes with fewer than {MIN_BOXES_PER_CLASS} boxes in train will be learned poorly",
                (
                    f"{class_name} has {count}"
                    for class_name, count in counts.items()
                    if 0 < count < MIN_BOXES_PER_CLASS
                ),
                "Label more.",
            )
        yield from problems


def _check_box_sizes(index: DatasetIndex, spec: ModelSpec) -> Iterator[Problem]:
    train = index.splits["train"]
    sizes = train.box_sizes_at(spec.image_size)
    if larger_size := image_size_for_small_boxes(sizes, spec):
        fraction = (np.sqrt(sizes.prod(1)) < MIN_BOX_SIDE).mean()
        message = (
            f"{fraction:.0%} of the boxes are smaller than {MIN_BOX_SIDE:g} pixels at the input size "
            f"{spec.image_size[0]}x{spec.image_size[1]}, which is too small to detect well"
        )
        fix = "Train with --image_size {}x{}.".format(*larger_size)
        if max(larger_size) > min(2048, 2 * train.sizes.max()):
            fix = "Raise --image_size as far as memory allows, or cut the images into tiles."
        yield Problem("small_boxes", "warning", train.source, message, fix)
    elif (covered := coverage(sizes, spec)) < MIN_ANCHOR_COVERAGE and fit_anchors(sizes, spec) != spec.anchors:
        message = f"only {covered:.0%} of the boxes have an anchor of a similar shape"
        fix = "Change anchor_scale, anchors_scales and anchors_ratios. The default recipe fits them if none is set."
        yield Problem("anchor_coverage", "warning", train.source, message, fix)
