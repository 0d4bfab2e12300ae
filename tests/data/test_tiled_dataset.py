import json
import pickle

import numpy as np
import pytest
from PIL import Image

from efficientdet import Augmenter, Resizer
from efficientdet.autoconfig.fingerprint import max_boxes_per_window
from efficientdet.config.settings import Settings
from efficientdet.data.images import image_cache
from efficientdet.data.index import dataset_index
from efficientdet.data.index.build import load_dataset
from efficientdet.data.tiled_dataset import TiledDataset, build_train_set, epoch_size

# Each image's size, and the x, y and side of its white squares on black.
IMAGES = [
    ((1280, 768), [(0, 0, 24), (600, 300, 32), (660, 310, 32), (1250, 740, 28)]),
    ((640, 64), [(300, 16, 32)]),
    ((100, 50), [(10, 10, 30)]),
    ((256, 256), []),
    ((1152, 1152), [(100, 100, 600), (900, 900, 32)]),
]
TILE = 128


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "square"}]}
    for number, (size, squares) in enumerate(IMAGES):
        image = Image.new("RGB", size)
        for x, y, side in squares:
            image.paste("white", (x, y, x + side, y + side))
            coco["annotations"].append({"image_id": number, "category_id": 1, "bbox": [x, y, side, side]})
        image.save(folder / f"{number}.png", compress_level=1)
        coco["images"].append({"id": number, "file_name": f"{number}.png"})
    (folder / "train.json").write_text(json.dumps(coco))
    (folder / "val.json").write_text(json.dumps(coco))
    return load_dataset(Settings(data=folder))


def tiled(index, augmenter=None, cache="ram", cache_dir=None):
    dataset = TiledDataset(index, TILE, augmenter, Resizer(64, (0, 0, 0)))
    assert dataset.image_cache.fill(cache, cache_dir) == cache
    return dataset


def test_an_epoch_covers_each_images_area_and_shows_an_object_that_exceeds_a_tile_whole(index):
    dataset = tiled(index)
    assert np.bincount(dataset.image_indices).tolist() == [60, 5, 1, 4, 81 + 1]
    assert len(dataset) == epoch_size(dataset.split, TILE)
    np.testing.assert_allclose(dataset[-1].boxes, np.array([[100, 100, 700, 700]]) * 64 / 1152, atol=0.1)
    assert len(build_train_set(index, 1280, None, Resizer(64))) == epoch_size(dataset.split, 1280) == 5


@pytest.mark.parametrize("augmenter", [None, Augmenter(64, (0, 0, 0), vertical_flip=0.5, mosaic=0.5)])
def test_the_boxes_of_a_window_lie_on_their_objects(index, augmenter):
    dataset = tiled(index, augmenter)
    samples = [dataset.sample(item, epoch) for item in range(len(dataset)) for epoch in range(2)]
    assert {sample.image.shape for sample in samples} == {(64, 64, 3)}
    boxes = [(sample.image, box) for sample in samples for box in sample.boxes]
    assert len(boxes) > 100 and all(box.min() >= 0 and box.max() <= 64 for _, box in boxes)
    for image, box in boxes:
        left, top, right, bottom = box.round().astype(int) + np.array([1, 1, -1, -1])
        assert (image[top:bottom, left:right] > 200).all()


def test_most_windows_show_an_object_at_the_scale_of_inference_and_some_only_background(index):
    dataset = tiled(index)
    samples = [dataset.sample(item, epoch) for item in range(60) for epoch in range(5)]
    assert 0.75 < np.mean([len(sample.boxes) > 0 for sample in samples]) < 0.9
    assert max((sample.boxes[:, 2:] - sample.boxes[:, :2]).max(initial=0) for sample in samples) == 32 * 64 / TILE
    assert all((sample.image > 128).all(2).sum() <= 0.25 * 2 * 16**2 for sample in samples if not len(sample.boxes))
    assert len({sample.boxes.tobytes() for sample in samples}) > 100


@pytest.mark.parametrize("cache", ["ram", "disk"])
def test_each_image_is_decoded_once_and_a_window_depends_only_on_its_index_and_epoch(
    index, tmp_path, monkeypatch, cache
):
    decoded = []
    read = dataset_index.read_image
    monkeypatch.setattr(
        dataset_index,
        "read_image",
        lambda path, *args, **kwargs: decoded.append(path.name) or read(path, *args, **kwargs),
    )
    monkeypatch.setattr(image_cache, "MAX_DECODING_BYTES", 1000)  # less than any image
    dataset = tiled(index, Augmenter(64, mosaic=1), cache, tmp_path)
    forward = [dataset.sample(item, 3).image for item in range(len(dataset))]
    in_worker = pickle.loads(pickle.dumps(dataset))
    backward = [in_worker.sample(item, 3).image for item in reversed(range(len(dataset)))]
    assert np.array_equal(forward, backward[::-1]) and sorted(decoded) == [f"{n}.png" for n in range(5)]
    assert dataset.image_cache[0].shape == (538, 896, 3)  # A window has 64 * 1.4 pixels, for the largest scale jitter.


def test_boxes_are_counted_per_window(index):
    split = index.splits["train"]
    assert (max_boxes_per_window(split, TILE), max_boxes_per_window(split, None)) == (2, 4)
