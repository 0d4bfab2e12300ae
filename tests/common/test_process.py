import os
import subprocess
import sys

from efficientdet.common.process import python_module_command, pythonpath_env


def test_a_child_ignores_modules_in_the_working_folder(tmp_path):
    """A checkout of YAED also has a folder named `efficientdet`."""
    (tmp_path / "efficientdet").mkdir()
    for name in ("efficientdet/__init__.py", "efficientdet/config.py", "dataclasses.py"):
        (tmp_path / name).write_text("raise SystemExit('shadowed')")
    printed = subprocess.check_output(
        python_module_command("efficientdet", "--help"), cwd=tmp_path, env=os.environ | pythonpath_env(), text=True
    )
    assert printed.startswith("usage: efficientdet COMMAND")


def test_a_child_that_takes_its_pipe_does_not_pass_it_on():
    program = """
import subprocess, sys
from efficientdet.common.process import take_stdin
pipe = take_stdin()
subprocess.run([sys.executable, "-c", "print(len(open(0).read()))"])
print(pipe.read().decode())
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", program], input="command", env=os.environ | pythonpath_env(), text=True
    )
    assert printed.split() == ["0", "command"]
