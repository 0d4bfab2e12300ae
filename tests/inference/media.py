"""Pictures and videos of shapes, and ways to read what was found in them."""

import json
from fractions import Fraction

import av
import numpy as np
from PIL import ExifTags, Image


def shape_pictures(shapes, count):
    return [Image.open(file).convert("RGB") for file in sorted((shapes / "val").iterdir())[:count]]


def save_turned(picture, path):
    """Stored on its side, with the EXIF tag that sets it upright."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def write_video(path, frames, rate=Fraction(30000, 1001), ticks=None, rotation=0, mirrored=False):
    """Lossless, so that each frame can be compared with the picture that it was."""
    with av.open(str(path), "w") as container:
        height, width = np.shape(frames[0])[:2]
        stream = container.add_stream("libx264rgb", rate, {"qp": "0"}, width=width, height=height, pix_fmt="rgb24")
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for tick, pixels in zip(ticks or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def predictions_in(folder, **wanted):
    entries = json.loads((folder / "predictions.json").read_text())
    return [entry for entry in entries if all(entry[key] == value for key, value in wanted.items())]


def assert_same(entries, found):
    """predictions.json's entries against the Python API's `Detections`."""
    assert [entry["label"] for entry in entries] == found.names
    np.testing.assert_allclose(np.reshape([entry["box"] for entry in entries], (-1, 4)), found.boxes, atol=0.02)
    np.testing.assert_allclose([entry["score"] for entry in entries], found.scores, atol=1e-4)
