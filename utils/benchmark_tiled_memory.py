"""Measure the peak memory of one epoch of tiled training on 100-megapixel JPEG files. It needs Linux.

    python utils/benchmark_tiled_memory.py [--num_images 2] [FLAGS OF train]

It reports the training process. Mapped pages of the disk cache count as resident, but the system can reclaim them, so
it also gives the memory without them.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIDE = 10_000
BOX_SIDE = 80
NUM_BOXES = 500
DEFAULT_FLAGS = "--model lite0 --pretrained none --image_size 256 --batch_size 8 --tile 1024 --num_workers 0"


def write_dataset(folder: Path, num_images: int) -> None:
    """Write `num_images` training images and one validation image, which all show the same squares."""
    (folder / "annotations").mkdir(parents=True)
    corners = np.random.default_rng(0).integers(0, SIDE - BOX_SIDE, (NUM_BOXES, 2)).tolist()
    image = Image.new("RGB", (SIDE, SIDE), "gray")
    for x, y in corners:
        ImageDraw.Draw(image).rectangle((x, y, x + BOX_SIDE - 1, y + BOX_SIDE - 1), "red")
    image.save(original := folder.with_name("original.jpg"))
    for name, count in (("train", num_images), ("val", 1)):
        (folder / name).mkdir()
        for number in range(count):
            shutil.copyfile(original, folder / name / f"{number}.jpg")
        coco = {
            "images": [{"id": number, "file_name": f"{number}.jpg"} for number in range(count)],
            "annotations": [
                {"image_id": number, "category_id": 1, "bbox": [*corner, BOX_SIDE, BOX_SIDE]}
                for number in range(count)
                for corner in corners
            ],
            "categories": [{"id": 1, "name": "square"}],
        }
        (folder / "annotations" / f"instances_{name}.json").write_text(json.dumps(coco))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--num_images", type=int, default=2)
    args, flags = parser.parse_known_args()
    resident = unreclaimable = 0
    with tempfile.TemporaryDirectory() as scratch:
        write_dataset(data := Path(scratch, "data"), args.num_images)
        folders = ["--data", str(data), "--saved_path", scratch, "--cache_dir", scratch]
        command = [sys.executable, "-m", "efficientdet", "train", *folders, "--num_epochs", "1"]
        process = subprocess.Popen([*command, *DEFAULT_FLAGS.split(), *flags])
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            sizes = {key: int(value) * 1024 for key, value in re.findall(r"(\w+):\s+(\d+) kB", status)}
            resident = max(resident, sizes.get("VmHWM", 0))  # A process that has exited has no sizes.
            unreclaimable = max(unreclaimable, sizes.get("RssAnon", 0) + sizes.get("RssShmem", 0))
            time.sleep(0.05)
    print(f"Peak resident memory: {resident / 1e9:.2f} GB, and {unreclaimable / 1e9:.2f} GB without mapped files")
    return process.returncode


if __name__ == "__main__":
    sys.exit(main())
