"""When confident false positives count as evidence of wrong labels, for rankings that are known exactly."""

from pathlib import Path

import pytest

from efficientdet.data.index.build import load_coco_annotations
from efficientdet.evaluation.metrics import evaluate
from efficientdet.evaluation.report.diagnosis import ModelFacts, diagnose
from efficientdet.evaluation.results import read_results
from tests.evaluation.coco_files import detections, ground_truth, write_json

CLASSES = ("cat", "dog")
BOX = [100, 100, 300, 300]


# Each character is one detection, from the most confident down, and an x has another class than its label.
@pytest.mark.parametrize(
    ("ranking", "blames_labels"),
    [
        pytest.param("...x" * 15, True, id="evenly spread"),
        pytest.param("." * 15 + "x.x.xx.x..x.x.." + "..x" * 10, True, id="missing from the top by chance"),
        pytest.param("." * 15 + "..x" * 5 + "x.xx." * 6, False, id="rising as the scores fall"),
        pytest.param("." * 15 + "..x" * 5 + "x.x.." * 6, False, id="rising slowly"),
        pytest.param("." * 15 + "x.xx." * 3 + "xxx.." * 6, False, id="a model that guesses below the top"),
    ],
)
def test_labels_are_blamed_only_for_errors_that_do_not_follow_the_score(tmp_path, ranking, blames_labels):
    images = range(len(ranking))
    truth = ground_truth([(image, image % 2 + 1, BOX) for image in images], CLASSES, images)
    rows = [(image, (image + (ranking[image] == "x")) % 2 + 1, BOX, 0.9 - image / 200) for image in images]
    split = load_coco_annotations(write_json(tmp_path / "truth.json", truth)).splits["val"]
    results = read_results(write_json(tmp_path / "results.json", detections(rows)), split)
    facts = ModelFacts(Path("best.pth"), False, CLASSES, (512, 512), None, None, None)
    advice = diagnose(evaluate(split, CLASSES, results, 100), facts)
    assert ("labels look wrong" in (advice or "")) == blames_labels
