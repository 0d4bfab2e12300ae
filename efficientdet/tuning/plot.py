"""The picture of a search: every trial's curve, and AP against each setting."""

import math
import warnings
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from efficientdet.files import replacing
from efficientdet.tuning.ledger import Ledger, Trial
from efficientdet.tuning.space import Range, shown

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


def plot_trials(ledger: Ledger, path: Path) -> None:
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
        with replacing(path) as file:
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
        labels = list(dict.fromkeys(map(shown, [*form, *(trial.values[key] for trial, _ in kinds)])))
        places = [labels.index(shown(trial.values[key])) for trial, _ in kinds]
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
