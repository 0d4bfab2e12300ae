"""Writing a changed copy of a dataset, or a part of one, for the scripts in this folder."""

import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from efficientdet import CocoDataset
from efficientdet.data.index.dataset_index import Split
from efficientdet.data.transforms import Sample
from efficientdet.evaluation.results import to_xywh


def write_dataset(folder: Path, source: Path, change: Callable[[CocoDataset], Iterable[Sample]]) -> Path:
    """Write the samples that `change` makes of each split of `source` to `folder`, in COCO format. Return `folder`."""
    (folder / "annotations").mkdir(parents=True)
    for name in ("train", "val"):
        (folder / name).mkdir()
        dataset = CocoDataset(source, name)
        images = []
        annotations = []
        for number, sample in enumerate(change(dataset)):
            Image.fromarray(sample.image).save(folder / name / f"{number}.png", compress_level=1)
            images.append({"id": number, "file_name": f"{number}.png"})
            for (x1, y1, x2, y2), label in zip(sample.boxes.tolist(), sample.labels.tolist(), strict=True):
                annotations.append({"image_id": number, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]})
        categories = [{"id": label, "name": class_name} for label, class_name in enumerate(dataset.classes)]
        coco = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "annotations" / f"instances_{name}.json").write_text(json.dumps(coco))
    return folder


def write_split(split: Split, classes: tuple[str, ...], folder: Path, labels: list[int] | None = None) -> None:
    """Write `split` into the COCO dataset in `folder`. With `labels`, the dataset has only those of `classes`."""
    labels = labels or list(range(len(classes)))
    split = split.select_boxes(np.isin(split.labels, labels))
    (folder / split.name).mkdir(parents=True, exist_ok=True)
    (folder / "annotations").mkdir(exist_ok=True)
    images = []
    for image, (width, height) in enumerate(split.sizes.tolist()):
        file = shutil.copy(split.path(image), folder / split.name / f"{image}{split.path(image).suffix}")
        images.append({"id": image, "file_name": Path(file).name, "width": width, "height": height})
    columns = (split.box_image_indices(), split.labels, to_xywh(split.boxes), split.crowd)
    annotations = [
        {"id": row, "image_id": image, "category_id": label, "bbox": box, "iscrowd": int(crowd)}
        for row, (image, label, box, crowd) in enumerate(zip(*(each.tolist() for each in columns), strict=True), 1)
    ]
    categories = [{"id": label, "name": classes[label]} for label in labels]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations" / f"instances_{split.name}.json").write_text(json.dumps(coco))
