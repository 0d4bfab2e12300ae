import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou
from torchvision.transforms.functional import pil_to_tensor, to_tensor

import efficientdet
from efficientdet.common.device import accelerator
from efficientdet.inference import pipeline
from efficientdet.weights.checkpoint import load_checkpoint
from tests.inference.media import save_turned, shape_pictures


def assert_equal(first, second):
    assert first.names == second.names
    np.testing.assert_allclose(first.boxes, second.boxes, atol=0.01)


def test_boxes_are_on_the_objects_in_the_pictures_own_pixels(detector, shapes):
    annotations = json.loads((shapes / "annotations/instances_val.json").read_text())["annotations"]
    enlarged = [picture.resize((5 * 96, 5 * 80)) for picture in shape_pictures(shapes, 24)]
    found, hits = detector.predict(enlarged), 0
    for each in annotations:
        (x, y, width, height), there = each["bbox"], found[each["image_id"] - 1]
        ious = box_iou(5.0 * torch.tensor([[x, y, x + width, y + height]]), torch.from_numpy(there.boxes))[0].numpy()
        hits += any((ious > 0.5) & (np.array(there.category_ids) == each["category_id"]))
    assert hits > 0.5 * len(annotations)


def test_every_form_of_a_picture_gives_the_same(detector, shapes, tmp_path):
    path = shapes / "val/0001.png"
    picture, expected = Image.open(path), detector.predict(path, threshold=0.1)
    array = np.asarray(picture)
    save_turned(picture, tmp_path / "turned.png")
    forms = [
        str(path), picture, picture.convert("RGBA"), tmp_path / "turned.png", Image.open(tmp_path / "turned.png"),
        array, array / 255, array.astype(np.uint16) * 257, array[..., ::-1].copy()[..., ::-1], array.transpose(2, 0, 1),
        np.asarray(picture.convert("RGBA")), pil_to_tensor(picture), to_tensor(picture).requires_grad_(),
        torch.tensor(array),
    ]  # fmt: skip
    assert len(expected)
    batch = detector.predict(torch.stack([pil_to_tensor(picture)] * 2), threshold=0.1)
    for found in [*detector.predict(forms, threshold=0.1, batch_size=3), *batch]:
        assert_equal(found, expected)
    assert_equal(*detector.predict([picture.convert("L"), np.asarray(picture.convert("L"))], threshold=0.1))


def test_any_collection_is_several_pictures(detector, shapes):
    path = shapes / "val/0001.png"
    for pictures in ({path}, {"first": path}.values()):
        (found,) = detector.predict(pictures)
        assert_equal(found, detector.predict(path))


def test_an_iterator_may_refill_one_buffer(detector, shapes, monkeypatch):
    monkeypatch.setattr(pipeline, "default_num_workers", lambda device: 2)
    pictures = [np.asarray(picture) for picture in shape_pictures(shapes, 8)]

    def camera():
        buffer = np.empty_like(pictures[0])
        for pixels in pictures:
            buffer[:] = pixels
            yield buffer
        buffer[:] = 0

    for found, expected in zip(detector.predict(camera()), detector.predict(pictures), strict=True):
        assert_equal(found, expected)


def test_the_default_threshold_is_the_best_in_validation(detector, trained_run, shapes):
    assert detector.threshold == load_checkpoint(trained_run.best).spec.score_threshold
    (picture,) = shape_pictures(shapes, 1)
    everything = detector.predict(picture, threshold=0)
    assert 0 < len(detector.predict(picture)) == (everything.scores >= detector.threshold).sum() < len(everything)
    assert (np.diff(everything.scores) <= 0).all()
    assert everything.names == [detector.classes[label] for label in everything.labels]


def test_a_result_draws_itself_also_when_empty_or_pickled(detector, shapes):
    path = shapes / "val/0001.png"
    drawn = pickle.loads(pickle.dumps(detector.predict(path))).draw()
    nothing = detector.predict(path, threshold=1)
    assert nothing.boxes.shape == (0, 4) and detector.predict(shapes.glob("*.gif")) == []
    assert nothing.draw().tobytes() == Image.open(path).tobytes() != drawn.tobytes()


@pytest.mark.parametrize("size", [(1, 1), (2000, 1), (3, 700)])
@pytest.mark.parametrize("tile", [None, 96])
def test_extreme_shapes(detector, size, tile):
    found = detector.predict(Image.new("RGB", size, "white"), threshold=0, tile=tile)
    assert (found.boxes >= 0).all() and (found.boxes <= size * 2).all()


@pytest.mark.parametrize(
    ("picture", "options", "words"),
    [
        ("nowhere.jpg", {}, "nowhere.jpg"),
        (None, {}, "None"),
        (np.zeros((8, 8, 7), np.uint8), {}, "shape"),
        (np.zeros((0, 8, 3), np.uint8), {}, "shape"),
        (np.zeros(5, np.uint8), {}, "shape"),
        (np.full((8, 8, 3), 200.0), {}, "from 0 to 1"),
        (torch.full((3, 8, 8), -2.0), {}, "not normalized"),
        (np.zeros((8, 8, 3), np.uint8), {"threshold": 50}, "threshold"),
        (np.zeros((8, 8, 3), np.uint8), {"tile": 0}, "tile"),
        (np.zeros((8, 8, 3), np.uint8), {"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_input_raises_a_typed_error(detector, picture, options, words):
    with pytest.raises(efficientdet.InputError, match=words):
        detector.predict(picture, **options)


def test_loading_takes_options_and_refuses_bad_ones(trained_run, shapes, tmp_path):
    found = efficientdet.load(trained_run.folder, max_detections=2, image_size=(128, 96))
    assert len(found.predict(shapes / "val/0001.png", threshold=0)) == 2
    (tmp_path / "text.onnx").write_text("not a model")
    for weights in (None, "nowhere.pth", "nowhere.onnx", tmp_path / "text.onnx", "model.pt2"):
        with pytest.raises(efficientdet.InputError):
            efficientdet.load(weights)
    with pytest.raises(efficientdet.InputError, match="precision"):
        efficientdet.load(trained_run.best, precision="fp8")


@pytest.mark.gpu
@pytest.mark.skipif(accelerator() is None, reason="needs an accelerator")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_accelerator_finds_what_the_cpu_does(detector, trained_run, shapes, precision):
    pictures = shape_pictures(shapes, 12)
    there = efficientdet.load(trained_run.best, precision=precision).predict(pictures, threshold=0.05)
    for found, expected in zip(there, detector.predict(pictures, threshold=0.05), strict=True):
        assert found.boxes.dtype == np.float32
        assert found.scores[0] == pytest.approx(expected.scores[0], abs=0.02)
        assert box_iou(torch.from_numpy(expected.boxes[:1]), torch.from_numpy(found.boxes)).max() > 0.8
