"""Images and videos of shapes, and helpers that read predictions.json."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

OUT = Path("out")


def shape_images(shapes, count):
    return [Image.open(file).convert("RGB") for file in sorted((shapes / "val").iterdir())[:count]]


def save_rotated(image, path):
    """Save the image rotated, with the EXIF orientation that undoes the rotation."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def write_video(path, frames, rate=Fraction(30000, 1001), timestamps=None, rotation=0, mirrored=False):
    """Write a lossless video, so that each frame can be compared with its source image."""
    import av  # The environment of tests/runtimes does not have it.

    with av.open(str(path), "w") as container:
        height, width = np.shape(frames[0])[:2]
        stream = container.add_stream("libx264rgb", rate, {"qp": "0"}, width=width, height=height, pix_fmt="rgb24")
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for pts, pixels in zip(timestamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = pts, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def frames_of(path):
    import av

    with av.open(str(path)) as container:
        return list(container.decode(video=0)), container.streams.video[0].average_rate


def predictions_in(folder, **wanted):
    entries = json.loads((folder / "predictions.json").read_text())
    return [entry for entry in entries if all(entry[key] == value for key, value in wanted.items())]


def assert_same(entries, detections):
    """Assert that entries of predictions.json equal the `Detections` of the Python API."""
    assert [entry["label"] for entry in entries] == detections.names
    np.testing.assert_allclose(np.reshape([entry["box"] for entry in entries], (-1, 4)), detections.boxes, atol=0.02)
    np.testing.assert_allclose([entry["score"] for entry in entries], detections.scores, atol=1e-4)
