"""Small cases, worked out by hand. AP50 is the mean precision at the 101 recalls 0, 0.01, ..., 1."""

import pytest

from tests.evaluation.scenes import detections, metrics_of, run_eval, truth

CAT, DOG = 1, 2
A, B, C, D, NOWHERE = ([200 * place, 0, 100, 100] for place in range(5))
OFF_B = [250, 0, 100, 100]  # IoU 1/3 with B
KINDS = ("class", "position", "duplicate", "background", "missed")


@pytest.fixture
def analyse(tmp_path):
    def analyse(objects, found, *flags):
        annotations = truth([(1, *each) for each in objects])
        return metrics_of(run_eval(tmp_path, annotations, detections((1, *each) for each in found), *flags))

    return analyse


# Two cats, A and B. Finding only one gives 51/101. Right, wrong, right gives (51 + 50 x 2/3) / 101.
@pytest.mark.parametrize(
    ("kind", "found", "ap50", "lost", "words"),
    [
        ("missed", [(CAT, A, 0.9)], 51 / 101, 50 / 101, "no box at all"),
        ("class", [(DOG, B, 0.95), (CAT, A, 0.9)], 51 / 101, 50 / 101, "“cat” taken for “dog”"),
        ("position", [(CAT, OFF_B, 0.95), (CAT, A, 0.9)], 51 / 202, 151 / 202, "too far off"),
        ("duplicate", [(CAT, A, 0.9), (CAT, A, 0.8), (CAT, B, 0.7)], 253 / 303, 50 / 303, "--nms_threshold"),
        ("background", [(CAT, A, 0.9), (CAT, NOWHERE, 0.8), (CAT, B, 0.7)], 253 / 303, 50 / 303, "nothing is labeled"),
    ],
)
def test_each_kind_of_error_alone(analyse, kind, found, ap50, lost, words):
    metrics = analyse([(CAT, A), (CAT, B)], found)
    assert metrics["AP50"] == pytest.approx(ap50)
    for each in KINDS:
        expected = {"AP50_lost": lost, "count": 1} if each == kind else {"AP50_lost": 0, "count": 0}
        assert metrics["errors"][each] == pytest.approx(expected), each
    assert words in metrics["advice"][1]


def test_mending_never_finds_an_object_twice(analyse):
    found = [(CAT, OFF_B, 0.9), (CAT, OFF_B, 0.8), (CAT, B, 0.7)]
    # Precision 1/3 up to recall 0.5. The misplaced boxes only go, B being found already, and A stays missed.
    errors = analyse([(CAT, A), (CAT, B)], found)["errors"]
    assert errors["position"]["AP50_lost"] == pytest.approx(51 / 101 - 17 / 101)
    assert errors["missed"]["AP50_lost"] == pytest.approx(1 / 3 - 17 / 101)


def test_a_class_that_is_never_detected_is_lost_to_misses(analyse):
    metrics = analyse([(CAT, A), (DOG, B)], [(CAT, A, 0.9)])
    assert metrics["errors"]["missed"] == pytest.approx({"AP50_lost": 0.5, "count": 1})
    assert any("“dog” lags" in sentence for sentence in metrics["advice"])


def test_wrong_in_both_class_and_position_is_background(analyse):
    errors = analyse([(CAT, A), (CAT, B)], [(DOG, OFF_B, 0.95), (CAT, A, 0.9)])["errors"]
    assert {kind: errors[kind]["count"] for kind in KINDS} == dict.fromkeys(KINDS, 0) | {"background": 1, "missed": 1}


def test_thresholds_overall_and_by_class(analyse):
    found = [(CAT, A, 0.9), (DOG, NOWHERE, 0.8), (CAT, B, 0.7), (DOG, C, 0.5), (CAT, NOWHERE, 0.3), (DOG, NOWHERE, 0.1)]
    metrics = analyse([(CAT, A), (CAT, B), (DOG, C), (DOG, D)], found)
    # Keeping the best 1 to 6 gives F1 2/5, 2/6, 4/7, 6/8, 6/9 and 6/10: cut between the fourth and the fifth.
    assert metrics["best_f1"] == pytest.approx({"threshold": 0.4, "f1": 0.75, "precision": 0.75, "recall": 0.75})
    cat, dog = (metrics["per_class"][name]["best_f1"] for name in ("cat", "dog"))
    assert cat == pytest.approx({"threshold": 0.5, "f1": 1, "precision": 1, "recall": 1})
    assert dog == pytest.approx({"threshold": 0.3, "f1": 0.5, "precision": 0.5, "recall": 0.5})
    assert metrics["precision_curves"] == {"cat": [1] * 101, "dog": [0.5] * 51 + [0] * 50}


def test_a_threshold_cannot_part_equal_scores(analyse):
    found = [(CAT, A, 0.9), (CAT, B, 0.5), *[(CAT, NOWHERE, 0.5)] * 3]
    best = analyse([(CAT, A), (CAT, B)], found)["best_f1"]
    assert best == pytest.approx({"threshold": 0.7, "f1": 2 / 3, "precision": 1, "recall": 0.5})


def test_confusion_matrix(analyse):
    crowd, on_crowd = [0, 500, 400, 400], [10, 510, 50, 50]
    found = [
        (DOG, B, 0.99),  # a cat taken for a dog
        (DOG, B, 0.98),  # the same cat again: it can be taken only once
        (DOG, A, 0.97),  # this cat has a right box too, which wins
        (CAT, on_crowd, 0.96),  # neither right nor wrong
        (CAT, A, 0.9),
        (DOG, C, 0.8),
        (CAT, D, 0.2),  # below the threshold, so the dog at D has no box
    ]
    metrics = analyse([(CAT, A), (CAT, B), (DOG, C), (DOG, D), (CAT, crowd, {"iscrowd": 1})], found)
    assert metrics["confusion"] == {"threshold": 0.5, "matrix": [[1, 1, 0], [0, 1, 1], [0, 2, 0]]}
    assert metrics["worst_images"] == [{"image_id": 1, "wrong_boxes": 3, "objects_not_found": 2}]


def test_swapped_classes_show_although_nothing_is_right(analyse):
    metrics = analyse([(CAT, A), (DOG, B)], [(DOG, A, 0.9), (CAT, B, 0.9)])
    assert metrics["best_f1"] is None
    assert metrics["confusion"]["matrix"] == [[0, 1, 0], [1, 0, 0], [0, 0, 0]]
    assert metrics["errors"]["class"] == pytest.approx({"AP50_lost": 1, "count": 2})


def test_the_worst_image_comes_first_and_faultless_ones_are_not_listed(tmp_path):
    annotations = truth([(1, CAT, A), (2, CAT, A), (3, CAT, A), (3, CAT, B)], image_ids=(1, 2, 3))
    metrics = metrics_of(run_eval(tmp_path, annotations, detections([(1, CAT, A, 0.9)])))
    assert [each["image_id"] for each in metrics["worst_images"]] == [3, 2]


def test_advice_on_loose_boxes_small_objects_and_a_low_limit(analyse):
    objects = [(CAT, A), (CAT, B), (CAT, [0, 500, 10, 10])]
    advice = " ".join(analyse(objects, [(CAT, [20, 0, 100, 100], 0.9), (CAT, [220, 0, 100, 100], 0.8)])["advice"])
    assert "fit loosely" in advice and "Small objects" in advice and "--max_detections" not in advice
    assert "--max_detections" in analyse(objects, [(CAT, A, 0.9)], "--max_detections", 2)["advice"][1]
