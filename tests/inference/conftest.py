import pytest

from tests.inference.media import OUT
from tests.support import cli


@pytest.fixture
def predict(trained_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: cli("predict", "-w", trained_run.best, "--output", OUT, "--device", "cpu", *arguments)
