"""Small cases with known answers. AP50 is the mean precision at the 101 recalls 0, 0.01, ..., 1."""

import pytest

from efficientdet.evaluation.metrics import class_table
from tests.evaluation.coco_files import detections, ground_truth, metrics_of, run_eval

CAT, DOG = 1, 2
A, B, C, D, NOWHERE = ([200 * index, 0, 100, 100] for index in range(5))
OFF_B = [250, 0, 100, 100]  # IoU 1/3 with B
ERROR_TYPES = ("class", "position", "duplicate", "background", "missed")


@pytest.fixture
def analyze(tmp_path):
    def analyze(objects, rows, *flags):
        annotations = ground_truth([(1, *each) for each in objects])
        return metrics_of(run_eval(tmp_path, annotations, detections((1, *each) for each in rows), *flags))

    return analyze


# Two cats, A and B. Finding only one gives 51/101. TP, FP, TP gives (51 + 50 x 2/3) / 101.
@pytest.mark.parametrize(
    ("error_type", "rows", "ap50", "lost", "message"),
    [
        ("missed", [(CAT, A, 0.9)], 51 / 101, 50 / 101, "Missed objects"),
        ("class", [(DOG, B, 0.95), (CAT, A, 0.9)], 51 / 101, 50 / 101, "“cat” is predicted as “dog”"),
        ("position", [(CAT, OFF_B, 0.95), (CAT, A, 0.9)], 51 / 202, 151 / 202, "Localization errors"),
        ("duplicate", [(CAT, A, 0.9), (CAT, A, 0.8), (CAT, B, 0.7)], 253 / 303, 50 / 303, "--nms_threshold"),
        ("background", [(CAT, A, 0.9), (CAT, NOWHERE, 0.8), (CAT, B, 0.7)], 253 / 303, 50 / 303, "on the background"),
    ],
)
def test_each_error_type_alone(analyze, error_type, rows, ap50, lost, message):
    metrics = analyze([(CAT, A), (CAT, B)], rows)
    assert metrics["AP50"] == pytest.approx(ap50)
    for each in ERROR_TYPES:
        expected = {"AP50_lost": lost, "count": 1} if each == error_type else {"AP50_lost": 0, "count": 0}
        assert metrics["errors"][each] == pytest.approx(expected), each
    assert message in metrics["advice"][1]


def test_fixing_errors_never_matches_a_ground_truth_box_twice(analyze):
    rows = [(CAT, OFF_B, 0.9), (CAT, OFF_B, 0.8), (CAT, B, 0.7)]
    # Precision 1/3 up to recall 0.5. B already has a match, so the poorly localized boxes are removed. A stays missed.
    errors = analyze([(CAT, A), (CAT, B)], rows)["errors"]
    assert errors["position"]["AP50_lost"] == pytest.approx(51 / 101 - 17 / 101)
    assert errors["missed"]["AP50_lost"] == pytest.approx(1 / 3 - 17 / 101)


def test_a_class_that_is_never_detected_counts_as_missed(analyze):
    metrics = analyze([(CAT, A), (DOG, B)], [(CAT, A, 0.9)])
    assert metrics["errors"]["missed"] == pytest.approx({"AP50_lost": 0.5, "count": 1})
    assert any("“dog” is weak" in sentence for sentence in metrics["advice"])


def test_wrong_in_both_class_and_position_is_background(analyze):
    errors = analyze([(CAT, A), (CAT, B)], [(DOG, OFF_B, 0.95), (CAT, A, 0.9)])["errors"]
    assert {error_type: errors[error_type]["count"] for error_type in ERROR_TYPES} == dict.fromkeys(ERROR_TYPES, 0) | {
        "background": 1,
        "missed": 1,
    }


def test_thresholds_overall_and_by_class(analyze):
    rows = [(CAT, A, 0.9), (DOG, NOWHERE, 0.8), (CAT, B, 0.7), (DOG, C, 0.5), (CAT, NOWHERE, 0.3), (DOG, NOWHERE, 0.1)]
    metrics = analyze([(CAT, A), (CAT, B), (DOG, C), (DOG, D)], rows)
    # Keeping the best 1 to 6 gives F1 2/5, 2/6, 4/7, 6/8, 6/9 and 6/10: cut between the fourth and the fifth.
    assert metrics["best_f1"] == pytest.approx({"threshold": 0.4, "f1": 0.75, "precision": 0.75, "recall": 0.75})
    cat, dog = (metrics["per_class"][name]["best_f1"] for name in ("cat", "dog"))
    assert cat == pytest.approx({"threshold": 0.5, "f1": 1, "precision": 1, "recall": 1})
    assert dog == pytest.approx({"threshold": 0.3, "f1": 0.5, "precision": 0.5, "recall": 0.5})
    assert metrics["precision_curves"] == {"cat": [1] * 101, "dog": [0.5] * 51 + [0] * 50}


def test_the_class_table_uses_the_best_overall_threshold_in_every_row(analyze):
    rows = [(CAT, A, 0.9), (DOG, B, 0.8), (DOG, NOWHERE, 0.7), (DOG, C, 0.6), (CAT, NOWHERE, 0.2)]
    metrics = analyze([(CAT, A), (CAT, B), (DOG, C), (DOG, [0, 500, 400, 400], {"iscrowd": 1})], rows)
    # The first four detections are kept. One is a cat, and one of the three dogs is correct.
    assert metrics["best_f1"] == pytest.approx({"threshold": 0.4, "f1": 4 / 7, "precision": 1 / 2, "recall": 2 / 3})
    assert class_table(metrics) == [
        ["Class", "Boxes", "Precision", "Recall", "mAP50", "mAP50-95"],
        ["all", "3", "0.500", "0.667", "0.419", "0.419"],
        ["cat", "2", "1.000", "0.500", "0.505", "0.505"],
        ["dog", "1", "0.333", "1.000", "0.333", "0.333"],
    ]


def test_the_class_table_shows_a_dash_for_undefined_values(analyze):
    assert class_table(analyze([(CAT, A)], []))[1:] == [
        ["all", "1", "-", "0.000", "0.000", "0.000"],
        ["cat", "1", "-", "0.000", "0.000", "0.000"],
        ["dog", "0", "-", "-", "-", "-"],
    ]


def test_a_threshold_cannot_separate_equal_scores(analyze):
    rows = [(CAT, A, 0.9), (CAT, B, 0.5), *[(CAT, NOWHERE, 0.5)] * 3]
    best = analyze([(CAT, A), (CAT, B)], rows)["best_f1"]
    assert best == pytest.approx({"threshold": 0.7, "f1": 2 / 3, "precision": 1, "recall": 0.5})


def test_confusion_matrix(analyze):
    crowd, on_crowd = [0, 500, 400, 400], [10, 510, 50, 50]
    rows = [
        (DOG, B, 0.99),  # a cat predicted as a dog
        (DOG, B, 0.98),  # the same cat again: it is counted only once
        (DOG, A, 0.97),  # this cat also has a true positive, which wins
        (CAT, on_crowd, 0.96),  # ignored
        (CAT, A, 0.9),
        (DOG, C, 0.8),
        (CAT, D, 0.2),  # below the threshold, so the dog at D is a false negative
    ]
    metrics = analyze([(CAT, A), (CAT, B), (DOG, C), (DOG, D), (CAT, crowd, {"iscrowd": 1})], rows)
    assert metrics["confusion"] == {"threshold": 0.5, "matrix": [[1, 1, 0], [0, 1, 1], [0, 2, 0]]}
    assert metrics["worst_images"] == [{"image_id": 1, "wrong_boxes": 3, "objects_not_found": 2}]


def test_swapped_classes_are_reported_without_any_true_positive(analyze):
    metrics = analyze([(CAT, A), (DOG, B)], [(DOG, A, 0.9), (CAT, B, 0.9)])
    assert metrics["best_f1"] is None
    assert metrics["confusion"]["matrix"] == [[0, 1, 0], [1, 0, 0], [0, 0, 0]]
    assert metrics["errors"]["class"] == pytest.approx({"AP50_lost": 1, "count": 2})


def test_the_worst_image_comes_first_and_images_without_errors_are_not_listed(tmp_path):
    annotations = ground_truth([(1, CAT, A), (2, CAT, A), (3, CAT, A), (3, CAT, B)], image_ids=(1, 2, 3))
    metrics = metrics_of(run_eval(tmp_path, annotations, detections([(1, CAT, A, 0.9)])))
    assert [each["image_id"] for each in metrics["worst_images"]] == [3, 2]


def test_advice_on_imprecise_boxes_small_objects_and_a_low_limit(analyze):
    objects = [(CAT, A), (CAT, B), (CAT, [0, 500, 10, 10])]
    advice = " ".join(analyze(objects, [(CAT, [20, 0, 100, 100], 0.9), (CAT, [220, 0, 100, 100], 0.8)])["advice"])
    assert "Localization is imprecise" in advice and "Small objects" in advice and "--max_detections" not in advice
    assert "--max_detections" in analyze(objects, [(CAT, A, 0.9)], "--max_detections", 2)["advice"][1]
