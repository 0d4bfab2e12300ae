"""The training loop."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from efficientdet.config.settings import Settings
from efficientdet.console import Progress, listed, log
from efficientdet.data.batches import Batch
from efficientdet.data.index import Split
from efficientdet.data.loader import Loader
from efficientdet.errors import DivergedError
from efficientdet.model.decoding import postprocess
from efficientdet.signals import STOP_SIGNALS, StopRequest
from efficientdet.training.hints import hints, step_hints
from efficientdet.training.records import Records, metrics_line
from efficientdet.training.schedule import PlannedStep, Schedule
from efficientdet.training.state import State, Tally
from efficientdet.training.step import Stepper, StepResult
from efficientdet.training.validation import Validator, draw
from efficientdet.training.world import World

MOST_SKIPS_IN_A_ROW = 10
OUT_OF_TIME = -1  # a reason to stop, beside the signals' numbers
_REASONS = (*STOP_SIGNALS, OUT_OF_TIME)

OnValidation = Callable[[dict[str, Any]], None]


@dataclass
class Loop:
    settings: Settings
    world: World
    split: Split
    schedule: Schedule
    loader: Loader
    stepper: Stepper
    validator: Validator
    state: State
    records: Records | None  # the main process's
    deadline: float
    on_validation: OnValidation | None = None

    def fit(self) -> int:
        """Train to the end and return 0, or save and return the reason for stopping sooner."""
        state, images = self.state, len(self.split)
        done, reason = state.epoch * images + min(state.images_used, images), 0
        self._waiting = self._working = 0.0
        self._suspects: list[int] = []
        with StopRequest() as self._stop, Progress("Training", self.schedule.epochs * images, done=done) as progress:
            self._save()
            batches = self.loader.batches(self.schedule.requests(state.epoch, state.images_used))
            while not reason and not is_finished(state, self.settings):
                reason = self._train_epoch(batches, progress) or self._close_epoch()
            if reason:
                self._save()
            self.world.collect(None)  # no one leaves before the save is done
        return reason

    def _train_epoch(self, batches: Iterator[Batch], progress: Progress) -> int:
        state, settings = self.state, self.settings
        for planned in self.schedule.steps(state.epoch, state.images_used):
            began = time.perf_counter()
            passes = [(share, next(batches)) for share in planned.shares]
            loaded = time.perf_counter()
            result = self.stepper(passes, state.step, planned.lr, self._motions)
            self._count(planned, result, loaded - began, time.perf_counter() - began)
            if settings.debug and state.images_used == len(planned.indices):
                self._draw(passes[0][1])
            loss = state.tally.loss / max(state.tally.steps, 1)
            progress.advance(len(planned.indices), f"epoch {state.epoch + 1}/{self.schedule.epochs}, loss {loss:.3f}")
            if any(result.votes):
                return _REASONS[result.votes.index(True)]
            by_steps = settings.save_interval and state.step % settings.save_interval == 0
            if (by_steps or time.monotonic() - self._saved_at > settings.save_time) and not state.skipped_in_a_row:
                self._save()
        return 0

    def _motions(self) -> list[bool]:
        own = self._stop.signal_number or (OUT_OF_TIME if time.time() > self.deadline else 0)
        return [own == reason for reason in _REASONS]

    def _count(self, planned: PlannedStep, result: StepResult, waited: float, seconds: float) -> None:
        state, tally, images = self.state, self.state.tally, len(planned.indices)
        state.step, state.images_used, state.seconds = (
            state.step + 1,
            state.images_used + images,
            state.seconds + seconds,
        )
        tally.images, tally.seconds = tally.images + images, tally.seconds + seconds
        tally.boxes, tally.unmatched = tally.boxes + result.boxes, tally.unmatched + result.unmatched
        self._waiting, self._working = self._waiting + waited * bool(self._working), self._working + seconds
        self._give(step_hints(self.settings, self._working, self._waiting))
        state.skipped_steps += result.skipped
        if not result.skipped:
            tally.steps, tally.loss = tally.steps + 1, tally.loss + result.class_loss + result.box_loss
            state.skipped_in_a_row, self._suspects = 0, []
        if self.records:
            self.records.step(result, planned.lr, images / seconds)
        if result.skipped and not result.overflowed:
            state.skipped_in_a_row, self._suspects = state.skipped_in_a_row + 1, self._suspects + planned.indices
            if state.skipped_in_a_row == 1:
                log.warning("Step %d was skipped: its loss or gradient is not finite.", state.step)
            if state.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW:
                raise self._divergence()

    def _divergence(self) -> DivergedError:
        names = listed(map(self.split.file_name, dict.fromkeys(self._suspects)))
        precision = "" if self.settings.precision == "fp32" else f", {self.settings.precision} (try --precision fp32)"
        return DivergedError(
            f"The loss or gradient was not finite for {self.state.skipped_in_a_row} steps in a row, up to step "
            f"{self.state.step}. First images: {names}. Likely causes: too high a learning rate (try "
            f"--lr {(self.settings.lr or 0) / 10:.2g}){precision}, or faulty boxes (try `efficientdet check`). "
            "last.pth is the last good checkpoint."
        )

    def _close_epoch(self) -> int:
        state, settings = self.state, self.settings
        assert settings.val_interval is not None
        is_last = state.epoch + 1 == self.schedule.epochs
        if is_last and state.skipped_in_a_row and not state.tally.steps:  # a short run that learned nothing
            raise self._divergence()
        if (state.epoch + 1) % settings.val_interval and not is_last:
            state.epoch, state.images_used = state.epoch + 1, 0
            return 0
        validation = self.validator(self.stepper.average.network, lambda: bool(self._stop.signal_number))
        if validation is None:  # the resumed run will begin with it
            return max(self.world.collect(self._stop.signal_number))
        state.epoch, state.images_used = state.epoch + 1, 0
        state.history.append(line := metrics_line(state, validation))
        state.score_threshold = validation.scores.threshold
        is_best = state.note_score(line["AP"], settings.es_min_delta)
        log.info("%s%s", _summary(line, self.schedule.epochs), "  (best)" if is_best else "")
        self._give(hints(state, settings, self.schedule.progress(state.epoch), validation.detections))
        state.tally = Tally()
        if self.records:
            self.records.validation(validation, is_best)
        if is_finished(state, settings) or not state.skipped_in_a_row:
            self._save()
        if self.on_validation:
            self.on_validation(line)
        return 0

    def _give(self, named_hints: Iterator[tuple[str, str]]) -> None:
        for name, message in named_hints:
            if name not in self.state.hints_given:
                self.state.hints_given.append(name)
                log.warning("%s", message)

    def _save(self) -> None:
        if self.records:
            self.records.save()
        self._saved_at = time.monotonic()

    @torch.no_grad()
    def _draw(self, batch: Batch) -> None:
        if self.records:
            network = self.stepper.average.network
            found = postprocess(network(self.stepper.normalizer(batch.images)), network.spec)
            self.records.debug_pictures(draw(batch.to("cpu"), found, network.spec.classes, self.state.score_threshold))


def is_finished(state: State, settings: Settings) -> bool:
    return state.epoch >= (settings.num_epochs or 0) or state.out_of_patience(settings.es_patience)


def _summary(line: dict[str, Any], epochs: int) -> str:
    def shown(key: str, form: str) -> str:
        return "-" if line[key] is None else format(line[key], form)

    return (
        f"Epoch {line['epoch']:>{len(str(epochs))}}/{epochs}  loss {shown('train_loss', '.3f')}  "
        f"val loss {shown('val_loss', '.3f')}  AP {line['AP']:.3f}  AP50 {line['AP50']:.3f}  "
        f"{shown('images_per_second', '.1f')} images/s"
    )
