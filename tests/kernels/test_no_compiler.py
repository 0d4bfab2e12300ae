import json
import sys

import pytest

from tests.support import TINY_BACKBONE, cli_process


@pytest.mark.slow
def test_a_machine_with_no_compiler_still_trains(few_shapes, tmp_path):
    flags = (
        "--backbone",
        TINY_BACKBONE,
        "--pretrained",
        "none",
        "--image_size",
        64,
        "--num_epochs",
        1,
        "--device",
        "cpu",
    )
    done = cli_process(
        "train", "--data", few_shapes, *flags, "--compile", "--output", tmp_path, "--json", CXX="no-such-compiler"
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["step"] == 2
    assert "Traceback" not in done.stderr
    assert sys.platform != "linux" or "no-such-compiler was not found" in done.stderr
