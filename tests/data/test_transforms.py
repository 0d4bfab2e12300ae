import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from efficientdet import Augmenter, CocoDataset, Normalizer, Resizer
from efficientdet.data.collate import collate
from efficientdet.data.rotation import rotated_crop
from efficientdet.data.transforms import Sample

BLACK = (0, 0, 0)


def random_sample(rng):
    """A black image with a rectangle in each color channel: the channel is the label."""
    width, height = rng.integers(60, 400, 2)
    image = np.zeros((height, width, 3), np.uint8)
    boxes = []
    for channel in range(3):
        w, h = rng.integers((width // 5, height // 5), (width // 2, height // 2))
        x, y = rng.integers(0, (width - w, height - h))
        image[y : y + h, x : x + w, channel] = 255
        boxes.append([x, y, x + w, y + h])
    return Sample(np.array(boxes, np.float32), np.arange(3), image=image)


def assert_boxes_sit_on_their_pixels(sample):
    for (x1, y1, x2, y2), label in zip(sample.boxes, sample.labels, strict=True):
        rows, columns = np.nonzero(sample.image[..., label] > 127)
        extent = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        np.testing.assert_allclose(extent, (x1, y1, x2, y2), atol=1.0)


@pytest.mark.parametrize("seed", range(40))
def test_boxes_follow_their_pixels_through_the_resizer_and_come_back(seed):
    rng = np.random.default_rng(seed)
    original = random_sample(rng)
    resizer = Resizer(tuple(rng.integers(100, 500, 2)), BLACK)
    resized = resizer(original)
    assert resized.size == resizer.size
    assert_boxes_sit_on_their_pixels(resized)
    np.testing.assert_allclose(resizer.to_original(resized.boxes, original.size), original.boxes, atol=1e-3)


@pytest.mark.parametrize("seed", range(80))
def test_boxes_follow_their_pixels_through_the_augmenter(seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(150, 300, 2))
    augmenter = Augmenter(size, BLACK, vertical_flip=0.5, scale_jitter=(0.5, 2), color_jitter=0.05 * (seed % 2))
    sample = augmenter(random_sample(rng), rng)
    assert sample.size == size
    assert_boxes_sit_on_their_pixels(sample)


@pytest.mark.parametrize("seed", range(20))
def test_each_box_of_a_mosaic_is_filled_with_its_color(seed):
    rng = np.random.default_rng(seed)
    drawn = []
    augmenter = Augmenter(256, BLACK, mosaic=1.0, scale_jitter=(0.5, 0.8))
    sample = augmenter(random_sample(rng), rng, lambda: drawn.append(1) or random_sample(rng))
    assert len(drawn) == 3 and len(sample.boxes) > 3
    for (x1, y1, x2, y2), label in zip(sample.boxes.round().astype(int), sample.labels, strict=True):
        assert (sample.image[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1, label] > 127).all()


def test_zooming_out_keeps_every_box_however_small():
    sample = Sample(np.array([[5, 5, 6, 6]], np.float32), np.array([0]), image=np.zeros((400, 400, 3), np.uint8))
    assert len(Augmenter(64, scale_jitter=(0.1, 1.0))(sample, np.random.default_rng(0)).boxes) == 1


def test_the_padding_has_the_mean_color_and_normalizes_to_zero():
    mean, std = (0.2, 0.4, 0.6), (0.5, 0.25, 0.1)
    image = Resizer((64, 32), mean).letterbox(np.full((10, 10, 3), 255, np.uint8))
    result = Normalizer(mean, std)(torch.from_numpy(image)[None])
    assert result.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(result[0, :, 0, 0], torch.tensor([1.6, 2.4, 4.0]))
    torch.testing.assert_close(result[0, :, :, 32:], torch.zeros(3, 32, 32))


def test_a_batch_keeps_every_box_from_none_to_thousands():
    image = np.zeros((32, 32, 3), np.uint8)
    batch = collate([Sample(np.ones((n, 4), np.float32), np.zeros(n, np.int64), image=image) for n in (0, 3000, 2)])
    assert (batch.labels >= 0).sum(1).tolist() == [0, 3000, 2]
    assert batch.images.dtype == torch.uint8


def test_augmentation_is_a_function_of_seed_epoch_and_index(few_shapes):
    def view(seed, epoch, index, warm=()):
        dataset = CocoDataset(few_shapes, augmenter=Augmenter(64, mosaic=0.5, color_jitter=0.2), seed=seed)
        dataset.epoch = epoch
        return [dataset[each] for each in (*warm, index)][-1].image.tobytes()

    assert view(0, 0, 3) == view(0, 0, 3, warm=(5, 1))
    assert len({view(0, 0, 3), view(1, 0, 3), view(0, 1, 3)}) == 3


def test_a_mosaic_shows_the_corners_of_its_images_too():
    boxes = np.float32([[0, 0, 3, 3], [61, 61, 64, 64], [30, 30, 33, 33]])
    sample = Sample(boxes, np.arange(3), image=np.zeros((64, 64, 3), np.uint8))
    rng = np.random.default_rng(0)
    augmenter = Augmenter(64, mosaic=1.0)
    *corners, middle = np.bincount(np.concatenate([augmenter(sample, rng, lambda: sample).labels for _ in range(150)]))
    assert min(corners) > middle / 5


def test_a_mosaic_that_is_cropped_around_objects_shows_more_of_them():
    sample = Sample(
        np.array([[150, 20, 180, 50]], np.float32), np.zeros(1, int), image=np.zeros((256, 256, 3), np.uint8)
    )

    def boxes_per_mosaic(object_crop):
        augmenter = Augmenter(256, mosaic=1.0, object_crop=object_crop)
        return np.mean(
            [len(augmenter(sample, np.random.default_rng(seed), lambda: sample).boxes) for seed in range(20)]
        )

    assert boxes_per_mosaic(0.0) < 2 and boxes_per_mosaic(1.0) == 4


@pytest.mark.parametrize("seed", range(20))
def test_the_box_of_an_ellipse_follows_it_through_a_rotation(seed):
    rng = np.random.default_rng(seed)
    box = np.concatenate([rng.integers(70, 110, 2), rng.integers(130, 170, 2)])
    image = Image.new("RGB", (300, 240))
    ImageDraw.Draw(image).ellipse((box - (0, 0, 1, 1)).tolist(), "red")
    sample = Sample(box[None].astype(np.float32), np.zeros(1, int), image=np.array(image))
    augmenter = Augmenter((300, 240), BLACK, scale_jitter=(1, 1), rotation=30)
    results = [augmenter(sample, rng, lambda: sample) for _ in range(12)]
    assert len({result.boxes.tobytes() for result in results}) > 2  # A flip alone gives two.
    for result in results:
        assert_boxes_sit_on_their_pixels(result)


@pytest.mark.parametrize("seed", range(20))
def test_a_rotated_crop_equals_that_of_the_whole_image_rotated_by_pillow(seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(256, size=(*rng.integers(1, 90, 2), 3), dtype=np.uint8)
    rows, columns = (slice(*sorted(rng.choice(side + 1, 2, replace=False).tolist())) for side in image.shape[:2])
    degrees = rng.uniform(-180, 180)
    whole = np.array(Image.fromarray(image).rotate(degrees, Image.Resampling.BILINEAR, fillcolor=(1, 2, 3)), int)
    assert np.abs(rotated_crop(image, degrees, rows, columns, (1, 2, 3)) - whole[rows, columns]).max() <= 1


def test_mixup_shows_both_images_with_all_their_boxes_until_mosaic_ends():
    red, blue = (
        Sample(np.array([[8, 8, 40, 40]], np.float32), np.array([label]), image=np.full((64, 64, 3), color, np.uint8))
        for label, color in enumerate([(200, 0, 0), (0, 0, 200)])
    )
    augmenter = Augmenter(64, scale_jitter=(1, 1), mixup=1.0)
    mixed = augmenter(red, np.random.default_rng(0), lambda: blue)
    assert mixed.labels.tolist() == [0, 1] and np.allclose(mixed.image, (100, 0, 100), atol=35)
    assert np.array_equal(augmenter(red, np.random.default_rng(0)).image, red.image)
