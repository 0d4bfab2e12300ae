"""Crowd regions and ignored difficult objects, from the annotations to the batch."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from efficientdet import Augmenter, CocoDataset, Resizer
from efficientdet.common.device import CPU
from efficientdet.data.dataloader import BatchLoader, BatchRequest
from efficientdet.data.tiled_dataset import build_train_set
from tests.data import exports as x

BLACK = (0, 0, 0)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """Each black image has a green crowd region of class 1, and a red object of class 0."""
    folder = tmp_path_factory.mktemp("crowds")
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "owl"}]}
    for number in range(3):
        image = Image.new("RGB", (300, 200))
        for color, (left, top, side), is_crowd in (("red", (10, 20, 40), 0), ("lime", (90 + 30 * number, 60, 120), 1)):
            image.paste(color, (left, top, left + side, top + side))
            box = {"bbox": [left, top, side, side], "category_id": 1 + is_crowd, "iscrowd": is_crowd}
            coco["annotations"].append({"image_id": number, **box})
        image.save(folder / f"{number}.png")
        coco["images"].append({"id": number, "file_name": f"{number}.png"})
    (folder / "train.json").write_text(json.dumps(coco))
    return x.opened(folder, "train")


@pytest.mark.parametrize("tile", [None, 100])
@pytest.mark.parametrize("augmenter", [None, Augmenter(64, BLACK, vertical_flip=0.5, mosaic=0.8)])
def test_regions_cover_the_crowds_pixels_and_no_others(index, tile, augmenter):
    dataset = build_train_set(index, tile, augmenter, Resizer(64, BLACK))
    samples = [dataset.sample(item, epoch) for item in range(len(dataset)) for epoch in range(3)]
    for sample in samples:
        is_green = sample.image[..., 1] > 200
        covered = np.zeros_like(is_green)
        for left, top, right, bottom in sample.ignore_boxes.round().astype(int):
            assert is_green[top + 1 : max(bottom - 1, 0), left + 1 : max(right - 1, 0)].all()
            covered[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = True
        assert covered[is_green].all()
        assert sample.ignore_labels.tolist() == [1] * len(sample.ignore_boxes) and not sample.labels.any()
    assert max(len(sample.ignore_boxes) for sample in samples) > (1 if augmenter else 0)


def test_regions_come_through_a_worker(index):
    dataset = CocoDataset(index, resizer=Resizer(150))
    with BatchLoader(dataset, CPU, workers=1) as loader:
        (batch,) = loader.batches([BatchRequest([0, 1])])
    assert torch.equal(batch.ignore_boxes, torch.tensor([[[45.0, 30, 105, 90]], [[60, 30, 120, 90]]]))
    assert batch.ignore_labels.tolist() == [[1], [1]]


@pytest.mark.parametrize("ignore_difficult", [False, True])
def test_a_difficult_object_is_a_region_only_on_request(tmp_path, ignore_difficult):
    x.voc(tmp_path, {"train": [x.LabeledImage("a.png", (64, 64), [("cat", 1, 2, 30, 40), ("cat", 40, 40, 60, 60)])]})
    file = tmp_path / "Annotations/a.xml"
    file.write_text(file.read_text().replace("<difficult>0", "<difficult>1", 1))
    dataset = CocoDataset(x.opened(tmp_path, "train", ignore_difficult=ignore_difficult))
    batch = dataset.collate([dataset[0]])
    if ignore_difficult:
        assert (batch.ignore_boxes.tolist(), batch.boxes.tolist()) == ([[[1, 2, 30, 40]]], [[[40, 40, 60, 60]]])
    else:
        assert batch.ignore_boxes is None and batch.boxes.shape == (1, 2, 4)
