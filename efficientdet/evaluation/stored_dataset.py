"""The dataset that a checkpoint was trained on, which commands use if the user names none."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from efficientdet.config.settings import DEFAULTS, Settings, parse_settings

# The settings of a checkpoint that describe its dataset: where it is, and how it is read.
DATASET_LOCATION = ("data", "project_name", "data_path")
DATASET_OPTIONS = (
    *("train_set", "val_set", "test_set"),
    *("obj_list", "class_map", "partial_labels", "exif", "ignore_difficult"),
)


def names_dataset(values: Mapping[str, Any]) -> bool:
    """Return whether the settings `values` name a dataset."""
    return bool(values.keys() & {"data", "project_name"})


def dataset_flags(settings: Settings) -> dict[str, Any]:
    """Return the flags that make another command read the same dataset as `settings` do, for `format_command`."""
    flags = {key: getattr(settings, key) for key in (*DATASET_OPTIONS, "cache_dir")}
    changed = {key: value for key, value in flags.items() if value != getattr(DEFAULTS, key)}
    return {"data": settings.resolved_data if settings.has_dataset else None, **changed}


def with_stored_dataset(
    values: dict[str, Any], stored: Mapping[str, Any], weights: Path, is_named: bool
) -> dict[str, Any]:
    """Add a checkpoint's class_map to `values`, and its whole dataset unless the user has named one.

    Args:
        values: The user's parsed settings. Without a dataset, `data_path` says where the checkpoint's has moved to.
        stored: The settings in the checkpoint.
        weights: Its path, for error messages.
        is_named: Whether the user has named the ground truth.
    """
    keys = ("class_map",) if is_named else (*DATASET_LOCATION, *DATASET_OPTIONS)
    inherited = parse_settings({key: stored.get(key) for key in keys}, str(weights))
    if "data_path" in values and "data" in inherited:
        sources = Settings(**inherited).data_sources
        project_name = inherited.get("project_name") if len(sources) == 1 else None
        moved = [_find_moved(path, values["data_path"], project_name) for path in sources]
        inherited |= parse_settings({"data": moved})
    return inherited | values


def _find_moved(path: Path, data_path: Path, project_name: str | None) -> Path:
    """Find the source `path` in `data_path`. A file such as pets/data.yaml has moved together with its folders."""
    endings = (data_path.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)))
    if file := next(filter(os.path.isfile, endings), None):
        return file
    return data_path / (project_name or path.name)
