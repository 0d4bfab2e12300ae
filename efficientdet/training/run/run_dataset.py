"""Loading the dataset of a run, so that it never validates on an image that its weights were trained on."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from efficientdet.common.console import log
from efficientdet.config.model_paths import LAST
from efficientdet.config.settings import DEFAULTS, Settings
from efficientdet.data.index.build import load_dataset
from efficientdet.data.index.dataset_index import DatasetIndex
from efficientdet.data.index.history import NO_HISTORY, SplitHistory
from efficientdet.data.index.run_splits import complete_history
from efficientdet.errors import InputError
from efficientdet.weights.checkpoint import Checkpoint, load_checkpoint, read_weights


def find_history(settings: Settings, resumed: Checkpoint | None = None) -> SplitHistory:
    """Return the splits so far: those of the `resumed` checkpoint, or of the weights that `settings` start from.

    They include those of a teacher, whose training images must not validate the run either.
    """
    own = NO_HISTORY
    if resumed is not None:
        own = _complete(resumed, resumed.training, settings)
        own = resumed.splits if own is NO_HISTORY else own
    elif settings.load_weights:
        own = _history_of(settings.load_weights, settings, settings)
    if not settings.teacher or (resumed and resumed.settings.get("teacher") == str(settings.teacher.resolve())):
        return own
    teacher = _history_of(settings.teacher, DEFAULTS, settings)
    return teacher if own is NO_HISTORY and resumed is None else own.taught_by(teacher)


def load_for_new_run(settings: Settings) -> DatasetIndex:
    """Return the dataset as a new run with `settings` splits it."""
    return load_dataset(settings, history=find_history(settings))


def _history_of(file: Path, model_settings: Settings, settings: Settings) -> SplitHistory:
    weights = read_weights(file, model_settings)
    if not isinstance(weights, Checkpoint):
        return NO_HISTORY
    training = weights.training
    if training is None and weights.splits.saved_at is not None:
        training = _training_state_beside(file, weights)
    return replace(_complete(weights, training, settings), keeps_old_rules=False)


def _complete(checkpoint: Checkpoint, training: dict[str, Any] | None, settings: Settings) -> SplitHistory:
    history = replace(checkpoint.splits, num_trained=training.get("images") if training else None)
    return complete_history(history, checkpoint.settings, checkpoint.spec.classes, settings)


def _training_state_beside(file: Path, weights: Checkpoint) -> dict[str, Any] | None:
    """That in the last.pth of the run that `weights`, the contents of `file`, belong to."""
    if not file.with_name(LAST).is_file():
        return None
    try:
        last = load_checkpoint(file.with_name(LAST))
    except InputError as error:
        log.info("%s It is not needed to start from %s.", error, file)
        return None
    return last.training if last.settings == weights.settings else None
