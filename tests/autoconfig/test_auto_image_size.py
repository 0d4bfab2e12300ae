import pytest

from efficientdet.benchmark import throughput as benchmark
from efficientdet.data.synthetic import generate_shapes
from efficientdet.model.spec import ModelSpec
from tests.support import TINY_BACKBONE, cli
from tests.training.runs import stored, train


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return generate_shapes(tmp_path_factory.mktemp("wide") / "shapes", train=4, val=2, size=(160, 40))


def test_a_run_keeps_the_size_that_auto_chose_in_every_stage(wide, tmp_path):
    settings = {"model": "lite0", "image_size": "auto", "resume": True}
    assert "input size 320x96" in train(wide, tmp_path, num_epochs=1, **settings).stdout
    assert "A new stage begins: num_epochs 1 -> 2." in train(wide, tmp_path, num_epochs=2, **settings).stdout
    checkpoint = stored(tmp_path)
    assert checkpoint["spec"]["image_size"] == (320, 96) and checkpoint["settings"]["image_size"] == [320, 96]
    assert cli("eval", "-w", tmp_path, "--image_size", "auto").returncode == 0


def test_auto_keeps_the_resolution_of_a_checkpoint_and_is_recommended(wide, tmp_path):
    done = train(wide, tmp_path / "a", image_size=128, num_epochs=1)
    assert "--image_size 128x32 has the same resolution" in done.stdout
    done = train(wide, tmp_path / "b", load_weights=tmp_path / "a" / "best.pth", image_size="auto", num_epochs=1)
    assert "input size 128x32" in done.stdout and "padding" not in done.stdout


def test_the_benchmark_measures_the_size_that_training_would_choose(wide, monkeypatch):
    specs: list[ModelSpec] = []
    build = benchmark.EfficientDet
    monkeypatch.setattr(benchmark, "EfficientDet", lambda spec: specs.append(spec) or build(spec))
    flags = f"--model lite0 --backbone {TINY_BACKBONE} --image_size auto --only step --steps 1 --batch_size 2"
    assert cli("benchmark", "--data", wide, *flags.split()).returncode == 0
    assert [spec.image_size for spec in specs] == [(320, 96)]
