"""Deciding which images of each source train, validate and test. A source without a validation split holds some out."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from efficientdet.data.index.array_store import digest
from efficientdet.data.index.cache import IndexedSplit
from efficientdet.data.index.file_listing import normalize_path, stem_key
from efficientdet.data.index.ids import unpack_text
from efficientdet.data.index.source import DataSource
from efficientdet.errors import InputError

VAL_FRACTION = 0.2  # of the images, held out if the dataset has no validation split
MAX_VAL_IMAGES = 5000

Splits = dict[str, IndexedSplit]


def split_sources(
    sources: Sequence[DataSource], required: Sequence[str], optional: Sequence[str], with_images: bool
) -> list[Splits]:
    """Return the splits that each of `sources` supplies. At least one of them supplies each `required` split.

    The arguments are as for `load_dataset`. What is decided is added to the problems of each source.
    """
    _keep_known_set_names(sources)
    per_source = [_split_source(source, required, with_images) for source in sources]
    if "val" in required and not any("val" in splits for splits in per_source):
        for source, splits in zip(sources, per_source, strict=True):
            splits.update(_stand_in_for_validation(source, splits, with_images))
    for name in required:
        if not any(name in splits for splits in per_source):
            _refuse_missing_split(name, sources)
    for source, splits in zip(sources, per_source, strict=True):
        splits.update(source.index_if_usable(optional, with_images))
        if "train" in required:
            source.report_unused_sets()
    return per_source


def _keep_known_set_names(sources: Sequence[DataSource]) -> None:
    """--train_set and the like apply to the sources that have such a set. If none has, they all refuse the name."""
    for split, name in list(sources[0].set_names.items()):
        lacking = [source for source in sources if name is not None and not source.has_set(name)]
        for source in lacking if len(lacking) < len(sources) else ():
            source.set_names[split] = None
            message = f"--{split}_set does not apply to this source, which has no such set"
            source.problems.add("unknown_set", message, [str(name)], severity="note")


def _split_source(source: DataSource, required: Sequence[str], with_images: bool) -> Splits:
    """The `required` splits that `source` has or can hold out. They do not depend on the other sources."""
    splits = {name: source.index(name, with_images) for name in required if source.has_split(name)}
    if source.has_split("val") or not source.has_split("train") or {"train", "val"}.isdisjoint(required):
        return splits
    full = splits.get("train") or source.index("train", with_images)
    empty = (each.file for each in source.sets if each.split == "val" and each.is_empty())
    source.problems.add("empty_split", "validation sets with no images are ignored", empty)
    is_held_out = _hold_out_by_name(full)
    train, val = full.split.subset(~is_held_out), full.split.subset(is_held_out)
    if not (train.class_counts().any() and val.class_counts().any()):
        message = "too few images have boxes to hold any out, so this source is only trained on"
        source.problems.add("train_only", message, [full.split.source], severity="note")
        return splits
    whole = source.choose_set("train")
    fix = f"If the model was not trained on these images, score all with --split {whole.file or whole.name!r}."
    source.problems.add(
        "held_out",
        f"there is no validation split, so {len(val):,} of the {len(full.split):,} images are held out, "
        "the same ones every time",
        map(val.file_name, range(len(val))),
        "" if "train" in required else fix,
        "note",
    )
    parts = {"train": train, "val": val}
    return splits | {name: replace(full, split=part) for name, part in parts.items() if name in required}


def _stand_in_for_validation(source: DataSource, splits: Splits, with_images: bool) -> Splits:
    """When no source has validation images: the test file that the user has named, or else the training images."""
    if not source.has_split("train"):
        return {"val": source.index("test", with_images)} if source.is_test_file else {}
    train = splits.get("train") or source.index("train", with_images)
    source.problems[:] = [each for each in source.problems if each.kind != "train_only"]
    source.problems.add(
        "no_validation",
        "too few images have boxes to hold any out, so validation uses the training images",
        [train.split.source],
        "This mAP does not predict the accuracy on new images. Label more images.",
    )
    return {"val": train}


def _refuse_missing_split(name: str, sources: Sequence[DataSource]) -> None:
    if len(sources) == 1:
        sources[0].index(name, with_images=False)  # Its own error says more: which sets it has, or why one is empty.
    paths = " or ".join(str(source.path) for source in sources)
    flag = f"--{name}_set" if name in sources[0].set_names else "--split"
    raise InputError(f"There is no {name} split in {paths}. Choose one with {flag} NAME.")


def _hold_out_by_name(full: IndexedSplit) -> np.ndarray:
    """Choose validation images by a hash of their names, so that no seed, order, path or missing image changes them."""
    names = list(map(unpack_text, full.listed["names"].tolist()))
    # Roboflow's augmented copies of one image differ only after ".rf.", and must stay in the same split.
    keys = [re.sub(r"\.rf\.\w+$", "", stem_key(name)) or str(i) for i, name in enumerate(names)]
    if len(set(keys)) < len(keys) / 2 and not any(".rf." in name for name in names):
        keys = [normalize_path(name.replace("\\", "/")) or str(i) for i, name in enumerate(names)]
    labeled = {keys[i] for i in np.flatnonzero(full.listed["has_boxes"]).tolist()}
    background = set(keys) - labeled
    fraction = min(VAL_FRACTION, MAX_VAL_IMAGES / len(keys))
    held_out = {
        *sorted(labeled, key=digest)[: max(len(labeled) > 1, round(fraction * len(labeled)))],
        *sorted(background, key=digest)[: round(fraction * len(background))],
    }
    return np.array([key in held_out for key in keys], bool)[full.listed["usable"]]
