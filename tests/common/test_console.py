"""Console output."""

import subprocess
import sys


def test_a_process_that_exits_abruptly_after_printing_leaks_no_semaphore():
    # Python tracks semaphores unless it forks, so macOS, and Linux from Python 3.14, would print a warning.
    program = """
import multiprocessing, os, sys
from efficientdet.common.console import print_line

multiprocessing.set_start_method("spawn")
print_line("Stopped.", sys.stdout)
os._exit(0)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("Stopped.\n", "")
