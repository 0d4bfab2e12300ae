"""Run the quick commands, and collect the keys, tags and file names that they write."""

import json
import shutil

import yaml
from PIL import Image

from tests.inference.media import write_video
from tests.release.snapshot import file_names, key_paths, tensorboard_tags
from tests.support import TINY_BACKBONE, cli

TINY_MODEL = ["--backbone", TINY_BACKBONE, "--pretrained", "none", "--image_size", 64, "--device", "cpu"]


def json_keys(*arguments, status=0):
    outcome = cli(*arguments, "--json")
    assert outcome.returncode == status, outcome.stderr
    return key_paths(json.loads(outcome.stdout))


def file_keys(file):
    return key_paths(json.loads(file.read_text(encoding="utf-8")))


def train(data, weights, folder):
    printed = json_keys("train", "--data", data, *TINY_MODEL, "--num_epochs", 1, "--debug", "--output", folder)
    return {
        "train --json": printed,
        "train files": file_names(folder),
        "train metrics.jsonl": key_paths(json.loads((folder / "metrics.jsonl").read_text().splitlines()[0])),
        "train config.yaml": key_paths(yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8"))),
        "train TensorBoard tags": tensorboard_tags(folder / "tensorboard"),
    }


def evaluate(data, weights, folder):
    # With one detection per image some objects are missed, so `worst_images` has entries.
    common = ["eval", "--data", data, "--max_detections", 1]
    printed = json_keys(*common, "-w", weights, "--output", folder)
    return {
        "eval --json": printed,
        "eval files": file_names(folder),
        "eval metrics.json": file_keys(folder / "metrics.json"),
        "eval detections.json": file_keys(folder / "detections.json"),
        "eval --results --json": json_keys(*common, "--results", folder / "detections.json"),
    }


def check(data, weights, folder):
    # A duplicate image guarantees an entry in `problems`.
    copy = shutil.copytree(data, folder / "data")
    shutil.copy(min((copy / "train").iterdir()), min((copy / "val").iterdir()))
    return {
        "check --json": json_keys("check", "--data", copy, "--output", folder / "report"),
        "check -w --json": json_keys("check", "--data", copy, "-w", weights),
        "check files": file_names(folder / "report"),
        "check --json when refused": json_keys("check", "--data", folder / "missing", status=2),
    }


def predict(data, weights, folder):
    with Image.open(min((data / "val").iterdir())) as image:
        image.save(folder / "image.png")
        write_video(folder / "video.mp4", [image.convert("RGB")] * 2)
    sources = [folder / "image.png", folder / "video.mp4"]
    output = folder / "output"
    flags = ["--threshold", 0, "--coco", "--yolo", "--output", output]
    return {
        "predict --json": json_keys("predict", "-w", weights, *sources, *flags),
        "predict files": file_names(output),
        "predict predictions.json": file_keys(output / "predictions.json"),
        "predict annotations.coco.json": file_keys(output / "annotations.coco.json"),
    }


def benchmark(data, weights, folder):
    return {
        "benchmark --json": json_keys("benchmark", "--data", data, *TINY_MODEL, "--batch_size", 2, "--steps", 2),
        "benchmark -w --json": json_keys("benchmark", "-w", weights, "--steps", 1),
    }


def compare(data, weights, folder):
    return {"compare --json": json_keys("compare", weights, weights.with_name("last.pth"), "--data", data)}


# Each takes a dataset, a trained checkpoint and an empty folder.
QUICK_COMMANDS = {
    "train": train,
    "eval": evaluate,
    "check": check,
    "predict": predict,
    "benchmark": benchmark,
    "compare": compare,
}
