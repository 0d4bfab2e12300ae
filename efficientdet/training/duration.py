"""Estimating how long a run takes, and warning early if that is hours, or more than `--max_time`."""

import statistics
from collections import deque

from efficientdet.common import device as devices
from efficientdet.common.console import log
from efficientdet.config.parsers import format_duration
from efficientdet.config.resolved_settings import ResolvedSettings

LONG_RUN_SECONDS = 3600
_TIMED_STEPS = 25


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


def warn_of_deadline(settings: ResolvedSettings, needed: float, last_epoch: float, num_epochs: int) -> None:
    """Say that a run which has `needed` seconds to go will be stopped at `last_epoch` of its `num_epochs`."""
    max_time = format_duration(settings.deadline - settings.start_time)
    log.warning(
        "%s",
        f"--max_time {max_time} will stop this run after about {last_epoch:.1f} of {num_epochs} "
        f"epochs, with an unfinished model. The whole run needs about {_format_estimate(needed)}, so plan to "
        f"--resume it. For a finished model within that limit, use --time_budget {max_time} instead.",
    )


def warn_of_long_run(
    settings: ResolvedSettings, needed: float, epoch: int, epoch_seconds: float, num_devices: int
) -> None:
    """Say how to shorten a run on `num_devices` devices that is in `epoch`, and has `needed` seconds to go."""
    target = needed / 4
    flags = [f"--num_epochs {epoch + int(target / epoch_seconds)}"] if target >= epoch_seconds else []
    if settings.device != "cpu" and num_devices == 1 and devices.accelerator_count() > 1:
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
