"""The splits of a run: reading their history from its checkpoint, and writing them to splits.json."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from efficientdet.common.console import log
from efficientdet.common.files import write_text
from efficientdet.config.settings import OPTIONS, Settings, parse_settings
from efficientdet.data.index.build import load_dataset
from efficientdet.data.index.dataset_index import DatasetIndex
from efficientdet.data.index.history import NO_HISTORY, SplitHistory
from efficientdet.errors import InputError

SPLITS = "splits.json"


def complete_history(
    history: SplitHistory, stored: Mapping[str, Any], classes: Sequence[str], present: Settings
) -> SplitHistory:
    """Find the images of a checkpoint of release 0.1, which lists none, by splitting its dataset as that release did.

    Args:
        history: That of the checkpoint. It is returned as it is if it lists its images.
        stored: The settings in the checkpoint.
        classes: Its classes.
        present: The settings of this command. If the checkpoint's dataset is gone, it may have moved to this one.
    """
    if history.saved_at is None:
        return history
    keys = [key for key, option in OPTIONS.items() if option.group == "Data"]
    old = replace(Settings(**parse_settings({key: stored.get(key) for key in keys})), cache_dir=present.cache_dir)
    has_moved = not all(map(Path.exists, old.data_sources))
    try:
        index = load_dataset(present if has_moved else old, strict_class_map=False, history=history)
    except InputError as error:
        log.info("The images that the checkpoint was trained on are not known. %s", str(error).partition("\n")[0])
        return NO_HISTORY
    if has_moved and not set(classes) <= set(index.classes):
        return NO_HISTORY
    return history.after_training_on(index)


def list_splits(index: DatasetIndex) -> dict[str, list[str]]:
    """Return the file names of the images of `index` under train, val and test."""
    names = {name: list(map(split.file_name, range(len(split)))) for name, split in index.splits.items()}
    return {"train": [], "val": [], "test": []} | names


def write_splits(folder: Path, names: Mapping[str, Sequence[str]]) -> None:
    """Write splits.json in `folder`, with the `names` from `list_splits`."""
    write_text(folder / SPLITS, json.dumps(names, indent=1) + "\n")
