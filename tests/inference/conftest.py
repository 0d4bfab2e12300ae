import pytest

import efficientdet
from tests.support import cli


@pytest.fixture(scope="session")
def detector(trained_run):
    return efficientdet.load(trained_run.best, device="cpu")


@pytest.fixture(scope="session")
def exported_onnx(trained_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    outcome = cli("export", "-w", trained_run.best, "--format", "onnx", "--output", path)
    assert outcome.returncode == 0 and "agrees" in outcome.stdout, outcome.stderr
    return path
