"""Every released flag and YAML key is still accepted, with the same parsed value and the same default."""

import pytest

from tests.release.parsing import parse_flags, parse_yaml
from tests.release.snapshot import RELEASED
from tests.support import cli

SETTINGS = RELEASED["settings"]
COMMANDS = RELEASED["commands"]
FLAGS = [(command, name) for command, flags in COMMANDS.items() for name in flags]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spellings(name):
    return sorted({name, name.replace("_", "-")})


@pytest.mark.parametrize(("command", "name"), FLAGS)
def test_a_flag_gives_the_same_value_in_every_spelling(command, name):
    flag = COMMANDS[command][name]
    aliases = SETTINGS.get(name, {}).get("aliases", []) if "samples" not in flag else flag.get("aliases", [])
    long_flags = [f"--{spelling}" for spelling in (*spellings(name), *aliases)]
    for text, value in (flag.get("samples") or SETTINGS[name]["samples"]).items():
        forms = [[each, text] for each in long_flags] + [[f"{each}={text}"] for each in long_flags]
        if "short" in flag:
            forms.append([flag["short"], text])
        for form in forms:
            assert parse_flags(command, *form)[name] == value, form
    if "without_value" in flag:
        for each in long_flags:
            assert parse_flags(command, each)[name] == flag["without_value"], each


@pytest.mark.parametrize("command", COMMANDS)
def test_flags_keep_their_defaults(command):
    released = {name: flag.get("default") for name, flag in COMMANDS[command].items() if not flag.get("required")}
    parsed = parse_flags(command)
    assert {name: parsed.get(name) for name in released} == released


def test_predict_takes_sources_before_and_after_flags():
    assert parse_flags("predict", "folder", "--coco", "video.mp4")["sources"] == ["image.jpg", "folder", "video.mp4"]


@pytest.mark.parametrize("flag", ["-h", "--help"])
@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, flag):
    assert command in cli(flag).stdout
    with pytest.raises(SystemExit, match=r"^0$"):
        cli(command, flag)


@pytest.mark.parametrize("key", SETTINGS)
def test_a_yaml_key_gives_the_same_value_in_every_spelling(key):
    samples = SETTINGS[key].get("samples", {}) | SETTINGS[key].get("yaml_samples", {})
    assert samples
    for text, value in samples.items():
        for spelling in (*spellings(key), *SETTINGS[key].get("aliases", [])):
            assert parse_yaml(f"{spelling}: {text}")[key] == value, f"{spelling}: {text}"


@pytest.mark.parametrize("key", SETTINGS)
def test_a_yaml_key_keeps_its_default(key):
    # A project that names no dataset takes `project_name` from its file name.
    text = "data: images" if key == "project_name" else "project_name: example"
    assert parse_yaml(text)[key] == SETTINGS[key]["default"]
