"""Finding unlabeled images and video frames."""

import shutil

import numpy as np
import pytest
from PIL import Image

from efficientdet.data.unlabeled import find_unlabeled
from efficientdet.errors import InputError
from tests.inference.media import save_rotated, write_video


def scene(seed, size=(160, 120)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)).resize(size)


def with_speck(image, x):
    pixels = np.array(image)
    pixels[50:54, x : x + 4] = 255 - pixels[50:54, x : x + 4] // 128 * 255
    return pixels


def origins(found):
    return [(file.name, frame) for file, frame in map(found.origin, range(len(found)))]


def test_damaged_files_and_duplicates_are_left_out(tmp_path):
    folder = tmp_path / "new"
    folder.mkdir()
    scene(0).save(folder / "a.png")
    shutil.copy(folder / "a.png", folder / "b.png")
    save_rotated(scene(1), folder / "c.jpg")
    (folder / "d.jpg").write_bytes((folder / "c.jpg").read_bytes()[:1500])
    (folder / "e.mp4").write_text("not a video")
    for _ in range(2):  # The second result comes from the cache.
        found = find_unlabeled([folder, folder / "*.png"], None, tmp_path / "cache")
        assert origins(found) == [("a.png", None), ("c.jpg", None)]
        assert found.split.sizes.tolist() == [[160, 120]] * 2
        assert found.split.read(1, None).shape == (120, 160, 3)
        assert found.num_thinned == 1
        assert ["e.mp4" in found.unreadable[0], "d.jpg" in found.unreadable[1]] == [True, True]
    scene(2).save(folder / "d.jpg")
    assert len(find_unlabeled([folder], None, tmp_path / "cache")) == 3


def test_the_heif_photos_of_a_phone_are_not_skipped_silently(tmp_path, caplog):
    scene(0).save(tmp_path / "IMG_1.JPG")
    for name in ("IMG_2.HEIC", "._IMG_2.HEIC", "IMG_3.heif"):
        (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic")
    assert len(find_unlabeled([tmp_path], None, tmp_path / "cache")) == 1
    assert "skipping 2 HEIF images" in caplog.text


def test_a_path_without_a_readable_image_is_refused(tmp_path):
    with pytest.raises(InputError, match="missing: no image or video was found"):
        find_unlabeled([tmp_path / "missing"], None, tmp_path / "cache")
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(InputError, match="no image or video can be read"):
        find_unlabeled([tmp_path / "empty.jpg"], None, tmp_path / "cache")


def test_frames_are_thinned_but_a_small_moving_object_and_a_cut_count(tmp_path):
    noise = np.random.default_rng(0).integers(-6, 7, (20, 120, 160, 3))
    still = list((np.array(scene(0)) + noise).clip(0, 255).astype(np.uint8))
    moving = [with_speck(scene(0), 10 + 8 * step) for step in range(11)]
    frames = [*still, *moving, np.array(scene(1))]
    video = write_video(tmp_path / "camera.mp4", frames, rate=10)
    for _ in range(2):  # The second time, a cleaner has removed a frame from the cache.
        found = find_unlabeled([video], None, tmp_path / "cache")
        assert [frame for _, frame in origins(found)] == [0, 20, 25, 30, 31]
        assert found.num_thinned == len(frames) - 5
        assert np.abs(found.split.read(4, None) - frames[31].astype(int)).mean() < 5
        found.split.path(2).unlink()


@pytest.mark.parametrize(("stem", "count"), [("frame_", 1), ("part_", 4)])
def test_only_files_that_are_named_as_frames_are_thinned(tmp_path, stem, count):
    (tmp_path / "new").mkdir()
    for number in range(4):
        scene(0).point(lambda value, number=number: value + number).save(tmp_path / "new" / f"{stem}{number}.png")
    assert len(find_unlabeled([tmp_path / "new"], None, tmp_path / "cache")) == count


def test_copies_and_near_copies_of_a_split_are_found(tmp_path):
    for name in ("val", "new"):
        (tmp_path / name).mkdir()
    for number in range(6):
        scene(number).save(tmp_path / "val" / f"{number}.png")
    shutil.copy(tmp_path / "val" / "0.png", tmp_path / "new" / "a.png")
    scene(1, (320, 240)).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / "new" / "b.jpg", quality=60)
    scene(9).save(tmp_path / "new" / "c.png")
    val, new = (find_unlabeled([tmp_path / name], None, tmp_path / "cache") for name in ("val", "new"))
    assert new.copies_of(val.split, near=False).tolist() == [True, False, False]
    assert new.copies_of(val.split).tolist() == [True, True, False]


def test_the_slices_of_a_validation_image_are_found_also_beside_a_copy_of_it(tmp_path):
    for name in ("val", "new"):
        (tmp_path / name).mkdir()
        scene(0).save(tmp_path / name / "a.png")
    scene(0).crop((0, 0, 60, 50)).save(tmp_path / "new" / "a_tile_0.png")
    scene(1).save(tmp_path / "new" / "b.png")
    val, new = (find_unlabeled([tmp_path / name], None, tmp_path / "cache") for name in ("val", "new"))
    assert new.copies_of(val.split).tolist() == [True, True, False]


def test_the_images_of_a_fixed_camera_are_near_copies_only_if_their_objects_are_too(tmp_path):
    def view(x, y):
        image = scene(0)
        image.paste((255, 255, 255), (x, y, x + 8, y + 8))
        return image

    for name in ("val", "new"):
        (tmp_path / name).mkdir()
    scene(0).save(tmp_path / "val" / "empty.png")
    for number in range(9):
        view(10 + 15 * number, 20).save(tmp_path / "val" / f"view{number}.png")
    view(40, 20).resize((320, 240)).save(tmp_path / "new" / "a.jpg")
    view(41, 20).save(tmp_path / "new" / "b.png")
    scene(0).save(tmp_path / "new" / "c.jpg", quality=90)
    view(40, 80).save(tmp_path / "new" / "d.png")
    view(100, 60).save(tmp_path / "new" / "e.png")
    val, new = (find_unlabeled([tmp_path / name], None, tmp_path / "cache") for name in ("val", "new"))
    assert new.copies_of(val.split).tolist() == [True, True, True, False, False]
