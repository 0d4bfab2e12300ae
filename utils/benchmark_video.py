"""The memory of `efficientdet predict` over a long video, and the frame rate of the drawn copy.

python utils/benchmark_video.py CHECKPOINT PICTURE [FRAMES]
"""

import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import psutil

from efficientdet.data.image_io import read_image

RATE = Fraction(30000, 1001)
PARTS = 10


def write_video(path: Path, pixels: np.ndarray, frames: int) -> None:
    """The picture, sliding sideways."""
    height, width = (side // 2 * 2 for side in pixels.shape[:2])
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "ultrafast"}, width=width, height=height)
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(np.roll(pixels[:height, :width], 2 * number, axis=1), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def main(weights: str, picture: str, frames: str = "2000") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        video, output = Path(scratch, "long.mp4"), Path(scratch, "out")
        write_video(video, read_image(picture), int(frames))
        child = psutil.Popen(
            [sys.executable, "-m", "efficientdet", "predict", "-w", weights, video, "--output", output],
            stdout=subprocess.PIPE,
        )
        resident = []
        # Python's exit reads more of its libraries into memory, which has nothing to do with the video.
        while child.poll() is None and not (output / "predictions.json").exists():
            resident.append(child.memory_info().rss / 2**20)
            time.sleep(0.2)
        print(child.stdout.read().decode())
        peaks = (f"{part.max():.0f}" for part in np.array_split(np.array(resident), PARTS))
        print(f"Peak resident MB in each tenth of the run: {', '.join(peaks)}")
        with av.open(str(output / video.name)) as container:
            stream = container.streams.video[0]
            print(f"The copy has {stream.frames} frames at {stream.average_rate}; the source {frames} at {RATE}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
