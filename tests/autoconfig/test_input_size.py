from dataclasses import replace

import numpy as np
import pytest

from efficientdet.autoconfig.fingerprint import Fingerprint
from efficientdet.autoconfig.input_size import SMALL_SIDE, View, closer_view
from efficientdet.autoconfig.planner import make_plan
from efficientdet.config.settings import Settings, parse_settings
from efficientdet.data.index.build import load_dataset
from efficientdet.model.spec import ModelSpec


@pytest.fixture(scope="module")
def split_of(few_shapes):
    """Makes a split with these image sizes. Every image has a square box of each of `sides`, in a class of its own."""
    real = load_dataset(Settings(data=few_shapes)).splits["train"]

    def make(sizes, sides=(100,)):
        count = len(sizes) * len(sides)
        return replace(
            real,
            sizes=np.array(sizes, np.int32),
            offsets=np.arange(0, count + 1, len(sides)),
            boxes=np.tile([[0.0, 0, side, side] for side in sides], (len(sizes), 1)),
            labels=np.tile(range(len(sides)), len(sizes)),
            crowd=np.zeros(count, bool),
        )

    return make


def plan_for(split, checkpoint=None, **flags):
    """`checkpoint` has the input size and the tile size of the model that the run starts from."""
    settings = Settings(**parse_settings({"flip": 0, **flags}))  # The split has no images to look for mirrors in.
    spec = replace(ModelSpec.standard(settings.model, "abc"), **checkpoint or {})
    return make_plan(Fingerprint(split), settings, spec.with_overrides(settings))


def fit(split, **flags):
    plan = plan_for(split, **flags)
    return plan.spec, plan.problems


@pytest.mark.parametrize(
    ("sizes", "model", "expected"),
    [
        ([(1920, 1080)], "d0", (512, 288)),
        ([(1920, 1080)], "lite0", (320, 192)),
        ([(480, 640)], "d0", (384, 512)),
        ([(1920, 1080), (640, 480)], "d0", (512, 384)),
        ([(1920, 1080)] * 9 + [(1080, 1920)], "d0", (512, 512)),
        ([(1920, 1080)] * 99 + [(1080, 1920)], "d0", (512, 288)),
        ([(2000, 1)], "d0", (512, 32)),
    ],
)
def test_the_plan_drops_the_padding_and_keeps_the_resolution(split_of, sizes, model, expected):
    for flags in ({}, {"image_size": "Auto"}):
        spec, problems = fit(split_of(sizes), model=model, **flags)
        assert (spec.image_size, spec.tile, problems) == (expected, None, [])


def test_the_padding_of_a_fixed_size_is_reported_with_a_flag_that_keeps_the_resolution(split_of):
    wide = split_of([(1920, 1080)])

    def advice(split, **flags):
        return plan_for(split, **flags).padding_advice

    spec, problems = fit(wide, recipe="paper", anchor_scale=2)
    assert (spec.image_size, problems) == ((512, 512), [])
    assert advice(wide, recipe="paper").startswith(
        "44% of the input is padding. A new run with --image_size auto (512x288) "
    )
    assert "--image_size 1024x576 " in advice(wide, image_size=1024)
    assert advice(wide, image_size="1024x576") is advice(wide) is advice(split_of([(640, 480)]), image_size=512) is None


def test_the_size_for_small_boxes_has_no_padding_and_solves_the_problem(split_of):
    split = split_of([(1920, 1080)], [48])
    (problem,) = fit(split, image_size=128)[1]
    assert (problem.severity, problem.fix) == ("warning", "Train with --image_size 640x384.")
    assert fit(split, image_size="640x384")[1] == []


def test_a_closer_view_is_never_too_small_unless_the_objects_are_tiny_in_the_images(split_of):
    rng = np.random.default_rng(0)
    for _ in range(100):
        fingerprint = Fingerprint(split_of([rng.integers(300, 6000, 2)], [rng.uniform(SMALL_SIDE, 100)]))
        view = View((32 * int(rng.integers(4, 17)),) * 2, None)
        if (closer := closer_view(fingerprint, view)) is not None:
            assert fingerprint.small_side(*view) < SMALL_SIDE < 1.15 * fingerprint.small_side(*closer)
        else:
            assert fingerprint.small_side(*view) >= SMALL_SIDE
    assert closer_view(Fingerprint(split_of([(200, 200)], [1])), View((512, 512), None)) is None


@pytest.mark.parametrize(
    ("size", "sides", "flags", "expected"),
    [
        ((8000, 6000), [40], {}, ((512, 512), 1280)),
        ((8000, 6000), [40], {"image_size": 256}, ((256, 256), 640)),
        ((8000, 6000), [6], {}, ((512, 512), 512)),
        ((8000, 4000), [40], {"image_size": "auto"}, ((512, 512), 1280)),
        ((8000, 320), [40], {"image_size": "auto"}, ((512, 128), 1280)),
        ((1600, 1200), [40], {"image_size": "auto"}, ((512, 384), None)),
    ],
)
def test_the_automatic_tile_shows_small_boxes_at_16_pixels(split_of, size, sides, flags, expected):
    spec, problems = fit(split_of([size], sides), tile="auto", **flags)
    assert ((spec.image_size, spec.tile), problems) == (expected, [])


def test_a_rare_class_counts_for_the_tile_but_a_few_boxes_do_not(split_of):
    def tile_with(num_small):
        split = split_of([(20_000, 20_000)], [20] * num_small + [100] * 500)
        return fit(replace(split, labels=(split.boxes[:, 2] > 20).astype(int)), tile="auto")[0].tile

    assert (tile_with(10), tile_with(5), tile_with(1)) == (640, 3200, 3200)


@pytest.mark.parametrize(("side", "flags"), [(16, {"image_size": 512}), (16, {"tile": 7000}), (70, {"tile": 0})])
def test_tiles_are_recommended_for_huge_images(split_of, side, flags):
    split = split_of([(8000, 6000)], [side])
    (problem,) = fit(split, **flags)[1]
    spec, problems = fit(split, **flags | {"tile": "auto"})
    assert (problem.kind, problem.fix, problems) == ("small_boxes", f"Train with --tile {spec.tile}.", [])
    assert fit(split, **flags | {"tile": spec.tile}) == (spec, [])


SHEETS = ((2560, 1920), 43)


@pytest.mark.parametrize(
    ("data", "flags", "expected"),
    [
        (SHEETS, {}, ((512, 512), 1376)),
        (SHEETS, {"model": "lite0"}, ((320, 320), 864)),
        (((640, 512), 20), {"model": "lite0"}, ((512, 416), None)),
        (((640, 480), 4), {"model": "lite0"}, ((640, 480), None)),  # The images are not enlarged.
        (((640, 480), 4), {}, ((512, 384), None)),  # Shrinking is not the cause.
        (((2560, 1920), 60), {}, ((512, 384), None)),  # The gain would be small.
        (SHEETS, {"image_size": 512}, ((512, 512), None)),
        (SHEETS, {"image_size": "auto"}, ((512, 384), None)),
        (SHEETS, {"tile": 0}, ((512, 384), None)),
        (SHEETS, {"tile": 2000}, ((512, 512), 2000)),
        (SHEETS, {"cache": "none"}, ((512, 384), None)),
        (SHEETS, {"recipe": "paper"}, ((512, 512), None)),
    ],
)
def test_objects_that_shrinking_would_destroy_get_a_larger_input_or_tiles_unless_a_flag_decides(
    split_of, data, flags, expected
):
    size, side = data
    assert plan_for(split_of([size], [side]), **flags).view == expected


@pytest.mark.parametrize(
    ("data", "size", "tile", "expected"),
    [
        (((640, 480), 100), (512, 512), None, ((512, 384), None)),
        (((640, 480), 100), (512, 288), None, ((512, 288), None)),
        (((480, 640), 100), (512, 288), None, ((384, 512), None)),
        (((640, 480), 20), (256, 256), None, ((256, 256), None)),
        (((640, 480), 10), (256, 256), None, ((640, 480), None)),
        (SHEETS, (512, 384), None, ((512, 512), 1376)),
        (SHEETS, (512, 512), 2000, ((512, 512), 2000)),
        (((6000, 4000), 2000), (512, 512), 512, ((512, 352), None)),
        (((6000, 4000), 400), (512, 512), 512, ((512, 512), 512)),
        (((30_000, 30_000), 600), (512, 512), 512, ((512, 512), 512)),
    ],
)
def test_fine_tuning_keeps_a_chosen_input_while_the_new_images_suit_it(split_of, data, size, tile, expected):
    assert plan_for(split_of([data[0]], [data[1]]), {"image_size": size, "tile": tile}).view == expected


def test_a_size_that_changes_for_tiles_is_not_called_the_checkpoints(split_of):
    decision = plan_for(split_of([(4000, 2250)], [40]), {"image_size": (512, 288)}).decisions["image_size"]
    assert decision.text == "512x512" and "checkpoint" not in decision.reason


@pytest.mark.parametrize("checkpoint", [{}, {"tile": 512}])
def test_a_split_of_crowd_regions_alone_has_a_plan(split_of, checkpoint):
    plan = plan_for(replace(split_of([(4000, 3000)], [40]), crowd=np.ones(1, bool)), checkpoint)
    assert (plan.view, plan.problems) == (((512, 384), None), [])


@pytest.mark.parametrize(
    ("size", "side", "key", "cost", "flag"),
    [
        ((1920, 1080), 100, "image_size", "0.56", {"image_size": "512x512"}),
        ((768, 768), 10, "image_size", "2.2", {"image_size": "512x512"}),
        ((2048, 2048), 16, "tile", "16.0", {"tile": 0}),
    ],
)
def test_the_plan_states_its_cost_and_a_flag_that_undoes_it(split_of, size, side, key, cost, flag):
    split = split_of([size], [side])
    decision = plan_for(split).decisions[key]
    assert decision.is_notable and f"about {cost} times as long, and --{key} {flag[key]} overrides" in decision.reason
    assert plan_for(split, **flag).view == ((512, 512), None)
