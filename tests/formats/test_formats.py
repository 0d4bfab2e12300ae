"""Checkpoints, run folders and exports of every release open in all later ones."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import efficientdet
from efficientdet.config.project import load_settings
from efficientdet.inference.export_metadata import EXPORT_VERSION, export_metadata, to_onnx_properties
from efficientdet.weights.checkpoint import load_checkpoint
from tests.formats.listings import (
    IMAGE,
    best_detections,
    read_listing,
    validation_images,
    without_tensors,
    write_dataset,
    write_run,
    write_sources,
)
from tests.support import cli

LISTINGS = sorted(Path(__file__).parent.glob("*.yml"), key=lambda file: file.stem)
NEWEST = max((file for file in LISTINGS if file.stem.isdecimal()), key=lambda file: int(file.stem))
FREE_FORM = ("settings", "asked", "in_file", "lengths", "random")  # their keys depend on the run or the machine


@pytest.fixture(scope="module", params=LISTINGS, ids=lambda file: file.stem)
def old(request, tmp_path_factory):
    """A listing, and the folder of the run that it lists."""
    folder = tmp_path_factory.mktemp("old")
    listing = read_listing(request.param, folder)
    write_dataset(folder / "pets")
    write_sources(folder)
    write_run(listing, folder / "run")
    return listing, folder / "run"


def write_export(path, entries):
    """A graph that always finds one dog, with this metadata."""
    arrays = {
        "boxes": np.float32([[[4, 8, 30, 32]]]),
        "scores": np.float32([[0.9]]),
        "labels": np.int64([[1]]),
        "count": np.int64([1]),
    }
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    images = onnx.helper.make_tensor_value_info("images", onnx.TensorProto.UINT8, ["batch", 64, 64, 3])
    outputs = [onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in tensors]
    nodes = [onnx.helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in tensors]
    graph = onnx.helper.make_graph(nodes, "detector", [images], outputs)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=10)
    onnx.helper.set_model_props(model, entries)
    onnx.save(model, path)
    return path


def test_an_old_checkpoint_gives_the_same_detections(old):
    listing, run = old
    np.testing.assert_allclose(best_detections(run / "best.pth"), listing["detections"], rtol=1e-4, atol=1e-3)


def test_an_old_run_resumes(old, tmp_path):
    listing, run = old
    result = cli("train", "--resume", run, "--output", tmp_path, "--max_time", 0.001, "--json")
    assert result.returncode == 0 and not re.search("has changed|new stage", result.stderr), result.stderr
    assert json.loads(result.stdout)["step"] == listing["checkpoints"]["last.pth"]["step"] + 1
    assert (tmp_path / "metrics.jsonl").read_text(encoding="utf-8") == listing["texts"]["metrics.jsonl"]
    saved = listing["checkpoints"]["last.pth"]["settings"]
    resumed = load_settings(tmp_path / "config.yaml", {})
    for key in ("share_class_weights", "progressive_freezing", "object_crop", "mixup"):  # new in format 3
        assert resumed.get(key) == (
            saved.get(key) if "progressive_freezing" in saved else 0
        )  # A ramp leaves mixup open.
    assert resumed["anchors_per_box"] == saved.get("anchors_per_box", 12)


def test_an_old_run_is_scored_on_its_own_split(old, tmp_path):
    listing, run = old
    assert validation_images(run / "best.pth", tmp_path) == listing.get("validation", [1, 2, 3])


def test_an_old_runs_settings_are_a_project(old):
    assert load_settings(old[1] / "config.yaml", {})["image_size"] == (64, 64)


def test_an_old_export_predicts(old, tmp_path):
    detections = efficientdet.load(write_export(tmp_path / "old.onnx", old[0]["export"]), device="cpu").predict(IMAGE)
    assert (detections.names, detections.boxes.tolist()) == (["dog"], [[4, 8, 30, 32]])
    assert detections.category_ids == json.loads(old[0]["export"]["category_ids"])[1:2]


def test_a_newer_export_is_refused(tmp_path):
    write_export(tmp_path / "new.onnx", {"efficientdet_export_version": str(EXPORT_VERSION + 1)})
    with pytest.raises(efficientdet.InputError, match=r"new\.onnx: written by a newer release"):
        efficientdet.load(tmp_path / "new.onnx", device="cpu")


def layout(value, path=""):
    """Keys and shapes, in order: the optimizer state is indexed by the position of each parameter."""
    if not isinstance(value, dict) or path.rpartition("/")[2] in FREE_FORM:
        return [f"{path}: {value}" if str(value).startswith("torch.") or path.endswith("_version") else path]
    return [line for key, item in value.items() for line in layout(item, f"{path}/{key}")]


def test_the_current_format_has_a_listing(trained_run, tmp_path):
    """If this fails, the layout has changed: raise its version, migrate the old one, and add a listing."""
    newest = read_listing(NEWEST, tmp_path)
    for name, listed in newest["checkpoints"].items():
        assert layout(without_tensors(torch.load(trained_run.folder / name, weights_only=True))) == layout(listed)
    assert layout(to_onnx_properties(export_metadata(load_checkpoint(trained_run.best).spec))) == layout(
        newest["export"]
    )
