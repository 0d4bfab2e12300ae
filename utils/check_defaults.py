"""Train the default recipe, with no anchor settings, on datasets on which detectors often fail.

    python utils/check_defaults.py specks bars many
    python utils/check_defaults.py --overfit datasets/bccd --closeups datasets/aquarium
    python utils/check_defaults.py many --keep DIR    # only generate the datasets, for another trainer

The synthetic datasets are specks (objects of 6 pixels), bars (horizontal and vertical, with an aspect ratio of 10:1)
and many (24 classes). --overfit trains and validates on the same eight images of a dataset in COCO's layout. --closeups
crops the images of a dataset to one large object each.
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
from efficientdet.common.system import tune_memory
from efficientdet.data.transforms import Sample

IMAGE_SIZE = 128
NUM_CLASSES = {"specks": 2, "bars": 2, "many": 24}
COMMON_SETTINGS = {"backbone": "resnet18.a1_in1k", "pretrained": "imagenet", "val_interval": 1000}


def object_sizes(kind: str, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the (width, height) of each object in one image of the dataset `kind`."""
    for _ in range(rng.integers(2, 6)):
        if kind == "bars":
            yield rng.permutation([1, 10]) * rng.integers(5, 9)
        else:
            yield rng.integers(*{"specks": (6, 7), "many": (20, 40)}[kind], 2)


def write_split(folder: Path, name: str, images: list[dict], boxes: list[dict], categories: list[dict]) -> None:
    """Write the COCO annotation file of the split `name` in `folder`."""
    (folder / "annotations").mkdir(exist_ok=True)
    coco = {"images": images, "annotations": boxes, "categories": categories}
    (folder / "annotations" / f"instances_{name}.json").write_text(json.dumps(coco))


def generate_dataset(kind: str, folder: Path) -> Path:
    """Write the synthetic dataset `kind` to `folder`, and return the folder."""
    rng = np.random.default_rng(0)
    for name, count in (("train", 160), ("val", 48)):
        (folder / name).mkdir(parents=True)
        images = []
        boxes = []
        for number in range(count):
            image = Image.fromarray(rng.integers(0, 90, (6, 6, 3), np.uint8)).resize((IMAGE_SIZE, IMAGE_SIZE))
            draw = ImageDraw.Draw(image)
            for size in object_sizes(kind, rng):
                corner = rng.integers(0, IMAGE_SIZE - size + 1)
                label = int(rng.integers(NUM_CLASSES[kind]))
                draw_shape = draw.ellipse if label % 2 and kind == "many" else draw.rectangle
                draw_shape([*corner, *(corner + size - 1)], class_color(label))
                record = {"id": len(boxes) + 1, "image_id": number, "category_id": label + 1, "iscrowd": 0}
                boxes.append(record | {"bbox": [*corner.tolist(), *size.tolist()], "area": int(size.prod())})
            image.save(folder / name / f"{number}.png")
            images.append({"id": number, "file_name": f"{number}.png", "width": IMAGE_SIZE, "height": IMAGE_SIZE})
        write_split(folder, name, images, boxes, [{"id": n + 1, "name": str(n)} for n in range(NUM_CLASSES[kind])])
    return folder


def copy_eight_images(source: Path, folder: Path) -> Path:
    """Write eight training images of `source` to `folder` as both splits, and return the folder."""
    coco = json.loads((source / "annotations" / "instances_train.json").read_text())
    images = coco["images"][:8]
    boxes = [box for box in coco["annotations"] if box["image_id"] in {image["id"] for image in images}]
    for name in ("train", "val"):
        (folder / name).mkdir(parents=True)
        for image in images:
            shutil.copy(source / "train" / image["file_name"], folder / name)
        write_split(folder, name, images, boxes, coco["categories"])
    return folder


def crop_closeups(source: Path, folder: Path) -> Path:
    """Write crops of single objects of the dataset `source` to `folder`, and return the folder."""
    rng = np.random.default_rng(0)
    for name, count in (("train", 200), ("val", 100)):
        dataset = efficientdet.CocoDataset(source, name)
        images = []
        boxes = []
        crops = [crop for sample in dataset for crop in single_object_crops(sample, rng)]
        (folder / name).mkdir(parents=True)
        for number, crop_index in enumerate(rng.permutation(len(crops))[:count], 1):
            pixels, box, label = crops[crop_index]
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
            images.append({"id": number, "file_name": f"{number}.png", "width": pixels.shape[1], "height": len(pixels)})
            record = {"id": number, "image_id": number, "category_id": label + 1, "iscrowd": 0}
            boxes.append(record | {"bbox": box, "area": box[2] * box[3]})
        write_split(folder, name, images, boxes, [{"id": n, "name": c} for n, c in enumerate(dataset.classes, 1)])
    return folder


def single_object_crops(sample: Sample, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, list[float], int]]:
    """Yield the pixels, xywh box and label of each crop of `sample` that shows under a third of every other object."""
    for box, label in zip(sample.boxes, sample.labels, strict=True):
        size = box[2:] - box[:2]
        top_left = np.maximum(box[:2] - size * rng.uniform(0, 0.4, 2), 0).astype(int)
        bottom_right = np.ceil(np.minimum(box[2:] + size * rng.uniform(0, 0.4, 2), sample.size)).astype(int)
        visible_areas = (
            (np.minimum(sample.boxes[:, 2:], bottom_right) - np.maximum(sample.boxes[:, :2], top_left)).clip(0).prod(1)
        )
        if size.min() >= 32 and (visible_areas > (sample.boxes[:, 2:] - sample.boxes[:, :2]).prod(1) / 3).sum() == 1:
            yield (
                sample.image[top_left[1] : bottom_right[1], top_left[0] : bottom_right[0]],
                [*(box[:2] - top_left).tolist(), *size.tolist()],
                int(label),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="|".join(NUM_CLASSES))
    parser.add_argument("--overfit", type=Path, metavar="DIR")
    parser.add_argument("--closeups", type=Path, metavar="DIR")
    parser.add_argument("--keep", type=Path, metavar="DIR")
    args = parser.parse_args()
    tune_memory()
    log.setLevel("WARNING")
    with tempfile.TemporaryDirectory() as scratch:
        root = args.keep or Path(scratch)
        jobs = [
            (generate_dataset(kind, root / kind), {"image_size": IMAGE_SIZE, "num_epochs": 12}) for kind in args.kinds
        ]
        if args.closeups:
            jobs.append((crop_closeups(args.closeups, root / "closeups"), {"image_size": IMAGE_SIZE, "num_epochs": 12}))
        if args.overfit:
            settings = {"image_size": "256x192", "num_epochs": 120, "augment": "none"}
            jobs.append((copy_eight_images(args.overfit, root / "eight images"), settings))
        rows = [("", "mAP50-95", "mAP50")]
        for data, settings in () if args.keep else jobs:
            last = efficientdet.train(data=data, saved_path=root / "logs", **COMMON_SETTINGS, **settings).metrics[-1]
            rows.append((data.name, f"{last['AP']:.3f}", f"{last['AP50']:.3f}"))
    print(format_table(rows))


if __name__ == "__main__":
    main()
