"""A printed command gives the same settings after a real shell and the real parser have read it."""

import json
import random
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from efficientdet.cli.flags import Parser, as_keywords
from efficientdet.cli.train import add_arguments
from efficientdet.commands.train import SETTING_FLAGS
from efficientdet.config import parsers
from efficientdet.config.command_line import format_command
from efficientdet.config.settings import parse_settings, serialize_settings

PIECES = [*" ,=-'\"\\$`*;#~[]{}%!\n\t", "猫", "cat", "none", "null", "1", "--json"]
PATHS = ["-run", "~run", "true", "last", "null", "a b", "it's", '"$HOME"', "a,b=c", "猫"]
VALUES = {
    "image_size": "640x384",
    "tile": 0,
    "flip": 0,
    "lr": 1e-5,
    "anchors_ratios": "[(1, 1), (1.4, 0.7)]",
    "anchors_scales": "[2 ** (1 / 3)]",
    "scale_jitter": "0.7,1.4",
    "time_budget": "1h30m",
    "save_time": 90,
    "head_only": False,
    "low_memory": True,
    "device": "cuda:1",
    "class_map": "none",
    "data": ["a", "b,c"],
    "train_only": ["b,c", "d"],
    "val_set": "-1",
}


def pasted(commands):
    """Return the settings of each of the `commands`, which one shell has split into words."""
    printer = shlex.join([sys.executable, "-S", "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"])
    script = " ".join([printer, *(f"{command.partition(' train ')[2]} END" for command in commands)])
    words = json.loads(subprocess.check_output(["sh", "-c", script]))
    for _ in commands:
        parser = Parser("train", None)
        add_arguments(parser)
        end = words.index("END")
        yield parse_settings(as_keywords(parser.parse(words[:end]), SETTING_FLAGS))
        del words[: end + 1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_every_value_survives_the_shell_and_the_parser(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)

    def name():
        return rng.choice(["", "x"]) + "".join(rng.choices(PIECES, k=rng.randint(0, 3))) + rng.choice("x]}=,")

    cases = [parse_settings(VALUES), parse_settings({"obj_list": ["null"]}), parse_settings({"obj_list": ['["a"]']})]
    cases += [{"resume": Path(path), "load_weights": Path(path), "data": Path(path)} for path in PATHS]
    for _ in range(100):
        class_map = {name(): rng.choice([name(), None]) for _ in range(rng.randint(1, 2))}
        cases.append(parse_settings({"class_map": class_map, "obj_list": [name(), name()]}))
    commands = [format_command("train", **case) for case in cases]
    assert all(map(str.isprintable, commands))
    for case, parsed, command in zip(cases, pasted(commands), commands, strict=True):
        assert serialize_settings(parsed) == serialize_settings(case), command
        assert str(parsed.get("load_weights")) != "last"


def test_ordinary_names_keep_the_short_form():
    command = format_command("train", class_map={"kitten": "cat", "toy": None}, obj_list=("cat", "dog"), flip=0.0)
    assert command.endswith(" train --class_map kitten=cat,toy= --obj_list cat,dog --flip 0")


def test_json_and_plain_names_mix():
    assert parsers.class_map('a=b,{"c,d": "e=f", "g": null},{h}=i') == {"a": "b", "c,d": "e=f", "g": None, "{h}": "i"}
    assert parsers.names('["a,b", "c"]') == ("a,b", "c")
    assert parsers.names("[1],[x]") == ("[1]", "[x]") and parsers.names("[1]") == ("[1]",)
