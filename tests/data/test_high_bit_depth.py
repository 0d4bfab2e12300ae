"""A dataset of more than 8 bits, from its files to the checkpoint."""

import numpy as np
import pytest
from PIL import Image

import efficientdet
from tests.data import exports as x
from tests.support import TINY_BACKBONE


def thermal(base=29_000, step=150, dtype=np.uint16):
    values = base + np.random.default_rng(0).random((40, 40)) * step / 15
    values[10:20, 10:20] += step
    return values.astype(dtype)


def with_pixels(values, where, value):
    values[where] = value
    return values


def indexed(root, values):
    x.yaed(root, {"val": [x.LabeledImage("a.tif", (40, 40), [("cat", 10, 10, 20, 20)])]})
    Image.fromarray(values).save(root / "val/a.tif")
    return x.opened(root, "val")


NARROW = {
    "thermal": thermal(),
    "a dead column": with_pixels(thermal(), np.s_[:, 5], 0),
    "a hot pixel": with_pixels(thermal(), (3, 3), 65_535),
    "a border without data": with_pixels(thermal(), np.s_[:, :6], 0),
    "kelvin": thermal(293, 4, np.float32),
    "negative": thermal(-900, 700, np.int32),
}


@pytest.mark.parametrize("kind", NARROW)
def test_objects_in_a_narrow_range_stay_visible(tmp_path, kind):
    index = indexed(tmp_path, NARROW[kind])
    pixels = index.splits["val"].read(0, index.levels)
    assert pixels[10:20, 10:20].min() > 200 and pixels[25:, 25:].max() < 60


@pytest.mark.parametrize("values", [thermal(500, 3000), with_pixels(thermal(10, 100), (3, 3), 4000)])
def test_data_that_uses_its_bits_keeps_their_range(tmp_path, values):
    assert indexed(tmp_path, values).levels == (0, 4095)


def test_the_checkpoint_keeps_the_levels_of_narrow_data(tmp_path):
    from efficientdet.weights.checkpoint import load_checkpoint  # imports torch

    data = x.yaed(tmp_path / "data", x.random_dataset())
    for file in (*(data / "train").iterdir(), *(data / "val").iterdir()):
        with Image.open(file) as image:
            values = np.array(image.convert("L"), np.uint16) + 30_000
        Image.fromarray(values).save(file, "PNG")
    run = efficientdet.train(
        data=data,
        backbone=TINY_BACKBONE,
        pretrained="none",
        image_size=64,
        batch_size=4,
        num_epochs=1,
        device="cpu",
        output=tmp_path / "run",
    )
    for file in (run.best, run.folder / "last.pth"):
        assert load_checkpoint(file).spec.levels == x.opened(data).levels
    image = next((data / "val").iterdir())
    detector = efficientdet.load(run.best, device="cpu")
    with Image.open(image) as opened:
        for given in (image, np.array(opened)):
            assert np.ptp(np.asarray(detector.predict(given, threshold=1).draw())) > 100


def test_a_custom_loop_predicts_and_validates_on_the_pixels_that_it_trained_on(tmp_path):
    images = [x.LabeledImage("a.tif", (40, 40), [("cat", 10, 10, 20, 20)])]
    x.yaed(tmp_path, {"train": images, "val": images})
    Image.fromarray(thermal()).save(tmp_path / "train/a.tif")
    Image.fromarray(thermal(step=100)).save(tmp_path / "val/a.tif")
    train, val = (efficientdet.CocoDataset(tmp_path, split) for split in ("train", "val"))
    settings = {"backbone": TINY_BACKBONE, "pretrained": "none", "image_size": 64}
    efficientdet.save(efficientdet.create_model(train.classes, train.category_ids, **settings), tmp_path / "mine.pth")
    detector = efficientdet.load(tmp_path / "mine.pth")
    for dataset in (train, val):
        pixels = np.asarray(detector.predict(dataset.split.path(0), threshold=1).draw())
        assert np.array_equal(pixels, dataset[0].image) and np.ptp(pixels) > 100
    renamed = efficientdet.create_model(["animal"], levels=train.levels, **settings).network.spec
    assert renamed.levels == train.levels
    with pytest.raises(efficientdet.InputError, match="levels"):
        efficientdet.create_model(["cat"], levels=(9, 9), **settings)
