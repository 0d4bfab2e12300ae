"""Helpers that run the command line as a user does."""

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


class CommandResult(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


def environment(**extra):
    """Return the environment for a child process that imports this checkout, with the variables in `extra`."""
    return {**os.environ, "PYTHONPATH": str(ROOT), **extra}


def cli(*args):
    """Run the command `args` in this process, which avoids importing torch again."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = main([str(arg) for arg in args])
    return CommandResult(status, stdout.getvalue(), stderr.getvalue())


def cli_process(*args, cwd=None, timeout=600, **env):
    """Run the command `args` in a new process, with the extra environment variables `env`."""
    result = subprocess.run(
        [*COMMAND, *map(str, args)], cwd=cwd, env=environment(**env), capture_output=True, text=True, timeout=timeout
    )
    return CommandResult(result.returncode, result.stdout, result.stderr)
