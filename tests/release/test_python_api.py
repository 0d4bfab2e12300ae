"""Python code that was written for the release still imports and calls the same things."""

import inspect
import re
import subprocess
import sys
from operator import attrgetter

import pytest

import efficientdet
from tests.release.python_api import parameters, public_objects
from tests.release.snapshot import RELEASED
from tests.support import ROOT, cli, environment


@pytest.fixture(scope="module")
def objects(few_shapes, trained_run):
    return public_objects(few_shapes, trained_run)


def assert_compatible(function, released):
    """Assert that every call that the released signature accepted still means the same."""
    current = parameters(function)
    for position, (name, old) in enumerate(released.items()):
        if old["kind"].startswith("var_"):
            assert old["kind"] in [new["kind"] for new in current.values()], f"{function} no longer takes *{name}."
            continue
        assert name in current, f"{function} no longer takes {name}."
        new = current[name]
        assert new["kind"] in (old["kind"], "positional_or_keyword"), f"{function} changed the kind of {name}."
        if old["kind"] != "keyword_only":
            assert list(current).index(name) == position, f"{function} moved {name}."
        if "default" in old:
            assert new.get("default") == old["default"], f"{function} changed the default of {name}."
    for name, new in current.items():
        if name not in released:
            assert "default" in new or new["kind"].startswith("var_"), f"{function} now requires {name}."


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_is_importable_from_the_package(name):
    assert name in efficientdet.__all__ and callable(getattr(efficientdet, name))


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_function_or_constructor_accepts_the_released_calls(name):
    assert_compatible(getattr(efficientdet, name), RELEASED["signatures"][name])


@pytest.mark.parametrize("name", RELEASED["base_classes"])
def test_a_class_keeps_its_base_classes(name):
    released = RELEASED["base_classes"][name]
    current = [base.__name__ for base in getattr(efficientdet, name).__mro__[1:]]
    assert [base for base in current if base in released] == released


@pytest.mark.parametrize("name", RELEASED["objects"])
def test_an_object_keeps_its_members(name, objects):
    released = RELEASED["objects"][name]
    instance = objects[name]
    for attribute in released.get("attributes", []):
        assert not inspect.ismethod(attrgetter(attribute)(instance)), f"{attribute} has become a method."
    for method, signature in released.get("methods", {}).items():
        assert_compatible(getattr(instance, method), signature)
    if keys := released.get("keys"):
        assert set(keys) <= instance.keys()


def test_the_console_script_keeps_its_entry_point():
    assert '\nefficientdet = "efficientdet.cli:main"\n' in (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    assert re.match(r"\d+\.\d+", cli("--version").stdout)


@pytest.mark.parametrize(
    ("program", "command"),
    [(["-m", "efficientdet", "check"], "check"), (["train.py"], "train"), (["eval.py"], "eval")],
)
def test_a_script_runs_its_command_and_passes_on_the_exit_status(program, command):
    arguments = [sys.executable, *program, "--no_such_flag"]
    done = subprocess.run(arguments, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 2 and f"efficientdet {command}" in done.stderr, done.stderr
