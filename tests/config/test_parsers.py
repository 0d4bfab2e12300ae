from pathlib import Path

import pytest

from efficientdet.config.settings import DEFAULTS, OPTIONS, Settings, parse_settings, serialize_settings
from efficientdet.errors import InputError


@pytest.mark.parametrize(
    ("key", "raw", "value"),
    [
        ("batch_size", "010", 10), ("batch_size", "1e2", 100), ("batch_size", 8.0, 8), ("lr", "1E-3", 0.001),
        ("head_only", "Off", False), ("head_only", True, True), ("optim", " SGD", "sgd"),
        ("image_size", "608", (608, 608)), ("image_size", "480 × 270", (480, 270)),
        ("image_size", [64, "96"], (64, 96)), ("max_time", "02:00:05", 7205),
        ("max_time", "90", 90), ("max_time", "1h 30m", 5400), ("max_time", "1.5d", 129600),
        ("device", "1", "cuda:1"), ("device", "CPU", "cpu"), ("resume", "true", True), ("resume", "1", Path("1")),
        ("data", "~/sets", Path.home() / "sets"), ("data", "auto", Path("auto")),
        ("obj_list", "cat, big dog", ("cat", "big dog")), ("obj_list", [1, None, "b"], ("1", "", "b")),
        ("std", "0.5, 1/4, 1", (0.5, 0.25, 1)), ("scale_jitter", (1, 1), (1, 1)), ("anchors_scales", "2", (2,)),
        ("anchors_scales", "[2 ** -1, -(-3), 1 + 2 * 3, 2 ** 3 ** 0]", (0.5, 3, 7, 2)),
        ("anchors_ratios", [("1/2", 2)], ((0.5, 2),)),
    ],
)  # fmt: skip
def test_valid_values_are_parsed(key, raw, value):
    assert parse_settings({key: raw}) == {key: value}


@pytest.mark.parametrize(
    ("key", "raw", "hint"),
    [
        ("batch_size", "0", "from 1 to"), ("batch_size", "2.5", "an integer"), ("batch_size", True, "an integer"),
        ("lr", "0", "above 0"), ("lr", "nan", "a number"), ("lr", "1e999", "a number"),
        ("head_only", "maybe", "True or"),
        ("optim", "adam", "one of adamw, sgd"), ("image_size", "8", "WxH"), ("image_size", "64x64x3", "WxH"),
        ("max_time", "1h30", "such as"), ("max_time", "0s", "above 0"), ("device", "cuda:x", "cuda:1"),
        ("data", [["a"]], "of paths"), ("obj_list", [["a"]], "list of class"), ("obj_list", ",", "at least one"),
        ("std", "1, 1, 0", "three numbers"), ("scale_jitter", "2, 1", "min, max"), ("search", "lr", "a block"),
        ("anchors_scales", "[1 / 0]", "divides by zero"), ("anchors_scales", "[(-8) ** 0.5]", "not a real number"),
        ("anchors_scales", "[1] * 9", "expected numbers"), ("anchors_scales", "[2 ^ 1]", "operators"),
        ("anchors_scales", "[True]", "expected numbers"), ("anchors_scales", "[]", "1 to 16"),
        ("anchors_ratios", "[0.5, 1, 2]", "pairs"),
    ],
)  # fmt: skip
def test_bad_values_name_the_key_and_the_fix(key, raw, hint):
    with pytest.raises(InputError, match=f"^{key} cannot be .*{hint}"):
        parse_settings({key: raw})


def test_arithmetic_never_runs_code(tmp_path):
    with pytest.raises(InputError, match="expected numbers"):
        parse_settings({"anchors_scales": f"[open({str(tmp_path / 'ran')!r}, 'w').write('x')]"})
    assert not list(tmp_path.iterdir())


def test_every_default_survives_being_written_and_parsed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    serialized = serialize_settings({key: getattr(DEFAULTS, key) for key in OPTIONS})
    assert serialize_settings(parse_settings({key: str(value) for key, value in serialized.items()})) == serialized


@pytest.mark.parametrize("name", ["../../up", "..\\up", "/up", ".."])
def test_a_projects_name_cannot_lead_out_of_the_runs_folder(tmp_path, name):
    assert Settings(project_name=name, saved_path=tmp_path).runs_folder.resolve().parent == tmp_path
