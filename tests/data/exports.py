"""One small random dataset, and writers that export it as each labeling tool does."""

import csv
import io
import json
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from xml.sax.saxutils import escape, quoteattr

import numpy as np
import yaml
from PIL import Image

from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset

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


def per_split(root, dataset, file, images, to_text):
    """`file` and `images` are patterns over the split's name. `to_text(examples)` gives the file's contents."""
    for split, examples in dataset.items():
        save_all(examples, root / images.format(split))
        write_spelled(root / file.format(split), to_text(examples))
    return root


def per_image(root, dataset, labels, images, to_document):
    for split, examples in dataset.items():
        save_all(examples, root / images.format(split))
        for example in examples:
            write(root / labels.format(split) / f"{example.stem}.json", json.dumps(to_document(example)))
    return root


def labelme_document(example, folder=""):
    shapes = [
        {"label": name, "points": [[x2, y1], [x1, y2]], "group_id": None, "shape_type": "rectangle", "flags": {}}
        for name, x1, y1, x2, y2 in example.objects
    ]
    size = {"imageHeight": example.size[1], "imageWidth": example.size[0]}
    return {"version": "5.5.0", "shapes": shapes, "imagePath": folder + example.name, "imageData": None} | size


def labelme(root, dataset):
    return per_image(root, dataset, "{}", "{}", labelme_document)


def cvat_text(body, kind="task", meta="", classes=CLASSES):
    labels = "".join(f"<label><name>{escape(name)}</name><type>any</type></label>" for name in classes)
    meta = f"<meta><{kind}>{meta}<labels>{labels}</labels></{kind}></meta>"
    return (
        f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n{meta}\n{body}</annotations>'
    )


def cvat_images_body(examples, attributes=""):
    return "".join(
        f'<image id="{number}" name="{each.name}" width="{each.size[0]}" height="{each.size[1]}"{attributes}>\n'
        + "".join(
            f'<box label={quoteattr(name)} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}" z_order="0"></box>\n'
            for name, x1, y1, x2, y2 in each.objects
        )
        + "</image>\n"
        for number, each in enumerate(examples)
    )


def cvat_images(root, dataset):
    return per_split(root, dataset, "{}/annotations.xml", "{}/images", lambda p: cvat_text(cvat_images_body(p)))


def cvat_project(root, dataset):
    body = ""
    for subset, examples in renamed(dataset, "Train", "Validation").items():
        save_all(examples, root / "images" / subset)
        body += cvat_images_body(examples, f' subset="{subset}"')
    return write(root / "annotations.xml", cvat_text(body, "project")).parent


def as_frames(dataset):
    return {
        split: [replace(each, name=f"frame_{number:06}.PNG") for number, each in enumerate(examples)]
        for split, examples in dataset.items()
    }


def cvat_video_text(frames):
    """Each object is a track that leaves on the next frame."""
    tracks = "".join(
        f"<track label={quoteattr(name)}>"
        + "".join(
            f'<box frame="{number + outside}" outside="{outside}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>'
            for outside in (0, 1)
        )
        + "</track>\n"
        for number, frame in enumerate(frames)
        for name, x1, y1, x2, y2 in frame.objects
    )
    return cvat_text(tracks, meta=f"<size>{len(frames)}</size><start_frame>0</start_frame>")


def cvat_video(root, dataset):
    """The frames have CVAT's names, so this gives `as_frames(dataset)`."""
    return per_split(root, as_frames(dataset), "{}/annotations.xml", "{}/images", cvat_video_text)


def cvat_video_project(root, videos, folder="images/{subset}", numbered_through=True):
    """`videos` has (subset, start frame, step, frames) for each task. Returns the frames under their new names."""
    tasks, tracks = "", ""
    offsets = {}
    named = []
    for task, (subset, start, step, frames) in enumerate(videos):
        offset = offsets.get(subset, 0)
        offsets[subset] = offset + start + step * len(frames)
        tasks += (
            f"<task><id>{task}</id><name>clip {task}.mp4</name><size>{len(frames)}</size><subset>{subset}</subset>"
            f"<start_frame>{start}</start_frame><stop_frame>{start + step * (len(frames) - 1)}</stop_frame>"
            f"<frame_filter>step={step}</frame_filter></task>"
        )
        for position, frame in enumerate(frames):
            number = offset + start + step * position
            named.append(replace(frame, name=f"frame_{number if numbered_through else number - offset:06}.PNG"))
            named[-1].save(root / folder.format(subset=subset, task=task))
            for name, x1, y1, x2, y2 in frame.objects:
                box = f'xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>'
                tracks += (
                    f'<track label={quoteattr(name)} task_id="{task}" subset="{subset}"><box frame="{number}" {box}'
                )
                tracks += f'<box frame="{number + step}" outside="1" {box}</track>\n'
    write(root / "annotations.xml", cvat_text(tracks, "project", f"<tasks>{tasks}</tasks>"))
    return named


def label_studio_tasks(examples, minimal=False):
    tasks = []
    for number, example in enumerate(examples, 1):
        size = {"original_width": example.size[0], "original_height": example.size[1]}
        values = []
        for name, x1, y1, x2, y2 in example.objects:
            percent = np.array([x1, y1, x2 - x1, y2 - y1]) / np.tile(example.size, 2) * 100
            values.append(dict(zip(("x", "y", "width", "height"), percent.tolist(), strict=True)))
            values[-1] |= {"rotation": 0, "rectanglelabels": [name]}
        data = {"image": f"/data/upload/7/0a1b2c3d-{example.name}"}
        result = [
            {"id": f"r{position}", "type": "rectanglelabels", "from_name": "label", "value": value} | size
            for position, value in enumerate(values)
        ]
        if minimal:
            tasks.append(data | {"id": number, "label": [value | size for value in values], "annotation_id": number})
        else:
            tasks.append({"id": number, "annotations": [{"result": result, "was_cancelled": False}], "data": data})
    return tasks


def label_studio(root, dataset, minimal=False):
    return per_split(root, dataset, "{}.json", "images", lambda p: json.dumps(label_studio_tasks(p, minimal)))


def createml_entries(examples, image_key="image", boxes_key="annotations"):
    return [
        {
            image_key: example.name,
            boxes_key: [
                {"label": n, "coordinates": {"x": (a + c) / 2, "y": (b + d) / 2, "width": c - a, "height": d - b}}
                for n, a, b, c, d in example.objects
            ],
        }
        for example in examples
    ]


def createml(root, dataset, file="{}/_annotations.createml.json", *keys):
    return per_split(root, dataset, file, "{}", lambda examples: json.dumps(createml_entries(examples, *keys)))


def hugging_face_text(examples, folder=""):
    lines = []
    for example in examples:
        boxes = [[x1, y1, x2 - x1, y2 - y1] for _, x1, y1, x2, y2 in example.objects]
        objects = {"bbox": boxes, "categories": [CLASSES.index(name) for name, *_ in example.objects]}
        lines.append(json.dumps({"file_name": folder + example.name, "objects": objects}) + "\n")
    return "".join(lines)


def hugging_face(root, dataset, one_file=False):
    labels = {"name": "categories", "sequence": {"class_label": {"names": {str(n): c for n, c in enumerate(CLASSES)}}}}
    card = {"dataset_info": {"features": [{"name": "objects", "struct": [labels]}]}}
    write(root / "README.md", f"---\n{yaml.safe_dump(card)}---\n# Cats\n")
    per_split(root, dataset, "{}/metadata.jsonl", "{}", hugging_face_text)
    if one_file:
        for split in dataset:
            (root / split / "metadata.jsonl").unlink()
        write(root / "metadata.jsonl", "".join(hugging_face_text(dataset[split], f"{split}/") for split in dataset))
    return root


def csv_text(examples, header, cells=None, delimiter=",", with_header=True):
    """`cells` names the value of each column, by default as `header` does. A background image has an empty row."""
    rows = [header.split(",")] if with_header else []
    for example in examples:
        width, height = example.size
        of_image = {"filename": example.name, "stem": example.stem, "width": width, "height": height}
        for name, x1, y1, x2, y2 in example.objects or [(None, 0, 0, 0, 0)]:
            of_box = {"class": name, "mid": f"/m/0{CLASSES.index(name)}" if name in CLASSES else "", "zero": 0}
            of_box |= {"xmin": x1, "ymin": y1, "xmax": x2, "ymax": y2, "w": x2 - x1, "h": y2 - y1}
            of_box |= {"cx": (x1 + x2) / 2, "cy": (y1 + y2) / 2, "bbox": str([x1, y1, x2 - x1, y2 - y1])}
            of_box |= {f"{key}%": of_box[key] / width for key in ("xmin", "xmax", "cx", "w")}
            of_box |= {f"{key}%": of_box[key] / height for key in ("ymin", "ymax", "cy", "h")}
            values = of_image | (of_box if name else {})
            rows.append([values.get(key, "") for key in (cells or header).split(",")])
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


TENSORFLOW_COLUMNS = "filename,width,height,class,xmin,ymin,xmax,ymax"


def csv_table(root, dataset, header=TENSORFLOW_COLUMNS, cells=None, file="{}/_annotations.csv", **options):
    return per_split(root, dataset, file, "{}", lambda examples: csv_text(examples, header, cells, **options))


def open_images(root, dataset):
    write(root / "class-descriptions-boxable.csv", "".join(f"/m/0{n},{name}\n" for n, name in enumerate(CLASSES)))
    header = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf"
    cells = "stem,zero,mid,zero,xmin%,xmax%,ymin%,ymax%,zero"
    return csv_table(root, renamed(dataset, "train", "validation"), header, cells, "{}-annotations-bbox.csv")


def spreadsheet(root, dataset):
    """One sheet with a title and a split column, as Excel saves it in German."""
    text = "My boxes;;;;;;\r\n;;;;;;\r\nSplit;Image Name;Label;Left (px);Top (px);Width (px);Height (px)\r\n"
    for split, examples in dataset.items():
        save_all(examples, root / "photos")
        for example in examples:
            for name, x1, y1, x2, y2 in example.objects:
                numbers = f"{x1};{y1};{x2 - x1};{y2 - y1}".replace(".", ",")
                text += f"{split};{example.name};{name};{numbers}\r\n"
            text += "" if example.objects else f"{split};{example.name};;;;;\r\n"
    return write(root / "Boxes.csv", text, "utf-8-sig").parent


def darknet_data(root, dataset):
    """As the tutorials leave it: the validation images are in test/, and Darknet's own files are still there."""
    for folder, examples in renamed(dataset, "obj", "test").items():
        yolo_bare(root / "data", {folder: examples}, folder, folder)
        write(root / f"data/{folder} list.txt", "".join(f"data/{folder}/{example.name}\n" for example in examples))
    (root / "data/classes.txt").rename(root / "data/mine.names")
    write(root / "data/coco.names", "person\ncat\n")
    write(root / "data/older.names", "\n".join(CLASSES[:2]))
    write(root / "cfg/coco.data", "classes= 80\ntrain = /home/them/coco/trainvalno5k.txt\nnames = data/coco.names\n")
    lists = "train  = data/obj list.txt\r\nvalid  = data/test list.txt\r\n#valid = data/old.txt\r\n"
    write(root / "cfg/mine.data", f"classes= 4\r\n{lists}names = data/mine.names\r\nbackup = backup/\r\neval=coco")
    return root


def model_maker(root, dataset, row="{set},{name},{label},{x1},{y1},,,{x2},{y2},,", folder="images/"):
    text = ""
    for split, examples in dataset.items():
        save_all(examples, root / "images")
        for example in examples:
            image = {"set": {"train": "TRAINING", "val": "VALIDATION"}.get(split, "UNASSIGNED")}
            image["name"] = folder + example.name
            for name, *box in example.objects:
                corners = dict(zip(("x1", "y1", "x2", "y2"), np.divide(box, example.size * 2).tolist(), strict=True))
                text += row.format(label=name, **image, **corners) + "\n"
            text += "" if example.objects else row.format(label="", x1="", y1="", x2="", y2="", **image) + "\n"
    return write(root / "boxes.csv", text).parent


def text_labels(root, dataset, images, labels, row, header=""):
    for split, examples in dataset.items():
        save_all(examples, root / images.format(split))
        for example in examples:
            rows = "".join(row.format(*each) + "\n" for each in example.objects)
            write(root / labels.format(split) / f"{example.stem}.txt", header + rows)
    return root


KITTI_ROW = "{0} 0.00 1 -1.58 {1} {2} {3} {4} 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59"
DOTA_ROW = "{1} {2} {3} {2} {3} {4} {1} {4} {0} 0"


def kitti(root, dataset):
    """As KITTI itself: a second camera, calibration files, unlabeled test images of the same names, and lists."""
    for split, examples in dataset.items():
        write(root / f"ImageSets/{split}.txt", "".join(f"{example.stem}\n" for example in examples))
        for folder in ("training/image_3", "testing/image_2"):
            save_all([replace(example, size=(30, 30)) for example in examples], root / folder)
        for example in examples:
            write(root / f"training/calib/{example.stem}.txt", "P0: 7.07e+02 0 6.04e+02 0 0 7.07e+02 1.8e+02 0 0 0 1 0")
    return text_labels(root, dataset, "training/image_2", "training/label_2", KITTI_ROW)


def dota(root, dataset):
    return text_labels(root, dataset, "{}/images", "{}/labelTxt", DOTA_ROW, "imagesource:GoogleEarth\ngsd:0.146\n")


def roboflow_dota(root, dataset):
    write(
        root / "data.yaml",
        yaml.safe_dump({"train": "../train/images", "val": "../valid/images", "names": list(CLASSES)}),
    )
    return text_labels(root, renamed(dataset, "train", "valid"), "{}/images", "{}/labelTxt", DOTA_ROW)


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
    "labelme": labelme,
    "labelme, own folder": lambda r, d: per_image(
        r, d, "json/{}", "photos", lambda p: labelme_document(p, "..\\..\\photos\\")
    ),
    "cvat xml": cvat_images,
    "cvat xml, project": cvat_project,
    "label studio json": label_studio,
    "label studio json-min": lambda r, d: label_studio(r, d, minimal=True),
    "createml, roboflow": createml,
    "createml, apple": lambda r, d: createml(r, d, "{}/annotations.json", "imagefilename", "annotation"),
    "createml, labelimg": lambda r, d: per_image(r, d, "{}", "{}", lambda p: createml_entries([p])),
    "hugging face": hugging_face,
    "hugging face, one file": lambda r, d: hugging_face(r, d, one_file=True),
    "csv, roboflow": csv_table,
    "csv, tensorflow": lambda r, d: csv_table(r, d, file="data/{}_labels.csv"),
    "csv, retinanet": lambda r, d: csv_table(r, d, "filename,xmin,ymin,xmax,ymax,class", with_header=False),
    "csv, open images": open_images,
    "csv, kaggle": lambda r, d: csv_table(
        r, d, "image_id,width,height,bbox,label", "stem,width,height,bbox,class", "{}.csv"
    ),
    "csv, makesense": lambda r, d: csv_table(
        r, d, "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height",
        "class,xmin,ymin,w,h,filename,width,height",
    ),
    "csv, normalized centers": lambda r, d: csv_table(
        r, d, "file,label,x_center,y_center,width,height", "filename,class,cx%,cy%,w%,h%", "{}.tsv", delimiter="\t"
    ),
    "csv, spreadsheet": spreadsheet,
    "csv, four corners": lambda r, d: csv_table(
        r, d, "file,label,x1,y1,x2,y2,x3,y3,x4,y4", "filename,class,xmin,ymin,xmax,ymin,xmax,ymax,xmin,ymax"
    ),
    "darknet, obj.data": darknet_data,
    "model maker": model_maker,
    "automl": lambda r, d: model_maker(r, d, "{set},{name},{label},{x1},{y1},{x2},{y1},{x2},{y2},{x1},{y2}", "gs://a/b/"),
    "automl, with a header": lambda r, d: csv_table(
        r, d, "path,label,x_min,y_min,x_max,y_min,x_max,y_max,x_min,y_max", "filename,class,xmin%,ymin%,,,xmax%,ymax%,,"
    ),
    "kitti": kitti,
    "kitti, tao": lambda r, d: text_labels(r, d, "{}/images", "{}/labels", "{0} 0 0 0 {1} {2} {3} {4}" + " 0" * 7),
    "kitti, cvat": lambda r, d: text_labels(
        r, renamed(d, "Train", "Val"), "{}/image_2", "{}/label_2", "{0} 0.0 0 -1 {1} {2} {3} {4}" + " -1" * 7 + " 1.0"
    ),
    "dota": dota,
    "dota, roboflow": roboflow_dota,
    "dota, with commas": lambda r, d: text_labels(r, d, "images/{}", "labels/{}", DOTA_ROW.replace(" ", ", ")),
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
    "labelme": lambda r, d: labelme(r, merged(d)),
    "cvat xml": lambda r, d: cvat_images(r, merged(d)),
    "label studio json": lambda r, d: label_studio(r, merged(d)),
    "createml": lambda r, d: createml(r, merged(d)),
    "hugging face": lambda r, d: hugging_face(r, merged(d)),
    "csv": lambda r, d: csv_table(r, merged(d)),
    "model maker": lambda r, d: model_maker(r, merged(d)),
    "model maker, no sets": lambda r, d: model_maker(r, merged(d), "{name},{label},{x1},{y1},,,{x2},{y2}"),
    "kitti": lambda r, d: text_labels(r, merged(d), "data", "labels", KITTI_ROW),
    "dota": lambda r, d: dota(r, merged(d)),
    "csv, empty val": with_empty_val(csv_table),
    "csv, beside a yaml": lambda r, d: write(csv_table(r, merged(d)) / "data.yaml", "train: default\nnames: [cat]"),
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
