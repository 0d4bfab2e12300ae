import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from efficientdet.config.settings import Settings
from efficientdet.data.build import load_dataset
from efficientdet.dataset_check.mirrored_classes import check_flips
from tests.data.exports import noise
from tests.support import cli
from tests.training.runs import train


def write_glyphs(folder, glyphs, count=20):
    """Tilted characters of random sizes and colors, with loose boxes. Class N, named cN, draws from `glyphs[N]`."""
    rng = np.random.default_rng(0)
    (folder / "annotations").mkdir()
    for split, num_images in (("train", count), ("val", 1)):
        (folder / split).mkdir()
        annotations = []
        for number in range(num_images):
            image = noise((64 * len(glyphs), 64), number).point(lambda value: value // 2)
            for label, choices in enumerate(glyphs):
                mask = Image.new("L", (64, 64))
                font = ImageFont.load_default(int(rng.integers(28, 50)))
                ImageDraw.Draw(mask).text((32, 32), rng.choice(list(choices)), 255, font, "mm")
                mask = mask.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)
                image.paste(tuple(rng.integers(130, 256, 3).tolist()), (64 * label, 0), mask)
                x1, y1, x2, y2 = (mask.getbbox() + rng.uniform(0, 3, 4) * (-1, -1, 1, 1)).tolist()
                box = [64 * label + x1, y1, x2 - x1, y2 - y1]
                annotations.append({"image_id": number, "category_id": label, "bbox": box})
            image.save(folder / split / f"{number}.jpg")
        coco = {
            "images": [{"id": number, "file_name": f"{number}.jpg"} for number in range(num_images)],
            "annotations": annotations,
            "categories": [{"id": label, "name": f"c{label}"} for label in range(len(glyphs))],
        }
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(coco))
    return folder


def found(folder, **settings):
    problems = check_flips(load_dataset(Settings(data=folder)), Settings(**settings))
    return {problem.fix: list(problem.records) for problem in problems}


def test_each_flip_that_is_on_names_the_pairs_that_it_swaps(tmp_path):
    write_glyphs(tmp_path, ["b", "d", "p", "<", ">", "A", "F"])
    assert found(tmp_path) == {"Train with --flip 0.": ["c0 and c1", "c3 and c4"]}
    assert found(tmp_path, flip=0, vertical_flip=0.5) == {"Train with --vertical_flip 0.": ["c0 and c2"]}
    assert found(tmp_path, augment="none") == {}


@pytest.mark.parametrize(
    ("glyphs", "count"),
    [(["F", "4"], 20), (["<", "<"], 20), (["<>", "<>"], 20), (["<>", "bd"], 20), (["<", ">"], 5)],
    ids=["asymmetric", "alike", "mixed up", "both directions", "too few"],
)
def test_other_classes_are_not_reported(tmp_path, glyphs, count):
    assert found(write_glyphs(tmp_path, glyphs, count)) == {}


def test_check_and_train_name_the_flag(tmp_path):
    (data := tmp_path / "data").mkdir()
    write_glyphs(data, ["<", ">"])
    message = "the wrong label (1): c0 and c1. Train with --flip 0."
    assert message in cli("check", "--data", data).stdout
    assert train(data, tmp_path / "a", max_time=0.001).stderr.count(message) == 1
    assert "--flip" not in train(data, tmp_path / "b", max_time=0.001, flip=0).stderr
