"""Measure the peak memory of `efficientdet predict` on eight 96-megapixel JPEG files. It needs Linux.

python utils/benchmark_large_images.py CHECKPOINT IMAGE [FLAGS OF PREDICT]
"""

import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

SIZE = (12_000, 8_000)
NUM_IMAGES = 8


def main(weights: str, image: str, *flags: str) -> None:
    """Run the checkpoint `weights` with `flags` on enlarged copies of the file `image`."""
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{number}.jpg") for number in range(NUM_IMAGES)]
        Image.open(image).convert("RGB").resize(SIZE, Image.Resampling.NEAREST).save(files[0])
        for file in files[1:]:
            shutil.copyfile(files[0], file)
        arguments = ["predict", "-w", weights, *files, "--output", Path(scratch, "out"), *flags]
        subprocess.run([sys.executable, "-m", "efficientdet", *arguments], check=True)
    print(f"Peak resident memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
