"""The whole check of a dataset, as data for programs and as text for people."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from efficientdet.common.console import format_table
from efficientdet.config.settings import Settings
from efficientdet.data.build import load_dataset
from efficientdet.data.index import DatasetIndex, Split
from efficientdet.data.problems import Problem
from efficientdet.dataset_check.duplicates import find_duplicates
from efficientdet.dataset_check.quick_checks import run_quick_checks
from efficientdet.model.autoanchor import coverage, with_fitted_anchors
from efficientdet.model.spec import ModelSpec

RECORDS_SHOWN = 20
_QUANTILES = {"smallest": 0.0, "10%": 0.1, "median": 0.5, "90%": 0.9, "largest": 1.0}


@dataclass(frozen=True)
class DatasetSummary:
    index: DatasetIndex
    given: ModelSpec  # as the settings and the size's defaults have it
    spec: ModelSpec  # as training would use it
    sizes: np.ndarray  # of the training boxes, on the canvas
    problems: Sequence[Problem]

    def document(self) -> dict[str, Any]:
        return {
            "layout": self.index.layout,
            "classes": list(self.index.classes),
            "splits": {name: _summary(split, self.index.classes) for name, split in self.index.splits.items()},
            "image_size": list(self.spec.image_size),
            "box_sizes": self._box_sides(),
            "anchors": {**asdict(self.spec.anchors), "coverage": coverage(self.sizes, self.spec)},
            "problems": [asdict(problem) for problem in self.problems],
        }

    def text(self) -> str:
        parts = [f"Layout: {self.index.layout}", format_table(self.split_rows()), format_table(self.class_rows())]
        parts.append("\n".join(self.box_lines()))
        parts += [f"{problem.severity.capitalize()}: {problem.describe(RECORDS_SHOWN)}" for problem in self.problems]
        return "\n\n".join(parts if self.problems else [*parts, "No problem was found."])

    def split_rows(self) -> list[list[object]]:
        rows: list[list[object]] = [["split", "images", "no boxes", "boxes", "crowds", "most in one", "usual size"]]
        for name, split in self.index.splits.items():
            counts = split.boxes_per_image()
            sizes, repeats = np.unique(split.sizes, axis=0, return_counts=True)
            numbers = len(split), (counts == 0).sum(), counts.sum(), split.crowd.sum(), counts.max()
            rows.append([name, *(f"{each:,}" for each in numbers), "{}x{}".format(*sizes[repeats.argmax()])])
        return rows

    def class_rows(self) -> list[list[object]]:
        counts = np.array([split.class_counts() for split in self.index.splits.values()]).T
        named = zip(self.index.classes, self.index.category_ids, counts, strict=True)
        rows: list[list[object]] = [[name, own_id, *(f"{each:,}" for each in row)] for name, own_id, row in named]
        return [["class", "id", *self.index.splits], *rows]

    def box_lines(self) -> list[str]:
        sides = ", ".join(
            f"{name} {side:.3g}" if side < 100 else f"{name} {side:.0f}" for name, side in self._box_sides().items()
        )
        lines = ["Box sides in pixels, at the training size of {}x{}: {}.".format(*self.spec.image_size, sides)]
        lines.append(f"The anchors cover {coverage(self.sizes, self.given):.1%} of the boxes.")
        if (fitted := self.spec.anchors) != self.given.anchors:
            lines[-1] += (
                f" Training fits them to cover {coverage(self.sizes, self.spec):.1%}: anchor_scale {fitted.scale:g}, "
                f"anchors_ratios {list(fitted.ratios)}."
            )
        if self.index.white_level is not None:
            lines.append(f"In images of more than 8 bits, the value {self.index.white_level} is white.")
        return lines

    def _box_sides(self) -> dict[str, float]:
        sides = np.quantile(np.sqrt(self.sizes.prod(1)), list(_QUANTILES.values()))
        return dict(zip(_QUANTILES, sides.tolist(), strict=True))


def check_dataset(settings: Settings) -> DatasetSummary:
    """Raises InputError where training would."""
    index = load_dataset(settings, optional=("test",))
    given = ModelSpec.standard(settings.compound_coef or 0, index.classes, index.category_ids).with_overrides(settings)
    spec = with_fitted_anchors(given, settings, index.splits["train"].box_sizes_at(given.image_size))
    problems = [*index.problems, *run_quick_checks(index, spec), *find_duplicates(index)]
    problems.sort(key=lambda problem: problem.severity == "note")
    return DatasetSummary(index, given, spec, index.splits["train"].box_sizes_at(spec.image_size), problems)


def error_json(message: str) -> dict[str, Any]:
    problem = Problem("unusable", "error", "", message, "")
    return {"classes": [], "splits": {}, "problems": [asdict(problem)]}


def _summary(split: Split, classes: Sequence[str]) -> dict[str, Any]:
    fractions = (split.boxes / np.tile(split.sizes, 2)[split.box_image_indices()])[~split.crowd]
    return {
        "images": len(split),
        "boxes": len(fractions),
        "per_class": dict(zip(classes, split.class_counts().tolist(), strict=True)),
        "mean_box": fractions.mean(0).tolist() if len(fractions) else None,
    }
