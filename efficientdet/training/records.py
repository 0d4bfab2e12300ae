"""All that a run writes. Only the main process has one of these."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from PIL import Image

from efficientdet.config.project import write_project
from efficientdet.config.settings import Settings, plain_values
from efficientdet.errors import TrainingError
from efficientdet.files import make_folder, write_text
from efficientdet.training.board import Board
from efficientdet.training.plan import FOR_ONE_COMMAND, Plan
from efficientdet.training.run_folder import CONFIG, METRICS, events_folder
from efficientdet.training.state import State
from efficientdet.training.step import Stepper, StepResult
from efficientdet.training.validation import Validation
from efficientdet.weights.checkpoint import Checkpoint, save_checkpoint
from efficientdet.weights.paths import BEST, LAST

_EVERY_STEP_UNTIL, _THEN_EVERY = 2000, 20  # TensorBoard's points


class Records:
    def __init__(
        self, folder: Path, plan: Plan, settings: Settings, stepper: Stepper, state: State, facts: dict[str, Any]
    ) -> None:
        """`facts` are kept in last.pth for a later resume to compare with."""
        self._folder, self._stepper, self._state = folder, stepper, state
        self._settings = _lasting(vars(settings) | {"data": settings.data_folder})
        before = plan.previous.training if plan.previous and plan.previous.training else {}
        name = before["name"] if before and not plan.is_copy else folder.resolve().name
        self._facts = {**facts, "name": name, "asked": _lasting(plan.asked), "in_file": plan.in_file}
        self.events = events_folder(folder, settings, name)
        with self._writing():
            write_project(folder / CONFIG, self._settings)
            self._board = Board(self.events, before.get("board"))
            self._write_metrics()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"{self._folder}: cannot be written ({error.strerror}). The earlier checkpoint is whole: "
                "free some space, then carry on with --resume."
            ) from error

    def step(self, result: StepResult, lr: float, images_per_second: float) -> None:
        step = self._state.step
        if step > _EVERY_STEP_UNTIL and step % _THEN_EVERY and not result.skipped:
            return
        values = {"train/learning_rate": lr, "train/images_per_second": images_per_second}
        if result.skipped:
            values["train/skipped_steps"] = self._state.skipped_steps
        else:
            values["train/gradient_norm"] = result.gradient_norm
            values |= {"loss/total": result.class_loss + result.box_loss, "loss/class": result.class_loss}
            values["loss/box"] = result.box_loss
        with self._writing():
            self._board.scalars(step, values)

    def validation(self, validation: Validation, is_best: bool) -> None:
        step, scores = self._state.step, validation.scores
        overall = {f"val/{name}": scores.summary[name] for name in ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR100")}
        by_class = {f"val_AP_by_class/{name}": each["AP"] for name, each in scores.per_class.items()}
        with self._writing():
            self._board.scalars(step, {**overall, **by_class, "val/loss": validation.loss})
            for number, picture in enumerate(validation.pictures):
                self._board.picture(step, f"val_pictures/{number}", picture)
            if is_best:
                save_checkpoint(self._folder / BEST, self._checkpoint(None))
            self._write_metrics()

    def debug_pictures(self, pictures: list[Image.Image]) -> None:
        with self._writing():
            for number, picture in enumerate(pictures):
                picture.save(make_folder(self._folder / "debug") / f"step{self._state.step:06}_{number}.jpg")

    def save(self) -> None:
        done = self._state.epochs_done(self._facts["images"])
        with self._writing():
            own = {
                "state": asdict(self._state),
                "stepper": self._stepper.state_dict(),
                "board": self._board.state_dict(),
            }
            save_checkpoint(self._folder / LAST, self._checkpoint(self._facts | own | {"epochs_done": done}))

    def _checkpoint(self, training: dict[str, Any] | None) -> Checkpoint:
        network = self._stepper.average.network
        spec = replace(network.spec, score_threshold=self._state.score_threshold)
        return Checkpoint(spec, network.state_dict(), self._state.step, self._settings, training)

    def _write_metrics(self) -> None:
        write_text(self._folder / METRICS, "".join(json.dumps(line) + "\n" for line in self._state.history))

    def close(self) -> None:
        with self._writing():
            self._board.close()


def _lasting(settings: dict[str, Any]) -> dict[str, Any]:
    return plain_values({key: value for key, value in settings.items() if key not in FOR_ONE_COMMAND})


def metrics_line(state: State, validation: Validation) -> dict[str, Any]:
    tally, summary = state.tally, validation.scores.summary
    return {
        "epoch": state.epoch,
        "step": state.step,
        "train_loss": tally.loss / tally.steps if tally.steps else None,
        "val_loss": validation.loss if math.isfinite(validation.loss) else None,
        "AP": summary["AP"] or 0.0,
        "AP50": summary["AP50"] or 0.0,
        "images_per_second": tally.images / tally.seconds if tally.seconds else None,
        "seconds": state.seconds,
        "skipped_steps": state.skipped_steps,
    }
