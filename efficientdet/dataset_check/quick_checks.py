"""What will hold training back, as far as the index shows. No image is opened, so training runs this too."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from efficientdet.data.build import log_problems
from efficientdet.data.index import DatasetIndex
from efficientdet.data.problems import Problem, Problems
from efficientdet.model.autoanchor import SMALLEST_SIDE, coverage, fit_anchors, image_size_for_small_boxes
from efficientdet.model.spec import ModelSpec

RARE_BELOW = 10  # training boxes
POOR_COVERAGE = 0.8
_MIRRORED = {"left": "right", "right": "left"}


def log_quick_checks(index: DatasetIndex, spec: ModelSpec) -> None:
    log_problems(replace(index, problems=(*index.problems, *run_quick_checks(index, spec))))


def run_quick_checks(index: DatasetIndex, spec: ModelSpec) -> list[Problem]:
    return [*_class_findings(index), *_size_findings(index, spec)]


def left_right_classes(classes: Sequence[str]) -> list[str]:
    """Names that differ only by left and right, which a flipped image would mislabel."""
    words = {
        name: tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]", name))
        for name in classes
    }
    mirrored = {name: tuple(_MIRRORED.get(word, word) for word in own) for name, own in words.items()}
    known = set(words.values())
    return [name for name in classes if mirrored[name] != words[name] and mirrored[name] in known]


def _class_findings(index: DatasetIndex) -> list[Problem]:
    found: list[Problem] = []
    for name, split in index.splits.items():
        counts, problems = dict(zip(index.classes, split.class_counts().tolist(), strict=True)), Problems(split.source)
        consequence = "cannot be learned" if name == "train" else "are not scored"
        problems.add(
            "missing_class", f"classes with no box in {name} {consequence}",
            (each for each, count in counts.items() if not count), "Add examples, or leave them out of obj_list.",
        )  # fmt: skip
        if name == "train":
            problems.add(
                "rare_class", f"classes with fewer than {RARE_BELOW} boxes in train will be learned poorly",
                (f"{each} has {count}" for each, count in counts.items() if 0 < count < RARE_BELOW), "Label more.",
            )  # fmt: skip
        found += problems
    return found


def _size_findings(index: DatasetIndex, spec: ModelSpec) -> list[Problem]:
    train = index.splits["train"]
    sizes, found = train.box_sizes_at(spec.image_size), []
    if larger := image_size_for_small_boxes(sizes, spec):
        share = (np.sqrt(sizes.prod(1)) < SMALLEST_SIDE).mean()
        message = "{:.0%} of the boxes are under {:g} pixels across at {}x{}, too small to be found well"
        mend = "Train with --image_size {}x{}.".format(*larger)
        if max(larger) > min(2048, 2 * train.sizes.max()):
            mend = "Raise --image_size as far as memory allows, or cut the images into tiles."
        message = message.format(share, SMALLEST_SIDE, *spec.image_size)
        found.append(Problem("small_boxes", "warning", train.source, message, mend))
    elif (covered := coverage(sizes, spec)) < POOR_COVERAGE and fit_anchors(sizes, spec) != spec.anchors:
        message = f"only {covered:.0%} of the boxes have an anchor of about their shape"
        mend = "Change anchor_scale, anchors_scales and anchors_ratios; the default recipe fits them when none is set."
        found.append(Problem("anchor_coverage", "warning", train.source, message, mend))
    return found
