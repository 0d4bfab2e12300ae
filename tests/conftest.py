import os
import tempfile
from unittest.mock import patch

import pytest
import torch

# Tests never touch the user's cache, and never ask the real server for COCO weights.
_CACHE = tempfile.TemporaryDirectory(prefix="efficientdet-tests-")
os.environ["EFFICIENTDET_CACHE"] = _CACHE.name
os.environ["EFFICIENTDET_WEIGHTS_URL"] = "http://127.0.0.1:9"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# effdet, our oracle, decorates functions with `torch.jit.script`, which new releases of torch no longer have.
if not hasattr(torch.jit, "script"):
    with patch.object(torch.jit, "script", lambda function: function, create=True):
        import effdet  # noqa: F401


@pytest.fixture(scope="session")
def shared():
    """The folder of real datasets and references beside the checkout."""
    from tests.support import ROOT

    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs ../shared, with the real datasets")
    return folder


@pytest.fixture(scope="session")
def few_shapes(tmp_path_factory):
    """14 training and 5 validation images of 96x80. Do not change them."""
    from efficientdet.data.synthetic import generate_shapes

    return generate_shapes(tmp_path_factory.mktemp("few") / "shapes", train=14, val=5, size=(96, 80))


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """160 training and 24 validation images of 96x80. Do not change them."""
    from efficientdet.data.synthetic import generate_shapes

    return generate_shapes(tmp_path_factory.mktemp("many") / "shapes", train=160, val=24, size=(96, 80))


@pytest.fixture(scope="session")
def trained_run(shapes, tmp_path_factory):
    """The `Run` of a tiny model that has learned to find `shapes`, at 96x96. Do not change its folder."""
    import efficientdet
    from tests.support import TINY_BACKBONE

    return efficientdet.train(
        data=shapes,
        backbone=TINY_BACKBONE,
        pretrained="none",
        image_size=96,
        num_epochs=10,
        val_interval=2,
        output=tmp_path_factory.mktemp("trained") / "run",
    )


@pytest.fixture(scope="session")
def detector(trained_run):
    import efficientdet

    return efficientdet.load(trained_run.best, device="cpu")


@pytest.fixture(scope="session")
def exported_onnx(trained_run, tmp_path_factory):
    from tests.support import cli

    path = tmp_path_factory.mktemp("export") / "model.onnx"
    result = cli("export", "-w", trained_run.best, "--format", "onnx", "--output", path)
    assert result.returncode == 0 and "agrees" in result.stdout, result.stderr
    return path
