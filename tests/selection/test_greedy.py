"""Each test changes one property of otherwise equal images, and checks that the choice follows it."""

import numpy as np
import pytest

from efficientdet.runtime.postprocess import ImageDetections
from efficientdet.selection.greedy import Candidate, Labeled, choose
from efficientdet.selection.objects import MAX_OBJECTS, Objects, detected_objects, labeled_objects, scene_crops
from efficientdet.selection.reasons import explain

BOX = [2, 2, 14, 14]
CLASSES = ("cat", "dog", "fox")
THRESHOLD = 0.3


def texture(seed, noise=None):
    """An image that is unlike those of other seeds. A `noise` seed gives a slightly different version."""
    image = np.random.default_rng(seed).integers(20, 236, (8, 8, 3)).repeat(2, 0).repeat(2, 1)
    if noise is not None:
        image += np.random.default_rng([seed, noise]).integers(-20, 20, image.shape)
    return image.astype(np.uint8)


def detections_of(*rows):
    """Each row is a box, a score and a label."""
    boxes, scores, labels = ([row[column] for row in rows] for column in range(3))
    return ImageDetections(np.float32(boxes).reshape(-1, 4), np.float32(scores), np.int64(labels))


def candidates(*images):
    """Each image is its pixels, followed by the (score, label) of each detection of its one object."""
    return [
        Candidate(
            number,
            scene_crops(pixels[None])[0],
            detected_objects(pixels, detections_of(*((BOX, *guess) for guess in guesses)), THRESHOLD),
        )
        for number, (pixels, *guesses) in enumerate(images)
    ]


def labeled(images, counts=(10, 10, 10)):
    objects = [labeled_objects(image, np.float32([BOX]), np.int64([0])) for image in images]
    return Labeled(scene_crops(np.stack(images)), Objects.concatenate(objects), np.array(counts))


def chosen(pool, count, known=None):
    return [each.candidate.image for each in choose(pool, known or labeled([texture(999)]), count, len(CLASSES))]


def fillers(count=30):
    """Images that the model is sure of."""
    return [(texture(100 + seed), (0.99, 0)) for seed in range(count)]


def test_doubt_beats_certainty_and_background():
    pool = candidates(
        (texture(0), (0.1, 0)), (texture(1), (0.5, 0)), (texture(2), (0.9, 0), (0.88, 1)), *fillers(), (texture(3),)
    )
    assert chosen(pool, 2) == [2, 1]


def test_a_weak_guess_is_a_missed_object_only_where_most_images_have_one():
    doubtful = [(texture(0), (0.22, 0)), (texture(1), (0.55, 0))]
    assert chosen(candidates(*doubtful, *fillers()), 1) == [0]
    assert chosen(candidates(*doubtful, *((pixels,) for pixels, _ in fillers())), 1) == [1]


@pytest.mark.parametrize("rare", range(3))
def test_a_rare_class_comes_first(rare):
    pool = candidates(*((texture(label), (0.5, label)) for label in range(3)), *fillers())
    counts = np.where(np.arange(3) == rare, 1, 50)
    (choice,) = choose(pool, labeled([texture(999)], counts), 1, 3)
    assert choice.candidate.image == rare
    assert f"{CLASSES[rare]} is rare, with 1 box in training" in explain(choice, CLASSES, counts)


def test_a_class_stops_being_rare_as_it_is_chosen():
    pool = candidates(*((texture(seed), (0.6, seed % 2)) for seed in range(60)))
    labels = [image % 2 for image in chosen(pool, 30, labeled([texture(999)], (0, 5, 0)))]
    assert labels[:3] == [0, 0, 0] and 9 <= sum(labels) <= 15


def test_without_the_dataset_a_class_is_rare_if_it_is_seldom_detected():
    pool = candidates(*((texture(seed), (0.6, int(seed < 3))) for seed in range(60)))
    unknown = Labeled(pool[0].scene[None][:0], Objects.concatenate([]), None)
    assert {0, 1, 2} <= set(chosen(pool, 12, unknown))


def test_similar_images_are_chosen_once():
    similar = [(texture(0, noise), (0.5, 0), (0.45, 1)) for noise in range(8)]
    pool = candidates(*similar, *((texture(seed), (0.6, 0)) for seed in range(1, 30)))
    assert sum(image < 8 for image in chosen(pool, 10)) == 1


def test_a_weak_guess_that_many_images_repeat_is_chosen_once():
    repeats = [(texture(0, noise), (0.17, 0)) for noise in range(8)]
    pool = candidates(*repeats, *((texture(seed), (0.96, 0)) for seed in (1, 2, 3)), *[(texture(999),)] * 30)
    assert sum(image < len(repeats) for image in chosen(pool, 4)) == 1


def test_an_image_like_a_training_image_is_passed_over():
    pool = candidates((texture(0), (0.5, 0)), (texture(1), (0.5, 0)), *fillers())
    assert chosen(pool, 1, labeled([texture(0, noise=1)])) == [1]
    assert chosen(pool, 1, labeled([texture(1, noise=1)])) == [0]


def test_a_typical_object_beats_an_outlier():
    neighbors = [(texture(1, noise), (0.99, 0)) for noise in range(6)]
    pool = candidates((texture(0), (0.5, 0)), (texture(1), (0.5, 0)), *neighbors, *fillers())
    same_scenes = [each._replace(scene=pool[0].scene) for each in pool]
    assert chosen(same_scenes, 1) == [1]


def test_a_common_new_scene_without_detections_is_chosen_once_and_unrelated_images_are_not():
    new_scene = [(texture(0, noise),) for noise in range(10)]
    unrelated = [(texture(seed),) for seed in range(1, 11)]
    pool = candidates(*new_scene, *unrelated, *((texture(seed), (0.5, 0)) for seed in range(20, 60)))
    known = labeled([texture(999)])
    (choice,) = [each for each in choose(pool, known, 10, 3) if each.candidate.image < 20]
    assert choice.candidate.image < 10
    assert explain(choice, CLASSES, known.class_counts) == "a scene unlike the training images"


@pytest.mark.parametrize("seed", range(20))
def test_any_pool_gives_distinct_images_with_falling_gains(seed):
    rng = np.random.default_rng(seed)
    images = []
    for _ in range(rng.integers(1, 12)):
        pixels = texture(rng.integers(3)) * np.uint8(rng.random() < 0.7)
        images.append((pixels, *((score, rng.integers(3)) for score in np.sort(rng.random(rng.integers(4)))[::-1])))
    count = int(rng.integers(1, 15))
    choices = choose(candidates(*images), labeled([texture(0)], rng.integers(0, 3, 3)), count, 3)
    assert len({each.candidate.image for each in choices}) == len(choices) == min(count, len(images))
    gains = np.array([each.gain for each in choices])
    assert (gains >= 0).all() and (np.diff(gains) <= 1e-6).all()


def test_the_detections_of_one_place_are_one_object():
    elsewhere = [12, 0, 16, 3]
    rows = [(BOX, 0.6, 1), (elsewhere, 0.55, 2), ([3, 2, 14, 14], 0.5, 0), ([2, 3, 14, 14], 0.4, 0), (BOX, 0.2, 2)]
    objects = detected_objects(texture(0), detections_of(*rows), THRESHOLD)
    order = np.argsort(objects.labels[:, 0])
    assert objects.labels[order[0]].tolist() == [1, 0, 2] and objects.labels[order[1], 0] == 2
    np.testing.assert_allclose(objects.scores[order], [[0.6, 0.5, 0.2], [0.55, 0, 0]])


def test_a_crowd_keeps_its_most_doubtful_objects():
    rows = [([x, y, x + 0.5, y + 0.5], 0.99 if x < 14 else 0.5, 0) for x in range(16) for y in range(16)]
    objects = detected_objects(texture(0), detections_of(*rows), THRESHOLD)
    assert objects.scores[:, 0].tolist() == [0.5] * MAX_OBJECTS
