"""Ways to run the product as a user does."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from efficientdet.cli import main

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "efficientdet"]
# A real timm EfficientNet of 0.1 million parameters, so that a training step takes milliseconds.
TINY_BACKBONE = "test_efficientnet"


class Outcome(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


def environment(**extra):
    return {**os.environ, "PYTHONPATH": str(ROOT), **extra}


def cli(*words):
    """Run a command in this process, which spares the seconds that importing torch takes."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(word) for word in words])
    return Outcome(status, out.getvalue(), err.getvalue())


def cli_process(*words, cwd=None, timeout=600, **env):
    """Run a command in a process of its own."""
    done = subprocess.run(
        [*COMMAND, *map(str, words)], cwd=cwd, env=environment(**env), capture_output=True, text=True, timeout=timeout
    )
    return Outcome(done.returncode, done.stdout, done.stderr)
