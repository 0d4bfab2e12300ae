"""The files of each stored format as text, with shapes in place of tensors, from which the tests build them again.

After raising a format's version, add its listing with `python -m tests.formats.listings tests/formats/N.yml`.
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
from efficientdet.inference.backends import export_metadata
from efficientdet.weights.checkpoint import load_checkpoint
from tests.support import TINY_BACKBONE

FOLDER = "FOLDER"  # stands for the folder that holds the dataset and the run
PICTURE = (np.arange(48 * 64 * 3).reshape(48, 64, 3) ** 2 // 97 % 256).astype(np.uint8)


def write_dataset(folder):
    """The same for ever, because a run stores its data's fingerprint."""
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
            Image.fromarray(PICTURE).save(folder / split / image["file_name"])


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
    found = efficientdet.load(weights, device="cpu").predict(PICTURE, threshold=0)
    return np.column_stack([found.boxes, found.scores, found.labels])[:3]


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
    kind, *sides = value.removeprefix("torch.").split()
    if kind == "uint8":
        return torch.Generator().manual_seed(0).get_state()
    return torch.tensor(_values(name, [int(side) for side in sides]), dtype=getattr(torch, kind))


def _values(name, shape):
    """They follow from the name alone, and are of a size that carries a picture's signal through the network."""
    if not shape:
        return 1
    noise = np.sin(np.arange(math.prod(shape)) ** 2 + zlib.crc32(name.encode()) % 1000).reshape(shape)
    if name.endswith(("bias", "running_mean", "exp_avg")):
        return noise / 10
    return 1 + noise / 3 if len(shape) == 1 or name == "exp_avg_sq" else noise * (2.5 / noise[0].size) ** 0.5


def _todays_listing():
    write_dataset(Path("pets"))
    settings = {"backbone": TINY_BACKBONE, "pretrained": "none", "image_size": 64, "batch_size": 2, "device": "cpu"}
    for _ in range(3):  # a step each, so that the run has been validated and stops in the middle of its second epoch
        run = efficientdet.train(data="pets", output="run", resume=True, max_time=0.001, val_interval=1, **settings)
    stored = {file.name: torch.load(file, weights_only=True) for file in (run.best, run.last)}
    listing = {
        "texts": {name: (run.folder / name).read_text(encoding="utf-8") for name in ("config.yaml", "metrics.jsonl")},
        "export": export_metadata(load_checkpoint(run.best).spec),
        "checkpoints": without_tensors(stored),
    }
    write_run(listing, run.folder)
    return {"detections": best_detections(run.best).round(5).tolist(), **listing}


def _as_block(dumper, text):
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


if __name__ == "__main__":
    yaml.add_representer(str, _as_block)
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        written = yaml.dump(_todays_listing(), sort_keys=False, default_flow_style=None, width=110)
        written = written.replace(str(Path.cwd()), FOLDER).replace(f".{socket.gethostname()}.", ".host.")
        os.chdir(target.parent)
    target.write_text(f"# Written by listings.py. Do not edit.\n{written}", encoding="utf-8")
