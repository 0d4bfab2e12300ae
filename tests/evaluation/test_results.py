import json
import math

import pytest

from tests.evaluation.coco_files import COCO_METRICS, detections, ground_truth, metrics_of, run_eval, write_json
from tests.support import cli

BOX = [10, 10, 50, 50]
ONE_CAT = ground_truth([(1, 1, BOX)])


def as_results(annotations):
    return [{**each, "score": 1.0} for each in annotations["annotations"]]


def test_the_twelve_metrics_of_cocoapi(shared, tmp_path):
    folder = shared / "datasets" / "cocoapi_eval"
    outcome = cli(
        "eval",
        "--results",
        folder / "instances_val2014_fakebbox100_results.json",
        "--annotations",
        folder / "instances_val2014_100.json",
        "--output",
        tmp_path,
    )
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    published = [
        0.504581, 0.696973, 0.572982, 0.585626, 0.519400, 0.501398,
        0.386813, 0.593680, 0.595353, 0.639811, 0.566421, 0.564291,
    ]  # fmt: skip
    assert tuple(metrics)[:12] == COCO_METRICS
    assert [metrics[key] for key in COCO_METRICS] == pytest.approx(published, abs=1e-6)
    assert "0.505" in outcome.stdout and "traffic light" in outcome.stdout


def test_a_real_export_scores_one_against_itself(shared, tmp_path):
    annotations = json.loads((shared / "datasets/aquarium/valid/_annotations.coco.json").read_text())
    results = write_json(tmp_path / "results.json", as_results(annotations))
    outcome = cli("eval", "--data", shared / "datasets/aquarium", "--results", results, "--json")
    assert metrics_of(outcome)["AP"] == pytest.approx(1)


@pytest.mark.parametrize("ids", [(0, 1), (7, 7), (2**40, 2**70)])
def test_annotation_ids_do_not_matter(tmp_path, ids):
    annotations = ground_truth([(1, 1, BOX, {"id": ids[0]}), (1, 1, [90, 90, 20, 20], {"id": ids[1]})])
    assert metrics_of(run_eval(tmp_path, annotations, as_results(annotations)))["AP"] == pytest.approx(1)


def test_sanitized_annotations_score_one_against_themselves(tmp_path):
    odd = [BOX, BOX, [990, 990, 50, 50], [5, 5, 0, 0], [50, 50, -9, 9], [math.nan, 0, 5, 5]]
    annotations = ground_truth([(1, 1, box) for box in odd])
    assert metrics_of(run_eval(tmp_path, annotations, as_results(annotations)))["AP"] == pytest.approx(1)


def test_ids_come_back_as_the_dataset_gave_them(tmp_path):
    annotations = ground_truth([("007", 1, BOX), (3, 1, BOX)], image_ids=("007", 3))
    entries = detections([("007", "1", BOX, "0.5"), ("3", 1.0, BOX, 0.5)])
    assert metrics_of(run_eval(tmp_path, annotations, entries, "--output", tmp_path / "out"))["AP"] == pytest.approx(1)
    written = json.loads((tmp_path / "out/detections.json").read_text())
    assert written == detections([("007", 1, BOX, 0.5), (3, 1, BOX, 0.5)])


@pytest.mark.parametrize(
    ("entry", "written"),
    [
        ((1, 1, [0, 0, 9, 9], 0.4), [(1, 1, [0, 0, 9, 9], 0.4)]),
        (("1", 1, [0, 0, 9, 9], 0.4), [(1, 1, [0, 0, 9, 9], 0.4)]),
        ((1, "1", [0, 0, 9, 9], 0.4), [(1, 1, [0, 0, 9, 9], 0.4)]),
        ((1, 1, [0, 0, "9", 9], 0.4), [(1, 1, [0, 0, 9, 9], 0.4)]),
        ((1, 1, [990, 990, 50, 50], 0.4), [(1, 1, [990, 990, 10, 10], 0.4)]),
        ((1, 1, [0, 0, 10**400, 9], 0.4), []),
        ((1, 9, [0, 0, 9, 9], 0.4), []),
    ],
)
def test_detections_json_holds_what_was_scored(tmp_path, entry, written):
    annotations = ground_truth([(1, 1, BOX), (1, 1, [990, 990, 50, 50])])
    metrics_of(run_eval(tmp_path, annotations, detections([entry, (1, 2, BOX, 0.5)]), "--output", tmp_path / "out"))
    assert json.loads((tmp_path / "out/detections.json").read_text()) == detections([*written, (1, 2, BOX, 0.5)])


def test_a_results_file_in_the_output_folder_is_not_rewritten(tmp_path):
    results = write_json(tmp_path / "detections.json", [detections([(1, 1, BOX, 0.5)])[0] | {"note": "mine"}])
    before = results.read_bytes()
    annotations = write_json(tmp_path / "truth.json", ONE_CAT)
    assert cli("eval", "--annotations", annotations, "--results", results, "--output", tmp_path).returncode == 0
    assert results.read_bytes() == before


def test_over_a_hundred_objects(tmp_path):
    annotations = ground_truth([(1, 1, [20 * (n % 40), 20 * (n // 40), 10, 10]) for n in range(200)])
    assert metrics_of(run_eval(tmp_path, annotations, as_results(annotations)))["AR100"] == pytest.approx(0.5)
    metrics = metrics_of(run_eval(tmp_path, annotations, as_results(annotations), "--max_detections", 300))
    assert [metrics[key] for key in ("AP", "AR10", "AR100", "max_detections")] == pytest.approx([1, 0.05, 1, 300])


def test_no_detections_give_zero_a_hint_and_a_report(tmp_path):
    metrics = metrics_of(run_eval(tmp_path, ONE_CAT, [], "--output", tmp_path / "out"))
    assert (metrics["AP"], metrics["APs"]) == (0, None)
    assert "no detections" in metrics["advice"][0]
    assert "no detections" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("invalid", [(1, 9, BOX, 0.9), (1, 1, [0, 0, -5, 5], 0.9), (1, 1, [0, "x", None, 5], 0.9)])
def test_an_invalid_detection_is_named_and_skipped(tmp_path, invalid):
    outcome = run_eval(tmp_path, ONE_CAT, detections([(1, 1, BOX, 0.5), invalid]))
    assert metrics_of(outcome)["AP"] == pytest.approx(1)
    assert "number 2" in outcome.stderr


@pytest.mark.parametrize(
    ("results", "message"),
    [
        (detections([(5, 1, BOX, 0.5)]), "image_id"),
        (detections([([1], 1, BOX, 0.5)]), "image_id"),
        (detections([(1, 0, BOX, 0.5)]), "category_id"),
        (detections([(1, 1, BOX[:3], 0.5)]), "four numbers"),
        (detections([(1, 1, BOX, None)]), "score"),
        ([{"image_id": 1, "category_id": 1, "bbox": BOX}], "no 'score'"),
        ([7], "number 1"),
        (ONE_CAT, "--annotations"),
    ],
)
def test_unusable_results_get_one_message(tmp_path, results, message):
    outcome = run_eval(tmp_path, ONE_CAT, results)
    assert outcome.returncode == 2 and "results.json" in outcome.stderr and message in outcome.stderr


@pytest.mark.parametrize("text", ['[{"image_id": 1,', "", "[" * 100_000, None], ids=["cut", "empty", "deep", "absent"])
def test_a_broken_or_missing_file_gets_one_message(tmp_path, text):
    if text is not None:
        (tmp_path / "r.json").write_text(text)
    outcome = cli("eval", "--annotations", write_json(tmp_path / "t.json", ONE_CAT), "--results", tmp_path / "r.json")
    assert outcome.returncode == 2 and "r.json" in outcome.stderr
