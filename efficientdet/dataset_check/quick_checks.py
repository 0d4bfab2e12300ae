"""The check of the number of boxes in each class. It opens no image, so training runs it too."""

from collections.abc import Iterator
from dataclasses import replace

from efficientdet.data.index.build import log_problems
from efficientdet.data.index.dataset_index import DatasetIndex
from efficientdet.data.index.problems import Problem, ProblemList

MIN_BOXES_PER_CLASS = 10  # in the training split


def log_quick_checks(index: DatasetIndex) -> None:
    """Log the problems of `index`, with those of `check_class_counts`."""
    log_problems(replace(index, problems=(*index.problems, *check_class_counts(index))))


def check_class_counts(index: DatasetIndex) -> Iterator[Problem]:
    """Yield the problems of classes that are missing from a split of `index`, or are rare in training."""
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
