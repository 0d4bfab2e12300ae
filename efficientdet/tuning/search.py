"""A search, from the order to the report."""

import math
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from efficientdet.common.console import format_command, log
from efficientdet.common.files import cache_folder
from efficientdet.config.project import TrainRequest
from efficientdet.config.recipes import AUGMENTATION_PRESETS, NO_AUGMENTATION
from efficientdet.config.settings import DEFAULTS, OPTIONS, Settings, parse_settings, serialize_settings
from efficientdet.data.build import load_dataset
from efficientdet.data.dataset import CocoDataset
from efficientdet.data.image_cache import MAX_DISK_FRACTION
from efficientdet.data.index import DatasetIndex
from efficientdet.data.transforms import Resizer, build_augmenter
from efficientdet.dataset_check.quick_checks import log_quick_checks
from efficientdet.errors import InputError, Interrupted, TrainingError
from efficientdet.model.spec import ModelSpec
from efficientdet.training.resume import PER_COMMAND_SETTINGS, ResumePlan, RunStart, prepare_start
from efficientdet.training.run_folder import contains_run, lock_folder, new_run_folder
from efficientdet.tuning import report
from efficientdet.tuning.ray_cluster import joined_cluster, private_ray
from efficientdet.tuning.resources import (
    DEFAULT_TRIALS,
    SearchOptions,
    TrialResources,
    check_resources,
    trial_resources,
)
from efficientdet.tuning.search_space import (
    Space,
    as_block,
    default_space,
    format_space,
    format_value,
    parse_space,
    without,
)
from efficientdet.tuning.search_state import BEST_SETTINGS, STATE_FILE, SearchState, Trial

SECONDS_FOR_NODES = 60  # in a batch job, workers may still be joining


def search(order: TrainRequest, options: SearchOptions) -> dict[str, Any]:
    """Returns the document of `--json`."""
    asked = order.settings
    check_resources(options, asked)
    with ExitStack() as stack:
        ledger = open_search(order, options.trials, stack)
        again = ["tune", "--resume", ledger.folder, *options.flags()]
        try:
            if not ledger.is_finished:
                _carry_on(ledger, options, order.start_time + (asked.max_time or math.inf))
        except Interrupted as stop:
            ledger.save()
            report.log_summary(ledger)
            raise Interrupted(stop.signal_number, f"To carry on: {format_command(*again)}") from None
        document = report.log_summary(ledger)
    if not ledger.is_finished:
        log.info("--max_time is up. To carry on: %s", format_command(*again))
    elif ledger.best is None:
        raise TrainingError(f"Every trial failed. The first: {ledger.trials[0].error}")
    return document


def _carry_on(ledger: SearchState, options: SearchOptions, deadline: float) -> None:
    settings = Settings(**parse_settings(ledger.settings))
    check_resources(options, settings)
    with joined_cluster(options.address) if options.address else private_ray():
        from efficientdet.tuning.ray_driver import run_trials  # imports Ray, so only now

        share = _share(options, settings)
        ledger.save()  # only now, so that a command with a wrong --address can be mended and run again
        log.info(
            "Search: %d trials of up to %d epochs, with %s, in %s\n%s",
            ledger.planned, settings.num_epochs, share, ledger.folder, format_space(ledger.space),
        )  # fmt: skip
        # A cluster may grow. On one machine, a limit lets each proposal wait for the latest results.
        run_trials(ledger, share, options.max_concurrent if options.address else share.at_once, deadline)


def _share(options: SearchOptions, settings: Settings) -> TrialResources:
    import ray

    patience = time.monotonic() + (SECONDS_FOR_NODES if options.address else 0)
    while True:
        try:
            return trial_resources([node["Resources"] for node in ray.nodes() if node["Alive"]], options, settings)
        except InputError:
            if time.monotonic() >= patience:
                raise
        time.sleep(1)


_MAY_CHANGE = {key for key, option in OPTIONS.items() if option.group in ("Hardware", "Run")} - {"search"}
_MAY_CHANGE |= {"data", "data_path", "project_name", "num_workers", "cache", "cache_dir"}
_CHOOSING_THE_WEIGHTS = {"pretrained", "backbone", "compound_coef", "recipe"}


def open_search(order: TrainRequest, trials: int | None, stack: ExitStack) -> SearchState:
    """Locks the search's folder until `stack` closes. The ledger is not saved yet."""
    settings = order.settings
    if str(settings.load_weights) == "last":
        raise InputError("-w last carries on one run. For a search use --resume, or give -w a checkpoint.")
    asked = serialize_settings({key: value for key, value in order.values.items() if key not in PER_COMMAND_SETTINGS})
    if settings.data is not None or settings.project_name is not None:
        asked |= serialize_settings({"data": settings.data_folder})
    if (folder := _search_to_resume(settings)) is not None:
        stack.enter_context(lock_folder(folder))
        ledger = _resumed(SearchState.load(folder), asked, order)
    else:
        ledger = _new(settings, asked, order, stack)
    ledger.planned = max(trials or ledger.planned, len(ledger.trials))
    return ledger


def _searches_folder(settings: Settings) -> Path:
    return settings.runs_folder / "searches"


def _search_to_resume(settings: Settings) -> Path | None:
    if isinstance(settings.resume, Path):
        folder = settings.resume.parent if settings.resume.name == STATE_FILE else settings.resume
        if not (folder / STATE_FILE).is_file():
            raise InputError(f"--resume: {folder / STATE_FILE} does not exist. Name a search's folder.")
        if settings.output is not None and settings.output.resolve() != folder.resolve():
            raise InputError(f"A search carries on in its own folder, {folder}. Leave --output out.")
        return folder
    if not settings.resume:
        return None
    place = settings.output or _searches_folder(settings)
    if found := list(place.glob(STATE_FILE if settings.output else f"*/{STATE_FILE}")):
        return max(found, key=lambda file: file.stat().st_mtime_ns).parent
    log.info("Nothing to resume in %s, so this search starts fresh.", place)
    return None


def _require_free(folder: Path) -> None:
    if (folder / STATE_FILE).exists():
        raise InputError(f"{folder} already holds a search. Add --resume to carry it on, or choose another --output.")
    if contains_run(folder) or any(folder.glob("trial-*")) or (folder / BEST_SETTINGS).exists():
        raise InputError(f"{folder} already holds a run, trials or a best.yaml. Choose another --output.")


def _new(settings: Settings, asked: dict[str, Any], order: TrainRequest, stack: ExitStack) -> SearchState:
    if settings.output is not None:
        _require_free(settings.output)
    # The first trial's beginning, made here once: this builds the index and fetches the weights for every trial.
    index = load_dataset(settings)
    start = prepare_start(ResumePlan(settings, {}, {}), index)
    log_quick_checks(index, start.network.spec)
    space = _space(settings, start, order)
    pinned: dict[str, Any] = {key: start.config[key] for key in ("num_epochs", "val_interval")}
    if settings.load_weights is None and not space.keys() & _CHOOSING_THE_WEIGHTS:  # or one node might fall back alone
        pinned["pretrained"] = {"detector": "coco"}.get(start.origin, start.origin)
    first = Trial(1, {key: serialize_settings(start.config).get(key) for key in space})
    disk_cache = _fits_on_disk(index, start.network.spec, settings)

    folder = settings.output or new_run_folder(_searches_folder(settings))
    stack.enter_context(lock_folder(folder))
    _require_free(folder)  # another search may have come and gone meanwhile
    return SearchState(folder, asked, pinned, as_block(space), start.fingerprints, disk_cache, DEFAULT_TRIALS, [first])


def _space(settings: Settings, start: RunStart, order: TrainRequest) -> Space:
    """A flag beats the YAML, so it fixes a setting that would be searched."""
    if settings.search is not None:
        whole = parse_space(settings.search)
    else:
        presets_matter = not order.values.keys() >= NO_AUGMENTATION.keys()
        whole = default_space(Settings(**start.config), start.origin != "none", presets_matter)
    if not (space := without(whole, order.flag_keys)):
        raise InputError(f"Nothing is left to search: flags fix {', '.join(whole)}. Leave one of them out.")
    if fixed := without(whole, space):
        log.info("Fixed by a flag, and so not searched: %s.", ", ".join(fixed))
    return space


def _fits_on_disk(index: DatasetIndex, spec: ModelSpec, settings: Settings) -> bool:
    """Each preset zooms to a size of its own, and so has a copy of its own."""
    resizer, size = Resizer(spec.image_size, spec.mean), 0
    for preset in AUGMENTATION_PRESETS.values():
        augmenter = build_augmenter(preset, spec.image_size, spec.mean)
        size += CocoDataset(index, "train", augmenter=augmenter, resizer=resizer).image_cache.nbytes
    size += CocoDataset(index, "val", resizer=resizer).image_cache.nbytes
    return size <= MAX_DISK_FRACTION * shutil.disk_usage(cache_folder(settings.cache_dir, "images")).free


def _resumed(ledger: SearchState, asked: Mapping[str, Any], order: TrainRequest) -> SearchState:
    before = serialize_settings(vars(DEFAULTS)) | ledger.asked
    changed = [
        key for key, value in without(asked, _MAY_CHANGE).items()
        if value not in (before.get(key), ledger.pinned.get(key)) or key in order.flag_keys & ledger.block.keys()
    ]  # fmt: skip
    if changed:
        texts = [
            f"{key} {format_value(before.get(key, 'auto'))} -> {format_value(asked[key])}"
            for key in changed
            if key != "search"
        ]
        raise InputError(
            f"{ledger.folder}: a search that is resumed cannot change these, or its trials could not be compared: "
            f"{'; '.join(texts + ['the search block'] * ('search' in changed))}. Leave them as they were, or start a "
            "new search with another --output."
        )
    outdated = {"device", "devices", "num_gpus"} if asked.keys() & {"device", "devices", "num_gpus"} else ()
    news = {key: value for key, value in asked.items() if key in _MAY_CHANGE}
    ledger = replace(ledger, asked=without(ledger.asked, outdated) | news)
    index = load_dataset(Settings(**parse_settings(ledger.settings, str(ledger.folder / STATE_FILE))))
    if any(index.splits[name].fingerprint() != known for name, known in ledger.fingerprints.items()):
        raise InputError(
            f"{ledger.asked['data']} has changed since the search in {ledger.folder} began, so its trials could not "
            "be compared. Start a new search with another --output."
        )
    for trial in ledger.trials:
        if trial.retry:
            trial.status, trial.error, trial.retry = "unfinished", None, False
    ended = sum(trial.status != "unfinished" for trial in ledger.trials)
    log.info("Resuming the search in %s, where %d trials have ended.", ledger.folder, ended)
    return ledger
