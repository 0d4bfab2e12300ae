"""Commands still write every released key, TensorBoard tag and file name.

The slow commands are checked where they already run. Search the tests for `assert_released` to find them.
"""

import pytest

from tests.release.outputs import QUICK_COMMANDS
from tests.release.snapshot import assert_released


@pytest.mark.parametrize("command", QUICK_COMMANDS)
def test_a_command_writes_every_released_name(command, few_shapes, trained_run, tmp_path):
    for output, names in QUICK_COMMANDS[command](few_shapes, trained_run.best, tmp_path).items():
        assert_released(output, names)
