"""What `efficientdet eval` does: load the ground truth, get detections from a model or a file, and evaluate them.

torch takes seconds to import, so only `Evaluator.evaluate_model` imports it, after the dataset has been checked.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from efficientdet.common.console import log, printable
from efficientdet.common.files import make_folder, report_write_errors, write_text
from efficientdet.common.leftovers import remove_leftovers
from efficientdet.config.settings import Settings, parse_settings
from efficientdet.data.build import load_coco_annotations, load_dataset, log_problems
from efficientdet.data.dataset_index import DatasetIndex, Split
from efficientdet.data.image_io import ImageError
from efficientdet.data.index_cache import ReadOptions
from efficientdet.data.levels import Levels
from efficientdet.errors import InputError
from efficientdet.evaluation.metrics import Evaluation, evaluate
from efficientdet.evaluation.report import write_report
from efficientdet.evaluation.results import Results, read_results, write_results

DETECTIONS = "detections.json"
METRICS = "metrics.json"
REPORT = "report.html"
DEFAULT_MAX_DETECTIONS = 100
# The settings of a checkpoint that describe the dataset it was trained on.
_DATASET_SETTINGS = (
    *("data", "project_name", "data_path", "train_set", "val_set", "test_set"),
    *("obj_list", "partial_labels", "exif", "ignore_difficult"),
)


@dataclass(frozen=True, eq=False)
class EvaluationRun:
    """A finished evaluation, which can write its files."""

    evaluation: Evaluation
    results: Results
    source: Path  # the model or the results file
    split_with_images: Split | None = None  # None if only the annotations are available
    levels: Levels | None = None

    def write(self, folder: Path) -> None:
        """Write detections.json, metrics.json and report.html to `folder`."""
        split = self.evaluation.split
        detections_file = make_folder(folder) / DETECTIONS
        remove_leftovers(folder / name for name in (DETECTIONS, METRICS, REPORT))
        with report_write_errors(folder):
            if not (detections_file.exists() and detections_file.samefile(self.source)):
                write_results(detections_file, split, self.results)
            write_text(folder / METRICS, json.dumps(self.evaluation.metrics, indent=2) + "\n")
            write_report(folder / REPORT, self.evaluation, f"{self.source} on {split.source}", self._read_image)

    def _read_image(self, index: int) -> tuple[str, np.ndarray | None]:
        image_id = self.evaluation.split.image_id(index)
        name = self.evaluation.split.file_name(index) or f"image {image_id}"
        if self.split_with_images is None or (index := self.split_with_images.find_images([image_id])[0]) < 0:
            return name, None
        try:
            return name, self.split_with_images.read(index, self.levels)
        except ImageError as error:
            log.warning("An image is missing from the report. %s", error)
            return name, None


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a model or a COCO results file on one split."""

    values: dict[str, Any]  # the parsed settings of the project, overridden by the flags
    annotations: Path | None = None  # a COCO annotation file, which replaces the dataset in `values`
    split: str = "val"
    output: Path | None = None  # the folder that the caller will write the files to

    def evaluate_file(self, path: Path) -> EvaluationRun:
        """Evaluate the COCO results file `path`. Images are needed only for the report, and are optional there."""
        settings = Settings(**self.values)
        split, classes = _only_split(self._load_ground_truth(self.values, with_images=False))
        results = read_results(path, split)
        evaluation = evaluate(split, classes, results, settings.max_detections or DEFAULT_MAX_DETECTIONS)
        if self.output is not None and self.annotations is None:
            try:
                index = load_dataset(settings, required=(self.split,))
                return EvaluationRun(evaluation, results, path, index.splits[self.split], index.levels)
            except InputError as error:
                log.info("The report will have no images. %s", str(error).partition("\n")[0])
        return EvaluationRun(evaluation, results, path)

    def evaluate_model(
        self,
        weights: Path,
        flags: dict[str, Any],
        *,
        tile: int | None = None,
        cuda: bool | None = None,
        float16: bool = False,
        override: bool = True,
    ) -> EvaluationRun:
        """Run a model on the split and evaluate it. If no dataset is named, use the one that it was trained on.

        Args:
            weights: A checkpoint or an .onnx file.
            flags: The settings that were given as flags. Only these choose the hardware and the input size.
            tile: The tile size in pixels, or None for no tiling.
            cuda: YAED's flag. True uses a GPU if there is one, and False uses the CPU.
            float16: YAED's flag for fp16 on a GPU.
            override: YAED's flag. False evaluates the detections.json in `output`, if there is one.
        """
        has_dataset = self.annotations is not None or self.values.keys() & {"data", "project_name"}
        # This reports a bad dataset early. The names of its classes are not final until the checkpoint is loaded.
        early_values = {key: value for key, value in self.values.items() if key not in ("obj_list", "class_map")}
        index = self._load_ground_truth(early_values) if has_dataset else None

        from efficientdet.evaluation.eval_loop import (
            inference_on_dataset,
            map_classes,
            max_detections_per_image,
        )
        from efficientdet.inference.model_loader import ModelLoader
        from efficientdet.inference.pipeline import Pipeline

        loader = ModelLoader.create(self.values, flags | _yaed_hardware(flags.get("device", "auto"), cuda, float16))
        checkpoint = loader.load_checkpoint(weights)
        train_values = checkpoint.settings if checkpoint else {}
        inherited = parse_settings({"class_map": train_values.get("class_map")}, str(weights))
        values = inherited | (self.values if has_dataset else self._with_training_dataset(train_values, weights))
        if index is None or values != early_values:
            # The checkpoint's class_map may name classes that only the training data has.
            index = self._load_ground_truth(values, strict=values.get("class_map") != inherited.get("class_map"))
        split, classes = _only_split(index)
        if self.output is not None:
            make_folder(self.output)  # Report a bad path before the slow part.

        backend = loader.build_backend(weights, checkpoint)
        pipeline = Pipeline(
            backend, tile=tile, batch_size=loader.flags.batch_size, num_workers=loader.flags.num_workers
        )
        mapping = map_classes(backend.spec, split, classes, bool(train_values.get("obj_list")))
        if not override and self.output is not None and (source := self.output / DETECTIONS).is_file():
            log.info("--override False: evaluating %s without running the model.", source)
            results = read_results(source, mapping.split)
        else:
            source = weights
            log.info("%s", printable(f"Evaluating {weights} on {split.source} ({len(split):,} images)."))
            results = inference_on_dataset(pipeline, mapping)
        max_detections = self.values.get("max_detections") or max_detections_per_image(pipeline, split)
        evaluation = evaluate(mapping.split, mapping.classes, results, max_detections)
        return EvaluationRun(evaluation, results, source, split, backend.spec.levels)

    def _load_ground_truth(self, values: dict[str, Any], with_images: bool = True, strict: bool = True) -> DatasetIndex:
        settings = Settings(**values)
        if self.annotations is None:
            return load_dataset(settings, required=(self.split,), with_images=with_images, strict_class_map=strict)
        return load_coco_annotations(
            self.annotations,
            settings.cache_dir,
            with_images=with_images,
            obj_list=settings.obj_list,
            class_map=settings.class_map,
            strict_class_map=strict,
            options=ReadOptions(settings.exif, settings.ignore_difficult),
        )

    def _with_training_dataset(self, train_values: dict[str, Any], weights: Path) -> dict[str, Any]:
        """Add the dataset that the model was trained on. --data_path says that it has moved, under the same name."""
        inherited = parse_settings({key: train_values.get(key) for key in _DATASET_SETTINGS}, str(weights))
        if "data_path" in self.values and "data" in inherited:
            sources = Settings(**inherited).data_sources
            project_name = inherited.get("project_name") if len(sources) == 1 else None
            moved = [_find_moved(path, self.values["data_path"], project_name) for path in sources]
            inherited |= parse_settings({"data": moved})
        return inherited | self.values


def _find_moved(path: Path, data_path: Path, project_name: str | None) -> Path:
    """Find the source `path` in `data_path`. A file such as pets/data.yaml has moved together with its folders."""
    endings = (data_path.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)))
    if file := next(filter(os.path.isfile, endings), None):
        return file
    return data_path / (project_name or path.name)


def _only_split(index: DatasetIndex) -> tuple[Split, tuple[str, ...]]:
    """Log the problems of `index`, and return its one split and its classes."""
    log_problems(index)
    (split,) = index.splits.values()
    return split, index.classes


def _yaed_hardware(device: str, cuda: bool | None, float16: bool) -> dict[str, str]:
    """Translate YAED's flags to settings. Its commands always ask for GPU 0, so fall back to the CPU without one."""
    from efficientdet.common.device import accelerator

    if cuda is False:
        device = "cpu"
    elif (cuda or device.isdecimal()) and accelerator() != "cuda":
        log.warning("There is no CUDA GPU here, so the CPU is used.")
        device = "cpu"
    on_cpu = device == "cpu" or accelerator() is None
    if float16 and on_cpu:
        log.warning("--float16 needs a GPU, so it is ignored.")
    return {"device": device} | ({"precision": "fp16"} if float16 and not on_cpu else {})
