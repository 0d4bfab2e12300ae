"""Writing a changed copy of a dataset, for the scripts in this folder."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image

from efficientdet import CocoDataset
from efficientdet.data.transforms import Sample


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
