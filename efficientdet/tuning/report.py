"""What a search says and leaves behind: the ranking, best.yaml and the plot."""

import math
import time
import warnings
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from efficientdet.common.console import format_command, format_table, log, printable
from efficientdet.common.files import atomic_write, make_folder
from efficientdet.config.project import write_project
from efficientdet.config.settings import Settings, parse_settings
from efficientdet.training.run_folder import events_folder
from efficientdet.tuning.search_space import Range, format_value, is_number
from efficientdet.tuning.search_state import BEST_SETTINGS, PLOT, SearchState, Trial
from efficientdet.weights.paths import BEST


def format_values(trial: Trial) -> str:
    listed = ", ".join(f"{key} {format_value(value)}" for key, value in trial.values.items())
    return printable(listed + " (the defaults)" * trial.is_default)


def format_progress(ledger: SearchState, trial: Trial) -> str:
    epoch, ap = trial.scores[-1]
    return f"epoch {epoch}/{ledger.pinned['num_epochs']}  AP {ap:.3f}"


def write_best(ledger: SearchState) -> None:
    if (best := ledger.best) is not None:
        with ledger.writing():
            write_project(ledger.folder / BEST_SETTINGS, ledger.settings | best.changes)


def log_summary(ledger: SearchState) -> dict[str, Any]:
    """Prints for people, and returns the same for programs."""
    folder, best, default = ledger.folder, ledger.best, ledger.trials[0]
    log.info("\n%s", _ranking(ledger))
    document = {
        "folder": str(folder),
        "finished": ledger.is_finished,
        "default_ap": default.ap,
        **dict.fromkeys(("best_trial", "best_ap", "best", "best_yaml", "plot")),
        "trials": [_entry(trial, folder) for trial in ledger.ranked()],
    }
    if best is None:
        return document
    write_best(ledger)
    with ledger.writing():
        plot_trials(ledger, folder / PLOT)
    paths = {"best": folder / best.name / BEST, "best_yaml": folder / BEST_SETTINGS, "plot": folder / PLOT}
    log.info(
        "\n%s\nBest weights: %s\nBest settings: %s\nPlot: %s\nCurves and hyperparameters: %s\nTo train them again: %s",
        _verdict(best, default), *paths.values(),
        format_command("--logdir", ledger.asked.get("log_path", folder), program="tensorboard"),
        format_command("train", "-p", paths["best_yaml"]),
    )  # fmt: skip
    return document | {"best_trial": best.name, "best_ap": best.ap} | {key: str(path) for key, path in paths.items()}


def _ranking(ledger: SearchState) -> str:
    rows = [
        [
            trial.name + " (default)" * trial.is_default, "-" if trial.ap is None else f"{trial.ap:.3f}",
            _epochs(trial), trial.status_text, *(format_value(trial.values[key]) for key in ledger.block),
        ]
        for trial in ledger.ranked()
    ]  # fmt: skip
    return format_table([["Trial", "AP", "Epochs", "Status", *ledger.block], *rows])


def _epochs(trial: Trial) -> int:
    return trial.scores[-1][0] if trial.scores else 0


def _verdict(best: Trial, default: Trial) -> str:
    assert best.ap is not None
    if best is default:
        return f"No trial beat the defaults, which have AP {best.ap:.3f}."
    if default.status != "finished" or default.ap is None:
        return f"The best is {best.name}, with AP {best.ap:.3f}. The trial of the defaults did not finish."
    gain = best.ap - default.ap
    return f"The best is {best.name}, with AP {best.ap:.3f}: {gain:+.3f} on the defaults' {default.ap:.3f}."


def _entry(trial: Trial, folder: Path) -> dict[str, Any]:
    return {
        "name": trial.name,
        "folder": str(folder / trial.name),
        "status": trial.status,
        "AP": trial.ap,
        "epochs": _epochs(trial),
        "settings": trial.values,
        "error": trial.error,
        "nodes": trial.nodes,
    }


_STYLE = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_LOOKS: dict[str, dict[str, Any]] = {
    "best": {"color": "#d55e00", "marker": "*", "markersize": 12, "zorder": 5},
    "default": {"color": "black", "marker": "s", "markersize": 6, "zorder": 4},
    "finished": {"color": "#0072b2", "marker": "o", "markersize": 5, "zorder": 3},
    "stopped early": {"color": "#999999", "marker": "o", "markersize": 5, "fillstyle": "none"},
    "unfinished": {"color": "#009e73", "marker": ">", "markersize": 5, "fillstyle": "none"},
    "failed": {"color": "#cc79a7", "marker": "x", "markersize": 6},
}
_MOST_COLUMNS = 4


def plot_trials(ledger: SearchState, path: Path) -> None:
    space, best = ledger.space, ledger.best
    kinds = [(trial, _kind(trial, best)) for trial in ledger.trials]
    columns = min(len(space), _MOST_COLUMNS)
    rows = math.ceil(len(space) / columns)
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure((11, 4 + 2.8 * rows), dpi=110, layout="constrained")
        grid = figure.add_gridspec(1 + rows, columns, height_ratios=[4] + [2.8] * rows)
        _draw_curves(figure.add_subplot(grid[0, :]), kinds)
        for place, (key, form) in enumerate(space.items()):
            _draw_setting(figure.add_subplot(grid[1 + place // columns, place % columns]), key, form, kinds)
        present = {kind: look for kind, look in _LOOKS.items() if any(kind == each for _, each in kinds)}
        handles = [Line2D([], [], label=kind, **look) for kind, look in present.items()]
        figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
        with atomic_write(path) as file:
            figure.savefig(file, format="png")


def _kind(trial: Trial, best: Trial | None) -> str:
    return "best" if trial is best else "default" if trial.is_default else trial.status_text


def _draw_curves(axes: Axes, kinds: list[tuple[Trial, str]]) -> None:
    for trial, kind in kinds:
        if trial.scores:
            axes.plot(*zip(*trial.scores, strict=True), markevery=[-1], linewidth=1.2, **_LOOKS[kind])
            if kind in ("best", "default"):
                axes.annotate(
                    trial.name + " (default)" * (trial.is_default and kind == "best"), tuple(trial.scores[-1]),
                    (9, 3 if kind == "best" else -9), textcoords="offset points", color=_LOOKS[kind]["color"],
                )  # fmt: skip
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="epoch", ylabel="validation AP")


def _draw_setting(axes: Axes, key: str, form: Range | list[Any], kinds: list[tuple[Trial, str]]) -> None:
    if isinstance(form, list):
        labels = list(dict.fromkeys(map(format_value, [*form, *(trial.values[key] for trial, _ in kinds)])))
        places = [labels.index(format_value(trial.values[key])) for trial, _ in kinds]
        slanted: dict[str, Any] = {"rotation": 30, "ha": "right"} if len("".join(labels)) > 24 else {}
        axes.set_xticks(range(len(labels)), [label[:30] for label in labels], **slanted)
        axes.set_xlim(-0.5, len(labels) - 0.5)
    else:
        places = [trial.values[key] for trial, _ in kinds]
        if form.log and min(places) > 0:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if form.high / form.low < 300 else (1,)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())
        axes.update_datalim([(form.low, 0), (form.high, 0)], updatey=False)
    for place, (trial, kind) in zip(places, kinds, strict=True):
        if trial.ap is not None or trial.status == "failed":
            axes.plot(place, trial.ap or 0.0, **_LOOKS[kind])
    axes.set(xlabel=key, ylabel="best AP")


_FILE = "events.out.tfevents.0.hparams"  # TensorBoard reads a run's files in order, and follows only the last


def write_hyperparameters(ledger: SearchState, trial: Trial, settings: dict[str, Any]) -> None:
    """`settings` are the trial's own."""
    values = {key: value if is_number(value) else format_value(value) for key, value in trial.values.items()}
    # TensorBoard averages the runs that have one id, and every search has a trial-001.
    trial_id = f"{printable(ledger.folder.resolve().name)}/{trial.name}"
    summaries = (_columns(values), hparams_pb(values, trial_id))
    folder = events_folder(Path(settings["output"]), Settings(**parse_settings(settings)), trial.name)
    with ledger.writing(), atomic_write(make_folder(folder) / _FILE) as file:
        for summary in summaries:
            RecordWriter(file).write(Event(wall_time=time.time(), summary=summary).SerializeToString())


def _columns(values: dict[str, Any]) -> Summary:
    """Filters and numeric axes need types. `hparams_config_pb` gives them only with domains, which hide trials."""
    types = {key: "DATA_TYPE_FLOAT64" if is_number(value) else "DATA_TYPE_STRING" for key, value in values.items()}
    experiment = api_pb2.Experiment(
        hparam_infos=[{"name": key, "type": kind} for key, kind in types.items()],
        metric_infos=[{"name": {"tag": tag}} for tag in ("val/AP", "val/AP50", "val/loss")],
    )
    content = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(experiment=experiment))
    return Summary(value=[{"tag": metadata.EXPERIMENT_TAG, "metadata": content, "tensor": metadata.NULL_TENSOR}])
