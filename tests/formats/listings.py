"""Text listings of each stored format, with shapes instead of tensors. The tests rebuild the files from them.

After raising a format's version, add its listings with `python -m tests.formats.listings tests/formats/N.yml`, and the
same for `N-sources.yml`. The first is a plain run. The second uses what a plain run leaves at its default: two sources,
a held-out split, masked and renamed classes, 16-bit pixels, tiles and a time budget.
The listing of a format that has been released never changes.
"""

import json
import math
import os
import socket
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image

import efficientdet
from efficientdet.inference.export_metadata import export_metadata, to_onnx_properties
from efficientdet.weights.checkpoint import load_checkpoint
from tests.support import TINY_BACKBONE, cli

FOLDER = "FOLDER"  # stands for the folder that holds the dataset and the run
IMAGE = (np.arange(48 * 64 * 3).reshape(48, 64, 3) ** 2 // 97 % 256).astype(np.uint8)


def write_dataset(folder):
    """This dataset must never change, because a run stores the fingerprint of its data."""
    labels = {
        "images": [{"id": n, "file_name": f"{n}.png", "width": 64, "height": 48} for n in (1, 2, 3)],
        "annotations": [{"id": n, "image_id": n, "category_id": n, "bbox": [4 * n, 8, 30, 32]} for n in (1, 2, 3)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(("cat", "dog", "hen"), 1)],
    }
    (folder / "annotations").mkdir(parents=True)
    for split in ("train", "val"):
        (folder / split).mkdir()
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(labels))
        for image in labels["images"]:
            Image.fromarray(IMAGE).save(folder / split / image["file_name"])


def write_sources(folder):
    """Two sources of 16-bit images without splits, of which one lacks a class. They must never change either."""
    for source, names in {"day": ("cat", "dog"), "night": ("cat", "dog", "hen")}.items():
        (folder / source).mkdir(parents=True)
        images, annotations = [], []
        for n in range(10):
            noise = (np.arange(64 * 96).reshape(64, 96) * (n + len(names) * 10 + 1)) ** 2 // 97 % 500
            Image.fromarray((7000 + noise).astype(np.uint16)).save(folder / source / f"{source}_{n}.png")
            images.append({"id": n, "file_name": f"{source}_{n}.png", "width": 96, "height": 64})
            annotations.append({"id": n, "image_id": n, "category_id": n % len(names), "bbox": [4 * n, 8, 30, 32]})
        categories = [{"id": n, "name": name} for n, name in enumerate(names)]
        labels = {"images": images, "annotations": annotations, "categories": categories}
        (folder / source / "labels.json").write_text(json.dumps(labels))


def validation_images(weights, output):
    """Return the ids of the images that `eval` scores, which tell the split that it uses."""
    result = cli("eval", "-w", weights, "--output", output)
    assert result.returncode == 0, result.stderr
    return sorted({each["image_id"] for each in json.loads((output / "detections.json").read_text())})


def read_listing(file, folder):
    text = file.read_text(encoding="utf-8").replace(FOLDER, folder.as_posix())
    return yaml.load(text, getattr(yaml, "CFullLoader", yaml.FullLoader))


def write_run(listing, folder):
    folder.mkdir(exist_ok=True)
    for name, contents in listing["checkpoints"].items():
        torch.save(_with_tensors(contents), folder / name)
    for name, text in listing["texts"].items():
        (folder / name).write_text(text, encoding="utf-8")


def best_detections(weights):
    detections = efficientdet.load(weights, device="cpu").predict(IMAGE, threshold=0)
    return np.column_stack([detections.boxes, detections.scores, detections.labels])[:3]


def without_tensors(value, seen=None):
    """Each tensor becomes its type and shape. Equal dicts become one, which YAML then writes once."""
    seen = {} if seen is None else seen
    if isinstance(value, torch.Tensor):
        return " ".join(map(str, (value.dtype, *value.shape)))
    if not isinstance(value, dict):
        return value
    result = {key: without_tensors(item, seen) for key, item in value.items()}
    return seen.setdefault(repr(result), result)


def _with_tensors(value, name=""):
    if isinstance(value, dict):
        return {key: _with_tensors(item, str(key)) for key, item in value.items()}
    if not (isinstance(value, str) and value.startswith("torch.")):
        return value
    dtype, *shape = value.removeprefix("torch.").split()
    if dtype == "uint8":
        return torch.Generator().manual_seed(0).get_state()
    return torch.tensor(_values(name, [int(size) for size in shape]), dtype=getattr(torch, dtype))


def _values(name, shape):
    """The values depend only on `name`. Their scale lets the signal of an image pass through the network."""
    if not shape:
        return 1
    noise = np.sin(np.arange(math.prod(shape)) ** 2 + zlib.crc32(name.encode()) % 1000).reshape(shape)
    if name.endswith(("bias", "running_mean", "exp_avg")):
        return noise / 10
    return 1 + noise / 3 if len(shape) == 1 or name == "exp_avg_sq" else noise * (2.5 / noise[0].size) ** 0.5


def _train_plain(**settings):
    write_dataset(Path("pets"))
    for _ in range(3):  # One step each, so that the run is validated once and stops in the middle of epoch 2.
        run = efficientdet.train(data="pets", batch_size=2, **settings)
    return run


def _train_on_sources(**settings):
    write_sources(Path())
    settings |= {"class_map": "hen=bird", "tile": 64, "time_budget": "10h", "num_epochs": 4, "batch_size": 8}
    run = None
    while not (run and run.metrics):
        run = efficientdet.train(data=["day", "night"], **settings)
    return run


def _current_listing(train):
    settings = {"backbone": TINY_BACKBONE, "pretrained": "none", "image_size": 64, "device": "cpu"}
    run = train(output="run", resume=True, max_time=0.001, val_interval=1, **settings)
    stored = {file.name: torch.load(file, weights_only=True) for file in (run.best, run.last)}
    listing = {
        "texts": {name: (run.folder / name).read_text(encoding="utf-8") for name in ("config.yaml", "metrics.jsonl")},
        "export": to_onnx_properties(export_metadata(load_checkpoint(run.best).spec)),
        "checkpoints": without_tensors(stored),
    }
    write_run(listing, run.folder)
    listing["validation"] = validation_images(run.best, Path("eval"))
    return {"detections": best_detections(run.best).round(5).tolist(), **listing}


def _as_block(dumper, text):
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


if __name__ == "__main__":
    yaml.add_representer(str, _as_block)
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as temp_dir:
        os.chdir(temp_dir)
        train = _train_on_sources if target.stem.endswith("-sources") else _train_plain
        written = yaml.dump(_current_listing(train), sort_keys=False, default_flow_style=None, width=110)
        written = written.replace(str(Path.cwd()), FOLDER).replace(f".{socket.gethostname()}.", ".host.")
        os.chdir(target.parent)
    target.write_text(f"# Written by listings.py. Do not edit.\n{written}", encoding="utf-8")
