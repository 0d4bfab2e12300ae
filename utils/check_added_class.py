"""Measure whether a class that is added with a second source fires on images that have none.

    python utils/check_added_class.py datasets/aquarium --name starfish

The dataset has Roboflow's COCO layout. Source A is 40% of its images, without the class. Source B has all classes, and
every image that shows the class. A model of A is fine-tuned on both, with the default and with --partial_labels False.
pycocotools scores the last epoch on the fully labeled validation split. The precision, and the detections in the unused
training images, which do not show the class, are at the model's own score threshold.
"""

import argparse
import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import efficientdet
from efficientdet.common.console import format_table, log
from efficientdet.common.system import tune_memory

ANNOTATIONS = "_annotations.coco.json"
SHARE_OF_A = 180 / 448
SHARE_OF_B = 16 / 448  # beside the images that show the class


def write_split(source: Path, split: str, folder: Path, coco: dict, rows: list[int], class_ids: set[int]) -> None:
    """Copy the images `rows` of `coco` from `folder` to `source`, with only the classes `class_ids`."""
    images = [coco["images"][row] for row in sorted(rows)]
    (source / split).mkdir(parents=True)
    (source / "annotations").mkdir(exist_ok=True)
    for image in images:
        shutil.copy(folder / image["file_name"], source / split)
    ids = {image["id"] for image in images}
    document = {
        "images": images,
        "categories": [each for each in coco["categories"] if each["id"] in class_ids],
        "annotations": [
            box for box in coco["annotations"] if box["image_id"] in ids and box["category_id"] in class_ids
        ],
    }
    (source / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))


def write_sources(data: Path, name: str, output: Path) -> None:
    """Divide `data` into the sources A, B and rest in `output`. Only B shows the class `name`."""
    for split, folder in (("train", data / "train"), ("val", data / "valid")):
        coco = json.loads((folder / ANNOTATIONS).read_text())
        class_ids = {box["category_id"] for box in coco["annotations"]}
        (added,) = (each["id"] for each in coco["categories"] if each["name"] == name)
        shown_in = {box["image_id"] for box in coco["annotations"] if box["category_id"] == added}
        shows = np.array([image["id"] in shown_in for image in coco["images"]])
        others = np.random.default_rng(0).permutation(np.flatnonzero(~shows)).tolist()
        end_a = round(SHARE_OF_A * len(shows))
        end_b = end_a + round(SHARE_OF_B * len(shows))
        write_split(output / "A", split, folder, coco, others[:end_a], class_ids - {added})
        write_split(output / "B", split, folder, coco, [*np.flatnonzero(shows), *others[end_a:end_b]], class_ids)
        write_split(output / "rest", split, folder, coco, others[end_b:], class_ids)


def score(detector: efficientdet.Detector, folder: Path, name: str) -> tuple[float, float]:
    """Return the mAP50-95 of `detector` on the split in `folder`, and its precision for the class `name`."""
    truth = COCO(folder / ANNOTATIONS)
    for annotation in truth.dataset["annotations"]:
        annotation["id"] += 1  # pycocotools takes a match with id 0 for no match.
    truth.createIndex()
    ids = {each["name"]: each["id"] for each in truth.dataset["categories"]}
    images = truth.dataset["images"]
    results = detector.predict([folder / image["file_name"] for image in images], threshold=0.001)
    rows = [
        [image["id"], *box[:2], *(box[2:] - box[:2]), confidence, ids[label]]
        for image, result in zip(images, results, strict=True)
        for box, confidence, label in zip(result.boxes, result.scores, result.names, strict=True)
    ]
    evaluation = COCOeval(truth, truth.loadRes(np.array(rows)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    matches = [
        each["dtMatches"][0][np.array(each["dtScores"]) >= detector.threshold] > 0
        for each in evaluation.evalImgs
        if each and each["category_id"] == ids[name] and each["aRng"] == evaluation.params.areaRng[0]
    ]
    return evaluation.stats[0], np.concatenate(matches).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--name", default="starfish", help="The class that is added.")
    parser.add_argument("--model", default="lite0")
    parser.add_argument("--image_size", default=192)
    parser.add_argument("--batch_size", default=8)
    parser.add_argument("--num_epochs", default=12)
    parser.add_argument("--seed", default=0, help="The seed of training. It does not change the sources.")
    settings = vars(parser.parse_args())
    data, name = settings.pop("data"), settings.pop("name")
    settings["val_interval"] = 1000  # Only the last epoch is scored.
    tune_memory()
    log.setLevel("ERROR")
    rows = [["", "mAP50-95", f"precision of {name}", "detections where there is none"]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_sources(data, name, folder)
        first = efficientdet.train(data=folder / "A", pretrained="imagenet", output=folder / "first", **settings)
        settings |= {"data": [folder / "A", folder / "B"], "load_weights": first.last}
        for title, partial_labels in (("default", None), ("--partial_labels False", False)):
            run = efficientdet.train(output=folder / f"run{len(rows)}", partial_labels=partial_labels, **settings)
            detector = efficientdet.load(run.last)
            with contextlib.redirect_stdout(io.StringIO()):
                ap, precision = score(detector, data / "valid", name)
            unused = detector.predict(sorted((folder / "rest/train").iterdir()))
            rows.append([title, f"{ap:.3f}", f"{precision:.2f}", str(sum(each.names.count(name) for each in unused))])
    print(format_table(rows))


if __name__ == "__main__":
    main()
