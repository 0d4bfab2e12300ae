"""Measure the hold-out: its CPU time on a large synthetic dataset, or its leak on the frames of your videos.

    python utils/benchmark_hold_out.py FOLDER [--images 100000]
    python utils/benchmark_hold_out.py FOLDER --videos A.mp4 B.mp4 ... [--step 5]

FOLDER receives the datasets. The synthetic one is half photos, and half clips of 50 frames. It is timed at its full
size and at a tenth. With --videos, every STEP-th frame is saved under several namings, and the script reports how many
held-out frames have the frame before or after them in training.
"""

import argparse
import hashlib
import json
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from efficientdet.common.console import format_table
from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset

CLIP_LENGTH = 50
NAMINGS = {
    "video and frame": lambda video, frame, number: f"video{video}_frame{frame}.jpg",
    "one counter": lambda video, frame, number: f"IMG_{number:05}.jpg",
    "timestamps": lambda video, frame, number: f"{time.strftime('%Y-%m-%d_%H-%M-%S', time.gmtime(7 * number))}.jpg",
    "random, shuffled": lambda video, frame, number: f"{hashlib.sha256(str(number).encode()).hexdigest()[:24]}.jpg",
}


def write_dataset(folder: Path, images: Iterable[tuple[str, Image.Image]]) -> Path:
    """Save the named `images` with one box each. Their ids are their positions, and they are listed by name."""
    folder.mkdir(parents=True, exist_ok=True)
    entries = []
    for number, (name, image) in enumerate(images):
        image.save(folder / name)
        entries.append({"id": number, "file_name": name})
    document = {
        "images": sorted(entries, key=lambda entry: str(entry["file_name"])),
        "annotations": [{"id": n, "image_id": n, "category_id": 1, "bbox": [2, 2, 9, 9]} for n in range(len(entries))],
        "categories": [{"id": 1, "name": "object"}],
    }
    (folder / "labels.json").write_text(json.dumps(document))
    return folder


def synthetic_images(count: int) -> Iterator[tuple[str, Image.Image]]:
    rng = np.random.default_rng(0)
    for number in range(count):
        left = number % CLIP_LENGTH if number < count // 2 else 0
        if not left:
            scene = Image.fromarray(rng.integers(0, 256, (8, 24, 3), np.uint8)).resize((96, 32))
        yield f"{number:06}.jpg", scene.crop((left, 0, left + 32, 32))


def cpu_seconds(settings: Settings, split: str) -> str:
    start = time.process_time()
    load_dataset(settings, [split])
    return f"{time.process_time() - start:.1f} s"


def measure_time(folder: Path, num_images: int) -> list[list[str]]:
    rows = [["Images", "Index", "Hold-out", "Both, cached"]]
    for count in (num_images // 10, num_images):
        data = write_dataset(folder / str(count), synthetic_images(count))
        with tempfile.TemporaryDirectory() as cache:
            settings = Settings(data=data, cache_dir=Path(cache))
            rows.append([f"{count:,}", *(cpu_seconds(settings, split) for split in ("labels.json", "val", "val"))])
    return rows


def measure_leak(folder: Path, videos: list[Path], step: int) -> list[list[str]]:
    import av

    frames = []
    for video, path in enumerate(videos):
        with av.open(path) as container:
            for number, frame in enumerate(container.decode(video=0)):
                if number % step == 0:
                    frames.append((video, number, frame.to_image(width=256, height=256 * frame.height // frame.width)))
    rows = [["Naming", "Frames", "Held out", "With a neighbor in training"]]
    for title, naming in NAMINGS.items():
        images = ((naming(video, frame, number), image) for number, (video, frame, image) in enumerate(frames))
        with tempfile.TemporaryDirectory(dir=folder) as data:
            index = load_dataset(Settings(data=write_dataset(Path(data), images)))
        train, val = ({int(split.image_id(i)) for i in range(len(split))} for split in index.splits.values())
        leaks = [any(other in train and frames[other][0] == frames[n][0] for other in (n - 1, n + 1)) for n in val]
        rows.append([title, str(len(frames)), str(len(val)), f"{np.mean(leaks):.0%}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--videos", type=Path, nargs="+")
    parser.add_argument("--step", type=int, default=5)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.videos:
        print(format_table(measure_leak(args.folder, args.videos, args.step)))
    else:
        print(format_table(measure_time(args.folder, args.images)))


if __name__ == "__main__":
    main()
