"""Reading and writing video a frame at a time, through PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np

from efficientdet.errors import InputError

USUAL_RATE = Fraction(25)  # for bare streams, which state none


class Frame(NamedTuple):
    tick: int | None  # when it is shown, in the stream's time base
    pixels: np.ndarray  # uint8 RGB, upright


class VideoReader:
    """A video's frames, turned as a player would turn them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            # An absolute path cannot be read as a protocol, and a playlist in disguise gets no network.
            self._container = av.open(
                str(path.resolve()), options={"protocol_whitelist": "file"}, metadata_errors="replace"
            )
        except av.FFmpegError as error:
            raise InputError(f"{path}: not a video that can be read ({error.strerror}).") from error
        if not self._container.streams.video:
            self._container.close()
            raise InputError(f"{path}: has no video stream.")
        self._stream = self._container.streams.video[0]
        self.rate: Fraction = self._stream.average_rate or self._stream.guessed_rate or USUAL_RATE
        self.time_base: Fraction = self._stream.time_base or 1 / self.rate
        self.frame_count: int | None = self._stream.frames or None
        self.pixel_shape: Fraction = self._stream.sample_aspect_ratio or Fraction(1)
        self.on_its_side = False

    def __iter__(self) -> Iterator[Frame]:
        count = 0
        try:
            for count, frame in enumerate(self._container.decode(self._stream), 1):
                # A stream may change size midway; boxes and the copy stay in the size that it began with.
                if count == 1:
                    width, height, matrix = frame.width, frame.height, _display_matrix(frame)
                    self.on_its_side = abs(matrix[0, 1]) > abs(matrix[0, 0])
                yield Frame(frame.pts, _upright(frame.to_ndarray(format="rgb24", width=width, height=height), matrix))
        except av.FFmpegError as error:
            raise InputError(f"{self._path}: damaged after {count:,} frames ({error.strerror}).") from error
        if not count:
            raise InputError(f"{self._path}: has no frame that can be read.")

    def close(self) -> None:
        self._container.close()


class VideoWriter:
    """An MP4 whose frames are shown at the same moments as those of `source`."""

    def __init__(self, file: BinaryIO, source: VideoReader) -> None:
        self._container, self._source = av.open(file, "w", format="mp4"), source
        self._stream: Any = None
        self._first_tick = self._last_tick = 0
        self._step = max(1, round(1 / (source.rate * source.time_base)))

    def write(self, pixels: np.ndarray, tick: int | None) -> None:
        even = np.pad(pixels, [(0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)], mode="edge")  # for 4:2:0
        if self._stream is None:
            self._stream = self._add_stream(even.shape[1], even.shape[0])
            self._first_tick = self._last_tick = tick or 0
        else:
            self._last_tick = tick if tick is not None and tick > self._last_tick else self._last_tick + self._step
        frame = av.VideoFrame.from_ndarray(even, format="rgb24")
        frame.pts, frame.time_base = self._last_tick - self._first_tick, self._source.time_base
        with _as_os_errors():
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with _as_os_errors(), self._container:
            if self._stream is not None:
                self._container.mux(self._stream.encode())

    def _add_stream(self, width: int, height: int) -> Any:
        source = self._source
        if "libx264" not in av.codecs_available:
            raise InputError("This build of PyAV cannot write H.264. Install its wheel, or give --draw False.")
        stream: Any = self._container.add_stream("libx264", source.rate, {"preset": "veryfast", "crf": "20"})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        stream.time_base = stream.codec_context.time_base = source.time_base
        stream.codec_context.sample_aspect_ratio = 1 / source.pixel_shape if source.on_its_side else source.pixel_shape
        return stream


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """To the caller, an encoder's refusal is one more reason why a file cannot be written."""
    try:
        yield
    except av.FFmpegError as error:
        raise OSError(f"the encoder failed: {error.strerror}") from error


def _display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """[[a, b], [c, d]], which shows the pixel at (x, y) at (ax + cy, bx + dy)."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    return np.eye(2) if stored is None else np.frombuffer(bytes(stored), np.int32).reshape(3, 3)[:2, :2]


def _upright(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    (a, b), (c, d) = matrix.tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.transpose(1, 0, 2), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])
