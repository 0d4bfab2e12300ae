import pytest

from tests.evaluation.coco_files import metrics_of
from tests.support import cli


def test_benchmark_times_each_stage_of_a_checkpoint_and_an_export(trained_run, exported_onnx):
    for weights, flags, batch_size in ((trained_run.folder, [], 1), (exported_onnx, ["--batch_size", 2], 2)):
        result = metrics_of(cli("benchmark", "-w", weights, "--steps", 1, "--json", *flags))
        stages = [result[f"{stage}_ms"] for stage in ("preprocess", "network", "postprocess")]
        assert min(stages) > 0 and sum(stages) == pytest.approx(result["total_ms"])
        assert result["batch_size"] == batch_size
    assert "Network, with NMS" in cli("benchmark", "-w", exported_onnx, "--steps", 1).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-w", "model.pt2"], "add --allow_pickle"),
        (["-w", "best.pth", "--low_memory"], "--low_memory applies to the benchmark of training"),
        (["-w", "missing.tflite"], "no such file"),
    ],
)
def test_bad_requests_get_one_message(flags, message):
    result = cli("benchmark", *flags)
    assert result.returncode == 2 and message in result.stderr
