"""The outputs of a search: the ranking, the `--json` document, best.yaml, trials.png and TensorBoard's HParams."""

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
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2, summary_v2
from tensorboard.summary.writer.record_writer import RecordWriter

from efficientdet.common.console import format_table, log, printable
from efficientdet.common.files import atomic_write, make_folder
from efficientdet.config.command_line import format_command, tensorboard_command
from efficientdet.config.model_paths import BEST
from efficientdet.config.project import write_project
from efficientdet.config.settings import Settings, override_settings, parse_settings
from efficientdet.evaluation.caveats import join_sentences
from efficientdet.training.run.run_folder import events_folder
from efficientdet.tuning.search_space import Domain, format_value, is_number
from efficientdet.tuning.search_state import BEST_SETTINGS_FILE, SearchState, Trial

_PLOT_FILE = "trials.png"
# TensorBoard reads a run's files in the order of their names, and follows only the last. So this name sorts first.
_HPARAMS_FILE = "events.out.tfevents.0.hparams"

_MAX_PLOT_COLUMNS = 4
_PLOT_STYLE = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_CATEGORY_STYLES: dict[str, dict[str, Any]] = {
    "best": {"color": "#d55e00", "marker": "*", "markersize": 12, "zorder": 5},
    "default": {"color": "black", "marker": "s", "markersize": 6, "zorder": 4},
    "finished": {"color": "#0072b2", "marker": "o", "markersize": 5, "zorder": 3},
    "stopped early": {"color": "#999999", "marker": "o", "markersize": 5, "fillstyle": "none"},
    "unfinished": {"color": "#009e73", "marker": ">", "markersize": 5, "fillstyle": "none"},
    "failed": {"color": "#cc79a7", "marker": "x", "markersize": 6},
}


def format_values(trial: Trial) -> str:
    """Return the searched settings of `trial` as one line."""
    text = ", ".join(f"{key} {format_value(value)}" for key, value in trial.values.items())
    return printable(f"{text} (the defaults)" if trial.is_default else text)


def write_best_settings(state: SearchState) -> None:
    """Write best.yaml, if the search in `state` has a best trial."""
    if (best := state.best) is not None:
        with state.explain_write_errors():
            write_project(state.folder / BEST_SETTINGS_FILE, override_settings(state.settings, best.overrides))


def log_summary(state: SearchState) -> dict[str, Any]:
    """Print the ranking of the trials in `state`, write best.yaml and the plot, and return the `--json` document."""
    folder = state.folder
    log.info("\n%s", _format_ranking(state))
    document = {
        "folder": str(folder),
        "finished": state.is_finished,
        "default_ap": state.trials[0].ap,
        **dict.fromkeys(("best_trial", "best_ap", "best", "best_yaml", "plot")),
        "trials": [_trial_to_json(trial, folder) for trial in state.ranked()],
    }
    best = state.best
    if best is None:
        return document
    paths = {"best": folder / best.name / BEST, "best_yaml": folder / BEST_SETTINGS_FILE, "plot": folder / _PLOT_FILE}
    write_best_settings(state)
    with state.explain_write_errors():
        plot_trials(state, paths["plot"])
    log.info(
        "\n%s\nBest weights: %s\nBest settings: %s\nPlot: %s\nCurves and hyperparameters: %s\n"
        "To train with the best settings: %s",
        join_sentences(_compare_with_default(best, state.trials[0]), state.score_caveat),
        *paths.values(),
        tensorboard_command(Path(state.asked.get("log_path", folder))),
        format_command("train", project=paths["best_yaml"]),
    )
    return document | {"best_trial": best.name, "best_ap": best.ap} | {key: str(path) for key, path in paths.items()}


def plot_trials(state: SearchState, path: Path) -> None:
    """Write a PNG to `path`, with the mAP curve of each trial in `state`, and the best mAP against each setting."""
    best = state.best
    trials = [
        (trial, "best" if trial is best else "default" if trial.is_default else trial.status_text)
        for trial in state.trials
    ]
    columns = min(len(state.block), _MAX_PLOT_COLUMNS)
    rows = math.ceil(len(state.block) / columns)
    with matplotlib.style.context(["default", _PLOT_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure((11, 4 + 2.8 * rows), dpi=110, layout="constrained")
        grid = figure.add_gridspec(1 + rows, columns, height_ratios=[4] + [2.8] * rows)
        _plot_curves(figure.add_subplot(grid[0, :]), trials)
        for index, (key, domain) in enumerate(state.space.items()):
            _plot_setting(figure.add_subplot(grid[1 + index // columns, index % columns]), key, domain, trials)
        categories = {category for _, category in trials}
        handles = [
            Line2D([], [], label=name, **style) for name, style in _CATEGORY_STYLES.items() if name in categories
        ]
        figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
        with atomic_write(path) as file:
            figure.savefig(file, format="png")


def write_hyperparameters(state: SearchState, trial: Trial, settings: dict[str, Any]) -> None:
    """Write a trial's values for TensorBoard's HParams tab.

    Args:
        state: The search.
        trial: One of its trials.
        settings: All settings of that trial's run. They decide where its TensorBoard folder is.
    """
    values = {key: value if is_number(value) else format_value(value) for key, value in trial.values.items()}
    # TensorBoard averages the runs that have the same id, and every search has a trial-001.
    trial_id = f"{printable(state.folder.resolve().name)}/{trial.name}"
    folder = events_folder(Path(settings["output"]), Settings(**parse_settings(settings)), trial.name)
    with state.explain_write_errors(), atomic_write(make_folder(folder) / _HPARAMS_FILE) as file:
        for summary in (_hparams_columns(values), summary_v2.hparams_pb(values, trial_id)):
            RecordWriter(file).write(Event(wall_time=time.time(), summary=summary).SerializeToString())


def _format_ranking(state: SearchState) -> str:
    rows = [
        [
            f"{trial.name} (default)" if trial.is_default else trial.name,
            "-" if trial.ap is None else f"{trial.ap:.3f}",
            trial.epochs,
            trial.status_text,
            *(format_value(trial.values[key]) for key in state.block),
        ]
        for trial in state.ranked()
    ]
    return format_table([["Trial", "mAP50-95", "Epochs", "Status", *state.block], *rows])


def _compare_with_default(best: Trial, default: Trial) -> str:
    assert best.ap is not None
    if best is default:
        return f"No trial was better than the defaults, which have mAP50-95 {best.ap:.3f}."
    text = f"The best trial is {best.name}, with mAP50-95 {best.ap:.3f}"
    if default.status != "finished" or default.ap is None:
        return f"{text}. The trial with the defaults did not finish."
    return (
        f"{text} ({best.ap - default.ap:+.3f}). The defaults have {default.ap:.3f}. "
        "The validation images chose this trial, so expect a smaller gain on new ones."
    )


def _trial_to_json(trial: Trial, search_folder: Path) -> dict[str, Any]:
    return {
        "name": trial.name,
        "folder": str(search_folder / trial.name),
        "status": trial.status,
        "AP": trial.ap,
        "epochs": trial.epochs,
        "settings": trial.values,
        "error": trial.error,
        "nodes": trial.nodes,
    }


def _plot_curves(axes: Axes, trials: list[tuple[Trial, str]]) -> None:
    """Each trial comes with its key in `_CATEGORY_STYLES`."""
    for trial, category in trials:
        if trial.scores:
            axes.plot(*zip(*trial.scores, strict=True), markevery=[-1], linewidth=1.2, **_CATEGORY_STYLES[category])
            if category in ("best", "default"):
                axes.annotate(
                    f"{trial.name} (default)" if trial.is_default and category == "best" else trial.name,
                    xy=tuple(trial.scores[-1]),
                    xytext=(9, 3 if category == "best" else -9),
                    textcoords="offset points",
                    color=_CATEGORY_STYLES[category]["color"],
                )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="epoch", ylabel="validation mAP50-95")


def _plot_setting(axes: Axes, key: str, domain: Domain, trials: list[tuple[Trial, str]]) -> None:
    positions = [trial.values[key] for trial, _ in trials]
    if isinstance(domain, list):
        labels = list(dict.fromkeys(map(format_value, [*domain, *positions])))
        positions = [labels.index(format_value(value)) for value in positions]
        label_style: dict[str, Any] = {"rotation": 30, "ha": "right"} if len("".join(labels)) > 24 else {}
        axes.set_xticks(range(len(labels)), [label[:30] for label in labels], **label_style)
        axes.set_xlim(-0.5, len(labels) - 0.5)
    else:
        if domain.log and min(positions) > 0:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if domain.high / domain.low < 300 else (1,)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())
        axes.update_datalim([(domain.low, 0), (domain.high, 0)], updatey=False)
    for position, (trial, category) in zip(positions, trials, strict=True):
        if trial.ap is not None or trial.status == "failed":
            axes.plot(position, trial.ap or 0.0, **_CATEGORY_STYLES[category])
    axes.set(xlabel=key, ylabel="best mAP50-95")


def _hparams_columns(values: dict[str, Any]) -> Summary:
    """Filters and numeric axes need types. `hparams_config_pb` sets them only with domains, which hide trials."""
    experiment = api_pb2.Experiment(
        hparam_infos=[
            {"name": key, "type": "DATA_TYPE_FLOAT64" if is_number(value) else "DATA_TYPE_STRING"}
            for key, value in values.items()
        ],
        metric_infos=[{"name": {"tag": tag}} for tag in ("val/AP", "val/AP50", "val/loss")],
    )
    content = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(experiment=experiment))
    return Summary(value=[{"tag": metadata.EXPERIMENT_TAG, "metadata": content, "tensor": metadata.NULL_TENSOR}])
