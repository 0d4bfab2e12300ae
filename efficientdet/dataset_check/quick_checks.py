"""Checks of the classes, the input size and the anchors. They open few images, so training runs them too."""

from collections.abc import Iterator
from dataclasses import replace

from efficientdet.autoconfig.autoanchor import coverage, fit_anchors, image_size_for_small_boxes
from efficientdet.autoconfig.input_size import padding_advice, recommend_input
from efficientdet.autoconfig.mirrored_classes import check_flips
from efficientdet.common.console import log
from efficientdet.config.settings import Settings
from efficientdet.data.index.build import log_problems
from efficientdet.data.index.dataset_index import DatasetIndex, Split
from efficientdet.data.index.problems import Problem, ProblemList
from efficientdet.model.spec import ModelSpec

MIN_BOXES_PER_CLASS = 10  # in the training split
MIN_ANCHOR_COVERAGE = 0.8


def log_quick_checks(index: DatasetIndex, spec: ModelSpec, settings: Settings) -> None:
    """Log the problems of `index`, and those that `run_quick_checks` finds for `spec` and `settings`."""
    log_problems(replace(index, problems=(*index.problems, *run_quick_checks(index, spec, settings))))
    if advice := padding_advice(spec, settings, index.splits["train"]):
        log.info("%s", advice)


def run_quick_checks(index: DatasetIndex, spec: ModelSpec, settings: Settings) -> list[Problem]:
    """Return the problems that would limit the model `spec` on `index`. `settings` are as the user gave them."""
    train = index.splits["train"]
    return [
        *_check_class_counts(index),
        *check_flips(index, settings),
        *recommend_input(spec, settings, train),
        *_check_anchors(train, spec),
    ]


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


def _check_anchors(train: Split, spec: ModelSpec) -> Iterator[Problem]:
    sizes = train.box_sizes_at(spec.image_size, spec.tile)
    if image_size_for_small_boxes(sizes, spec):  # No anchor helps here, and `recommend_input` says what does.
        return
    if (covered := coverage(sizes, spec)) < MIN_ANCHOR_COVERAGE and fit_anchors(sizes, spec) != spec.anchors:
        message = f"only {covered:.0%} of the boxes have an anchor of a similar shape"
        fix = "Change anchor_scale, anchors_scales and anchors_ratios. The default recipe fits them if none is set."
        yield Problem("anchor_coverage", "warning", train.source, message, fix)
