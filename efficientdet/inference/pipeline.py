"""The inference loop of `eval`, `predict` and the Python API: tiling, letterboxing, batching and merging."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

import numpy as np

from efficientdet.common.console import Progress
from efficientdet.config.settings import DEFAULTS
from efficientdet.data.dataloader import default_num_workers
from efficientdet.data.transforms import Resizer
from efficientdet.inference.backends import Backend, ImageDetections
from efficientdet.inference.tiling import merge_tiles, tile_windows
from efficientdet.model.postprocess import MIN_SCORE

Key = TypeVar("Key")
Result = TypeVar("Result")

DEFAULT_THRESHOLD = 0.3  # for a model without a score threshold from validation
MAX_BUFFERED_BYTES = 2**28  # of full-size images: once for those being decoded, and once for those awaiting the model


def default_threshold(backend: Backend) -> float:
    """Return the score threshold that gave the model in `backend` its best F1 in validation, if there is one."""
    return DEFAULT_THRESHOLD if backend.spec.score_threshold is None else backend.spec.score_threshold


@dataclass
class BackendTimer:
    """Adds up the time of a backend's calls. The first is kept apart, because it loads kernels and warms up."""

    first_seconds: float = 0.0
    first_inputs: int = 0
    later_seconds: float = 0.0
    later_inputs: int = 0

    def add(self, seconds: float, num_inputs: int) -> None:
        """Record a call that took `seconds` for a batch of `num_inputs`."""
        if self.first_inputs:
            self.later_seconds += seconds
            self.later_inputs += num_inputs
        else:
            self.first_seconds = seconds
            self.first_inputs = num_inputs

    @property
    def seconds(self) -> float:
        """The time of all calls. If there are several, the first is counted at the speed of the others."""
        if not self.later_inputs:
            return self.first_seconds
        return self.later_seconds * (1 + self.first_inputs / self.later_inputs)


@dataclass(frozen=True)
class Pipeline:
    """Runs a backend on a stream of images of any size."""

    backend: Backend
    threshold: float = MIN_SCORE  # the lowest score that is returned
    tile: int | None = None  # the tile size in pixels. As an argument, None means the model's own, and 0 none.
    batch_size: int = DEFAULTS.batch_size
    num_workers: int | None = None  # threads that decode and resize; None chooses the number
    agnostic_nms: bool = False  # one label per object; scoring leaves it off, because mAP is per class
    timer: BackendTimer = field(default_factory=BackendTimer)

    def __post_init__(self) -> None:
        object.__setattr__(self, "tile", self.backend.spec.tile if self.tile is None else self.tile or None)

    def detect(self, images: Iterable[tuple[Key, np.ndarray]]) -> Iterator[tuple[Key, np.ndarray, ImageDetections]]:
        """Detect objects in each image. About one batch is in memory at a time, or less if the images are large.

        Args:
            images: Pairs of any key and an (H, W, 3) uint8 RGB image.

        Yields:
            The key, the image and its detections in original pixels, in the order of `images`.
        """
        spec = self.backend.spec
        resizer = Resizer(spec.image_size, spec.mean)
        # A fragment with a low score can complete one with a high score, so tiles are merged before thresholding.
        min_score = MIN_SCORE if self.tile else max(self.threshold, MIN_SCORE)
        remaining = iter(images)
        pending: deque[tuple[Key, np.ndarray, np.ndarray]] = deque()
        per_window: list[ImageDetections] = []
        has_more = True

        def crops() -> Iterator[np.ndarray]:
            """Stop early when the pending images fill the memory budget, so that they are finished first."""
            nonlocal has_more
            for key, image in remaining:
                windows = tile_windows(image.shape[1], image.shape[0], self.tile)
                pending.append((key, image, windows))
                yield from (image[top:bottom, left:right] for left, top, right, bottom in windows)
                if sum(each.nbytes for _, each, _ in pending) >= MAX_BUFFERED_BYTES:
                    return
            has_more = False

        with ExitStack() as progress_stack:
            while has_more:
                for detections in self._run_batches(self.prefetch(resizer.letterbox, crops()), min_score):
                    key, image, windows = pending[0]
                    window = windows[len(per_window)]
                    if len(windows) > 1 and not per_window:  # The first window is the full image. The tiles follow.
                        progress = progress_stack.enter_context(Progress("Tiles", len(windows) - 1, "tiles", delay=1))
                    elif per_window:
                        progress.advance()
                    per_window.append(undo_letterbox(detections, resizer, window[2:] - window[:2]))
                    if len(per_window) == len(windows):
                        progress_stack.close()
                        merged = merge_tiles(windows, per_window, spec.nms_threshold)
                        per_window = []
                        pending.popleft()
                        merged = merged.select(merged.scores.astype(float) >= self.threshold)
                        yield key, image, merged.agnostic_nms(spec.nms_threshold) if self.agnostic_nms else merged

    def prefetch(
        self, function: Callable[[Key], Result], items: Iterable[Key], nbytes: Callable[[Key], int] = lambda _: 0
    ) -> Iterator[Result]:
        """Like `map(function, items)`, but threads compute a limited number ahead. Pillow releases the GIL.

        Args:
            function: Decodes or resizes one item.
            items: Its arguments.
            nbytes: The size of an item's result. The results that are computed ahead stay within
                `MAX_BUFFERED_BYTES`, except that one is always allowed.
        """
        num_workers = default_num_workers(self.backend.device) if self.num_workers is None else self.num_workers
        if not num_workers:
            yield from map(function, items)
            return
        with ThreadPoolExecutor(num_workers) as pool:
            futures: deque[Future[Result]] = deque()
            sizes: deque[int] = deque()
            for item in items:
                size = nbytes(item)
                while futures and sum(sizes) + size > MAX_BUFFERED_BYTES:
                    sizes.popleft()
                    yield futures.popleft().result()
                futures.append(pool.submit(function, item))
                sizes.append(size)
                if len(futures) > max(num_workers, self.batch_size):
                    sizes.popleft()
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()

    def _run_batches(self, inputs: Iterator[np.ndarray], min_score: float) -> Iterator[ImageDetections]:
        while batch := list(islice(inputs, self.batch_size)):
            start = time.perf_counter()
            results = self.backend(np.stack(batch), min_score)
            self.timer.add(time.perf_counter() - start, len(batch))
            yield from results


def undo_letterbox(detections: ImageDetections, resizer: Resizer, size: np.ndarray) -> ImageDetections:
    """Map `detections` from `resizer`'s output to an image of `size`, and drop those that lie on the padding."""
    boxes = resizer.to_original(detections.boxes, size.tolist())
    return detections._replace(boxes=boxes).select((boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 0)
