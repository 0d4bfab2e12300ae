"""Deciding between a new run, a resumed run and a new stage of a run, and loading what it starts from."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from efficientdet.autoconfig.fingerprint import Fingerprint
from efficientdet.autoconfig.planner import follow_plan, with_planned_flip
from efficientdet.common.console import log
from efficientdet.config.model_paths import BEST, LAST
from efficientdet.config.moved_sources import find_fixes, sources_in, sources_in_stored_order
from efficientdet.config.parsers import AUTO, format_duration
from efficientdet.config.project import TrainRequest
from efficientdet.config.recipes import RECIPES, Origin, apply_recipe, epoch_length
from efficientdet.config.settings import (
    AUTO_KEYS,
    OPTIONS,
    Settings,
    as_paths,
    override_settings,
    parse_settings,
    serialize_settings,
    with_model_name,
)
from efficientdet.data.index.dataset_index import DatasetIndex
from efficientdet.data.index.history import NO_HISTORY, SplitHistory
from efficientdet.data.index.leaks import describe_leak
from efficientdet.data.media import expand_pattern
from efficientdet.data.tiled_dataset import epoch_size
from efficientdet.errors import InputError
from efficientdet.evaluation import caveats
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.spec import ModelSpec
from efficientdet.training.logger import IMAGENET_FALLBACK
from efficientdet.training.run.recovery import discard_refused_copy, load_saved_run
from efficientdet.training.run.run_folder import check_no_run_in, find_checkpoint, lock_folder
from efficientdet.training.run.train_state import BudgetState, TrainState
from efficientdet.weights.checkpoint import Checkpoint, load_checkpoint
from efficientdet.weights.convert.yaed import newest_yaed_checkpoint, parse_epoch_and_step
from efficientdet.weights.pretrained import build_network

PER_COMMAND_SETTINGS = ("output", "resume", "max_time")  # A run does not remember these.
# That release did not have these settings, so its runs finish their stage without them.
SETTINGS_OF_0_1: dict[str, Any] = dict.fromkeys(("share_class_weights", "progressive_freezing"), False)
SETTINGS_OF_0_1 |= dict.fromkeys(("object_crop", "rotation", "mixup"), 0.0) | {"anchors_per_box": 12}


@dataclass(frozen=True)
class ResumePlan:
    """Which run a command trains. It is decided before the dataset is read."""

    settings: Settings  # for a resumed stage, with the values that the recipe chose for it
    user_values: dict[str, Any]  # every setting that the user gave this run, now or earlier
    project_values: dict[str, Any]  # the project file as it was last read, to detect edits
    folder: Path | None = None  # None for a new run, whose folder is created once it is ready to train
    checkpoint: Checkpoint | None = None  # the last.pth that is resumed
    new_stage: bool = False
    copied_from: Path | None = None  # `--resume RUN --output OTHER` has copied RUN to `folder`
    start_epoch: int = 0  # of a YAED run that a new run continues
    start_step: int = 0
    notice: str = ""  # what to tell the user about this decision

    @property
    def saved(self) -> dict[str, Any]:
        """The training state in the checkpoint. It is empty for a new run."""
        return (self.checkpoint and self.checkpoint.training) or {}


@dataclass(frozen=True)
class RunStart:
    """What training starts from. Rank 0 prepares it, and sends it to the other ranks."""

    network: EfficientDet
    settings: Settings  # with the recipe's choices and the model's own, as config.yaml stores them
    origin: Origin = "none"
    state: TrainState = field(default_factory=TrainState)
    fingerprints: dict[str, str] = field(default_factory=dict)  # of the train and val splits
    splits: SplitHistory = NO_HISTORY  # with this dataset in it
    old_best: Checkpoint | None = None  # best.pth, if it has to be scored again because the validation data has changed


def plan_resume(request: TrainRequest, stack: ExitStack) -> ResumePlan:
    """Decide which run `request` means. The folder of a resumed run stays locked until `stack` closes."""
    values = dict(request.values)
    if wants_last := str(values.get("load_weights")) == "last":
        del values["load_weights"]
    settings = Settings(**values)
    if not (wants_last or settings.resume):
        return _plan_new_run(request, values)
    if (file := find_checkpoint(settings)) is not None:
        folder = settings.output or file.parent
        if folder.resolve() == file.parent.resolve():
            stack.enter_context(lock_folder(folder))
            saved_run = load_saved_run(file)
            plan = _plan_resumed_run(request, folder, file, saved_run.checkpoint)
            saved_run.restore()
            return plan
        check_no_run_in(folder)
        saved_run = load_saved_run(file)
        plan = _plan_resumed_run(request, folder, file, saved_run.checkpoint)
        stack.enter_context(lock_folder(folder))
        stack.enter_context(discard_refused_copy(file.parent, folder))
        saved_run.copy_to(folder)
        return replace(plan, copied_from=file.parent)
    searched = settings.output or settings.runs_folder
    if not wants_last:
        return _plan_new_run(request, values, f"Nothing to resume in {searched}, so a new run starts.")
    if (file := newest_yaed_checkpoint(settings.runs_folder)) is None:
        raise InputError(f"-w last: there is no checkpoint in {searched}. Leave it out to start a new run.")
    notice = f"Continuing from YAED's {file}, in a new run folder."
    return _plan_new_run(request, values | {"load_weights": file}, notice, *(parse_epoch_and_step(file) or ()))


def state_if_finished(plan: ResumePlan) -> TrainState | None:
    """If `plan` resumes a run that has nothing left to train, say so and return its state."""
    settings = plan.settings
    if not plan.saved:
        return None
    state = TrainState.from_dict(plan.saved["state"])
    if plan.new_stage:
        state.budget = BudgetState()
    patience = 0 if plan.new_stage else settings.es_patience
    num_epochs = settings.num_epochs or math.inf
    if not state.is_finished(num_epochs, patience):
        return None
    if state.best_epoch is None:
        raise InputError(
            f"{plan.folder} has done {state.epoch} epochs but has not been validated yet. Give --num_epochs "
            f"{state.epoch + 1} or more, or score its {LAST} with eval."
        )
    if state.out_of_patience(patience):
        log.info(
            "%s has finished: it stopped early, at epoch %d. --es_patience 0 resumes it.", plan.folder, state.epoch
        )
    elif state.epoch < num_epochs:
        log.info(
            "%s has finished its time budget. Another --time_budget trains it further, for that long.", plan.folder
        )
    else:
        log.info("%s has finished its %d epochs. A higher --num_epochs trains it further.", plan.folder, state.epoch)
    return state


def prepare_start(plan: ResumePlan, index: DatasetIndex, history: SplitHistory = NO_HISTORY) -> RunStart:
    """Build or restore the network and the state for `plan`, and apply the recipe for the dataset `index`.

    `history` is the one that the dataset was split with.
    """
    old_best = None
    settings = plan.settings
    train_split = index.splits["train"]
    fingerprint = Fingerprint.of(index, settings.cache_dir)
    if plan.checkpoint is None:
        torch.manual_seed(settings.seed)
        fit_spec = partial(follow_plan, fingerprint, settings)
        network, origin = build_network(settings, index.classes, index.category_ids, fit_spec)
        state = TrainState(step=plan.start_step, epoch=plan.start_epoch, stage_start=plan.start_epoch)
        state.hints_given += _weights_fallbacks(settings, network.spec, origin)
        if settings.head_only and origin != "detector":
            log.warning("--head_only freezes a BiFPN that has never been trained. Use it with COCO weights or -w.")
    else:
        origin = plan.saved["origin"]
        state = TrainState.from_dict(plan.saved["state"])
        _check_classes(plan.checkpoint.spec.classes, index)
        if plan.folder and state.best_epoch is not None and not (plan.folder / BEST).exists():
            log.warning("%s is missing, so the next validation counts as the best one.", plan.folder / BEST)
            state.best_ap = state.best_epoch = None
        fingerprints = dataset_fingerprints(index)
        if plan.saved["data"]["train"] != fingerprints["train"]:
            log.warning("The training data has changed since the last save. The run continues with the new data.")
        if plan.folder and plan.saved["data"]["val"] != fingerprints["val"]:
            old_best = _restart_scoring(plan.folder / BEST, state)
        network = replace(plan.checkpoint, spec=plan.checkpoint.spec.with_overrides(settings)).network()
        if plan.new_stage:
            has_new_budget = settings.time_budget != plan.checkpoint.settings.get("time_budget")
            length = epoch_length(settings, epoch_size(train_split, network.spec.tile))
            state.start_stage(length, restart_clock=has_new_budget or state.budget.is_spent)
        log.info("Resuming %s at step %d, in epoch %d.", plan.folder, state.step, state.epoch + 1)
        if settings.time_budget:
            seconds_left = max(round(settings.time_budget - state.budget.seconds_used), 0)
            log.info("The time budget has %s left.", format_duration(seconds_left))
    mosaic_fraction = train_split.mosaic_fraction(network.spec.image_size, network.spec.tile)
    num_images = epoch_size(train_split, network.spec.tile)
    settings = with_planned_flip(fingerprint, settings)
    val_split = index.splits["val"]
    num_val_images = epoch_size(val_split, network.spec.tile)
    settings = apply_recipe(settings, num_images, origin, state.stage_start, mosaic_fraction, num_val_images)
    settings = replace(settings, **network.spec.to_settings())
    state.score_caveat = caveats.join_sentences(
        describe_leak(val_split, train_split, history),
        caveats.describe_unscored_classes(val_split.class_counts().tolist()),
        caveats.describe_few_images(val_split),
    )
    return RunStart(
        network, settings, origin, state, dataset_fingerprints(index), history.after_training_on(index), old_best
    )


def dataset_fingerprints(index: DatasetIndex) -> dict[str, str]:
    """Return a hash of the annotations of the train and val splits of `index`."""
    return {name: index.splits[name].fingerprint() for name in ("train", "val")}


def _weights_fallbacks(settings: Settings, spec: ModelSpec, origin: Origin) -> list[str]:
    """The name of the warning, if `--pretrained auto` has started from weaker weights than it wanted."""
    if settings.pretrained != "auto" or origin == "detector":
        return []
    wanted_coco = spec.backbone == spec.size.backbone and RECIPES[settings.recipe].coco_pretrained
    return [IMAGENET_FALLBACK] if wanted_coco else []


def _check_classes(saved_classes: tuple[str, ...], index: DatasetIndex) -> None:
    if index.classes != saved_classes:
        raise InputError(
            f"The dataset's classes have changed since this run began: {list(saved_classes)} are now "
            f"{list(index.classes)}. Start a new run from its weights with -w."
        )


def _restart_scoring(best: Path, state: TrainState) -> Checkpoint | None:
    """Scores on the old validation data say nothing about the new. Return the checkpoint `best`, if there is one."""
    state.best_ap = state.ap_to_beat = None
    state.validations_without_gain = 0
    if state.best_epoch is None:
        return None
    log.warning("The validation data has changed since the last save, so %s is scored again.", BEST)
    try:
        return load_checkpoint(best)
    except InputError as error:
        log.warning("%s The next validation counts as the best one.", error)
        state.best_epoch = None
        return None


def _plan_new_run(
    request: TrainRequest, values: dict[str, Any], notice: str = "", epoch: int = 0, step: int = 0
) -> ResumePlan:
    settings = Settings(**values)
    if settings.output is not None:
        check_no_run_in(settings.output)
    if settings.num_epochs is not None and settings.num_epochs <= epoch:
        raise InputError(f"{settings.load_weights} is at epoch {epoch}, and --num_epochs counts those. Raise it.")
    return ResumePlan(settings, values, request.project_values, start_epoch=epoch, start_step=step, notice=notice)


def _plan_resumed_run(request: TrainRequest, folder: Path, file: Path, checkpoint: Checkpoint) -> ResumePlan:
    if (saved := checkpoint.training) is None:
        raise InputError(f"{file} holds weights only. Resume from a run's {LAST}, or start a new run with -w.")
    stored, user_values = (parse_settings(each, str(file)) for each in (checkpoint.settings, saved["asked"]))
    if "progressive_freezing" not in stored:
        stored = SETTINGS_OF_0_1 | stored
    overrides = with_model_name(_find_overrides(request, saved["in_file"], stored))
    if "fixes" not in overrides:
        overrides |= find_fixes(Settings(**stored), file)
    # The run has made its choice for `auto` already.
    decided = {key for key in AUTO_KEYS if stored.get(key) or user_values.get(key) == AUTO}
    overrides = {key: value for key, value in overrides.items() if not (key in decided and value == AUTO)}
    old, new = serialize_settings(with_model_name(stored)), serialize_settings(overrides)
    old = {"time_budget": 0.0, "tile": 0, "unlabeled": [], "teacher": []} | old
    # The stage goes on if its unlabeled images or its teacher have only moved.
    old |= {key: new[key] for key in ("unlabeled", "teacher") if new.get(key) and _is_gone(as_paths(stored.get(key)))}
    changes = {key: _describe_change(key, old.get(key, "auto"), new[key]) for key in new if new[key] != old.get(key)}
    if forbidden := [text for key, text in changes.items() if OPTIONS[key].change == "fixed"]:
        raise InputError(
            f"{folder}: a resumed run cannot change these: {'; '.join(forbidden)}. "
            f"Leave them as they were, or start a new run from its weights with -w {file}."
        )
    user_values = _apply_overrides(user_values, overrides)
    values = _apply_overrides(stored, overrides)
    if stage_changes := [text for key, text in changes.items() if OPTIONS[key].change == "stage"]:
        # The recipe chooses again every value that the user has left open.
        values = {key: value for key, value in values.items() if OPTIONS[key].change != "stage"} | user_values
        if "augment" not in changes:  # The flip was chosen for the classes, which have not changed.
            values.setdefault("flip", stored.get("flip"))
        if "num_epochs" not in overrides and saved["epochs_done"] >= stored.get("num_epochs", math.inf):
            values.pop("num_epochs", None)
            user_values.pop("num_epochs", None)
        elif "num_epochs" not in overrides and "num_epochs" in stored and not values.get("time_budget"):
            values["num_epochs"] = stored["num_epochs"]
    return ResumePlan(
        Settings(**values),
        user_values,
        request.project_values or saved["in_file"],
        folder,
        checkpoint,
        new_stage=bool(stage_changes),
        notice=f"A new stage begins: {'; '.join(stage_changes)}." if stage_changes else "",
    )


def _is_gone(paths: Sequence[Path]) -> bool:
    """Whether one of `paths`, which may be glob patterns, no longer names anything."""
    return not all(any(map(Path.exists, expand_pattern(path, ()))) for path in paths)


def _describe_change(key: str, old: Any, new: Any) -> str:
    before, after = ("none" if value == [] else value for value in (old, new))
    return f"{key} {before} -> {after}"


def _find_overrides(request: TrainRequest, old_project: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """The flags, and the edited lines of the project file. An unchanged line does not undo an earlier flag."""
    edited = {key for key, value in request.project_values.items() if old_project.get(key) != value}
    keys = (request.flag_keys | edited | set(PER_COMMAND_SETTINGS)) - {"load_weights", "pretrained"}
    overrides = {key: value for key, value in request.values.items() if key in keys}
    old = Settings(**stored)
    is_missing = not all(map(Path.exists, old.data_sources))
    if request.settings.has_dataset and (is_missing or keys & {"data", "data_path"}):
        overrides |= sources_in_stored_order(request.settings, old)
    elif is_missing and "data_path" in keys:
        overrides |= sources_in(request.settings.data_path, old)
    return overrides


def _apply_overrides(old: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    outdated = set(PER_COMMAND_SETTINGS)
    if overrides.keys() & {"device", "devices"}:
        outdated.add("num_gpus")
    if "num_gpus" in overrides:
        outdated |= {"device", "devices"}
    return override_settings({key: value for key, value in old.items() if key not in outdated}, overrides)
