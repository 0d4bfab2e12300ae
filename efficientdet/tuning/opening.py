"""From what the user asked for to a search, new or resumed. Bad input is refused here, before Ray starts."""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from efficientdet.checking.findings import report_quick_check
from efficientdet.config.settings import DEFAULTS, OPTIONS, Settings, parse_settings, plain_values
from efficientdet.console import log
from efficientdet.data.cache import SHARE_OF_DISK
from efficientdet.data.dataset import CocoDataset
from efficientdet.data.index import DatasetIndex
from efficientdet.data.loading import open_dataset
from efficientdet.data.presets import PRESETS, augmentation, augmenter_for
from efficientdet.data.transforms import Resizer
from efficientdet.errors import InputError
from efficientdet.files import cache_folder
from efficientdet.model.spec import ModelSpec
from efficientdet.training.beginning import Beginning, begin
from efficientdet.training.plan import FOR_ONE_COMMAND, Order, Plan
from efficientdet.training.run_folder import exclusive, holds_run, new_run_folder
from efficientdet.tuning.ledger import BEST_SETTINGS, LEDGER, Ledger, Trial
from efficientdet.tuning.options import USUAL_TRIALS
from efficientdet.tuning.space import Space, as_block, read_space, shown, usual_space, without

_MAY_CHANGE = {key for key, option in OPTIONS.items() if option.group in ("Hardware", "Run")} - {"search"}
_MAY_CHANGE |= {"data", "data_path", "project_name", "num_workers", "cache", "cache_dir"}
_CHOOSING_THE_WEIGHTS = {"pretrained", "backbone", "compound_coef", "recipe"}


def open_search(order: Order, trials: int | None, stack: ExitStack) -> Ledger:
    """Locks the search's folder until `stack` closes. The ledger is not saved yet."""
    settings = Settings(**order.everything)
    if str(settings.load_weights) == "last":
        raise InputError("-w last carries on one run. For a search use --resume, or give -w a checkpoint.")
    asked = plain_values({key: value for key, value in order.everything.items() if key not in FOR_ONE_COMMAND})
    if settings.data is not None or settings.project_name is not None:
        asked |= plain_values({"data": settings.data_folder})
    if (folder := _search_to_resume(settings)) is not None:
        stack.enter_context(exclusive(folder))
        ledger = _resumed(Ledger.load(folder), asked, order)
    else:
        ledger = _new(settings, asked, order, stack)
    ledger.planned = max(trials or ledger.planned, len(ledger.trials))
    return ledger


def _searches_folder(settings: Settings) -> Path:
    return settings.runs_folder / "searches"


def _search_to_resume(settings: Settings) -> Path | None:
    if isinstance(settings.resume, Path):
        folder = settings.resume.parent if settings.resume.name == LEDGER else settings.resume
        if not (folder / LEDGER).is_file():
            raise InputError(f"--resume: {folder / LEDGER} does not exist. Name a search's folder.")
        if settings.output is not None and settings.output.resolve() != folder.resolve():
            raise InputError(f"A search carries on in its own folder, {folder}. Leave --output out.")
        return folder
    if not settings.resume:
        return None
    place = settings.output or _searches_folder(settings)
    if found := list(place.glob(LEDGER if settings.output else f"*/{LEDGER}")):
        return max(found, key=lambda file: file.stat().st_mtime_ns).parent
    log.info("Nothing to resume in %s, so this search starts fresh.", place)
    return None


def _require_free(folder: Path) -> None:
    if (folder / LEDGER).exists():
        raise InputError(f"{folder} already holds a search. Add --resume to carry it on, or choose another --output.")
    if holds_run(folder) or any(folder.glob("trial-*")) or (folder / BEST_SETTINGS).exists():
        raise InputError(f"{folder} already holds a run, trials or a best.yaml. Choose another --output.")


def _new(settings: Settings, asked: dict[str, Any], order: Order, stack: ExitStack) -> Ledger:
    if settings.output is not None:
        _require_free(settings.output)
    # The first trial's beginning, made here once: this builds the index and fetches the weights for every trial.
    index = open_dataset(settings)
    start = begin(Plan(settings, {}, {}), index)
    report_quick_check(index, start.network.spec)
    resolved, space = start.settings, _space(settings, start, order)
    pinned: dict[str, Any] = {"num_epochs": resolved.num_epochs, "val_interval": resolved.val_interval}
    if settings.load_weights is None and not space.keys() & _CHOOSING_THE_WEIGHTS:  # or one node might fall back alone
        pinned["pretrained"] = {"detector": "coco"}.get(start.facts["origin"], start.facts["origin"])
    first = Trial(1, {key: plain_values(vars(resolved)).get(key) for key in space})
    disk_cache = _fits_on_disk(index, start.network.spec, resolved)

    folder = settings.output or new_run_folder(_searches_folder(settings))
    stack.enter_context(exclusive(folder))
    _require_free(folder)  # another search may have come and gone meanwhile
    return Ledger(folder, asked, pinned, as_block(space), start.facts["data"], disk_cache, USUAL_TRIALS, [first])


def _space(settings: Settings, start: Beginning, order: Order) -> Space:
    """A flag beats the YAML, so it fixes a setting that would be searched."""
    if settings.search is not None:
        whole = read_space(settings.search)
    else:
        presets_matter = not order.everything.keys() >= augmentation(settings).keys()
        whole = usual_space(start.settings, start.facts["origin"] != "none", presets_matter)
    if not (space := without(whole, order.from_flags)):
        raise InputError(f"Nothing is left to search: flags fix {', '.join(whole)}. Leave one of them out.")
    if fixed := without(whole, space):
        log.info("Fixed by a flag, and so not searched: %s.", ", ".join(fixed))
    return space


def _fits_on_disk(index: DatasetIndex, spec: ModelSpec, settings: Settings) -> bool:
    """Each preset zooms to a size of its own, and so has a copy of its own."""
    resizer, size = Resizer(spec.image_size, spec.mean), 0
    for preset in PRESETS:
        augmenter = augmenter_for(Settings(augment=preset), index.splits["train"], spec.image_size, spec.mean)
        size += CocoDataset(index, "train", augmenter=augmenter, resizer=resizer).pixels.byte_count
    size += CocoDataset(index, "val", resizer=resizer).pixels.byte_count
    return size <= SHARE_OF_DISK * shutil.disk_usage(cache_folder(settings.cache_dir, "images")).free


def _resumed(ledger: Ledger, asked: Mapping[str, Any], order: Order) -> Ledger:
    before = plain_values(vars(DEFAULTS)) | ledger.asked
    changed = [
        key for key, value in without(asked, _MAY_CHANGE).items()
        if value not in (before.get(key), ledger.pinned.get(key)) or key in order.from_flags & ledger.block.keys()
    ]  # fmt: skip
    if changed:
        texts = [f"{key} {shown(before.get(key, 'auto'))} -> {shown(asked[key])}" for key in changed if key != "search"]
        raise InputError(
            f"{ledger.folder}: a search that is resumed cannot change these, or its trials could not be compared: "
            f"{'; '.join(texts + ['the search block'] * ('search' in changed))}. Leave them as they were, or start a "
            "new search with another --output."
        )
    outdated = {"device", "devices", "num_gpus"} if asked.keys() & {"device", "devices", "num_gpus"} else ()
    news = {key: value for key, value in asked.items() if key in _MAY_CHANGE}
    ledger = replace(ledger, asked=without(ledger.asked, outdated) | news)
    index = open_dataset(Settings(**parse_settings(ledger.settings, str(ledger.folder / LEDGER))))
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
