"""Compare the mAP50 of 16 validation images one by one, and pasted into one mosaic with and without tiling.

python utils/benchmark_tiling.py CHECKPOINT DATASET
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset
from efficientdet.data.index.dataset_index import DatasetIndex

GRID_SIZE = 4


def write_dataset(folder: Path, index: DatasetIndex, side: int, cell: tuple[int, int]) -> Path:
    """Paste the first 16 validation images into mosaics, and return the annotation file.

    Args:
        folder: Where to write the dataset.
        index: The source dataset.
        side: Each mosaic has `side` x `side` images.
        cell: The (width, height) that each image gets.
    """
    split = index.splits["val"]
    images, annotations = [], []
    folder.mkdir()
    for number in range(GRID_SIZE**2 // side**2):
        mosaic = Image.new("RGB", (side * cell[0], side * cell[1]))
        for position in range(side**2):
            row = number * side**2 + position
            left, top = position % side * cell[0], position // side * cell[1]
            mosaic.paste(Image.fromarray(split.read(row, index.levels)), (left, top))
            for (x1, y1, x2, y2), label in zip(*(each.tolist() for each in split.ground_truth(row)), strict=True):
                box = [x1 + left, y1 + top, x2 - x1, y2 - y1]
                annotations.append({"image_id": number, "category_id": label, "bbox": box})
        mosaic.save(folder / f"{number}.png", compress_level=1)
        images.append({"id": number, "file_name": f"{number}.png"})
    categories = [{"id": label, "name": name} for label, name in enumerate(index.classes)]
    file = folder / "annotations.json"
    file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return file


def main(weights: str, data: str) -> None:
    """Evaluate the checkpoint `weights` on images from the dataset folder `data`."""

    def ap50(annotations: Path, *flags: str) -> float:
        arguments = ["-m", "efficientdet", "eval", "-w", weights, "--annotations", str(annotations), "--json", *flags]
        return json.loads(subprocess.run([sys.executable, *arguments], capture_output=True, check=True).stdout)["AP50"]

    index = load_dataset(Settings(data=Path(data)), required=("val",))
    width, height = index.splits["val"].sizes[: GRID_SIZE**2].max(axis=0).tolist()
    with tempfile.TemporaryDirectory() as scratch:
        single, mosaic = (
            write_dataset(Path(scratch, str(side)), index, side, (width, height)) for side in (1, GRID_SIZE)
        )
        one_by_one, tiled = ap50(single), ap50(mosaic, "--tile", str(max(width, height)))
        print(f"one by one {one_by_one:.3f}, mosaic {ap50(mosaic, '--max_detections', '1600'):.3f}", end=", ")
        print(f"mosaic with --tile {max(width, height)} {tiled:.3f} ({tiled / one_by_one:.1%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
