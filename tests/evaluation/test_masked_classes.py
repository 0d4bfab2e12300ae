import html

import pytest

from tests.data import exports as x
from tests.evaluation.coco_files import detections, metrics_of, write_json
from tests.support import cli

CAT, OWL = [0, 0, 20, 20], [30, 30, 20, 20]


@pytest.fixture
def flags(tmp_path):
    """`day` has 3 validation images and labels only cats. `night` has 2, and labels owls too."""
    objects = [("cat", 0, 0, 20, 20), ("owl", 30, 30, 50, 50)]
    words = []
    for name, count, classes in (("day", 3, ["cat"]), ("night", 2, ["cat", "owl"])):
        images = [x.LabeledImage(f"{n}.png", (64, 64), objects[: len(classes)], n + 9 * count) for n in range(count)]
        words += ["--data", x.write_coco(tmp_path / name, {"val": images}, "{}.json", "{}", classes=classes)]
    return words


def test_every_report_says_where_a_masked_class_was_scored_and_how_often_it_fired_elsewhere(tmp_path, flags):
    correct = [(f"night:{n}", 2, OWL, 0.8) for n in (1, 2)] + [("day:1", 1, CAT, 0.8)]
    masked = [("day:1", 2, OWL, 0.9), ("day:1", 2, CAT, 0.9), ("day:2", 2, OWL, 0.85), ("day:3", 2, OWL, 0.1)]
    words = "eval", *flags, "--results", write_json(tmp_path / "results.json", detections(correct + masked))
    metrics = metrics_of(cli(*words, "--json", "--output", tmp_path / "out"))
    counts = {"scored_images": 2, "masked_images": 3, "detections": 3, "images_with_detections": 2}
    assert metrics["masked_classes"] == {"owl": counts} and metrics["per_class"]["owl"]["AP"] == pytest.approx(1)
    page = html.unescape((tmp_path / "out/report.html").read_text(encoding="utf-8"))
    for text in (cli(*words).stdout, page):
        assert "owl (masked)" in text and "cat (masked)" not in text
        assert "scored on only 2 of the 5 images" in text and "there are 3, in 2 of those images" in text
    assert metrics_of(cli(*words, "--partial_labels", "False", "--json"))["masked_classes"] == {}

    write_json(tmp_path / "results.json", detections(correct))
    assert metrics_of(cli(*words, "--json"))["masked_classes"]["owl"]["detections"] is None
