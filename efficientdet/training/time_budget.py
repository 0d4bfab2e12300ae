"""The duration of a run: fitting its schedule to `--time_budget`, and saying early how long any other run will take."""

import math
import statistics
import time
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from efficientdet.common import device as devices
from efficientdet.common.console import log
from efficientdet.config.parsers import format_duration
from efficientdet.config.resolved_settings import ResolvedSettings
from efficientdet.training.parallel.distributed import World
from efficientdet.training.run.train_state import TrainState

LONG_RUN_SECONDS = 3600
MAX_VALIDATION_SHARE = 0.1  # of the training time, unless the user sets val_interval
_TIMED_STEPS = 25
_VALIDATION_COST = 0.5  # of an image, relative to training on it. It is a guess, until a validation has been timed.
_PROVISIONAL_STEPS = 500  # The first steps follow the schedule of a run of this length.
_REPLAN_UNTIL = 0.1  # in progress through the stage
_REPLAN_RATIO = 1.25
_FEW_STEPS = 100
_NOTICE_STEPS = 10
_NOTICE_SECONDS = 30


class StepTimer:
    """Estimates the time of a step from the recent ones. It skips the first, which starts the workers."""

    def __init__(self) -> None:
        self.num_steps = 0
        self._recent: deque[float] = deque(maxlen=_TIMED_STEPS)

    def add(self, seconds: float) -> None:
        """Record a step that took `seconds`."""
        self.num_steps += 1
        if self.num_steps > 1:
            self._recent.append(seconds)

    @property
    def seconds(self) -> float:
        """The median time, which ignores a pause or a compilation. It needs at least two steps."""
        return max(statistics.median_low(self._recent), 1e-6)


class _Forecast(NamedTuple):
    steps_left: int
    val_interval: int  # in epochs; 0 if there is time only for the last validation


class TimeBudget:
    """Makes a stage end, validated, when its time is used up.

    The schedule follows the clock: each step takes its share of the progress that remains, by the number of steps that
    still fit. So the learning rate reaches 0 on time, even if the speed changes. Only the clock of rank 0 counts.

    Args:
        settings: The settings of the run. `num_epochs` is only an upper limit.
        state: The state of the run. Its `budget` is updated.
        world: This process's rank among all processes.
        num_images: The number of training images.
        num_val_images: The number of validation images.
        open_keys: The settings of the schedule that the user has left to the recipe.
    """

    def __init__(
        self,
        settings: ResolvedSettings,
        state: TrainState,
        world: World,
        num_images: int,
        num_val_images: int,
        open_keys: Collection[str],
    ) -> None:
        self.settings = settings
        self._state = state
        self._world = world
        self._num_images = num_images
        self._num_val_images = num_val_images
        self._fixed_interval = "val_interval" not in open_keys
        self._max_epochs = math.inf if "num_epochs" in open_keys else settings.num_epochs
        self._steps_per_epoch = math.ceil(num_images / settings.batch_size)
        self._start_time = settings.start_time - state.budget.seconds_used
        self._timer = StepTimer()
        self._forecast: _Forecast | None = None  # None until enough steps have been timed

    @property
    def planned_epochs(self) -> float:
        """The length of the stage that the recipe's values are chosen for."""
        limit = self._max_epochs - self._state.stage_start
        return self._state.budget.planned_epochs or min(_PROVISIONAL_STEPS / self._steps_per_epoch, limit)

    @property
    def expected_epochs(self) -> int:
        """The number of the last epoch of the run, by the current speed. That epoch may be cut short."""
        state = self._state
        if self._forecast is None:
            planned_end = max(math.ceil(state.stage_start + self.planned_epochs), state.epoch + 1)
            return state.epoch + (state.images_used > 0) if state.budget.is_spent else planned_end
        steps_in_epoch = math.ceil(state.images_used / self.settings.batch_size)
        return state.epoch + math.ceil((steps_in_epoch + self._forecast.steps_left) / self._steps_per_epoch)

    @property
    def seconds_left(self) -> float:
        """The time until the budget ends, which may be negative."""
        return self._start_time + self.settings.time_budget - time.time()

    def after_step(self, seconds: float) -> bool:
        """Advance the schedule by a step that took `seconds`, and return whether `planned_epochs` has changed."""
        budget = self._state.budget
        self._timer.add(seconds)
        self._forecast = self._world.broadcast_from_main(self._make_forecast)
        if self._forecast is None:
            return False
        steps_left = self._forecast.steps_left
        budget.progress = 1 - (1 - budget.progress) * steps_left / (steps_left + 1)

        epochs_done = self._state.epochs_done(self._num_images) - self._state.stage_start
        epochs = epochs_done + steps_left / self._steps_per_epoch
        if budget.planned_epochs is not None:
            ratio = epochs / budget.planned_epochs
            if budget.progress > _REPLAN_UNTIL or 1 / _REPLAN_RATIO < ratio < _REPLAN_RATIO:
                return False
        budget.planned_epochs = max(epochs, 1 / self._steps_per_epoch)
        self._log_plan(epochs)
        return True

    def is_validation_due(self) -> bool:
        """Return whether to validate after the current epoch, which is not the last."""
        if self._forecast is None:
            return self._fixed_interval and (self._state.epoch + 1) % self.settings.val_interval == 0
        interval = self._forecast.val_interval
        # An early validation shows how much time the last one needs.
        is_first = self._state.budget.validation_seconds is None and not self._fixed_interval
        return interval > 0 and (is_first or (self._state.epoch + 1) % interval == 0)

    def record_time(self) -> None:
        """Put the time that has been used into the state, which is about to be saved."""
        self._state.budget.seconds_used = time.time() - self._start_time

    def _make_forecast(self) -> _Forecast | None:
        settings = self.settings
        state = self._state
        steps_to_limit = (settings.num_epochs - state.epoch - 1) * self._steps_per_epoch
        steps_to_limit += math.ceil((self._num_images - state.images_used) / settings.batch_size)
        if self.seconds_left <= 0 or steps_to_limit <= 0:
            return _Forecast(0, 0)
        if self._timer.num_steps < 3:
            return None
        step_seconds = self._timer.seconds
        guess = _VALIDATION_COST * step_seconds * self._num_val_images / min(settings.batch_size, self._num_images)
        val_seconds = state.budget.validation_seconds or guess
        interval = settings.val_interval
        if not self._fixed_interval:
            epoch_seconds = step_seconds * self._steps_per_epoch
            interval = max(interval, math.ceil(val_seconds / (MAX_VALIDATION_SHARE * epoch_seconds)))
        available = max(self.seconds_left - val_seconds, 0)  # for steps, and for the validations between them
        if available < 2 * val_seconds:
            interval = 0
        else:
            step_seconds += val_seconds / (interval * self._steps_per_epoch)
        return _Forecast(min(round(available / step_seconds), steps_to_limit), interval)

    def _log_plan(self, epochs: float) -> None:
        steps = round(epochs * self._steps_per_epoch)
        budget = format_duration(self.settings.time_budget)
        if self._state.stage_start + epochs > self.settings.num_epochs - 1e-6:
            log.info("All %d epochs fit in the time budget of %s.", self.settings.num_epochs, budget)
        elif steps >= _FEW_STEPS:
            log.info("%s", f"The time budget of {budget} allows about {epochs:.1f} epochs, or {steps:,} steps.")
        else:
            log.warning(
                "The time budget of %s allows only about %d steps, so expect a low mAP. Raise --time_budget, or lower "
                "--image_size. The time to load the data and the model counts too.",
                budget,
                steps,
            )


class DurationNotice:
    """Warns once, after the first steps, if a run without a time budget takes hours or does not fit in `max_time`.

    Args:
        settings: The settings of the run.
        state: The state of the run.
        num_images: The number of training images.
        num_val_images: The number of validation images.
        num_devices: The number of devices that the run uses.
    """

    def __init__(
        self, settings: ResolvedSettings, state: TrainState, num_images: int, num_val_images: int, num_devices: int
    ) -> None:
        self._settings = settings
        self._state = state
        self._num_images = num_images
        self._num_val_images = num_val_images
        self._num_devices = num_devices
        self._timer = StepTimer()
        self._is_done = False

    def after_step(self, seconds: float) -> None:
        """Record a step that took `seconds`, and warn as soon as the speed is known."""
        if self._is_done:
            return
        settings = self._settings
        self._timer.add(seconds)
        # Slow steps, or an early deadline, leave no time for a better estimate.
        is_urgent = time.time() > min(settings.start_time + _NOTICE_SECONDS, settings.deadline - 2 * seconds)
        if self._timer.num_steps < (3 if is_urgent else _NOTICE_STEPS):
            return
        self._is_done = True
        val_steps = _VALIDATION_COST * self._num_val_images / min(settings.batch_size, self._num_images)
        steps_per_epoch = math.ceil(self._num_images / settings.batch_size) + val_steps / settings.val_interval
        epoch_seconds = self._timer.seconds * steps_per_epoch
        epochs_done = self._state.epochs_done(self._num_images)
        needed = (settings.num_epochs - epochs_done) * epoch_seconds
        available = max(settings.deadline - time.time(), 0)
        if needed > available:
            self._warn_of_deadline(needed, epochs_done + available / epoch_seconds)
        elif needed > LONG_RUN_SECONDS:
            self._warn_of_long_run(needed, epoch_seconds)

    def _warn_of_deadline(self, needed: float, last_epoch: float) -> None:
        if "max_time" in self._state.hints_given:  # A job that is requeued has seen it.
            return
        self._state.hints_given.append("max_time")
        max_time = format_duration(self._settings.deadline - self._settings.start_time)
        log.warning(
            "%s",
            f"--max_time {max_time} will stop this run after about {last_epoch:.1f} of {self._settings.num_epochs} "
            f"epochs, with an unfinished model. The whole run needs about {_format_estimate(needed)}, so plan to "
            f"--resume it. For a finished model within that limit, use --time_budget {max_time} instead.",
        )

    def _warn_of_long_run(self, needed: float, epoch_seconds: float) -> None:
        target = needed / 4
        num_epochs = self._state.epoch + int(target / epoch_seconds)
        flags = [f"--num_epochs {num_epochs}"] if num_epochs > self._state.epoch else []
        if self._settings.device != "cpu" and self._num_devices == 1 and devices.accelerator_count() > 1:
            flags.append(f"--devices {devices.accelerator_count()}")
        log.warning(
            "%s",
            f"This run will take about {_format_estimate(needed)}. To shorten it, press Ctrl-C and start again with "
            f"--time_budget {_format_estimate(target)}, which fits the schedule to that time. These help too: "
            f"{', '.join([*flags, 'a smaller --image_size or --model'])}.",
        )


def _format_estimate(seconds: float) -> str:
    unit = 600 if seconds >= 3600 else 60 if seconds >= 120 else 1
    return format_duration(max(round(seconds / unit), 1) * unit)
