"""The inference loop of `eval`, `predict` and the Python API: tiling, letterboxing, batching and merging."""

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

Key = TypeVar("Key")
Result = TypeVar("Result")

DEFAULT_THRESHOLD = 0.3  # for a model without a score threshold from validation


def default_threshold(backend: Backend) -> float:
    """Return the score threshold that gave the model in `backend` its best F1 in validation, if there is one."""
    return DEFAULT_THRESHOLD if backend.spec.score_threshold is None else backend.spec.score_threshold


@dataclass(frozen=True)
class Pipeline:
    """Runs a backend on a stream of images of any size."""

    backend: Backend
    threshold: float = MIN_SCORE  # the lowest score that is returned
    tile: int | None = None  # the tile size in pixels, or None for no tiling
    batch_size: int = DEFAULTS.batch_size
    num_workers: int | None = None  # threads that decode and resize; None chooses the number

    def detect(self, images: Iterable[tuple[Key, np.ndarray]]) -> Iterator[tuple[Key, np.ndarray, ImageDetections]]:
        """Detect objects in each image. Only about one batch is in memory at a time.

        Args:
            images: Pairs of any key and an (H, W, 3) uint8 RGB image.

        Yields:
            The key, the image and its detections in original pixels, in the order of `images`.
        """
        spec = self.backend.spec
        resizer = Resizer(spec.image_size, spec.mean)
        # A fragment with a low score can complete one with a high score, so tiles are merged before thresholding.
        min_score = MIN_SCORE if self.tile else max(self.threshold, MIN_SCORE)
        pending: deque[tuple[Key, np.ndarray, np.ndarray]] = deque()
        per_window: list[ImageDetections] = []

        def crops() -> Iterator[np.ndarray]:
            for key, image in images:
                windows = tile_windows(image.shape[1], image.shape[0], self.tile)
                pending.append((key, image, windows))
                yield from (image[top:bottom, left:right] for left, top, right, bottom in windows)

        inputs = self.prefetch(resizer.letterbox, crops())
        while batch := list(islice(inputs, self.batch_size)):
            for detections in self.backend(np.stack(batch), min_score):
                key, image, windows = pending[0]
                window = windows[len(per_window)]
                per_window.append(_undo_letterbox(detections, resizer, window[2:] - window[:2]))
                if len(per_window) == len(windows):
                    merged = merge_tiles(windows, per_window, spec.nms_threshold)
                    per_window = []
                    pending.popleft()
                    yield key, image, merged.select(merged.scores.astype(float) >= self.threshold)

    def prefetch(self, function: Callable[[Key], Result], items: Iterable[Key]) -> Iterator[Result]:
        """Like `map(function, items)`, but threads compute a limited number ahead. Pillow releases the GIL."""
        num_workers = default_num_workers(self.backend.device) if self.num_workers is None else self.num_workers
        if not num_workers:
            yield from map(function, items)
            return
        with ThreadPoolExecutor(num_workers) as pool:
            futures: deque[Future[Result]] = deque()
            for item in items:
                futures.append(pool.submit(function, item))
                if len(futures) > max(num_workers, self.batch_size):
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()


def _undo_letterbox(detections: ImageDetections, resizer: Resizer, size: np.ndarray) -> ImageDetections:
    """Convert boxes to original pixels, and drop those that lie entirely on the padding."""
    boxes = resizer.to_original(detections.boxes, size.tolist())
    return detections._replace(boxes=boxes).select((boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 0)
