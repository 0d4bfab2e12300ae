import json
import shutil

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

import efficientdet
from efficientdet.weights.checkpoint import load_checkpoint
from tests.inference.media import assert_same, predictions_in
from tests.support import cli


def num_second_labels(detections):
    boxes = torch.from_numpy(detections.boxes)
    return int((np.triu(box_iou(boxes, boxes) > 0.6, 1) & (detections.labels[:, None] != detections.labels)).sum())


def test_a_new_checkpoint_predicts_one_label_per_object(trained_run, exported_onnx, shapes, tmp_path):
    assert load_checkpoint(trained_run.best).spec.agnostic_nms
    file = min((shapes / "val").iterdir())
    for weights in (trained_run.best, exported_onnx):
        default = efficientdet.load(weights).predict(file, threshold=0.02)
        per_class = efficientdet.load(weights, agnostic_nms=False).predict(file, threshold=0.02)
        assert num_second_labels(default) == 0 < num_second_labels(per_class)
        assert set(default.scores) < set(per_class.scores) and default.scores[0] == per_class.scores[0]
        for flags, expected in (([], default), (["--agnostic_nms", "False"], per_class)):
            assert cli("predict", "-w", weights, file, "--conf", 0.02, "--output", tmp_path, *flags).returncode == 0
            assert_same(predictions_in(tmp_path), expected)


def test_eval_scores_every_label(trained_run, shapes, tmp_path):
    assert cli("eval", "-w", trained_run.best, "--output", tmp_path).returncode == 0
    per_class = efficientdet.load(trained_run.best, agnostic_nms=False)
    expected = per_class.predict(sorted((shapes / "val").iterdir()), threshold=0)
    assert len(json.loads((tmp_path / "detections.json").read_text())) == sum(map(len, expected))


@pytest.mark.parametrize(
    ("num_copies", "category_id", "expected"), [(0, 1, True), (1, 1, True), (30, 1, False), (1, 9, False)]
)
def test_it_is_off_if_classes_share_their_objects(num_copies, category_id, expected, shapes, tmp_path):
    """Some boxes get a second label: that of a frequent class, or that of a class that is nothing else."""
    file = shutil.copytree(shapes, tmp_path / "data") / "annotations/instances_train.json"
    coco = json.loads(file.read_text())
    coco["categories"].append({"id": 9, "name": "damaged"})
    originals = [each for each in coco["annotations"] if each["category_id"] == 2][:num_copies]
    coco["annotations"] += [each | {"id": 10_000 + each["id"], "category_id": category_id} for each in originals]
    file.write_text(json.dumps(coco))
    plan = json.loads(cli("check", "--data", tmp_path / "data", "--flip", 0, "--json").stdout)["plan"]
    assert plan["nms"]["value"]["agnostic_nms"] == expected
