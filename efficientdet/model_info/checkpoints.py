"""Describing a checkpoint of this project, YAED or effdet, and the run that it belongs to."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from efficientdet.common.console import log
from efficientdet.config.model_paths import LAST
from efficientdet.config.settings import Settings
from efficientdet.errors import InputError
from efficientdet.model_info.document import describe_file
from efficientdet.training.run.train_state import TrainState
from efficientdet.weights.checkpoint import Checkpoint, load_checkpoint, parse_weights, third_party_classes
from efficientdet.weights.convert.third_party import ThirdPartyCheckpoint
from efficientdet.weights.convert.yaed import parse_epoch_and_step
from efficientdet.weights.provenance import Provenance
from efficientdet.weights.safe_load import damaged_error, safe_load


def describe_checkpoint(path: Path, settings: Settings) -> dict[str, Any]:
    """Return the document for the checkpoint `path`. `settings` supply what other projects' files do not store."""
    contents = safe_load(path)
    weights = parse_weights(path, contents, settings)
    if isinstance(weights, ThirdPartyCheckpoint):
        return _describe_third_party(path, weights, settings)
    document = describe_file(path, contents["format_version"], weights.spec, weights.find_provenance(path))
    return document | {"step": weights.step, "run": _describe_progress(path, weights)}


def describe_run(folder: Path) -> dict[str, Any] | None:
    """Return the progress of the run in `folder`, or None if it has no usable last.pth."""
    if not (folder / LAST).is_file():
        return None
    try:
        return _describe_progress(folder / LAST, load_checkpoint(folder / LAST))
    except InputError as error:
        log.warning("The progress of the run is unknown. %s", error)
        return None


def _describe_progress(path: Path, checkpoint: Checkpoint) -> dict[str, Any] | None:
    if checkpoint.training is None:
        return None
    num_epochs = checkpoint.settings.get("num_epochs")
    try:
        state = TrainState.from_dict(checkpoint.training["state"])
        return {
            "finished": state.is_finished(num_epochs or math.inf, checkpoint.settings.get("es_patience", 0)),
            "epochs_done": state.epochs_done(checkpoint.training["images"]),
            "num_epochs": num_epochs,
            "seconds": state.seconds,
            "best_epoch": state.best_epoch,
            "best_ap": state.best_ap,
        }
    except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
        raise damaged_error(path, "it has no usable 'training'") from error


def _describe_third_party(path: Path, weights: ThirdPartyCheckpoint, settings: Settings) -> dict[str, Any]:
    classes = third_party_classes(weights, settings)
    spec = replace(weights.spec.with_overrides(settings), classes=classes or ())
    document = describe_file(path, None, spec, Provenance()) | {"project": weights.project}
    if classes is None:
        document |= {"classes": None, "num_classes": weights.num_classes}
    _, step = parse_epoch_and_step(path) or (None, None)
    return document | {"step": step}
