"""Signs that a run is going wrong, each with a next step."""

from collections.abc import Iterator

from efficientdet.config.settings import Settings
from efficientdet.training.state import State

UNMATCHED_SHARE = 0.1
WAITING_SHARE, SECONDS_TO_JUDGE = 0.25, 30


def step_hints(settings: Settings, seconds: float, waited: float) -> Iterator[tuple[str, str]]:
    """A name and a message for each sign after a step. Of the steps' `seconds`, `waited` were lost to the loader."""
    if seconds > SECONDS_TO_JUDGE and waited > WAITING_SHARE * seconds:
        yield "waiting", (
            f"Training waits for data {waited / seconds:.0%} of the time. "
            f"Raise --num_workers (now {settings.num_workers})"
            + (", or use --cache auto." if settings.cache == "none" else "; `efficientdet benchmark` shows the limit.")
            + (" A mosaic reads four images; --mosaic 0 turns it off." if settings.mosaic else "")
        )  # fmt: skip


def hints(state: State, settings: Settings, progress: float, detections: int) -> Iterator[tuple[str, str]]:
    """A name and a message for each sign at a validation."""
    tally, history = state.tally, [line for line in state.history if None not in (line["train_loss"], line["val_loss"])]
    if tally.unmatched > UNMATCHED_SHARE * tally.boxes:
        yield "unmatched", (
            f"{tally.unmatched / tally.boxes:.0%} of the boxes get no anchor, and teach nothing: they are too small "
            "or too close together. Raise --image_size; `efficientdet check` shows their sizes."
        )  # fmt: skip
    if detections == 0:
        yield "nothing", "The model detects nothing at all, so AP is 0. If that lasts, start again with a lower --lr."
    if len(history) < 3:
        return
    first, last, best = history[0], history[-1], max(history, key=lambda line: line["AP"])
    if (
        progress >= 0.4
        and max(line["AP50"] for line in history) < 0.02
        and last["train_loss"] < 0.9 * first["train_loss"]
    ):
        yield "no_ap", (
            "The loss falls, but AP stays near 0. Run `efficientdet check --output DIR` to see if the boxes sit on "
            "their objects in both splits. If they do, use --pretrained weights, more epochs or a larger --image_size."
        )  # fmt: skip
    worse = all(line["AP"] < 0.92 * best["AP"] and line["epoch"] > best["epoch"] for line in history[-3:])
    if worse and last["train_loss"] < best["train_loss"] and last["val_loss"] > best["val_loss"]:
        mend = "Label more images" if settings.augment == "strong" else "Try --augment strong"
        yield "overfitting", (
            f"The model is overfitting: validation has got worse since epoch {best['epoch']}, while the training loss "
            f"falls. best.pth keeps that epoch. {mend}, or stop sooner with --es_patience."
        )  # fmt: skip
