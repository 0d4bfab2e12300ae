import os
import pickle
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from efficientdet.common.system import tune_memory
from tests.build_cache import built_once, share_kernels
from tests.support import ROOT, TINY_BACKBONE, cli

# Tests never touch the user's cache, and never ask the real server for COCO weights.
_CACHE = tempfile.TemporaryDirectory(prefix="efficientdet-tests-")
os.environ["EFFICIENTDET_CACHE"] = _CACHE.name
os.environ["EFFICIENTDET_WEIGHTS_URL"] = "http://127.0.0.1:9"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
share_kernels(Path(_CACHE.name))
tune_memory()

# effdet, our oracle, decorates functions with `torch.jit.script`, which new releases of torch no longer have.
if not hasattr(torch.jit, "script"):
    with patch.object(torch.jit, "script", lambda function: function, create=True):
        import effdet  # noqa: F401


@pytest.fixture(scope="session")
def shared():
    """The folder of real datasets and references beside the checkout."""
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
def shapes():
    """160 training and 24 validation images of 96x80. Do not change them."""
    from efficientdet.data.synthetic import generate_shapes

    def generate(folder):
        generate_shapes(folder / "shapes", train=160, val=24, size=(96, 80))

    return built_once("many", generate) / "shapes"


@pytest.fixture(scope="session")
def trained_run(shapes):
    """The `Run` of a tiny model that has learned to find `shapes`, at 96x96. Do not change its folder."""
    import efficientdet

    def train(folder):
        run = efficientdet.train(
            data=shapes,
            backbone=TINY_BACKBONE,
            pretrained="none",
            image_size=96,
            num_epochs=10,
            val_interval=2,
            output=folder / "run",
        )
        (folder / "run.pickle").write_bytes(pickle.dumps(run))

    return pickle.loads((built_once("trained", train) / "run.pickle").read_bytes())


@pytest.fixture(scope="session")
def detector(trained_run):
    import efficientdet

    return efficientdet.load(trained_run.best, device="cpu")


@pytest.fixture(scope="session")
def exported_onnx(trained_run):
    """`trained_run` as an ONNX file. Do not change its folder."""

    def export(folder):
        result = cli("export", "-w", trained_run.best, "--format", "onnx", "--output", folder / "model.onnx")
        assert result.returncode == 0 and "agrees" in result.stdout, result.stderr

    return built_once("export", export) / "model.onnx"
