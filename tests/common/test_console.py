"""Console output."""

import subprocess
import sys

from efficientdet.common.console import format_count


def test_only_a_count_of_one_takes_the_singular():
    texts = [format_count(count, "epoch") for count in (0, 0.5, 1, 1.0, 1200)]
    assert texts == ["0 epochs", "0.5 epochs", "1 epoch", "1 epoch", "1,200 epochs"]
    assert [format_count(count, "class", "classes") for count in (1, 2)] == ["1 class", "2 classes"]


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
