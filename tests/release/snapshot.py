"""Load the snapshot of the released public surface, and compare the output of commands with it."""

import re
from pathlib import Path

import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

RELEASED = yaml.safe_load((Path(__file__).parent / "22758ac.yml").read_text(encoding="utf-8"))

# The keys directly under these are class names, and each class has the same keys below it.
BY_CLASS = {"per_class", "precision_curves", "found"}
# Everything under these depends on the dataset or on the search space.
FREE_FORM = {"settings", "values", "asked", "pinned", "block", "fingerprints"}


def key_paths(document, prefix=""):
    """Return every key as a path such as `trials[].settings.*`, where `[]` is a list and `*` is a free-form key."""
    paths = set()
    if isinstance(document, list):
        for item in document:
            paths |= key_paths(item, f"{prefix}[]")
    elif isinstance(document, dict):
        parent = prefix.rpartition(".")[2]
        if document and parent in FREE_FORM:
            return {f"{prefix}.*"}
        for key, value in document.items():
            path = f"{prefix}.{'*' if parent in BY_CLASS else key}".removeprefix(".")
            paths |= {path} | key_paths(value, path)
    return paths


def file_names(folder):
    """Return the relative paths of the visible files, with `*` for timestamps and counters."""
    names = {file.relative_to(folder).as_posix() for file in folder.rglob("[!.]*") if file.is_file()}
    return {re.sub(r"(?<=tfevents\.).+|(?<=debug/step)\d+_\d+", "*", name) for name in names}


def tensorboard_tags(folder):
    """Return the scalar and image tags, with `*` for class names and image numbers."""
    tags = EventAccumulator(str(folder)).Reload().Tags()
    return {re.sub(r"^(val_AP_by_class|val_pictures)/.+", r"\1/*", tag) for tag in tags["scalars"] + tags["images"]}


def assert_released(output, names):
    """Assert that `names` includes every name that the snapshot lists for `output`."""
    missing = sorted(set(RELEASED["outputs"][output]) - set(names))
    assert not missing, f"These released names are missing from {output!r}: {missing}"
