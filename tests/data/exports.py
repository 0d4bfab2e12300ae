"""One small random dataset, and writers that export it as each labeling tool does."""

import json
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from xml.sax.saxutils import escape

import numpy as np
import yaml
from PIL import Image

from efficientdet.config.settings import Settings
from efficientdet.data.build import load_dataset

CLASSES = ("cat", "no", "010", "猫 & <b>")


@dataclass(frozen=True)
class LabeledImage:
    name: str
    size: tuple
    objects: list  # of (class name, x1, y1, x2, y2)
    seed: int = 0

    @property
    def stem(self):
        return PurePosixPath(self.name).stem

    def save(self, folder):
        (folder / self.name).parent.mkdir(parents=True, exist_ok=True)
        noise(self.size, self.seed).save(folder / self.name)


def noise(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)).resize(size)


def random_dataset(seed=0, counts=(8, 4), classes=CLASSES):
    """train and val. Each has every class, and its last image is background."""
    rng = np.random.default_rng(seed)
    dataset = {}
    for split, count in zip(("train", "val"), counts, strict=True):
        dataset[split] = []
        for number in range(count):
            size = tuple(rng.integers(40, 100, 2).tolist())
            names = classes if number == 0 else [] if number == count - 1 else rng.choice(classes, rng.integers(1, 4))
            objects = []
            for name in names:
                corner = rng.integers(0, np.multiply(size, 4) - 48) / 4
                far = corner + rng.integers(16, 48, 2) / 4
                objects.append((str(name), *corner.tolist(), *far.tolist()))
            stem = rng.choice(["img", "Frame 1.", "снимок_", "é"])
            name = f"{stem}{split[0]}{number}{rng.choice(['.jpg', '.png', '.JPG'])}"
            dataset[split].append(LabeledImage(name, size, objects, int(rng.integers(1 << 30))))
    return dataset


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def save_all(examples, folder):
    for example in examples:
        example.save(folder)


def coco_document(examples, classes=CLASSES, first_id=1, prefix=""):
    images = []
    annotations = []
    for image_id, example in enumerate(examples, first_id):
        width, height = example.size
        images.append({"id": image_id, "file_name": prefix + example.name, "width": width, "height": height})
        for name, x1, y1, x2, y2 in example.objects:
            annotations.append(
                {
                    "id": len(annotations) + first_id,
                    "image_id": image_id,
                    "category_id": classes.index(name) + first_id,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "iscrowd": 0,
                    "segmentation": [[x1, y1, x2, y1, x2, y2]],
                }
            )
    categories = [
        {"id": number, "name": name, "supercategory": "none"} for number, name in enumerate(classes, first_id)
    ]
    return {"info": {}, "licenses": [], "images": images, "annotations": annotations, "categories": categories}


def write_coco(root, dataset, file, images, spell=None, **options):
    """`file` and `images` are patterns over the split's name. `spell(document, split)` may change the document."""
    for split, examples in dataset.items():
        document = coco_document(examples, **options)
        written = spell(document, split) if spell else None
        path = write(root / file.format(split), json.dumps(document, ensure_ascii=False))
        if isinstance(written, bytes):
            path.write_bytes(written)
        save_all(examples, root / images.format(split))
    return root


def yaed(root, dataset, spell=None, **options):
    return write_coco(root, dataset, "annotations/instances_{}.json", "{}", spell, **options)


def renamed(dataset, train, val):
    return {train: dataset["train"], val: dataset["val"]}


def merged(dataset, name="default"):
    return {name: dataset["train"] + dataset["val"]}


def roboflow(root, dataset):
    def with_parent(document, _):
        for category in document["categories"]:
            category["supercategory"] = "things"
        document["categories"].insert(0, {"id": 0, "name": "things", "supercategory": "none"})

    return write_coco(root, renamed(dataset, "train", "valid"), "{}/_annotations.coco.json", "{}", with_parent)


def voc_text(example):
    objects = "".join(
        f"\t<object>\n\t\t<name>{escape(name)}</name>\n\t\t<difficult>0</difficult>\n\t\t<bndbox><xmin>{x1}</xmin>"
        f"<ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>\n\t</object>\n"
        for name, x1, y1, x2, y2 in example.objects
    )
    size = "<size><width>{}</width><height>{}</height><depth>3</depth></size>".format(*example.size)
    return f"<annotation>\n\t<filename>{example.name}</filename>\n\t{size}\n{objects}</annotation>\n"


def voc(root, dataset, labels="Annotations", images="JPEGImages", lists="ImageSets/Main", spell=str):
    for split, examples in dataset.items():
        save_all(examples, root / images.format(split))
        for example in examples:
            write_spelled(root / labels.format(split) / f"{example.stem}.xml", spell(voc_text(example)))
        if lists:
            write(root / lists / f"{split}.txt", "".join(f"{example.stem}\r\n" for example in examples))
    return root


def write_spelled(path, content):
    write(path, "").write_bytes(content if isinstance(content, bytes) else content.encode())


def yolo_text(example, classes=CLASSES):
    width, height = example.size
    return "".join(
        f"{classes.index(name)} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} "
        f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}\n"
        for name, x1, y1, x2, y2 in example.objects
    )


def yolo(root, dataset, images="images/{}", labels="labels/{}", spell=str, **description):
    for split, examples in dataset.items():
        save_all(examples, root / images.format(split))
        for example in examples:
            write_spelled(root / labels.format(split) / f"{example.stem}.txt", spell(yolo_text(example)))
    description = {"train": "images/train", "val": "images/val", "names": dict(enumerate(CLASSES))} | description
    write(root / "data.yaml", yaml.safe_dump(description, allow_unicode=True))
    return root


def yolo_lists(root, dataset):
    for split, examples in dataset.items():
        write(root / f"{split}.txt", "".join(f"/home/me/old/images/{example.name}\n" for example in examples))
    return yolo(root, dataset, "images", "labels", train="train.txt", val="val.txt")


def yolo_bare(root, dataset, *folders):
    (yolo(root, dataset, *folders) / "data.yaml").unlink()
    write(root / "classes.txt", "\r\n".join(CLASSES) + "\r\n")
    return root


def darknet(root, dataset):
    for split, examples in renamed(dataset, "train", "valid").items():
        write(root / f"{split}.txt", "".join(f"data/obj/{example.name}\r\n" for example in examples))
    (yolo_bare(root, dataset, "obj", "obj") / "classes.txt").rename(root / "obj.names")
    return root


def roboflow_darknet(root, dataset):
    (yolo_bare(root, dataset, "{}", "{}") / "classes.txt").unlink()
    for split in dataset:
        write(root / split / "_darknet.labels", "\n".join(CLASSES))
    return root


def label_studio_yolo(root, dataset):
    write(root / "notes.json", json.dumps({"categories": coco_document([])["categories"], "info": {}}))
    return yolo_bare(root, merged(dataset), "images", "labels")


def among_labelme_files(root, dataset):
    for stem in [*range(201), *(example.stem for example in merged(dataset)["default"])]:
        write(root / "photos" / f"{stem}.json", '{"version": "5", "shapes": []}')
    return write_coco(root, dataset, "runs/{} set.json", "photos")


def voc_listed(root, dataset, file, line):
    for split, examples in dataset.items():
        write(root / file.format(split), "".join(line.format(example) + "\n" for example in examples))
    return voc(root, dataset, lists=None)


def vott(root, dataset, file="{}_{}.txt"):
    for split, examples in dataset.items():
        for tag in CLASSES[:3]:
            lines = (f"{p.name} {1 if any(each[0] == tag for each in p.objects) else -1}" for p in examples)
            write(root / "ImageSets/Main" / file.format(tag, split), "\r\n".join(lines))
    return voc(root, dataset, lists=None)


def with_empty_val(export):
    return lambda root, dataset: export(root, merged(dataset, "train") | {"val": []})


def yolo_with_empty_val(root, dataset):
    (root / "images/val").mkdir(parents=True)
    return yolo(root, merged(dataset, "train"))


def voc_beside(name, text):
    return lambda root, dataset: voc(write(root / name, text).parent, merged(dataset), lists=None)


def in_subfolders(dataset):
    return {
        split: [replace(p, name=f"day {n % 2}/{p.name}") for n, p in enumerate(ps)] for split, ps in dataset.items()
    }


# Each takes (root, dataset) and keeps the dataset's splits.
SPLIT_LAYOUTS = {
    "yaed": yaed,
    "coco": lambda r, d: yaed(r, renamed(d, "train2017", "val2017")),
    "coco, images in images/": lambda r, d: write_coco(r, d, "annotations/instances_{}.json", "images/{}"),
    "coco, one image folder": lambda r, d: write_coco(r, d, "{}.json", "images"),
    "coco, unzipped into a folder": lambda r, d: yaed(r / "export (1)", d),
    "coco, subfolders": lambda r, d: yaed(r, in_subfolders(d)),
    "roboflow": roboflow,
    "cvat": lambda r, d: write_coco(r, renamed(d, "Train", "Validation"), "annotations/instances_{}.json", "images/{}"),
    "cvat, flat": lambda r, d: write_coco(r, renamed(d, "Train", "Val"), "annotations/instances_{}.json", "images"),
    "fiftyone": lambda r, d: write_coco(r, renamed(d, "train", "validation"), "{}/labels.json", "{}/data", first_id=0),
    "via": lambda r, d: write_coco(r, d, "{}/via_export_coco.json", "{}"),
    "labelme2coco, among labelme's files": among_labelme_files,
    "voc": voc,
    "voc, lists at the top": lambda r, d: voc_listed(r, d, "{}.txt", "./JPEGImages/{0.name}"),
    "voc, lists with flags": lambda r, d: voc_listed(r, d, "ImageSets/Main/cat_{}.txt", "{0.stem}  1"),
    "vott": vott,
    "voc, devkit": lambda r, d: voc(r / "VOCdevkit" / "VOC2012", d),
    "voc, beside images": lambda r, d: voc(r, renamed(d, "train", "valid"), "{}", "{}", None),
    "voc, split folders": lambda r, d: voc(r, d, "{}/annotations", "{}/images", None),
    "yolo": yolo,
    "yolo, roboflow": lambda r, d: yolo(
        r, renamed(d, "train", "valid"), "{}/images", "{}/labels",
        train="../train/images", val="../valid/images", test="../test/images", names=list(CLASSES),
    ),
    "yolo, moved": lambda r, d: yolo(r, d, path="D:\\sets\\mine", train="images\\train", val=["images/val/"]),
    "yolo, lists": yolo_lists,
    "yolo, no yaml": yolo_bare,
    "darknet": darknet,
    "darknet, roboflow": roboflow_darknet,
}  # fmt: skip

# Each writes all the images as one set.
UNSPLIT_LAYOUTS = {
    "cvat": lambda r, d: write_coco(r, merged(d), "annotations/instances_{}.json", "images/{}"),
    "label studio": lambda r, d: write_coco(r, merged(d), "result.json", "images", first_id=0, prefix="images\\"),
    "fiftyone": lambda r, d: write_coco(r, merged(d), "labels.json", "data"),
    "labelme2coco": lambda r, d: write_coco(r, merged(d), "runs/my labels.json", "photos", prefix="C:\\me\\photos\\"),
    "train only": lambda r, d: yaed(r, merged(d, "train")),
    "voc": lambda r, d: voc(r, merged(d), lists=None),
    "voc, trainval": lambda r, d: voc(r, merged(d, "trainval")),
    "yolo": lambda r, d: yolo(r, merged(d), "images", "labels", train="images", val=None),
    "label studio, yolo": label_studio_yolo,
    "voc, beside a yaml": voc_beside("data.yaml", "train: JPEGImages\nnames: [cat]"),
    "voc, beside a log": voc_beside("train.txt", "epoch 1: loss 0.5"),
    "vott": lambda r, d: vott(r, merged(d), "{}.txt"),
    "makesense, yolo": lambda r, d: yolo_bare(r, merged(d), "photos", "labels_my-project_2024-05-01"),
    "makesense, voc": lambda r, d: voc(r, merged(d), "labels_my-project_2024-05-01", "photos", None),
    "coco, empty val": with_empty_val(yaed),
    "voc, empty val": with_empty_val(voc),
    "yolo, empty val list": with_empty_val(yolo_lists),
    "yolo, empty val folder": yolo_with_empty_val,
    "labelimg": lambda r, d: yolo_bare(r, merged(d), "", ""),
}


def opened(root, *needs, **settings):
    return load_dataset(Settings(data=root, **settings), needs or ("train", "val"))


def expected(examples):
    return {PurePosixPath(example.name).name: (example.size, sorted(example.objects)) for example in examples}


def contents(index, name):
    """In the form of `expected`. Boxes are rounded to the hundredth of a pixel."""
    split = index.splits[name]
    result = {}
    for image in range(len(split)):
        boxes, labels = split.ground_truth(image)
        rounded = boxes.astype(float).round(2).tolist()
        objects = sorted((index.classes[label], *box) for label, box in zip(labels, rounded, strict=True))
        result[split.path(image).name] = tuple(split.sizes[image].tolist()), objects
    return result


def assert_reads(root, dataset, **settings):
    index = opened(root, **settings)
    for name, examples in dataset.items():
        assert contents(index, name) == expected(examples)
    return index


def records(index, kind):
    """The records of every problem of one kind."""
    return [record for problem in index.problems if problem.kind == kind for record in problem.records]


def warnings_of(index):
    return {problem.kind for problem in index.problems if problem.severity != "note"}


def edit_json(path, change):
    document = json.loads(path.read_text(encoding="utf-8"))
    change(document)
    write(path, json.dumps(document))


def as_results(annotation_file):
    """Every annotation that is not a crowd, as a detection."""
    annotations = json.loads(annotation_file.read_text(encoding="utf-8"))["annotations"]
    keys = ("image_id", "category_id", "bbox")
    return [{key: each[key] for key in keys} | {"score": 0.9} for each in annotations if not each.get("iscrowd")]
