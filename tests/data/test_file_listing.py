"""Which file an annotation means, and what happens when it is not as declared."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from efficientdet.errors import InputError
from tests.data import exports as x
from tests.data.test_image_io import exif

BOX = [("cat", 4, 6, 20, 30)]
IMAGES = [x.LabeledImage(f"{number}.jpg", (64, 40), BOX, number) for number in range(30)]


def export(root, images, **first_image):
    return x.yaed(root, {"val": images}, lambda document, _: document["images"][0].update(first_image))


def files(index):
    return [index.splits["val"].file_name(image) for image in range(len(index.splits["val"]))]


@pytest.mark.parametrize("prefix", ["", "D:\\set\\"])
def test_one_base_name_in_two_folders_is_two_images(tmp_path, prefix):
    images = [x.LabeledImage("a/1.png", (64, 40), BOX), x.LabeledImage("b/1.png", (50, 50), BOX)]
    index = x.opened(x.yaed(tmp_path, {"val": images}, prefix=prefix), "val")
    assert files(index) == ["val/a/1.png", "val/b/1.png"]
    assert index.splits["val"].read(1, None).shape == (50, 50, 3)
    (tmp_path / "val/b/1.png").unlink()
    index = x.opened(tmp_path, "val")
    assert (files(index), x.records(index, "missing_image")) == (["val/a/1.png"], [prefix + "b/1.png"])


@pytest.mark.parametrize(("listed", "stored"), [("a\xa0b.jpg", "a b.jpg"), ("9.41 AM.jpg", "9.41\u202fAM.jpg")])
def test_a_no_break_space_in_a_name_matches_a_space(tmp_path, listed, stored):
    export(tmp_path, [replace(IMAGES[0], name=stored)], file_name=listed)
    assert files(x.opened(tmp_path, "val")) == [f"val/{stored}"]


def test_two_candidates_get_a_message_and_no_guess(tmp_path):
    export(tmp_path, [replace(IMAGES[0], name="a/0.jpg"), IMAGES[1]], file_name="0.jpg")
    shutil.copytree(tmp_path / "val/a", tmp_path / "val/b")
    index = x.opened(tmp_path, "val")
    assert files(index) == ["val/1.jpg"]
    assert x.records(index, "ambiguous_image") == ["0.jpg could be val/a/0.jpg or val/b/0.jpg"]


@pytest.mark.parametrize("prefix", ["", "/elsewhere/"])
def test_a_split_does_not_borrow_anothers_image_of_the_same_name(tmp_path, prefix):
    x.yaed(tmp_path, {"train": IMAGES[:3], "val": IMAGES[:3]}, prefix=prefix)
    (tmp_path / "val/0.jpg").unlink()
    assert files(x.opened(tmp_path)) == ["val/1.jpg", "val/2.jpg"]


def test_an_image_outside_the_dataset_is_used_and_watched(tmp_path):
    IMAGES[0].save(tmp_path / "outside")
    root = export(tmp_path / "set", IMAGES[1:3], file_name=str(tmp_path / "outside/0.jpg"))
    index = x.opened(root, "val")
    assert index.splits["val"].path(0) == tmp_path / "outside/0.jpg"
    assert files(index)[0].endswith("outside/0.jpg")
    assert not files(index)[0].startswith("/")
    x.noise((70, 70)).save(tmp_path / "outside/0.jpg")
    assert x.opened(root, "val").splits["val"].sizes[0].tolist() == [70, 70]


def test_a_few_unusable_images_are_named_and_skipped(tmp_path):
    folder = export(tmp_path, IMAGES) / "val"
    (folder / "0.jpg").unlink()
    (folder / "1.jpg").write_bytes((folder / "1.jpg").read_bytes()[:-200])
    (folder / "2.jpg").write_text("<html>Not found</html>")
    index = x.opened(tmp_path, "val")
    assert x.contents(index, "val") == x.expected(IMAGES[3:])
    assert x.records(index, "missing_image") == ["0.jpg"]
    assert [record.split()[0] for record in x.records(index, "broken_image")] == ["val/1.jpg", "val/2.jpg"]
    (folder / "3.jpg").unlink()
    with pytest.raises(InputError, match=r"(?s)4 of its 30 images cannot be used, and at most 10%.*0\.jpg; 3\.jpg"):
        x.opened(tmp_path, "val")


def test_an_image_that_begins_and_ends_well_but_is_damaged_inside_is_skipped(tmp_path):
    images = [IMAGES[0], replace(IMAGES[1], name="1.png"), IMAGES[2]]
    folder = export(tmp_path, images) / "val"
    for name, mark in (("0.jpg", b"\xff\xc4"), ("1.png", b"IDAT")):
        content = bytearray((folder / name).read_bytes())
        start = content.index(mark) + 5
        content[start : start + 16] = b"\xfe" * 16
        (folder / name).write_bytes(content)
    index = x.opened(tmp_path, "val")
    assert files(index) == ["val/2.jpg"]
    assert [record.split()[0] for record in x.records(index, "broken_image")] == ["val/0.jpg", "val/1.png"]


def test_an_image_that_goes_missing_later_is_named(tmp_path):
    val = x.opened(export(tmp_path, IMAGES[:1]), "val").splits["val"]
    val.path(0).unlink()
    with pytest.raises(InputError, match=r"0\.jpg: cannot be read"):
        val.read(0, None)


@pytest.mark.parametrize(("declared", "size"), [((40, 64), (40, 64)), ((None, None), (40, 64)), ((64, 40), (64, 40))])
def test_exif_is_applied_unless_the_labels_are_on_the_stored_pixels(tmp_path, declared, size):
    export(tmp_path, [replace(IMAGES[0], name="0.png")], width=declared[0], height=declared[1])
    shown = np.zeros((size[1], size[0], 3), np.uint8)
    shown[6:30, 4:20] = 255
    Image.fromarray(shown if size == (64, 40) else np.rot90(shown)).save(tmp_path / "val/0.png", exif=exif(6))
    index = x.opened(tmp_path, "val")
    assert x.contents(index, "val") == {"0.png": (size, BOX)}
    assert np.array_equal(index.splits["val"].read(0, None), shown)
    assert x.warnings_of(index) == ({"exif_ambiguous"} if declared == (64, 40) else set())


def test_a_wrong_declared_size_is_reported_by_name(tmp_path):
    index = x.opened(export(tmp_path, IMAGES[:2], width=640, height=400), "val")
    assert x.records(index, "wrong_size") == ["val/0.jpg is 64x40, declared 640x400"]
    assert x.contents(index, "val") == x.expected(IMAGES[:2])


def test_boxes_follow_images_that_were_downscaled_after_labeling(tmp_path):
    export(tmp_path, IMAGES[:1])
    x.noise((32, 20)).save(tmp_path / "val/0.jpg")
    index = x.opened(tmp_path, "val")
    assert x.records(index, "resized_image") == ["val/0.jpg is 32x20, declared 64x40"]
    assert x.contents(index, "val") == {"0.jpg": ((32, 20), [("cat", 2, 3, 10, 15)])}


def test_one_white_level_serves_the_whole_dataset(tmp_path):
    assert x.opened(export(tmp_path, IMAGES[:2]), "val").levels is None
    for name, value in (("0.jpg", 4000), ("1.jpg", 803)):
        Image.fromarray(np.full((40, 64), value, np.uint16)).save(tmp_path / "val" / name, "PNG")
    index = x.opened(tmp_path, "val")
    assert index.levels == (0, 4095)
    assert [index.splits["val"].read(image, index.levels).max() for image in (0, 1)] == [249, 50]
