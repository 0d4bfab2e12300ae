"""A dataset of more than 8 bits, from its files to the checkpoint."""

import numpy as np
from PIL import Image

import efficientdet
from tests.data import exports as x
from tests.support import TINY_BACKBONE


def test_the_checkpoint_keeps_the_white_level_of_12_bit_data(tmp_path):
    from efficientdet.weights.checkpoint import load_checkpoint  # imports torch

    data = x.yaed(tmp_path / "data", x.random_dataset())
    for file in (*(data / "train").iterdir(), *(data / "val").iterdir()):
        with Image.open(file) as image:
            values = np.array(image.convert("L"), np.uint16) * 16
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
        assert load_checkpoint(file).spec.white_level == 4095
