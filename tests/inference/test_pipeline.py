import threading
import weakref

import numpy as np
import pytest
from PIL import Image

from efficientdet.common import console
from efficientdet.data.images import image_io
from efficientdet.inference import pipeline
from tests.inference.media import assert_same, predictions_in, shape_images
from tests.support import cli


@pytest.fixture
def live_images(monkeypatch):
    """The number of decoded images that existed after each decoding. The budget is less than one image."""
    monkeypatch.setattr(pipeline, "MAX_BUFFERED_BYTES", 1000)
    decode = image_io._decode
    lock = threading.Lock()
    references = []
    counts = []

    def counting_decode(*args, **kwargs):
        image = decode(*args, **kwargs)
        with lock:
            references.append(weakref.ref(image))
            counts.append(sum(reference() is not None for reference in references))
        return image

    monkeypatch.setattr(image_io, "_decode", counting_decode)
    return counts


@pytest.mark.parametrize("flags", [["-n", 0], ["-n", 4], ["-n", 4, "--tile", 64]])
def test_predict_holds_few_large_images_at_once(trained_run, shapes, tmp_path, live_images, flags):
    assert cli("predict", "-w", trained_run.best, shapes / "val", "--output", tmp_path, *flags).returncode == 0
    assert len(live_images) == 24 and max(live_images) <= 2


def test_eval_holds_few_large_images_at_once(trained_run, shapes, live_images):
    assert cli("check", "--data", shapes).returncode == 0  # It caches the fingerprint, so the advice reads no crops.
    live_images.clear()
    assert cli("eval", "-w", trained_run.best, "--data", shapes, "-n", 4).returncode == 0
    num_scored = 24 + 40  # The advice scores training images too.
    assert len(live_images) == num_scored and max(live_images) <= 2


def test_the_python_api_holds_few_large_images_at_once(detector, shapes, live_images, monkeypatch):
    monkeypatch.setattr(pipeline, "default_num_workers", lambda device: 4)
    assert len(detector.predict(sorted((shapes / "val").iterdir()))) == 24
    assert max(live_images) <= 2


def test_the_budget_does_not_change_the_detections(trained_run, detector, shapes, tmp_path, monkeypatch):
    files = sorted((shapes / "val").iterdir())[:7]
    expected = detector.predict(files, tile=64)
    monkeypatch.setattr(pipeline, "MAX_BUFFERED_BYTES", 2 * 96 * 80 * 3)
    cli("predict", "-w", trained_run.best, *files, "--tile", 64, "-n", 2, "--device", "cpu", "--output", tmp_path)
    for file, detections in zip(files, expected, strict=True):
        assert_same(predictions_in(tmp_path, file=str(file)), detections)


def test_progress_counts_the_tiles_of_one_image(trained_run, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(console, "PROGRESS_LOG_INTERVAL", 1e-9)
    Image.fromarray(np.hstack(shape_images(shapes, 4))).save(tmp_path / "wide.png")
    result = cli("predict", "-w", trained_run.best, tmp_path / "wide.png", "--tile", 96, "--output", tmp_path / "out")
    assert "Tiles: 1/5" in result.stdout and "Tiles: 5/5" in result.stdout
