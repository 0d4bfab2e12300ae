"""These tests need the extras onnx, tflite and runtimes. `make test-runtimes` runs them in their own environment."""

import sys
from dataclasses import replace
from functools import cache

import pytest

import efficientdet
from efficientdet.weights.checkpoint import load_checkpoint, save_checkpoint
from tests.support import TINY_BACKBONE, cli

sys.modules["openvino_telemetry"] = None  # OpenVINO sends no usage data if it cannot import this.


@pytest.fixture(
    scope="session", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("d0", "lite0")]
)
def checkpoint(request, shapes, tmp_path_factory):
    """A trained model with a non-square input, and without box voting, which most runtimes' examples leave out."""
    run = efficientdet.train(
        data=shapes,
        model=request.param,
        backbone=TINY_BACKBONE,
        pretrained="none",
        image_size="112x96",
        num_epochs=12,
        val_interval=12,
        output=tmp_path_factory.mktemp(request.param) / "run",
    )
    trained = load_checkpoint(run.best)
    spec = replace(trained.spec, box_voting=False, agnostic_nms=request.param == "lite0")
    save_checkpoint(run.best, replace(trained, spec=spec))
    return run.best


@pytest.fixture(scope="session")
def export(checkpoint, tmp_path_factory):
    """Exports `checkpoint` to a new folder, once for each file name and flags. It returns the file."""

    @cache
    def export(name, *flags):
        path = tmp_path_factory.mktemp("export") / name
        result = cli("export", "-w", checkpoint, "--output", path, *flags)
        assert result.returncode == 0, result.stderr
        return path

    return export
