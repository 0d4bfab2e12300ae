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
    result = cli_process(
        "train", "--data", few_shapes, *flags, "--compile", "--output", tmp_path, "--json", CXX="no-such-compiler"
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["step"] == 2
    assert "Traceback" not in result.stderr
    assert sys.platform != "linux" or "no-such-compiler was not found" in result.stderr
    assert sys.platform != "linux" or "fp32 instead of bf16, so results can differ" in result.stderr
