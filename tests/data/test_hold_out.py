"""A hold-out keeps together what shows the same thing, and still validates on a fifth of the images."""

import hashlib
import json

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from efficientdet.config.settings import Settings
from efficientdet.data.index.build import load_dataset
from efficientdet.data.index.history import NO_HISTORY
from efficientdet.data.index.leaks import describe_leak
from efficientdet.data.index.similarity import describe, find_links
from tests.data import exports as x
from tests.support import cli

SIZE = (48, 32)


def photo(seed, size=SIZE):
    cells = np.random.default_rng(seed).integers(0, 256, (size[1] // 4, size[0] // 4, 3), np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


def pan(seed, length):
    scene = photo(seed, (SIZE[0] + length, SIZE[1]))
    return [scene.crop((left, 0, left + SIZE[0], SIZE[1])) for left in range(length)]


def fixed_camera(seed, length):
    frames = [photo(seed) for _ in range(length)]
    for number, frame in enumerate(frames):
        frame.paste("white", (number % 40, 4 + number // 40 * 8, number % 40 + 6, 10 + number // 40 * 8))
    return frames


def write_set(root, images, split="train", label=lambda name: "cat"):
    """Write `images`, a dict by file name, as COCO with one box in each."""
    for name, image in images.items():
        (root / split / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / split / name)
    examples = [x.LabeledImage(name, image.size, [(label(name), 2, 2, 20, 20)]) for name, image in images.items()]
    document = x.coco_document(examples, classes=sorted({label(name) for name in images}))
    x.write(root / f"annotations/instances_{split}.json", json.dumps(document))
    return root


def names_in(index, split):
    return [index.splits[split].file_name(i).partition("/")[2] for i in range(len(index.splits[split]))]


def held_out(root, images, **options):
    """The positions in `images` of those that validate."""
    index = x.opened(write_set(root, images, **options))
    assert sorted(names_in(index, "train") + names_in(index, "val")) == sorted(images)
    return sorted(map(list(images).index, names_in(index, "val")))


def random_name(*key):
    return hashlib.sha256(repr(key).encode()).hexdigest()[:20]


NAMINGS = {
    "frames": lambda clip, frame, total: f"clip{clip}_frame{frame}.png",
    "one counter": lambda clip, frame, total: f"IMG_{total:04}.png",
    "folders": lambda clip, frame, total: f"{'abcdefghij'[clip]}/{frame}.png",
    "roboflow": lambda clip, frame, total: f"{clip}_mp4-{frame}_jpg.rf.{random_name(total)}.png",
    "label studio": lambda clip, frame, total: f"a{random_name(total)[:7]}-{total}.png",
    "timestamps": lambda clip, frame, total: f"2024-03-01 10-{total * 7 // 60:02}-{total * 7 % 60:02}.png",
    "random": lambda clip, frame, total: f"{random_name(total)}.png",
}


@pytest.mark.parametrize("naming", NAMINGS)
@pytest.mark.parametrize("film", [pan, fixed_camera])
def test_one_video_gives_one_run_of_frames(tmp_path, film, naming):
    val = held_out(tmp_path, {NAMINGS[naming](0, n, n): frame for n, frame in enumerate(film(0, 40))})
    assert val == list(range(32, 40))


@pytest.mark.parametrize("naming", NAMINGS)
def test_several_videos_are_held_out_whole(tmp_path, naming):
    clips = [(pan, fixed_camera)[clip % 2](clip, 12) for clip in range(10)]
    images = {NAMINGS[naming](c, n, 12 * c + n): frame for c, clip in enumerate(clips) for n, frame in enumerate(clip)}
    assert sorted(np.bincount(np.array(held_out(tmp_path, images)) // 12, minlength=10)) == [0] * 8 + [12] * 2


def test_shuffled_frames_with_random_names_are_ordered_by_their_pixels(tmp_path):
    frames = pan(0, 60)
    order = np.random.default_rng(0).permutation(60)
    val = order[held_out(tmp_path, {f"{random_name(int(n))}.png": frames[n] for n in order})]
    assert (len(val), val.max() - val.min()) == (12, 11)


def test_shuffled_frames_of_a_fixed_camera_are_ordered_by_what_moves(tmp_path):
    rng = np.random.default_rng(0)
    places = (np.arange(60)[:, None, None] * rng.uniform(-3, 3, (6, 2)) + rng.uniform(0, 40, (6, 2))).astype(int)
    images = {}
    for n in rng.permutation(60).tolist():
        frame = photo(0)
        for left, top in (places[n] % (42, 26)).tolist():
            frame.paste("white", (left, top, left + 6, top + 6))
        images[f"{random_name(n)}.png"] = (n, frame)
    numbers = np.array([n for n, _ in images.values()])
    val = numbers[held_out(tmp_path, {name: frame for name, (_, frame) in images.items()})]
    assert 9 <= len(val) <= 15 and val.max() - val.min() == len(val) - 1


@pytest.mark.parametrize("name", ["s{0}_{3}.png", "s{0}/{1}_{2}.png", "s{0}_{1}x{2}.png"])
def test_slices_that_are_only_numbered_stay_together(tmp_path, name):
    images = {name.format(n, k // 3, k % 3, k): photo((n, k)) for n in range(5) for k in range(9)}
    val = held_out(tmp_path, images)
    assert len(val) == 9 and len({position // 9 for position in val}) == 1


def test_numbered_photos_are_held_out_one_by_one(tmp_path):
    val = held_out(tmp_path, {f"IMG_{n:04}.png": photo(n) for n in range(100)})
    assert len(val) == 20 and (np.diff(val) > 1).sum() > 10


@pytest.mark.parametrize(
    "name",
    [
        "field{0}_{1}_{2}_{3}_{4}.png",
        "P{0}__1__{1}___{2}.png",
        "s{0}_x{1}_y{2}.png",
        "s{0}_{1}_{2}.png",
        "s{0}_tile_{1}{2}.png",
    ],
)
@pytest.mark.parametrize("num_images", [2, 4])
def test_the_slices_of_one_image_stay_together(tmp_path, name, num_images):
    corners = [(left, top, left + 48, top + 32) for left in (0, 48, 96) for top in (0, 32)]
    images = {name.format(n, *box): photo(n, (144, 64)).crop(box) for n in range(num_images) for box in corners}
    val = held_out(tmp_path, images)
    assert len(val) == 6 and len({position // 6 for position in val}) == 1


def test_the_slices_of_a_single_image_still_give_a_validation_split(tmp_path):
    whole = photo(0, (480, 32))
    images = {f"map_{n}_0_{n + 48}_32.png": whole.crop((n, 0, n + 48, 32)) for n in range(0, 480, 48)}
    assert held_out(tmp_path, images) == [8, 9]


def augmented(image):
    return [image, ImageOps.mirror(image), image.rotate(90, expand=True), ImageEnhance.Brightness(image).enhance(0.6)]


def test_copies_are_found_by_their_pixels_or_by_their_names(tmp_path):
    by_pixels = {f"{random_name(n, k)}.png": copy for n in range(15) for k, copy in enumerate(augmented(photo(n)))}
    endings = ("", "_aug1", "_aug_2", "_rot15_flip")
    by_names = {f"{chr(97 + n)}{end}.png": photo((n, k)) for n in range(15) for k, end in enumerate(endings)}
    for folder, images in (("pixels", by_pixels), ("names", by_names)):
        assert sorted(np.bincount(np.array(held_out(tmp_path / folder, images)) // 4, minlength=15))[-4:] == [
            0,
            4,
            4,
            4,
        ]


def test_a_class_that_one_video_has_is_still_trained_on(tmp_path):
    images = {f"clip{c}_frame{n}.png": frame for c in range(5) for n, frame in enumerate(pan(c, 20))}
    index = x.opened(write_set(tmp_path, images, label=lambda name: name[:5]))
    assert index.splits["train"].class_counts().tolist() == [16] * 5


def test_copies_meet_in_a_dataset_of_many_blocks():
    thumbnails = np.random.default_rng(0).integers(0, 256, (2400, 16, 16, 3), np.uint8)
    thumbnails[-100:] = thumbnails[:100, :, ::-1]
    links = find_links(describe(thumbnails), thumbnails.reshape(2400, -1))
    assert {tuple(sorted(link[:2])) for link in links} == {(n, 2300 + n) for n in range(100)}


@pytest.mark.parametrize("seed", range(3))
def test_no_growth_moves_a_trained_image_into_validation(tmp_path, seed):
    """Each round also renames or re-encodes the images that it keeps."""
    rng = np.random.default_rng(seed)
    images = [photo((seed, n)) for n in range(90)]
    history, trained, validated = NO_HISTORY, set(), set()
    for number, (count, name) in enumerate(
        [(25, "p{}.png"), (40, "q{}.png"), (65, "q{}_png.rf.a.jpg"), (90, "q{}.jpg")]
    ):
        root = write_set(tmp_path / str(number), {name.format(n): images[n] for n in rng.permutation(count)})
        index = load_dataset(Settings(data=root), history=history)
        train, val = ({int(n[1:].split(".")[0].split("_")[0]) for n in names_in(index, s)} for s in ("train", "val"))
        assert not val & trained and validated < val and len(val) == count // 5
        history, trained, validated = history.after_training_on(index), trained | train, val


def test_a_trained_image_is_known_after_it_is_renamed_and_encoded_again(tmp_path):
    first = x.opened(write_set(tmp_path / "first", {f"{n}.png": photo(n) for n in range(30)}))
    data = write_set(tmp_path / "second", {f"export{n}.jpg": photo(n) for n in range(60)})
    val = names_in(load_dataset(Settings(data=data), history=NO_HISTORY.after_training_on(first)), "val")
    assert len(val) > 5
    assert not {f"{name[6:-4]}.png" for name in val} & set(names_in(first, "train"))


def test_an_exact_copy_of_a_validation_image_is_left_out_of_training(tmp_path):
    write_set(tmp_path / "own", {f"v{n}.png": photo(n) for n in range(3)}, "val")
    train = {
        "same.png": photo(0),
        "other format.bmp": photo(1),
        "dark.png": augmented(photo(2))[3],
        "new.png": photo(9),
    }
    write_set(tmp_path / "own", train)
    write_set(tmp_path / "more", {"again.png": photo(2), "fresh.png": photo(8)})
    index = x.opened(tmp_path / "own", train_only=tmp_path / "more")
    assert names_in(index, "train") == ["train/dark.png", "train/new.png", "train/fresh.png"]
    assert len(index.splits["val"]) == 3
    assert names_in(x.opened(tmp_path / "own", "train"), "train") == ["dark.png", "new.png"]


def test_splits_that_are_the_same_on_purpose_stay_so(tmp_path):
    write_set(tmp_path, {f"{n}.png": photo(n) for n in range(4)})
    write_set(tmp_path, {f"{n}.png": photo(n) for n in range(4)}, "val")
    for settings in ({}, {"val_set": "train"}):
        train, val = x.opened(tmp_path, **{"train_set": "train"} | settings).splits.values()
        assert len(train) == 4 and "measured on the training images" in describe_leak(val, train)


def test_mirrored_and_augmented_copies_across_splits_are_reported(tmp_path):
    copies = augmented(photo(0))[1], augmented(photo(1))[2], augmented(photo(2))[3], photo(30)
    names = "0.png", "1.png", "2.png", "shot_jpg.rf.aa.png"
    write_set(tmp_path, dict(zip(names, copies, strict=True)) | {"clean.png": photo(40)}, "val")
    write_set(tmp_path, {f"{n}.png": photo(n) for n in range(6)} | {"shot_jpg.rf.bb.png": photo(31)})
    problems = json.loads(cli("check", "--data", tmp_path, "--json", "--output", tmp_path / "out").stdout)["problems"]
    found = {each["kind"]: each["records"] for each in problems if each["severity"] == "warning"}
    assert found["same_picture"] == ["val/0.png and train/0.png", "val/1.png and train/1.png"]
    assert found["similar_picture"] == ["val/2.png and train/2.png", f"val/{names[3]} and train/shot_jpg.rf.bb.png"]
    train, val = x.opened(tmp_path).splits.values()
    assert describe_leak(val, train).startswith("80% of the scored images have near-copies in training")
    splits = json.loads((tmp_path / "out/splits.json").read_text())
    assert {name: len(files) for name, files in splits.items()} == {"train": 7, "val": 5, "test": 0}


def test_a_train_only_source_never_validates(tmp_path):
    own = x.yaed(tmp_path / "own", x.random_dataset(1))
    unsplit = x.yaed(tmp_path / "unsplit", x.merged(x.random_dataset(2), "train"))
    split = x.yaed(tmp_path / "split", x.random_dataset(3))
    project = x.write(tmp_path / "p.yml", "data: [own, unsplit]\ntrain_only: [unsplit, split]\n")
    for words in (("-p", project), ("--data", own, "--train_only", unsplit, "--train_only", split)):
        sources = json.loads(cli("check", *words, "--json").stdout)["sources"]
        assert [[each["images"] for each in source["splits"].values()] for source in sources] == [
            [8, 4],
            [12, 0],
            [8, 0],
        ]
