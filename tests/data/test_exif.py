"""Photos with an EXIF rotation: every box must land on its object, whichever way the tool showed the photo."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.data import exports as x
from tests.data.test_image_io import exif

UPRIGHT, STORED = (40, 80), (80, 40)
CORNER, LOW, RIGHT = (4, 6, 20, 30), (4, 50, 20, 78), (50, 6, 78, 30)  # They fit both sizes, UPRIGHT, and STORED.


def export(root, boxes, drawn_on, declared, spell=None, orientations=(6, 6, 6)):
    x.yaed(root, {"val": [x.LabeledImage(f"{n}.png", declared, [("cat", *box)]) for n, box in enumerate(boxes)]}, spell)
    for number, (left, top, right, bottom) in enumerate(boxes):
        pixels = np.zeros(drawn_on[::-1], np.uint8)
        pixels[top:bottom, left:right] = 255
        stored = np.rot90(pixels) if drawn_on == UPRIGHT else pixels
        Image.fromarray(stored).save(root / f"val/{number}.png", exif=exif(orientations[number]))
    return root


def boxes_are_on_objects(index):
    val = index.splits["val"]
    found = [Image.fromarray(val.read(image, None)).getbbox() for image in range(len(val))]
    return np.allclose(found, val.boxes)


def as_label_studio(document, _):
    document["info"] = {"contributor": "Label Studio"}
    rectangle, polygon = document["annotations"]
    rectangle["segmentation"] = []
    polygon["bbox"] = np.multiply(polygon["bbox"], [2, 0.5, 2, 0.5]).tolist()  # It is scaled to the stored size.


def test_label_studio_declares_the_stored_size_for_upright_boxes(tmp_path):
    index = x.opened(export(tmp_path, [CORNER, CORNER], UPRIGHT, STORED, as_label_studio), "val")
    assert boxes_are_on_objects(index) and not x.warnings_of(index)


@pytest.mark.parametrize("declared", [STORED, None])
@pytest.mark.parametrize(("box", "drawn_on"), [(LOW, UPRIGHT), (RIGHT, STORED)])
def test_a_box_that_fits_only_one_way_decides_for_the_split(tmp_path, declared, box, drawn_on):
    spell = None if declared else lambda document, _: [image.pop("width") for image in document["images"]]
    index = x.opened(export(tmp_path, [CORNER, box], drawn_on, STORED, spell), "val")
    assert boxes_are_on_objects(index) and not x.warnings_of(index)


def test_upside_down_photos_follow_the_sideways_ones(tmp_path):
    assert boxes_are_on_objects(x.opened(export(tmp_path, [RIGHT, CORNER], STORED, STORED, None, (6, 3)), "val"))


def test_without_evidence_a_warning_names_the_setting(tmp_path):
    (problem,) = x.opened(export(tmp_path, [CORNER], UPRIGHT, STORED), "val").problems
    assert (problem.kind, problem.severity) == ("exif_ambiguous", "warning")
    assert "--exif apply" in json.dumps(problem.to_json())


@pytest.mark.parametrize(("setting", "drawn_on"), [("apply", UPRIGHT), ("ignore", STORED)])
def test_the_setting_decides(tmp_path, setting, drawn_on):
    x.opened(export(tmp_path, [CORNER], drawn_on, STORED), "val")  # This index must not be reused.
    index = x.opened(tmp_path, "val", exif=setting)
    assert boxes_are_on_objects(index) and not index.problems
