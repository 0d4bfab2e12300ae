import itertools
from pathlib import Path

import numpy as np
import pytest

import efficientdet
from efficientdet.inference import pipeline
from tests.inference.media import OUT, assert_same, predictions_in, shape_images, write_video


@pytest.fixture
def media(shapes, tmp_path, monkeypatch):
    """A folder with two images, a damaged one between them, and a video of three frames."""
    monkeypatch.chdir(tmp_path)
    folder = Path("media")
    (folder / "day2").mkdir(parents=True)
    first, second, *frames = shape_images(shapes, 5)
    first.save(folder / "a.png")
    (folder / "b.png").write_text("damaged")
    second.save(folder / "c.png")
    write_video(folder / "day2" / "clip.mp4", frames)
    return folder


def test_a_folder_gives_what_the_command_writes(detector, media, predict, monkeypatch):
    warnings = []
    with monkeypatch.context() as patch:
        patch.setattr(efficientdet.common.console.log, "warning", lambda _, text: warnings.append(text))
        results = list(detector.predict_stream(media))
    frames = [("clip.mp4", number) for number in range(3)]
    assert [(Path(each.file).name, each.frame) for each in results] == [("a.png", None), ("c.png", None), *frames]
    assert len(warnings) == 1 and "b.png" in warnings[0]
    predict(media, "--draw", False)
    for each in results:
        frame = {} if each.frame is None else {"frame": each.frame}
        assert_same(predictions_in(OUT, file=each.file, **frame), each)
    assert results[-1].draw().size == (96, 80)


def test_patterns_videos_and_images_can_be_mixed(detector, media):
    sources = ["media/[ac].png", (media / "a.png").read_bytes(), media / "day2" / "clip.mp4"]
    assert [each.frame for each in detector.predict_stream(sources)] == [None, None, None, 0, 1, 2]
    assert len(list(detector.predict_stream("media/**/*.mp4"))) == 3


@pytest.mark.parametrize(("batch_size", "most_read"), [(1, 1), (4, 12)])
def test_an_endless_source_is_read_only_as_far_as_needed(detector, monkeypatch, batch_size, most_read):
    monkeypatch.setattr(pipeline, "default_num_workers", lambda device: 2)
    counter = itertools.count()
    stream = detector.predict_stream((np.zeros((8, 8), np.uint8) for _ in counter), batch_size=batch_size)
    assert next(counter) == 0
    next(stream)
    assert next(counter) - 1 <= most_read


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("bad", "message"), [("media/b.png", "b.png: is not an image"), ("absent", "absent: no")])
def test_a_bad_source_raises_after_the_results_before_it(detector, media, monkeypatch, workers, bad, message):
    monkeypatch.setattr(pipeline, "default_num_workers", lambda device: workers)
    stream = detector.predict_stream(["media/a.png", bad, "media/c.png", None])
    assert Path(next(stream).file).name == "a.png"
    with pytest.raises(efficientdet.InputError, match=message):
        next(stream)


def test_a_bad_argument_is_refused_before_the_first_result(detector, media):
    with pytest.raises(efficientdet.InputError, match="threshold"):
        detector.predict_stream(media, threshold=2)
