import re
import subprocess
import sys

import numpy as np
import pytest

from efficientdet.data.index.build import load_coco_annotations
from efficientdet.evaluation import bootstrap
from efficientdet.evaluation.fast_coco_eval import match
from efficientdet.evaluation.results import read_results
from tests.evaluation.coco_files import detections, ground_truth, pycocotools_metrics, write_json
from tests.support import ROOT, environment


@pytest.mark.parametrize("chunk", [1, 2**20])
def test_a_resample_scores_as_pycocotools_scores_copies_of_its_images(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(bootstrap, "_ELEMENTS_PER_CHUNK", chunk)
    rng = np.random.default_rng(0)
    objects = [
        (image, 3 if (image, n) == (0, 0) else n % 2 + 1, [100 * n, 0, 60, 60], {"iscrowd": int(n == 4)})
        for image in range(8)
        for n in range(rng.integers(1, 6))
    ]
    rows = [
        (image, label if rng.random() < 0.7 else 1, (box + rng.normal(0, 7, 4)).tolist(), rng.random())
        for image, label, box, _ in objects * 3
    ]
    split = load_coco_annotations(write_json(tmp_path / "a.json", ground_truth(objects, "abc", range(8)))).splits["val"]
    matches = match(split, 3, read_results(write_json(tmp_path / "b.json", detections(rows)), split), 100)
    counts = bootstrap.draw_resamples(split)[:, :6]
    aps = bootstrap.resampled_aps(split, matches, counts)
    assert (counts.sum(axis=0) == 8).all() and 0 < np.isnan(aps[2]).sum() < 6

    for column, own, mean in zip(counts.T, aps.T, bootstrap.mean_over_classes(aps), strict=True):
        drawn = list(enumerate(np.repeat(range(8), column).tolist()))
        gt_copies, copies = (
            [(new, *row[1:]) for new, old in drawn for row in each if row[0] == old] for each in (objects, rows)
        )
        summary, expected = pycocotools_metrics(
            write_json(tmp_path / "c.json", ground_truth(gt_copies, "abc", range(8))),
            write_json(tmp_path / "d.json", detections(copies)),
        )
        # Rounding in pycocotools can move one of the 101 recall points past a true positive.
        np.testing.assert_allclose(own, np.array(expected, float), atol=3e-3)
        assert mean == pytest.approx(summary["AP"], abs=2e-3)


def test_the_interval_is_students_and_stays_in_range():
    resampled = np.array([0.4, 0.6, np.nan])
    half_width = 2.262 * 0.1 * (10 / 9) ** 0.5  # 2.262 is in any table of t, for 9 degrees of freedom.
    assert bootstrap.confidence_interval(0.5, resampled, 10) == pytest.approx(
        [0.5 - half_width, 0.5 + half_width], abs=1e-3
    )
    assert bootstrap.confidence_interval(0.1, resampled, 10)[0] == 0
    assert bootstrap.confidence_interval(0.5, resampled, 4) is None


def test_many_rare_classes_get_a_caveat():
    assert bootstrap.rare_class_caveat([40, 30, 5, 4, 0, 0]) == ""
    assert "fewer than 5 examples" in bootstrap.rare_class_caveat([40, 30, 4, 4])


@pytest.mark.slow
def test_the_interval_of_a_difference_covers_the_truth_in_about_95_percent_of_simulated_samples():
    command = [sys.executable, ROOT / "utils/check_intervals.py", "--images", "40", "--trials", "200"]
    output = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True).stdout
    # The standard error of 200 trials is 1.5 percentage points.
    assert 91 <= float(re.search(r"B - A in ([\d.]+)%", output)[1]) <= 99
