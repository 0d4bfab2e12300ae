"""The job of `efficientdet eval`: find the ground truth, get detections from a model or a file, score, and write."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from efficientdet.common.console import log
from efficientdet.common.files import report_write_errors, write_text
from efficientdet.config.settings import Settings
from efficientdet.data.build import load_coco_annotations, load_dataset, log_problems
from efficientdet.data.image_io import ImageError
from efficientdet.data.index import Split
from efficientdet.errors import InputError
from efficientdet.evaluation.metrics import Evaluation, evaluate
from efficientdet.evaluation.report import write_report
from efficientdet.evaluation.results import Results, read_results, write_results

DETECTIONS, METRICS, REPORT = "detections.json", "metrics.json", "report.html"
DEFAULT_MAX_DETECTIONS = 100


@dataclass(frozen=True)
class GroundTruth:
    """Where the ground truth is."""

    settings: Settings
    annotations: Path | None
    split: str

    def open(self, with_images: bool) -> tuple[Split, tuple[str, ...]]:
        settings = self.settings
        if self.annotations is None:
            index = load_dataset(settings, needs=(self.split,), with_images=with_images)
        else:
            index = load_coco_annotations(
                self.annotations, settings.cache_dir, with_images=with_images, obj_list=settings.obj_list
            )
        log_problems(index)
        (split,) = index.splits.values()
        return split, index.classes


@dataclass(frozen=True, eq=False)
class EvaluationRun:
    evaluation: Evaluation
    results: Results
    origin: Path  # the model or the results file
    pictured: Split | None = None  # the split with its images found
    white_level: int | None = None

    def write(self, folder: Path) -> None:
        split, detections = self.evaluation.split, folder / DETECTIONS
        with report_write_errors(folder):
            if not (detections.exists() and detections.samefile(self.origin)):
                write_results(detections, split, self.results)
            write_text(folder / METRICS, json.dumps(self.evaluation.metrics, indent=2) + "\n")
            write_report(folder / REPORT, self.evaluation, f"{self.origin} on {split.source}", self._picture)

    def _picture(self, row: int) -> tuple[str, np.ndarray | None]:
        split = self.evaluation.split
        name = split.file_name(row) or f"image {split.image_id(row)}"
        if self.pictured is None or (there := self.pictured.find_images([split.image_id(row)])[0]) < 0:
            return name, None
        try:
            return name, self.pictured.read(there, self.white_level)
        except ImageError as error:
            log.warning("The report lacks a picture. %s", error)
            return name, None


def score_file(path: Path, truth: GroundTruth, for_report: bool) -> EvaluationRun:
    """The scores never depend on the images, but a report shows them if the dataset's folder has them."""
    split, classes = truth.open(with_images=False)
    results = read_results(path, split)
    evaluation = evaluate(split, classes, results, truth.settings.max_detections or DEFAULT_MAX_DETECTIONS)
    if for_report and truth.annotations is None:
        try:
            index = load_dataset(truth.settings, needs=(truth.split,))
            return EvaluationRun(evaluation, results, path, index.splits[truth.split], index.white_level)
        except InputError as error:
            log.info("The report will have no pictures. %s", str(error).partition("\n")[0])
    return EvaluationRun(evaluation, results, path)
