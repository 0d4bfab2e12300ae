"""What a search says and leaves behind: the ranking, best.yaml and the plot."""

from pathlib import Path
from typing import Any

from efficientdet.config.project import write_project
from efficientdet.console import command, log, printable, table
from efficientdet.tuning.ledger import BEST_SETTINGS, PLOT, Ledger, Trial
from efficientdet.tuning.plot import plot_trials
from efficientdet.tuning.space import shown
from efficientdet.weights.paths import BEST


def values(trial: Trial) -> str:
    listed = ", ".join(f"{key} {shown(value)}" for key, value in trial.values.items())
    return printable(listed + " (the defaults)" * trial.is_default)


def progress(ledger: Ledger, trial: Trial) -> str:
    epoch, ap = trial.scores[-1]
    return f"epoch {epoch}/{ledger.pinned['num_epochs']}  AP {ap:.3f}"


def write_best(ledger: Ledger) -> None:
    if (best := ledger.best) is not None:
        with ledger.writing():
            write_project(ledger.folder / BEST_SETTINGS, ledger.settings | best.changes)


def conclude(ledger: Ledger) -> dict[str, Any]:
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
        command("--logdir", ledger.asked.get("log_path", folder), program="tensorboard"),
        command("train", "-p", paths["best_yaml"]),
    )  # fmt: skip
    return document | {"best_trial": best.name, "best_ap": best.ap} | {key: str(path) for key, path in paths.items()}


def _ranking(ledger: Ledger) -> str:
    rows = [
        [
            trial.name + " (default)" * trial.is_default, "-" if trial.ap is None else f"{trial.ap:.3f}",
            _epochs(trial), trial.status_text, *(shown(trial.values[key]) for key in ledger.block),
        ]
        for trial in ledger.ranked()
    ]  # fmt: skip
    return table([["Trial", "AP", "Epochs", "Status", *ledger.block], *rows])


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
