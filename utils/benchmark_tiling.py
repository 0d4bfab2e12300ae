"""How much of the AP50 of 16 validation images survives when they are pasted into one mosaic and tiled.

python utils/benchmark_tiling.py CHECKPOINT DATASET
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from efficientdet.config.settings import Settings
from efficientdet.data.build import load_dataset
from efficientdet.data.index import DatasetIndex

SIDE = 4


def write_set(folder: Path, index: DatasetIndex, side: int, cell: tuple[int, int]) -> Path:
    """The first 16 images, `side` x `side` to a picture."""
    split, images, annotations = index.splits["val"], [], []
    folder.mkdir()
    for number in range(SIDE**2 // side**2):
        picture = Image.new("RGB", (side * cell[0], side * cell[1]))
        for place in range(side**2):
            row, left, top = number * side**2 + place, place % side * cell[0], place // side * cell[1]
            picture.paste(Image.fromarray(split.read(row, index.white_level)), (left, top))
            for (x1, y1, x2, y2), label in zip(*(each.tolist() for each in split.objects(row)), strict=True):
                box = [x1 + left, y1 + top, x2 - x1, y2 - y1]
                annotations.append({"image_id": number, "category_id": label, "bbox": box})
        picture.save(folder / f"{number}.png", compress_level=1)
        images.append({"id": number, "file_name": f"{number}.png"})
    categories = [{"id": label, "name": name} for label, name in enumerate(index.classes)]
    file = folder / "annotations.json"
    file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return file


def main(weights: str, data: str) -> None:
    def ap50(annotations: Path, *flags: str) -> float:
        words = ["-m", "efficientdet", "eval", "-w", weights, "--annotations", str(annotations), "--json", *flags]
        return json.loads(subprocess.run([sys.executable, *words], capture_output=True, check=True).stdout)["AP50"]

    index = load_dataset(Settings(data=Path(data)), needs=("val",))
    width, height = index.splits["val"].sizes[: SIDE**2].max(axis=0).tolist()
    with tempfile.TemporaryDirectory() as scratch:
        single, mosaic = (write_set(Path(scratch, str(side)), index, side, (width, height)) for side in (1, SIDE))
        one_by_one, tiled = ap50(single), ap50(mosaic, "--tile", str(max(width, height)))
        print(f"one by one {one_by_one:.3f}, mosaic {ap50(mosaic, '--max_detections', '1600'):.3f}", end=", ")
        print(f"mosaic with --tile {max(width, height)} {tiled:.3f} ({tiled / one_by_one:.1%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
