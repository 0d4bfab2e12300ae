"""TensorBoard's event files, written so that a resumed run can cut them back to its checkpoint."""

import io
import os
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from efficientdet.files import make_folder

_SECONDS_BETWEEN_FLUSHES = 5


class Board:
    """Uses tensorboardX's plain writer: SummaryWriter's thread leaves it unknown what has reached the file."""

    def __init__(self, folder: Path, state: Mapping[str, Any] | None) -> None:
        self._folder = make_folder(folder)
        self._run = state["run"] if state else uuid.uuid4().hex[:8]  # runs may share a --log_path
        self._writer: EventsWriter | None = None
        self._flushed_at = time.monotonic()
        lengths = state["lengths"] if state else {}
        for file in self._files():
            if file.name not in lengths:
                file.unlink()
            elif file.stat().st_size > lengths[file.name]:
                os.truncate(file, lengths[file.name])

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"events.out.tfevents.*.{self._run}"))

    def scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        self._write(step, [Summary.Value(tag=tag, simple_value=v) for tag, v in values.items() if v is not None])

    def picture(self, step: int, tag: str, picture: Image.Image) -> None:
        picture.save(encoded := io.BytesIO(), "JPEG", quality=90)
        image = Summary.Image(
            height=picture.height, width=picture.width, colorspace=3, encoded_image_string=encoded.getvalue()
        )
        self._write(step, [Summary.Value(tag=tag, image=image)])

    def _write(self, step: int, values: list[Any]) -> None:
        if self._writer is None:  # an absolute path cannot be taken for a cloud address
            self._writer = EventsWriter(str(self._folder.resolve() / "events"), f".{len(self._files()):04}.{self._run}")
        self._writer.write_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
        if time.monotonic() - self._flushed_at > _SECONDS_BETWEEN_FLUSHES:
            self._flush()

    def _flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()
        self._flushed_at = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        self._flush()
        return {"run": self._run, "lengths": {file.name: file.stat().st_size for file in self._files()}}

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
