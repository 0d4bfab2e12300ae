"""From detections to pseudo-labels, the guard, and the student's augmentation."""

import numpy as np
import pytest
import torch

from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset
from efficientdet.data.transforms import Sample
from efficientdet.evaluation.results import Results
from efficientdet.training.semi_supervised.guard import Guard
from efficientdet.training.semi_supervised.pseudo_labels import choose_thresholds, label_labeled, label_unlabeled
from efficientdet.training.semi_supervised.student_set import blur_and_erase


def detections(*rows):
    """Each row is (image, box, score, label), and then True if another class has suppressed it."""
    images, boxes, scores, labels = (np.array([row[column] for row in rows]) for column in range(4))
    return Results(images, boxes.astype(float), scores, labels, np.array([len(row) > 4 for row in rows]))


def rows_of(labels):
    columns = (labels.image_indices, labels.boxes, labels.labels, labels.is_uncertain)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def test_thresholds_give_the_classes_the_shares_that_the_labels_have():
    box = [0, 0, 9, 9]
    easy = [(0, box, score, 0) for score in (0.9, 0.8, 0.5, 0.45, 0.42)]
    hard = [(0, box, score, 1) for score in (0.6, 0.38, 0.35, 0.33)]
    thresholds = choose_thresholds(detections(*easy, *hard), 0.4, np.array([1.0, 1.0, 0.0]))
    assert thresholds.tolist() == [0.5, 0.35, 0.4]


def test_images_without_objects_do_not_lower_the_thresholds():
    weak = detections(*((image, [0, 0, 9, 9], 0.39, 0) for image in range(50)))
    thresholds = choose_thresholds(weak, 0.4, np.ones(2))
    assert thresholds.tolist() == [0.4, 0.4]
    assert not len(label_unlabeled(np.arange(50), weak, thresholds).images_with_objects)


def test_detections_become_objects_uncertain_boxes_or_background():
    found = detections(
        (0, [0, 0, 20, 20], 0.8, 0),
        (0, [0, 0, 20, 21], 0.6, 1, True),  # a second class that may be right
        (0, [0, 0, 21, 20], 0.45, 2, True),  # and one that is not
        (0, [2, 2, 10, 10], 0.45, 0),  # a part of the object
        (0, [40, 40, 60, 60], 0.45, 0),
        (0, [70, 70, 90, 90], 0.2, 0),
        (1, [2, 2, 10, 10], 0.45, 0),
    )
    labels = label_unlabeled(np.arange(3), found, np.full(3, 0.5))
    assert rows_of(labels) == [
        (0, [0, 0, 20, 20], 0, False),
        (0, [0, 0, 20, 21], 1, True),
        (0, [40, 40, 60, 60], 0, True),
        (1, [2, 2, 10, 10], 0, True),
    ]
    assert labels.images_with_objects.tolist() == [0]


def test_in_a_labeled_image_the_teacher_moves_boxes_but_neither_adds_nor_removes_an_object(few_shapes):
    split = load_dataset(Settings(data=few_shapes)).splits["train"]
    image = int(split.boxes_per_image().argmax())
    boxes, classes = (each.tolist() for each in split.ground_truth(image))
    moved = [value + 1 for value in boxes[0]]
    found = detections(
        (image, moved, 0.9, classes[0]),
        (image, boxes[1], 0.9, (classes[1] + 1) % 3),
        (image, [200, 200, 220, 220], 0.9, 0),
    )
    labels = label_labeled(np.array([image]), found, 0.5, split)
    objects = [(image, box, label, False) for box, label in zip([moved, *boxes[1:]], classes, strict=True)]
    assert rows_of(labels) == [*objects, (image, [200, 200, 220, 220], 0, True)]
    relabeled = labels.apply_to(split, labels.images_with_objects)
    assert [relabeled.path(index) for index in range(len(relabeled))] == [split.path(image)]
    assert relabeled.ground_truth(0)[0].tolist() == [moved, *boxes[1:]]


@pytest.mark.parametrize(
    ("aps", "has_tripped"),
    [([0.3, 0.4, 0.35, 0.3], True), ([0.3, 0.4, 0.3, 0.39, 0.3], False), ([0.01, 0.02, 0.012, 0.011], False)],
)
def test_the_guard_trips_on_two_clear_falls_in_a_row_and_keeps_the_best_weights(aps, has_tripped):
    guard, network = Guard(), torch.nn.Linear(1, 1)
    for ap in aps:
        torch.nn.init.constant_(network.bias, ap)
        guard.record(ap, network)
    assert guard.has_tripped == has_tripped
    assert guard.best_weights["bias"].item() == pytest.approx(max(aps))


def test_erasing_never_hides_an_object():
    boxes = np.array([[x, y, x + 4, y + 4] for x in (10, 30, 50) for y in (10, 40)], np.float32)
    sample = Sample(boxes, np.zeros(6, np.int64), image=np.full((64, 80, 3), 7, np.uint8))
    changed = [(blur_and_erase(sample, np.random.default_rng(seed)).image != 7).any(2) for seed in range(200)]
    assert np.mean([each.any() for each in changed]) > 0.5
    assert max(each[y : y + 4, x : x + 4].mean() for each in changed for x, y, *_ in boxes.astype(int)) < 0.5
