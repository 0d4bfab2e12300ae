"""Deciding which images of each source train, validate and test. A source without a validation split holds some out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from efficientdet.data.index.array_store import digest, load_or_create
from efficientdet.data.index.cache import IndexedSplit
from efficientdet.data.index.dataset_index import Split
from efficientdet.data.index.groups import Groups, find_groups
from efficientdet.data.index.history import SplitHistory
from efficientdet.data.index.hold_out import hold_out_by_name, hold_out_scenes
from efficientdet.data.index.leaks import SAME_SPLIT_SHARE, find_exact_copies
from efficientdet.data.index.predicted_labels import find_predicted, report_scored_predictions
from efficientdet.data.index.source import DataSource
from efficientdet.errors import InputError

Splits = dict[str, IndexedSplit]


def split_sources(
    sources: Sequence[DataSource],
    required: Sequence[str],
    optional: Sequence[str],
    with_images: bool,
    history: SplitHistory,
) -> list[Splits]:
    """Return the splits that each of `sources` supplies. At least one of them supplies each `required` split.

    The arguments are as for `load_dataset`. What is decided is added to the problems of each source.
    """
    _keep_known_set_names(sources)
    per_source = [_split_source(source, required, with_images, history) for source in sources]
    if "train" in required and with_images and not history.keeps_old_rules:
        _leave_out_copies(sources, per_source)
    if "val" in required and not any("val" in splits for splits in per_source):
        _stand_in_for_validation(sources, per_source, with_images, history)
    per_source = [{name: splits[name] for name in required if name in splits} for splits in per_source]
    for name in required:
        if not any(name in splits for splits in per_source):
            _refuse_missing_split(name, sources)
    for source, splits in zip(sources, per_source, strict=True):
        for name in splits.keys() - {"train", "val"}:
            report_scored_predictions(splits[name], source.problems)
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


def _split_source(source: DataSource, required: Sequence[str], with_images: bool, history: SplitHistory) -> Splits:
    """The `required` splits that `source` has or can hold out. They do not depend on the other sources."""
    splits = {name: source.index(name, with_images) for name in required if source.has_split(name)}
    if {"train", "val"}.isdisjoint(required):
        return splits
    if "val" not in required:  # It decides what is left to train on.
        splits |= source.index_if_usable(["val"], with_images)
    if source.is_train_only:
        val = splits.pop("val", None)
        if val is not None and source.has_split("train"):
            message = "this source is train-only, so its validation split is not used"
            source.problems.add("train_only", message, [val.split.source], severity="note")
        elif val is not None:
            splits["train"] = val
        return splits
    if "val" in splits and not history.keeps_old_rules:
        is_predicted = _find_predicted(source, splits["val"])
        splits["val"] = _subset(splits["val"], ~is_predicted)
        if is_predicted.any() and not splits["val"].split.class_counts().any():
            del splits["val"]
    if "val" in splits or not source.has_split("train"):
        return splits

    empty = (each.file for each in source.sets if each.split == "val" and each.is_empty())
    source.problems.add("empty_split", "validation sets with no images are ignored", empty)
    # Which images belong together depends on their pixels, so they are opened wherever they exist.
    full = source.index("train", with_images or bool(source.listing.images))
    is_held_out = _choose_held_out(source, full, history)
    train, val = _subset(full, ~is_held_out), _subset(full, is_held_out)
    if not (train.split.class_counts().any() and val.split.class_counts().any()):
        if all(each.kind != "predicted_labels" for each in source.problems):
            message = "too few new images have boxes to hold any out, so this source is only trained on"
            source.problems.add("train_only", message, [full.split.source], severity="note")
        return splits
    source.held_out[full.split.fingerprint()] = is_held_out
    whole = source.choose_set("train")
    fix = f"If the model was not trained on these images, score all with --split {whole.file or whole.name!r}."
    source.problems.add(
        "held_out",
        f"there is no validation split, so {len(val.split):,} of the {len(full.split):,} images are held out, "
        "the same ones every time",
        _file_names(full.split, is_held_out),
        "" if "train" in required else fix,
        "note",
    )
    return splits | {"train": train, "val": val}


def _choose_held_out(source: DataSource, full: IndexedSplit, history: SplitHistory) -> np.ndarray:
    if history.saved_at is not None:
        return hold_out_by_name(full, history.saved_at, history.num_trained)
    stored = history.held_out.get(full.split.fingerprint())
    if stored is not None and history.keeps_old_rules:
        return stored
    is_predicted = _find_predicted(source, full)
    if stored is not None:
        return stored & ~is_predicted
    was_trained, has_validated = history.find_images(full.split)
    barred = is_predicted | was_trained
    if barred.all() or (history.is_final and has_validated.any()):
        return has_validated & ~barred

    def find() -> tuple[dict[str, np.ndarray], None]:
        return find_groups(full.split)._asdict(), None

    def choose() -> tuple[dict[str, np.ndarray], None]:
        groups = Groups(**load_or_create(source.cache, digest(_cache_key(full), "groups"), find).arrays)
        return {"held_out": hold_out_scenes(full, groups, barred, has_validated)}, None

    return load_or_create(source.cache, digest(_cache_key(full), barred, has_validated), choose).arrays["held_out"]


def _find_predicted(source: DataSource, indexed: IndexedSplit) -> np.ndarray:
    is_predicted = find_predicted(indexed)
    message = "images whose labels are still as `predict` wrote them do not validate"
    source.problems.add("predicted_labels", message, _file_names(indexed.split, is_predicted), severity="note")
    return is_predicted


def _leave_out_copies(sources: Sequence[DataSource], per_source: Sequence[Splits]) -> None:
    """Remove the exact copies of validation images from training, unless two splits are the same on purpose."""
    copies = {}
    kept = {}
    for number, splits in enumerate(per_source):
        if "train" in splits:
            train, cache = splits["train"].split, sources[number].cache
            others = [each["val"].split for each in per_source if "val" in each and each is not splits]
            copies[number] = find_exact_copies(train, others, cache)
            in_own = find_exact_copies(train, [splits["val"].split] if "val" in splits else [], cache)
            if len(in_own) < SAME_SPLIT_SHARE * len(train):
                copies[number] |= in_own
            kept[number] = _subset(splits["train"], ~np.isin(np.arange(len(train)), list(copies[number])))
    if not any(each.split.class_counts().any() for each in kept.values()):
        return  # Nothing would be left to learn from.
    for number, remaining in kept.items():
        full = per_source[number].pop("train").split
        records = (f"{name} and {full.file_name(index)}" for index, name in copies[number].items())
        message = "exact copies of validation images are left out of training"
        sources[number].problems.add("left_out_copy", message, records, severity="note")
        if len(remaining.split):
            per_source[number]["train"] = remaining


def _stand_in_for_validation(
    sources: Sequence[DataSource], per_source: Sequence[Splits], with_images: bool, history: SplitHistory
) -> None:
    """When no source has validation images: use the test file that the user has named, or else the training images."""
    labeled, others = {}, {}  # the training images that could validate, and those that should not
    for number, source in enumerate(sources):
        if source.is_test_file:
            per_source[number]["val"] = source.index("test", with_images)
        elif source.has_split("train"):
            train = source.index("train", with_images)
            others[number] = train
            own = train if history.keeps_old_rules else _subset(train, ~find_predicted(train))
            if not source.is_train_only and own.split.class_counts().any():
                labeled[number] = own
    cause = "too few new images have boxes to hold any out" if labeled else "no source has labels that may validate"
    for number, train in (labeled or others).items():
        per_source[number]["val"] = train
        problems = sources[number].problems
        problems[:] = [each for each in problems if each.kind not in ("train_only", "predicted_labels")]
        if not labeled:
            report_scored_predictions(train, problems)
        problems.add(
            "no_validation",
            f"{cause}, so validation uses the training images",
            [train.split.source],
            "This mAP does not predict the accuracy on new images. Label more images.",
        )


def _refuse_missing_split(name: str, sources: Sequence[DataSource]) -> None:
    if len(sources) == 1:
        sources[0].index(name, with_images=False)  # Its own error says more: which sets it has, or why one is empty.
    paths = " or ".join(str(source.path) for source in sources)
    flag = f"--{name}_set" if name in sources[0].set_names else "--split"
    raise InputError(f"There is no {name} split in {paths}. Choose one with {flag} NAME.")


def _subset(indexed: IndexedSplit, mask: np.ndarray) -> IndexedSplit:
    return indexed if mask.all() else replace(indexed, split=indexed.split.subset(mask))


def _file_names(split: Split, mask: np.ndarray) -> Iterator[str]:
    return map(split.file_name, np.flatnonzero(mask).tolist())


def _cache_key(indexed: IndexedSplit) -> str:
    """That of the index itself, which changes with any file of the source."""
    assert indexed.split.store is not None
    return indexed.split.store.path.stem
