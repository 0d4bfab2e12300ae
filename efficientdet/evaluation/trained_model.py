"""A checkpoint or an export that `eval`, `compare` or `check` runs, with what is known about its training."""

import json
import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from efficientdet.autoconfig.fingerprint import Fingerprint
from efficientdet.common.console import log
from efficientdet.common.files import read_text
from efficientdet.config.model_paths import BEST, LAST
from efficientdet.config.settings import DEFAULTS, OPTIONS, Settings, parse_settings, serialize_settings
from efficientdet.data.index.build import load_dataset
from efficientdet.data.index.dataset_index import DatasetIndex, Split
from efficientdet.data.index.history import NO_HISTORY, SplitHistory, read_history
from efficientdet.data.index.leaks import describe_leak
from efficientdet.errors import InputError
from efficientdet.evaluation.eval_loop import ClassMapping, inference_on_dataset, map_classes
from efficientdet.evaluation.metrics import Evaluation, evaluate
from efficientdet.evaluation.report.facts import ModelFacts, RunFacts
from efficientdet.evaluation.stored_dataset import (
    DATASET_OPTIONS,
    history_for_scoring,
    is_same_dataset,
    with_stored_dataset,
)
from efficientdet.inference.export_backends import ExportBackend
from efficientdet.inference.export_metadata import TRAINING_KEYS
from efficientdet.inference.model_loader import ModelLoader
from efficientdet.inference.pipeline import Pipeline
from efficientdet.model.spec import ModelSpec
from efficientdet.weights.checkpoint import Checkpoint, load_checkpoint

TRAIN_SAMPLE = (40, 200)  # The advice scores as many training images as the evaluated split has, within these limits.
_HISTORY = "metrics.jsonl"
_HISTORY_KEYS = ("epoch", "step", "AP")
_OPTIONAL_HISTORY_KEYS = ("AP50", "precision", "recall", "train_loss", "val_loss")
_GROUND_TRUTH_OPTIONS = ("train_only", "val_set", "fixes", "class_map", "partial_labels", "exif", "ignore_difficult")
# These say where files go and how fast training runs, and do not change the model.
_INCIDENTAL_SETTINGS = (
    *(key for key, option in OPTIONS.items() if option.group == "Run"),
    *("project_name", "data_path", "num_workers", "cache", "cache_dir", "low_memory", "compile"),
    "compound_coef",  # `model` says the same.
)


class TrainedModel:
    """Loads the model in `path`. The network is built only when `pipeline` is first used.

    Args:
        path: A checkpoint or an exported model, from `resolve_model_path`.
        values: The parsed settings of the project, overridden by the flags.
        flags: The settings that were given as flags. Only these choose the hardware and the input size.
        min_detections: A checkpoint's limit on detections per image is raised to this. An export keeps its own.
        tta: Whether to use test-time augmentation.
    """

    def __init__(
        self,
        path: Path,
        values: dict[str, Any],
        flags: dict[str, Any],
        min_detections: int = 0,
        tta: bool = False,
    ) -> None:
        self.path = path
        self._flags = flags
        self._loader = ModelLoader.create(values, flags, tta=tta)
        self._checkpoint = self._loader.load_checkpoint(path)
        if self._checkpoint and self._checkpoint.spec.max_detections < min_detections:
            spec = replace(self._checkpoint.spec, max_detections=min_detections)
            self._checkpoint = replace(self._checkpoint, spec=spec)

    @cached_property
    def pipeline(self) -> Pipeline:
        """Runs the model."""
        return self._loader.build_pipeline(self.path, self._checkpoint)

    @property
    def spec(self) -> ModelSpec:
        """The model's description, with the input size and the NMS settings that were asked for."""
        return self.pipeline.backend.spec

    @property
    def has_agnostic_graph(self) -> bool:
        """Whether it is an export with class-agnostic NMS built in, which cannot be turned off."""
        backend = self.pipeline.backend
        return isinstance(backend, ExportBackend) and backend.graph_nms == "agnostic"

    @property
    def stored_settings(self) -> dict[str, Any]:
        """The settings of its run. An export has only a few, unless its checkpoint is beside it."""
        origin = self._origin[1]
        return (origin.settings if origin else {}) | self._train_values

    def dataset_values(self, values: dict[str, Any], is_named: bool) -> dict[str, Any]:
        """Add the model's class_map to the settings `values`, and its dataset unless the user's `is_named`."""
        if not (is_named or self._checkpoint):  # An export stores no dataset.
            return values
        return with_stored_dataset(values, self.stored_settings, self.path, is_named)

    def has_class_map_of(self, values: dict[str, Any]) -> bool:
        """Whether the class_map in `values` is the model's, which may name classes that only its own data has."""
        return "class_map" in values and values["class_map"] == self.dataset_values({}, is_named=True).get("class_map")

    def map_classes(self, split: Split, classes: tuple[str, ...], verbose: bool = True) -> ClassMapping:
        """Match the model's classes to the `classes` of `split`. If `verbose`, log those that do not match."""
        return map_classes(self.spec, split, classes, bool(self._train_values.get("obj_list")), verbose)

    def describe(self) -> dict[str, Any]:
        """Return the settings that may explain the model's score, as plain values. An export stores only a few."""
        described: dict[str, Any] = {"format": "checkpoint" if self._checkpoint else self.path.suffix.lower()[1:]}
        backend = self.pipeline.backend
        if isinstance(backend, ExportBackend) and backend.export_precision != "fp32":
            described["format"] += f", {backend.export_precision}"
        if self.has_agnostic_graph:
            described["format"] += ", agnostic NMS"
        if self._checkpoint and self._train_values:
            described["step"] = self._checkpoint.step
            # An older checkpoint lacks the newer settings.
            defaults = serialize_settings({key: getattr(DEFAULTS, key) for key in DATASET_OPTIONS})
            described |= {key: self._train_values.get(key, defaults.get(key)) for key in OPTIONS}
        described |= serialize_settings(self.spec.to_settings())
        return {key: value for key, value in described.items() if key not in _INCIDENTAL_SETTINGS}

    def split_history(self, dataset: Settings) -> SplitHistory:
        """Return the history with which a hold-out of `dataset` has the images that the model was validated on."""
        checkpoint = self._origin[1]
        if checkpoint is None:
            stored = self._train_values.get("splits")
            return NO_HISTORY if stored is None else replace(read_history(stored, self.path), is_final=True)
        return history_for_scoring(checkpoint.splits, checkpoint.settings, checkpoint.spec.classes, dataset)

    def describe_leak(self, split: Split, dataset: Settings | None) -> str:
        """Return why the model's score on `split` is too high, or "". `dataset` holds it, if that is known."""
        checkpoint = self._origin[1]
        history = checkpoint.splits if checkpoint else NO_HISTORY
        if dataset is None:
            return describe_leak(split, None, history)
        if checkpoint is not None:  # An export that stands alone is probably scored on its own dataset.
            is_own = bool(checkpoint.settings.get("data")) and is_same_dataset(dataset, checkpoint.settings)
            if not (is_own or np.any(history.find_images(split))):
                return ""
        try:
            train = self._load_training_split(dataset).splits["train"]
        except InputError as error:
            log.debug("The scored images cannot be compared with the training images. %s", error)
            return describe_leak(split, None, history)
        if len(history.trained):
            train = train.subset(history.find_images(train)[0])
        return describe_leak(split, train if len(train) else None, history)

    def collect_facts(self, settings: Settings, annotations: Path | None) -> ModelFacts:
        """Gather what the advice needs to know about an evaluation on the dataset of `settings` or on `annotations`."""
        spec = self.spec
        is_export = self._checkpoint is None
        facts = ModelFacts(
            self.path, is_export, spec.classes, spec.image_size, self.pipeline.tile, settings, self._flags, annotations
        )
        path, checkpoint = self._origin
        if checkpoint is None or not checkpoint.settings.get("data"):
            return facts
        stored = Settings(**parse_settings({key: checkpoint.settings.get(key) for key in OPTIONS}, str(path)))
        is_own_dataset = annotations is None and is_same_dataset(settings, checkpoint.settings)
        if is_export:  # Its score is compared with the run's, which only the same ground truth allows.
            is_own_dataset &= all(getattr(settings, key) == getattr(stored, key) for key in _GROUND_TRUTH_OPTIONS)
        folder, history = _read_validations(path, checkpoint)
        return replace(facts, run=RunFacts(path, checkpoint.step, stored, folder, history, is_own_dataset))

    def with_training_split(self, facts: ModelFacts, split: Split) -> ModelFacts:
        """Add what the training images show to the `facts` of an evaluation on `split`. This runs the model on some."""
        run = facts.run
        if run is None or not run.is_own_dataset or facts.is_export:
            return facts
        try:
            index = self._load_training_split(facts.settings)
            run = replace(run, fingerprint=Fingerprint.of(index, facts.settings.cache_dir))
            if split.name != "train":
                run = replace(run, train_sample=self._score_train_sample(index, len(split)))
        except InputError as error:
            log.info("The advice cannot use the training split. %s", str(error).partition("\n")[0])
        return replace(facts, run=run)

    @cached_property
    def _train_values(self) -> dict[str, Any]:
        """The stored settings of its run. An export has only `TRAINING_KEYS`, and one of release 0.1.0 lacks those."""
        if self._checkpoint:
            return self._checkpoint.settings
        stored = cast(ExportBackend, self.pipeline.backend).metadata
        if "class_map" not in stored and self._origin[1] is not None:
            stored = self._origin[1].settings
        return {key: stored.get(key) for key in TRAINING_KEYS}

    @cached_property
    def _origin(self) -> tuple[Path, Checkpoint | None]:
        """The checkpoint, or the one beside this export that it was made from. The score threshold identifies it."""
        if self._checkpoint:
            return self.path, self._checkpoint
        stems = (self.path.stem, self.path.stem.rpartition("_")[0])  # last.pth is exported as last_int8.onnx.
        names = dict.fromkeys([*(f"{stem}.pth" for stem in stems), BEST])
        for path in filter(Path.is_file, map(self.path.with_name, names)):
            try:
                checkpoint = load_checkpoint(path)
            except InputError as error:
                log.info("The advice cannot use the checkpoint beside this export. %s", error)
                continue
            if self.spec.score_threshold is not None and checkpoint.spec.score_threshold == self.spec.score_threshold:
                return path, checkpoint
        return self.path, None

    def _load_training_split(self, dataset: Settings) -> DatasetIndex:
        return load_dataset(dataset, ("train",), strict_class_map=False, history=self.split_history(dataset))

    def _score_train_sample(self, index: DatasetIndex, num_val_images: int) -> Evaluation | None:
        train = index.splits["train"]
        size = np.clip(num_val_images, *TRAIN_SAMPLE)
        sample = train.subset(np.random.default_rng(0).permutation(len(train)) < size)
        log.info("Scoring %d training images too, for the advice.", len(sample))
        mapping = self.map_classes(sample, index.classes, verbose=False)  # The evaluated split has said the same.
        results = inference_on_dataset(self.pipeline, mapping)
        sample_scores = evaluate(mapping.split, mapping.classes, results, self.pipeline.max_detections(sample.sizes))
        return None if sample_scores.metrics["AP"] is None else sample_scores


def _read_validations(path: Path, checkpoint: Checkpoint) -> tuple[Path | None, list[dict[str, float]]]:
    """The folder and the validations of the checkpoint's run, if it is still in that folder."""
    file = path.with_name(_HISTORY)
    if path.name not in (BEST, LAST) or not file.is_file():
        return None, []
    try:
        history = [_parse_validation(line) for line in read_text(file).splitlines() if line.strip()]
    except (InputError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        log.info("The advice cannot use %s, which is damaged (%s).", file, error)
        return None, []
    belongs = checkpoint.training is not None or any(line["step"] == checkpoint.step for line in history)
    return (path.parent, history) if belongs else (None, [])


def _parse_validation(line: str) -> dict[str, float]:
    values = json.loads(line)
    required = {key: float(values[key]) for key in _HISTORY_KEYS}
    return required | {
        key: math.nan if values.get(key) is None else float(values[key]) for key in _OPTIONAL_HISTORY_KEYS
    }
