"""From what the user asked for to a run: a new one, or which old one, and with which settings."""

import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from efficientdet.config.project import requested_settings
from efficientdet.config.settings import OPTIONS, Settings, parse_settings, plain_values
from efficientdet.console import command
from efficientdet.errors import InputError
from efficientdet.files import replacing
from efficientdet.training.run_folder import CONFIG, EVENTS, METRICS, exclusive, holds_run, newest_run
from efficientdet.weights.checkpoint import Checkpoint, load_checkpoint
from efficientdet.weights.paths import BEST, LAST
from efficientdet.weights.yaed import newest_yaed_checkpoint, progress_in_name

FOR_ONE_COMMAND = ("output", "resume", "max_time")
_NAMING_THE_DATA = {"data", "data_path"}


@dataclass(frozen=True)
class Order:
    """What the user asked for. It can be sent to other processes."""

    everything: dict[str, Any]  # the flags over the project file
    from_flags: frozenset[str]
    in_file: dict[str, Any]
    began: float = field(default_factory=time.time)

    @classmethod
    def of(cls, project: str | Path | None, flags: Mapping[str, Any]) -> "Order":
        in_file = plain_values(requested_settings(project, {}))
        return cls(requested_settings(project, flags), frozenset(parse_settings(flags)), in_file)


@dataclass(frozen=True)
class Plan:
    settings: Settings  # open choices are None, unless a stage is being carried on
    asked: dict[str, Any]  # all that the user has set for this run, now or earlier
    in_file: dict[str, Any]
    folder: Path | None = None  # None until a new run needs one
    previous: Checkpoint | None = None
    new_stage: bool = False
    is_copy: bool = False  # of a run that stays where it was
    carried: tuple[int, int] = (0, 0)  # the epoch and step of a YAED run that is taken over
    notices: tuple[str, ...] = ()


def make_plan(order: Order, stack: ExitStack) -> Plan:
    """Locks the folder of a run that is resumed, until `stack` closes. A new run's folder is made later."""
    asked = dict(order.everything)
    wants_last = str(asked.get("load_weights")) == "last"
    if wants_last:
        del asked["load_weights"]
    settings = Settings(**asked)
    if not (wants_last or settings.resume):
        return _new_run(order, asked)
    if (file := _checkpoint_to_resume(settings)) is not None:
        folder = settings.output or file.parent
        if folder.resolve() == file.parent.resolve():
            stack.enter_context(exclusive(folder))
            return _resumed(order, folder, file)
        require_free(folder)
        plan = _resumed(order, folder, file)
        stack.enter_context(exclusive(folder))
        _copy_run(file, folder)
        return replace(plan, is_copy=True)
    place = settings.output or settings.runs_folder
    if not wants_last:
        return _new_run(order, asked, f"Nothing to resume in {place}, so this run starts fresh.")
    if (file := newest_yaed_checkpoint(settings.runs_folder)) is None:
        raise InputError(f"-w last: there is no checkpoint in {place}. Leave it out to start a new run.")
    notice = f"Carrying on from YAED's {file}, in a new run folder."
    return _new_run(order, asked | {"load_weights": file}, notice, carried=progress_in_name(file) or (0, 0))


def _new_run(order: Order, asked: dict[str, Any], *notices: str, carried: tuple[int, int] = (0, 0)) -> Plan:
    settings = Settings(**asked)
    if settings.output is not None:
        require_free(settings.output)
    if settings.num_epochs is not None and settings.num_epochs <= carried[0]:
        raise InputError(f"{settings.load_weights} is at epoch {carried[0]}, and --num_epochs counts those. Raise it.")
    return Plan(settings, asked, order.in_file, carried=carried, notices=notices)


def require_free(folder: Path) -> None:
    if holds_run(folder):
        resuming = command("train", "--resume", folder)
        mend = f"Carry it on with `{resuming}`" if (folder / LAST).exists() else f"Move its {BEST}"
        raise InputError(f"{folder} already holds a run. {mend}, or choose another --output.")


def _copy_run(last: Path, folder: Path) -> None:
    """`--resume RUN --output OTHER` leaves RUN as it is. last.pth comes last, since it makes the folder a run."""
    source = last.parent
    try:
        if (source / EVENTS).is_dir():
            shutil.copytree(source / EVENTS, folder / EVENTS, dirs_exist_ok=True)
        for file, name in (*((source / name, name) for name in (CONFIG, METRICS, BEST)), (last, LAST)):
            if file.exists():
                with file.open("rb") as original, replacing(folder / name) as copy:
                    shutil.copyfileobj(original, copy)
    except OSError as error:
        raise InputError(f"{source} cannot be copied to {folder} ({error}).") from error


def _checkpoint_to_resume(settings: Settings) -> Path | None:
    if isinstance(settings.resume, Path):
        file = settings.resume / LAST if settings.resume.is_dir() else settings.resume
        if not file.is_file():
            raise InputError(f"--resume: {file} does not exist. Name a run's folder or its {LAST}.")
        return file
    folder = settings.output or newest_run(settings.runs_folder)
    return folder / LAST if folder is not None and (folder / LAST).is_file() else None


def _resumed(order: Order, folder: Path, file: Path) -> Plan:
    previous = load_checkpoint(file)
    if previous.training is None:
        raise InputError(f"{file} holds weights only. Resume from a run's {LAST}, or start a new run with -w.")
    stored, asked_before = (parse_settings(each, str(file)) for each in (previous.settings, previous.training["asked"]))
    news = _news(order, previous.training["in_file"], stored)
    before, now = plain_values(stored), plain_values(news)
    changes = {key: f"{key} {before.get(key, 'auto')} -> {now[key]}" for key in news if now[key] != before.get(key)}
    if fixed := [text for key, text in changes.items() if OPTIONS[key].change == "fixed"]:
        raise InputError(
            f"{folder}: a run that is resumed cannot change these: {'; '.join(fixed)}. "
            f"Leave them as they were, or start a new run from its weights with -w {file}."
        )
    staged = [text for key, text in changes.items() if OPTIONS[key].change == "stage"]
    asked = _overlaid(asked_before, news)
    if not staged:
        values = _overlaid(stored, news)
    else:  # the recipe chooses again whatever the user has left open
        values = _overlaid({key: v for key, v in stored.items() if OPTIONS[key].change != "stage"} | asked_before, news)
        if "num_epochs" not in news and previous.training["epochs_done"] >= stored["num_epochs"]:
            values.pop("num_epochs", None), asked.pop("num_epochs", None)
        elif "num_epochs" not in news:
            values["num_epochs"] = stored["num_epochs"]
    notices = [f"A new stage begins: {'; '.join(staged)}."] if staged else []
    in_file = order.in_file or previous.training["in_file"]
    return Plan(Settings(**values), asked, in_file, folder, previous, bool(staged), notices=tuple(notices))


def _news(order: Order, in_file_before: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """The flags, and what has been edited in the project file: an old line there does not undo an earlier flag."""
    edited = {key for key, value in order.in_file.items() if in_file_before.get(key) != value}
    keys = (order.from_flags | edited | set(FOR_ONE_COMMAND)) - {"load_weights", "pretrained"}
    news = {key: value for key, value in order.everything.items() if key in keys}
    names_data = "data" in order.everything or "project_name" in order.everything
    if names_data and (keys & _NAMING_THE_DATA or not stored["data"].is_dir()):
        news["data"] = Settings(**order.everything).data_folder
    return news


def _overlaid(old: dict[str, Any], news: dict[str, Any]) -> dict[str, Any]:
    outdated = set(FOR_ONE_COMMAND)
    if news.keys() & {"device", "devices"}:
        outdated.add("num_gpus")
    if "num_gpus" in news:
        outdated |= {"device", "devices"}
    return {key: value for key, value in old.items() if key not in outdated} | news
