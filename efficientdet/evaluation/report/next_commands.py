"""The commands that the advice suggests. They keep the settings of the model's run, and those of the evaluation."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from efficientdet.common.console import log
from efficientdet.config.command_line import format_command, format_flags
from efficientdet.config.model_paths import LAST
from efficientdet.config.recipes import AUGMENTATION_PRESETS, RECIPES
from efficientdet.config.settings import DEFAULTS, OPTIONS, Settings, dataset_name, parse_settings
from efficientdet.data.formats.raw_annotations import normalize_class_name
from efficientdet.data.index.build import load_dataset
from efficientdet.data.index.class_map import new_names
from efficientdet.errors import InputError
from efficientdet.evaluation.report.facts import ModelFacts, RunFacts
from efficientdet.evaluation.report.finding import Command
from efficientdet.evaluation.stored_dataset import DATASET_LOCATION, DATASET_OPTIONS, dataset_flags

UNLABELED_FOLDER = Path("unlabeled")  # The advice asks the user to put new images there.
# Flags of the evaluation that change the detections, and those that say how to compute them.
_DETECTION_FLAGS = ("image_size", "max_detections", "nms_threshold", "tile")
_HARDWARE_FLAGS = ("device", "precision", "batch_size", "num_workers")
# A checkpoint of another project does not store these.
_THIRD_PARTY_SETTINGS = ("model", "compound_coef", "anchor_scale", "anchors_scales", "anchors_ratios")
# A run that starts from a checkpoint takes these from the checkpoint, from its dataset or from its own command.
_NOT_INHERITED = (
    *("model", "compound_coef", "backbone", "pretrained", "load_weights", "mean", "std"),
    *DATASET_LOCATION,
    *DATASET_OPTIONS,
    *("output", "resume", "max_time", "search"),
)
# Only the user sets these, so the values in a checkpoint show what was asked for.
_NEVER_CHOSEN = ("recipe", "batch_size", "clip_norm", "head_only", "seed", "accumulate", "low_memory")


def check_command(facts: ModelFacts) -> Command:
    """Return the command that lists the labels which the evaluated model suspects."""
    dataset = facts.settings
    if facts.annotations is not None:
        dataset = replace(dataset, data=facts.annotations, train_set=None, val_set=None, test_set=None)
    flags = dataset_flags(dataset) | _third_party_flags(facts) | _given(facts, *_HARDWARE_FLAGS, *_DETECTION_FLAGS)
    return Command(format_command("check", weights=facts.path, **flags, output=Path("check")))


def compare_command(facts: ModelFacts, split: str) -> str:
    """Return the command that compares the evaluated export with its checkpoint, on `split`."""
    if facts.run is None:
        return "give both files to the command `compare`."
    flags = dataset_flags(facts.settings) | {"annotations": facts.annotations}
    flags["split"] = None if split == "val" or facts.annotations else split
    flags |= _given(facts, *_HARDWARE_FLAGS, *_DETECTION_FLAGS)
    return Command(format_command("compare", facts.run.checkpoint, facts.path, **flags))


def export_command(facts: ModelFacts) -> Command:
    """Return the command that exports the evaluated checkpoint, with the settings that it was evaluated with."""
    return Command(format_command("export", weights=facts.path, **_given(facts, *_DETECTION_FLAGS)))


def select_command(facts: ModelFacts) -> Command:
    """Return the command that chooses among the images in `UNLABELED_FOLDER`, with the evaluated model."""
    flags = {} if facts.annotations else dataset_flags(facts.settings) | {"obj_list": None}  # `select` lacks that flag.
    flags |= _given(facts, *_HARDWARE_FLAGS, *_DETECTION_FLAGS)
    return Command(format_command("select", UNLABELED_FOLDER, weights=facts.path, **flags))


def resume_command(facts: ModelFacts, **changes: Any) -> str:
    """Return the command that continues the model's run with `changes`. If it cannot be resumed, fine-tune instead."""
    run = facts.run
    if run is None or run.folder is None or not (run.folder / LAST).is_file():
        return fine_tune_command(facts, **changes)
    if all(map(Path.exists, run.settings.data_sources)):
        return Command(format_command("train", resume=run.folder, **changes))
    if run.is_own_dataset:  # It has moved.
        return Command(format_command("train", resume=run.folder, data=facts.settings.resolved_data, **changes))
    return fine_tune_command(facts, **changes)


def fine_tune_command(facts: ModelFacts, **changes: Any) -> str:
    """Return the command that trains the model further in a new run, with `changes` to the settings of its own run."""
    run = facts.run
    dataset = _training_dataset(facts)
    if dataset is None or (run is None and facts.is_export):
        flags = format_flags(**changes)
        return f"add {flags} to the command that trained it." if flags else "run the command that trained it again."
    kept = {} if run is None else _asked_settings(run)
    kept |= _third_party_flags(facts) | _given(facts, *_DETECTION_FLAGS)
    kept = {key: value for key, value in kept.items() if key not in changes}
    if changes.get("tile") and kept.get("cache") == "none":  # Tiles need the cache.
        del kept["cache"]
    weights = facts.path if run is None else run.checkpoint
    return Command(format_command("train", **dataset_flags(dataset), weights=weights, **kept, **changes))


def _given(facts: ModelFacts, *keys: str) -> dict[str, Any]:
    return {key: facts.flags[key] for key in keys if key in facts.flags}


def _third_party_flags(facts: ModelFacts) -> dict[str, Any]:
    is_third_party = facts.run is None and not facts.is_export
    return {key: getattr(facts.settings, key) for key in _THIRD_PARTY_SETTINGS if is_third_party}


def _asked_settings(run: RunFacts) -> dict[str, Any]:
    """What the user gave the run. The recipe and the planner must choose the rest again, for a trained model."""
    from efficientdet.weights.checkpoint import load_checkpoint

    settings = run.settings
    asked = {key: getattr(settings, key) for key in _NEVER_CHOSEN if getattr(settings, key) != getattr(DEFAULTS, key)}
    recipe = RECIPES[settings.recipe]
    preset = AUGMENTATION_PRESETS[settings.augment] if settings.augment else recipe.augmentation
    asked |= {key: getattr(settings, key) for key in ("flip", "vertical_flip") if getattr(settings, key) != preset[key]}
    if settings.augment not in (recipe.augment, "light"):  # That was the default of release 0.1.
        asked["augment"] = settings.augment
    if run.folder is not None and (run.folder / LAST).is_file():  # Only this file lists all of them.
        try:
            training = load_checkpoint(run.folder / LAST).training or {}
            asked |= parse_settings(training.get("asked", {}), str(run.folder / LAST))
        except InputError as error:
            log.info("The suggested command may lack some of the run's settings. %s", error)
    return {key: asked[key] for key in OPTIONS if key in asked and key not in _NOT_INHERITED}


def _training_dataset(facts: ModelFacts) -> Settings | None:
    """The evaluated dataset, read as in training. An annotation file is only for scoring, so the run's replaces it."""
    run = facts.run
    if facts.annotations is not None:
        return run.settings if run and all(map(Path.exists, run.settings.data_sources)) else None
    dataset = facts.settings
    if run is not None:
        keys = DATASET_OPTIONS if run.is_own_dataset else ()
        unset = [key for key in keys if getattr(dataset, key) == getattr(DEFAULTS, key)]
        dataset = replace(dataset, **{key: getattr(run.settings, key) for key in unset})
        if not all(map(Path.exists, dataset.train_only_sources)):  # The run's sources have moved.
            names = set(map(dataset_name, dataset.train_only_sources))
            moved = tuple(path for path in facts.settings.data_sources if dataset_name(path) in names)
            dataset = replace(dataset, train_only=moved or None)
        if run.is_own_dataset or dataset.obj_list is None:  # In `eval`, it only selects the classes to score.
            dataset = replace(dataset, obj_list=run.settings.obj_list)
    return _without_unknown_classes(dataset) if dataset.class_map or dataset.obj_list else dataset


def _without_unknown_classes(dataset: Settings) -> Settings:
    """`eval` accepts a checkpoint's names of classes that another dataset lacks, but `train` refuses them."""
    try:
        classes = load_dataset(replace(dataset, class_map=None, obj_list=None), with_images=False).classes
    except InputError as error:
        log.info("The suggested command needs a dataset that can be trained on. %s", str(error).partition("\n")[0])
        return dataset
    try:
        load_dataset(dataset, with_images=False)
    except InputError:  # The same dataset has just been read without the names, so they are the cause.
        class_map = {old: new for old, new in (dataset.class_map or {}).items() if normalize_class_name(old) in classes}
        known = new_names(classes, class_map).values()
        obj_list = tuple(name for name in dataset.obj_list or () if name in known)
        return replace(dataset, class_map=class_map or None, obj_list=obj_list or None)
    return dataset
