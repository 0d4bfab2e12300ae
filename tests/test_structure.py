"""The shape of the code."""

import ast
import re
import subprocess
import sys

import pytest

import efficientdet
from efficientdet.cli import COMMANDS
from efficientdet.config.generate_docs import settings_page
from tests.support import ROOT, cli, environment

PACKAGE = ROOT / "efficientdet"
FILES = [file for file in PACKAGE.rglob("*.py") if file.parent != PACKAGE or not file.name.startswith("__")]
# A folder may import from those that come later. The modules at the top of the package come last.
LAYERS = [
    "cli",
    "tuning",
    "training",
    "dataset_check",
    "evaluation",
    "export",
    "inference",
    "weights",
    "data",
    "model",
    "kernels",
    "config",
    "common",
]


def layer_of(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    assert {folder.name for folder in PACKAGE.iterdir() if (folder / "__init__.py").exists()} == set(LAYERS)
    wrong = []
    for file in FILES:
        own = file.relative_to(PACKAGE).parts[0]
        for top, *rest in (name.split(".") for name in imported_by(file)):
            backwards = top == "efficientdet" and (
                layer_of(rest[0]) < layer_of(own) or (own, rest[0]) == ("data", "model")
            )
            wrong += [(file.name, top, *rest)] * (backwards or top in ("utils", "tests"))
    assert wrong == []


def test_only_the_device_module_calls_cuda():
    calls = re.compile(r"torch\.cuda|\.cuda\(|cudnn")
    assert [file.name for file in FILES if calls.search(file.read_text(encoding="utf-8"))] == ["device.py"]


def test_help_does_not_import_torch():
    script = f"""
import contextlib, sys
from efficientdet.cli import main
for verb in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([verb, "--help"])
sys.exit("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("usage: efficientdet") == len(COMMANDS), done.stderr


def test_the_reference_of_settings_is_current():
    assert (ROOT / "docs" / "settings.md").read_text(encoding="utf-8") == settings_page()


@pytest.mark.parametrize("name", efficientdet.__all__)
def test_each_public_name_exists_and_explains_itself(name):
    assert getattr(efficientdet, name).__doc__


def test_an_unknown_verb_lists_the_known_ones():
    done = cli("trian")
    assert done.returncode == 2 and "train, eval" in done.stderr
