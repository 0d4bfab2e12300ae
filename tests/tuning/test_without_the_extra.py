"""The package works without Ray and Optuna, and `tune` says how to install them."""

import subprocess
import sys

import pytest

from tests.support import TINY_BACKBONE, environment

PROGRAM = """
import importlib, sys
sys.modules.update(dict.fromkeys(["ray", "optuna", "pandas", "pyarrow"]))  # None makes an import fail
from efficientdet.cli import COMMANDS, main
data, backbone = sys.argv[1:]
model = ["--backbone", backbone, "--pretrained", "none", "--image_size", "64"]
print([
    main(["tune", "--data", data]),
    main(["check", "--data", data]),
    main(["train", "--data", data, *model, "--num_epochs", "1", "--output", "run"]),
    main(["eval", "--data", data, "-w", "run"]),
    main(["predict", "-w", "run", data + "/val"]),
])
for command in COMMANDS:
    importlib.import_module("efficientdet.cli." + command)
"""


@pytest.mark.slow
def test_tune_names_the_install_command_and_everything_else_works(few_shapes, tmp_path):
    command = [sys.executable, "-c", PROGRAM, str(few_shapes), TINY_BACKBONE]
    result = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == "[2, 0, 0, 0, 0]"
    assert 'pip install ".[tune]"' in result.stderr and "Traceback" not in result.stderr
