"""The aliases and the help texts of settings."""

import pytest
import yaml

import efficientdet
from efficientdet.config.project import TrainRequest, load_settings, write_project
from efficientdet.config.settings import ALIASES, OPTIONS, canonical_key, parse_settings
from efficientdet.errors import InputError
from tests.support import TINY_BACKBONE

# The alias, the setting, and two different values.
EXAMPLES = [
    ("epochs", "num_epochs", "3", "4"),
    ("batch", "batch_size", "2", "4"),
    ("imgsz", "image_size", "64", "96x64"),
    ("patience", "es_patience", "5", "0"),
    ("weights", "load_weights", "a.pth", "b.pth"),
    ("iou", "nms_threshold", "0.4", "0.7"),
]
each_alias = pytest.mark.parametrize(("alias", "key", "value", "other"), EXAMPLES)


def write_yaml(folder, text):
    (file := folder / "a.yml").write_text(text)
    return file


def test_no_alias_hides_a_setting():
    assert not ALIASES.keys() & OPTIONS.keys()
    assert set(ALIASES.values()) <= OPTIONS.keys()


@pytest.mark.parametrize(
    ("typed_key", "key"), [("batch", "batch_size"), (" batch-size ", "batch_size"), ("lr", "lr"), ("a-b", "a_b")]
)
def test_canonical_key(typed_key, key):
    assert canonical_key(typed_key) == key


@each_alias
def test_an_alias_is_read_from_yaml_and_saved_under_the_canonical_name(tmp_path, alias, key, value, other):
    settings = load_settings(write_yaml(tmp_path, f"{alias}: {value}"), {})
    assert settings == {"project_name": "a", key: OPTIONS[key].parse(value)}
    write_project(tmp_path / "saved.yml", settings)
    assert yaml.safe_load((tmp_path / "saved.yml").read_text()).keys() == {"project_name", key}


@each_alias
def test_a_flag_overrides_the_file_in_either_spelling(tmp_path, alias, key, value, other):
    for in_file, in_flags in ((alias, key), (key, alias)):
        request = TrainRequest.load(write_yaml(tmp_path, f"{in_file}: {value}"), {in_flags: other})
        assert request.values[key] == OPTIONS[key].parse(other)
        assert request.flag_keys == {key}


@each_alias
def test_two_spellings_must_agree(tmp_path, alias, key, value, other):
    assert parse_settings({alias: value, key: value}) == parse_settings({alias: value, key: None})
    message = f"{key} is given twice with different values, as {alias} and {key}"
    with pytest.raises(InputError, match=rf"a\.yml: {message}"):
        load_settings(write_yaml(tmp_path, f"{alias}: {value}\n{key}: {other}"), {})
    with pytest.raises(InputError, match=message):
        efficientdet.train(**{alias: value, key: other})


def test_create_model_accepts_aliases():
    model = efficientdet.create_model(["cat"], backbone=TINY_BACKBONE, pretrained="none", imgsz=64, iou=0.3)
    assert model.network.spec.image_size == (64, 64)
    assert model.network.spec.nms_threshold == 0.3


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"imgsize": 64}, "Did you mean 'imgsz'"),
        ({"epochs": 0}, "^epochs cannot be 0"),
        ({"half": True}, "Set precision to fp16"),
        ({"conf": 0.5}, "--conf of `predict`"),
    ],
)
def test_errors_use_the_names_that_the_user_knows(raw, message):
    with pytest.raises(InputError, match=message):
        parse_settings(raw)


@pytest.mark.parametrize(
    ("term", "key"),
    [
        ("mAP", "es_patience"),
        ("early stopping", "es_patience"),
        ("DDP", "devices"),
        ("mixed precision", "precision"),
        ("gradient accumulation", "accumulate"),
        ("EMA", "ema_decay"),
        ("activation checkpointing", "low_memory"),
        ("SyncBatchNorm", "sync_bn"),
        ("NMS IoU threshold", "nms_threshold"),
    ],
)
def test_a_standard_term_leads_to_its_setting(term, key):
    assert term.lower() in OPTIONS[key].help.lower()
