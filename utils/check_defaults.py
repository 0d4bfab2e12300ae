"""Train the default recipe, with no anchor settings, on sets that often train to nothing.

    python utils/check_defaults.py specks bars many
    python utils/check_defaults.py --overfit datasets/bccd --closeups datasets/aquarium
    python utils/check_defaults.py many --keep DIR    # only make the sets, for another trainer

specks: 6-pixel objects. bars: 10 to 1, lying and standing. many: 24 classes. --overfit trains and scores on eight
images of a COCO-layout dataset. --closeups crops a dataset's pictures to one large object each.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import efficientdet
from efficientdet.common.console import format_table, log
from efficientdet.common.drawing import class_color
from efficientdet.common.system import tune_malloc
from efficientdet.data.transforms import Sample

SIDE = 128
CLASS_COUNTS = {"specks": 2, "bars": 2, "many": 24}
MODEL = {"backbone": "resnet18.a1_in1k", "pretrained": "imagenet", "val_interval": 1000}


def object_sizes(kind: str, rng: np.random.Generator) -> Iterator[np.ndarray]:
    for _ in range(rng.integers(2, 6)):
        if kind == "bars":
            yield rng.permutation([1, 10]) * rng.integers(5, 9)
        else:
            yield rng.integers(*{"specks": (6, 7), "many": (20, 40)}[kind], 2)


def write_split(folder: Path, name: str, images: list[dict], boxes: list[dict], categories: list[dict]) -> None:
    (folder / "annotations").mkdir(exist_ok=True)
    coco = {"images": images, "annotations": boxes, "categories": categories}
    (folder / "annotations" / f"instances_{name}.json").write_text(json.dumps(coco))


def draw_set(kind: str, folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for name, count in (("train", 160), ("val", 48)):
        (folder / name).mkdir(parents=True)
        images, boxes = [], []
        for number in range(count):
            picture = Image.fromarray(rng.integers(0, 90, (6, 6, 3), np.uint8)).resize((SIDE, SIDE))
            pen = ImageDraw.Draw(picture)
            for size in object_sizes(kind, rng):
                corner, label = rng.integers(0, SIDE - size + 1), int(rng.integers(CLASS_COUNTS[kind]))
                outline = pen.ellipse if label % 2 and kind == "many" else pen.rectangle
                outline([*corner, *(corner + size - 1)], class_color(label))
                record = {"id": len(boxes) + 1, "image_id": number, "category_id": label + 1, "iscrowd": 0}
                boxes.append(record | {"bbox": [*corner.tolist(), *size.tolist()], "area": int(size.prod())})
            picture.save(folder / name / f"{number}.png")
            images.append({"id": number, "file_name": f"{number}.png", "width": SIDE, "height": SIDE})
        write_split(folder, name, images, boxes, [{"id": n + 1, "name": str(n)} for n in range(CLASS_COUNTS[kind])])
    return folder


def eight_images(source: Path, folder: Path) -> Path:
    coco = json.loads((source / "annotations" / "instances_train.json").read_text())
    images = coco["images"][:8]
    boxes = [box for box in coco["annotations"] if box["image_id"] in {image["id"] for image in images}]
    for name in ("train", "val"):
        (folder / name).mkdir(parents=True)
        for image in images:
            shutil.copy(source / "train" / image["file_name"], folder / name)
        write_split(folder, name, images, boxes, coco["categories"])
    return folder


def closeups(source: Path, folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for name, count in (("train", 200), ("val", 100)):
        dataset, images, boxes = efficientdet.CocoDataset(source, name), [], []
        crops = [crop for sample in dataset for crop in lone_objects(sample, rng)]
        (folder / name).mkdir(parents=True)
        for number, place in enumerate(rng.permutation(len(crops))[:count], 1):
            pixels, box, label = crops[place]
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
            images.append({"id": number, "file_name": f"{number}.png", "width": pixels.shape[1], "height": len(pixels)})
            record = {"id": number, "image_id": number, "category_id": label + 1, "iscrowd": 0}
            boxes.append(record | {"bbox": box, "area": box[2] * box[3]})
        write_split(folder, name, images, boxes, [{"id": n, "name": c} for n, c in enumerate(dataset.classes, 1)])
    return folder


def lone_objects(sample: Sample, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, list[float], int]]:
    """Pixels, an xywh box and its label, for each crop that shows under a third of every other object."""
    for box, label in zip(sample.boxes, sample.labels, strict=True):
        size = box[2:] - box[:2]
        low = np.maximum(box[:2] - size * rng.uniform(0, 0.4, 2), 0).astype(int)
        high = np.ceil(np.minimum(box[2:] + size * rng.uniform(0, 0.4, 2), sample.size)).astype(int)
        shown = (np.minimum(sample.boxes[:, 2:], high) - np.maximum(sample.boxes[:, :2], low)).clip(0).prod(1)
        if size.min() >= 32 and (shown > (sample.boxes[:, 2:] - sample.boxes[:, :2]).prod(1) / 3).sum() == 1:
            yield (
                sample.image[low[1] : high[1], low[0] : high[0]],
                [*(box[:2] - low).tolist(), *size.tolist()],
                int(label),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="|".join(CLASS_COUNTS))
    parser.add_argument("--overfit", type=Path, metavar="DIR")
    parser.add_argument("--closeups", type=Path, metavar="DIR")
    parser.add_argument("--keep", type=Path, metavar="DIR")
    args = parser.parse_args()
    tune_malloc()
    log.setLevel("WARNING")
    with tempfile.TemporaryDirectory() as scratch:
        root = args.keep or Path(scratch)
        jobs = [(draw_set(kind, root / kind), {"image_size": SIDE, "num_epochs": 12}) for kind in args.kinds]
        if args.closeups:
            jobs.append((closeups(args.closeups, root / "closeups"), {"image_size": SIDE, "num_epochs": 12}))
        if args.overfit:
            settings = {"image_size": "256x192", "num_epochs": 120, "augment": "none"}
            jobs.append((eight_images(args.overfit, root / "eight images"), settings))
        rows = [("", "AP", "AP50")]
        for data, settings in () if args.keep else jobs:
            last = efficientdet.train(data=data, saved_path=root / "logs", **MODEL, **settings).metrics[-1]
            rows.append((data.name, f"{last['AP']:.3f}", f"{last['AP50']:.3f}"))
    print(format_table(rows))


if __name__ == "__main__":
    main()
