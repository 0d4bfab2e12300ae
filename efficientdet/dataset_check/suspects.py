"""What `check -w` adds: running a model on every split, and describing the labels that it suspects."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from efficientdet.common.console import format_count, format_table, log, printable
from efficientdet.data.index.dataset_index import DatasetIndex
from efficientdet.data.index.fixes_file import MISPLACED, MISSING, WRONG_CLASS
from efficientdet.data.index.ids import EXCLUDED
from efficientdet.dataset_check.decisions import as_fix, undecided
from efficientdet.dataset_check.label_errors import LabelError, rank_label_errors

if TYPE_CHECKING:
    from efficientdet.evaluation.trained_model import TrainedModel

MIN_DETECTIONS = 300  # per image; even a low score on a label speaks for it
MAX_SUSPECTS_PRINTED = 10
LIKELY_SCORE = 0.5


@dataclass(frozen=True, eq=False)
class Suspect:
    """A suspected label error, with the names of its image and its classes."""

    error: LabelError
    split: str
    file: str
    label: str | None
    suggested: str | None

    @property
    def title(self) -> str:
        """The kind of error, for people."""
        return self.error.kind.replace("_", " ").capitalize()

    @property
    def is_likely(self) -> bool:
        """Whether it looks more like an error than like a correct label."""
        return self.error.score >= LIKELY_SCORE

    @property
    def box(self) -> list[float]:
        """The label's xyxy box in original pixels, or the model's if the label is missing."""
        return _rounded(self.error.suggested_box if self.error.box is None else self.error.box)

    def describe(self) -> str:
        """Return a sentence with the label and the model's suggestion."""
        if self.error.kind == MISSING:
            return f"No label, but the model sees “{self.suggested}”."
        suggestions = {WRONG_CLASS: f"sees “{self.suggested}”", MISPLACED: "puts the box elsewhere"}
        suggestion = suggestions.get(self.error.kind, "sees no separate object there")
        return f"Labeled “{self.label}”, but the model {suggestion}."

    def to_json(self) -> dict[str, Any]:
        """Return the entry of `suspects` in `check --json`."""
        return {
            "file": self.file,
            "split": self.split,
            "kind": self.error.kind,
            "score": self.error.score,
            "box": self.box,
            "label": self.label,
            "suggested": self.suggested,
            "suggested_box": None if self.error.suggested_box is None else _rounded(self.error.suggested_box),
        }


def find_suspects(index: DatasetIndex, model: "TrainedModel") -> list[Suspect]:
    """Run `model` on every split of `index`, and return the suspected label errors, the most suspicious first.

    Those that the fixes of `index` have decided are left out.
    """
    from efficientdet.evaluation.eval_loop import ClassMapping, detect_images

    train = index.splits["train"]
    mapping = model.map_classes(train, index.classes)
    # That mapping may have dropped classes that the model lacks. Their boxes must stay, or they would look missing.
    labels = np.append(train.find_labels(mapping.split.category_ids), EXCLUDED)[mapping.labels]
    suspects = []
    for name, split in index.splits.items():
        log.info("%s", printable(f"Running {model.path} on {name} ({len(split):,} images)."))
        with closing(detect_images(model.pipeline, ClassMapping(split, index.classes, labels))) as detections:
            errors = rank_label_errors(split, detections, np.unique(labels[labels >= 0]), name == "train")
        for error in undecided(errors, split, index):
            names = (None if each is None else index.classes[each] for each in (error.label, error.suggested_label))
            suspects.append(Suspect(error, name, split.file_name(error.image_index), *names))
    distinct: dict[tuple[object, ...], Suspect] = {}  # A fix holds for every copy of its image, so it is listed once.
    for each in sorted(suspects, key=lambda each: -each.error.score):
        fix = as_fix(each.error, index.splits[each.split], index)
        distinct.setdefault((fix.image_hash, fix.label, fix.box), each)
    return list(distinct.values())


def count_suspects(suspects: Sequence[Suspect]) -> str:
    """Return sentences that count the likely errors among the `suspects`, and say how to use the others."""
    if not suspects:
        return "The model suspects no label."
    kinds = Counter(each.title.lower() for each in suspects if each.is_likely)
    headline = f"No likely label error: no suspect scores {LIKELY_SCORE} or more."
    if kinds:
        counts = ", ".join(format_count(count, kind, f"{kind}es") for kind, count in kinds.most_common())
        headline = f"{format_count(kinds.total(), 'likely label error')} ({counts}), scoring {LIKELY_SCORE} or more."
    return f"{headline} The model can be wrong too, so review the suspects from the top until most are correct labels."


def format_suspects(suspects: Sequence[Suspect]) -> str:
    """Return the count of the `suspects`, and a table of the first ones."""
    rows = [
        [
            each.file,
            each.title.lower(),
            f"{each.error.score:.2f}",
            each.label or "-",
            each.suggested or "-",
            ",".join(f"{value:.0f}" for value in each.box),
        ]
        for each in suspects[:MAX_SUSPECTS_PRINTED]
    ]
    header = ["file", "kind", "score", "label", "suggested", "box (xyxy)"]
    return count_suspects(suspects) + (f"\n{format_table([header, *rows])}" if rows else "")


def _rounded(box: np.ndarray | None) -> list[float]:
    return np.asarray(box).round(2).tolist()
