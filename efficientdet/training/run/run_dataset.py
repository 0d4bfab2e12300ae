"""Loading the dataset of a run, so that it never validates on an image that its weights were trained on."""

from dataclasses import replace

from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset
from efficientdet.data.index.dataset_index import DatasetIndex
from efficientdet.data.index.history import NO_HISTORY, SplitHistory
from efficientdet.data.index.run_splits import complete_history
from efficientdet.weights.checkpoint import Checkpoint, read_weights


def find_history(settings: Settings, resumed: Checkpoint | None = None) -> SplitHistory:
    """Return the splits so far: those of the `resumed` checkpoint, or of the weights that `settings` start from."""
    if resumed is not None:
        history = complete_history(resumed.splits, resumed.settings, resumed.spec.classes, settings)
        return resumed.splits if history is NO_HISTORY else history
    if settings.load_weights is None:
        return NO_HISTORY
    weights = read_weights(settings.load_weights, settings)
    if not isinstance(weights, Checkpoint):
        return NO_HISTORY
    history = complete_history(weights.splits, weights.settings, weights.spec.classes, settings)
    return replace(history, keeps_old_rules=False)


def load_for_new_run(settings: Settings) -> DatasetIndex:
    """Return the dataset as a new run with `settings` splits it."""
    return load_dataset(settings, history=find_history(settings))
