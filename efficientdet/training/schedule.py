"""Which images each step sees, and at what learning rate. Both are functions of the place in the run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from efficientdet.config.settings import Settings
from efficientdet.data.loader import Request
from efficientdet.training.parallel import Share, shares_of
from efficientdet.training.recipe import FALLING_SHARE, MOSAIC_UNTIL
from efficientdet.training.world import World

_ORDER_STREAM = 0


@dataclass(frozen=True)
class PlannedStep:
    epoch: int
    indices: list[int]  # the whole batch
    shares: list[Share]  # this process's, one a pass
    lr: float
    mosaic: bool

    def requests(self) -> list[Request]:
        return [Request(self.indices[share.start : share.stop], self.epoch, self.mosaic) for share in self.shares]


@dataclass(frozen=True)
class Schedule:
    settings: Settings
    images: int
    world: World
    stage_start: float = 0.0  # in epochs

    @property
    def epochs(self) -> int:
        assert self.settings.num_epochs is not None
        return self.settings.num_epochs

    def steps(self, epoch: int, used: int) -> Iterator[PlannedStep]:
        """The rest of an epoch of which `used` images are done."""
        settings = self.settings
        order = np.random.default_rng([settings.seed, _ORDER_STREAM, epoch]).permutation(self.images)
        for start in range(used, self.images, settings.batch_size):
            indices = order[start : start + settings.batch_size].tolist()
            middle = epoch + (start + len(indices) / 2) / self.images
            shares = shares_of(len(indices), self.world, settings.accumulate)
            yield PlannedStep(epoch, indices, shares, self.learning_rate(middle), self.progress(middle) < MOSAIC_UNTIL)

    def requests(self, epoch: int, used: int) -> Iterator[Request]:
        """For the rest of the run, so that workers load across the ends of epochs."""
        for each in range(epoch, self.epochs):
            for step in self.steps(each, used if each == epoch else 0):
                yield from step.requests()

    def progress(self, epochs_done: float) -> float:
        """From 0 to 1 over the stage."""
        span = self.epochs - self.stage_start
        return min(max((epochs_done - self.stage_start) / span, 0.0), 1.0) if span > 0 else 1.0

    def learning_rate(self, epochs_done: float) -> float:
        peak, warmup = self.settings.lr, self.settings.warmup_epochs
        assert peak is not None
        rise = min(max(epochs_done - self.stage_start, 0.0) / warmup, 1.0) if warmup else 1.0
        progress = self.progress(epochs_done)
        if self.settings.recipe == "paper":
            return peak * rise * (1 + math.cos(math.pi * progress)) / 2
        return peak * rise * min((1 - progress) / FALLING_SHARE, 1.0)
