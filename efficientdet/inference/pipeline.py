"""Pictures in, detections out, a batch at a time. `eval`, `predict` and the Python API all go through here."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np

from efficientdet.config.settings import DEFAULTS
from efficientdet.data.dataloader import default_num_workers
from efficientdet.data.transforms import Resizer
from efficientdet.inference.backends import Backend, ImageDetections
from efficientdet.inference.tiling import merge_tiles, tile_windows
from efficientdet.model.postprocess import MIN_SCORE

Item = TypeVar("Item")
Made = TypeVar("Made")

DEFAULT_THRESHOLD = 0.3  # for a model that has never been validated here


def default_threshold(runner: Backend) -> float:
    return DEFAULT_THRESHOLD if runner.spec.score_threshold is None else runner.spec.score_threshold


@dataclass(frozen=True)
class Pipeline:
    runner: Backend
    threshold: float = MIN_SCORE
    tile: int | None = None
    batch_size: int = DEFAULTS.batch_size
    workers: int | None = None  # threads that decode and resize

    def detect(self, pictures: Iterable[tuple[Item, np.ndarray]]) -> Iterator[tuple[Item, np.ndarray, ImageDetections]]:
        """Each picture, in order, with its detections in its own pixels. Only a batch or so is held at once."""
        spec = self.runner.spec
        resizer = Resizer(spec.image_size, spec.mean)
        # A weak piece of an object may still complete a strong one, so tiles are merged before the threshold applies.
        least = MIN_SCORE if self.tile else max(self.threshold, MIN_SCORE)
        waiting: deque[tuple[Item, np.ndarray, np.ndarray]] = deque()
        parts: list[ImageDetections] = []

        def crops() -> Iterator[np.ndarray]:
            for item, pixels in pictures:
                windows = tile_windows(pixels.shape[1], pixels.shape[0], self.tile)
                waiting.append((item, pixels, windows))
                yield from (pixels[top:bottom, left:right] for left, top, right, bottom in windows)

        canvases = self.ahead(resizer.on_canvas, crops())
        while batch := list(islice(canvases, self.batch_size)):
            for found in self.runner(np.stack(batch), least):
                item, pixels, windows = waiting[0]
                window = windows[len(parts)]
                parts.append(_in_picture(found, resizer, window[2:] - window[:2]))
                if len(parts) == len(windows):
                    whole, parts = merge_tiles(windows, parts, spec.nms_threshold), []
                    waiting.popleft()
                    yield item, pixels, whole.take(whole.scores.astype(float) >= self.threshold)

    def ahead(self, make: Callable[[Item], Made], items: Iterable[Item]) -> Iterator[Made]:
        """As `map`, while threads work a bounded distance ahead. Pillow frees the interpreter as it works."""
        workers = default_num_workers(self.runner.device) if self.workers is None else self.workers
        if not workers:
            yield from map(make, items)
            return
        with ThreadPoolExecutor(workers) as pool:
            started: deque[Future[Made]] = deque()
            for item in items:
                started.append(pool.submit(make, item))
                if len(started) > max(workers, self.batch_size):
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()


def _in_picture(found: ImageDetections, resizer: Resizer, size: np.ndarray) -> ImageDetections:
    """A box that lies wholly on the canvas's padding is not in the picture."""
    boxes = resizer.to_original(found.boxes, size.tolist())
    return found._replace(boxes=boxes).take((boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 0)
