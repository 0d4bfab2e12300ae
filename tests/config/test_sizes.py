"""The two settings that name the model size."""

import pytest

from efficientdet.config.project import load_settings, write_project
from efficientdet.config.settings import Settings
from efficientdet.errors import InputError
from tests.support import cli


@pytest.mark.parametrize(
    ("in_file", "flags", "model"),
    [
        ("lr: 1", {}, None),
        ("model: Lite3x", {}, "lite3x"),
        ("model: d7x\ncompound_coef: 8", {}, "d7x"),
        ("model: lite1", {"compound_coef": "0"}, "d0"),
        ("model: d2\ncompound_coef: 2", {"model": "tf_efficientdet_lite2"}, "lite2"),
        ("compound_coef: 2", {"model": "auto"}, "d2"),
    ],
)
def test_a_flag_overrides_the_file_under_either_name(tmp_path, in_file, flags, model):
    (tmp_path / "project.yml").write_text(in_file)
    values = load_settings(tmp_path / "project.yml", flags)
    assert Settings(**values).model_name == Settings(**load_settings(None, values)).model_name == model


@pytest.mark.parametrize(
    "command", ["train", "tune", "benchmark", "eval -w a.pth", "export -w a.pth", "predict -w a b"]
)
def test_a_conflict_is_one_error_in_every_command(command):
    result = cli(*command.split(), "--model", "lite0", "-c", 1)
    assert result.returncode == 2 and "model is lite0, but compound_coef (-c) is 1, which means d1" in result.stderr


@pytest.mark.parametrize(("value", "message"), [("lite5", "one of d0, .*, lite4.$"), ("best.pt", "use -w")])
def test_an_unknown_model_is_refused(value, message):
    with pytest.raises(InputError, match=message):
        load_settings(None, {"model": value})


def test_the_size_in_a_written_project_can_be_edited(tmp_path):
    file = tmp_path / "config.yaml"
    write_project(file, {"model": "d0", "compound_coef": 0})
    file.write_text(file.read_text().replace("compound_coef: 0", "compound_coef: 1"))
    assert load_settings(file, {})["compound_coef"] == 1
