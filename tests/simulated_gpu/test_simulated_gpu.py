"""The commands on a simulated GPU. They are in one file, so that they share one process."""

import json
from dataclasses import replace

import pytest
import torch

from efficientdet.model.heads import HeadOutputs
from efficientdet.model.postprocess import postprocess
from efficientdet.training.gradient_check import MAX_RELATIVE_ERROR
from tests.model.samples import STANDARD
from tests.model.test_postprocess import GRID_SIZES, SIZE, SPEC
from tests.simulated_gpu import scenarios
from tests.simulated_gpu.device import AMPERE, TURING
from tests.support import cli
from tests.training.runs import metrics, stored, words

pytestmark = pytest.mark.slow

MAX_OPERATIONS = 2200


@pytest.fixture
def run(on_gpu):
    """Runs a command on the GPU, and checks its status. A command that builds the CPU kernels fails."""

    def run(*args, status=0, **gpu):
        done, operations = on_gpu(scenarios.command, *args, **gpu)
        assert done.returncode == status, done.stderr
        return done, operations

    return run


@pytest.fixture
def fine_tune(trained_run, few_shapes, tmp_path):
    """The command that trains a good model for two more steps."""
    changes = {"device": None, "image_size": 96, "batch_size": 7, "num_epochs": 1, "lr": 1e-4, "num_workers": 0}
    return "train", *words(few_shapes, tmp_path, load_weights=trained_run.best, **changes)


def ap_on_cpu(checkpoint, data):
    ap = json.loads(cli("eval", "-w", checkpoint, "--data", data, "--device", "cpu", "--json").stdout)["AP"]
    assert ap > 0.1
    return ap


@pytest.mark.parametrize(("capability", "precision"), [(AMPERE, "bf16"), (TURING, "fp16")])
def test_a_run_trains_resumes_and_validates(run, fine_tune, trained_run, few_shapes, tmp_path, capability, precision):
    first, _ = run(*fine_tune, "--max_time", "0.001s", capability=capability)
    assert f"cuda:0 (Simulated GPU); {precision} mixed precision" in first.stdout and stored(tmp_path)["step"] == 1
    second, operations = run("train", "--resume", tmp_path, capability=capability, check_gradients=False)
    assert "Compared with fp32 on the CPU" not in second.stderr and operations["_fused_adamw_"] > 0
    (line,) = metrics(tmp_path)
    assert (line["step"], line["skipped_steps"]) == (2, 0)
    assert line["AP"] == pytest.approx(ap_on_cpu(tmp_path / "last.pth", few_shapes), abs=0.05)
    key = "class_head.predict.weight"
    assert not torch.equal(stored(tmp_path)["model"][key], torch.load(trained_run.best)["model"][key])


@pytest.mark.parametrize(
    ("fault", "what", "epochs"),
    [(scenarios.wrong_inference, "logits", 2), (scenarios.nms_keeps_one_box, "NMS results", 1)],
)
def test_validation_falls_back_to_the_cpu(run, fine_tune, few_shapes, tmp_path, fault, what, epochs):
    """A second epoch shows that training continues on the GPU."""
    flags = "--batch_size", 14, "--num_epochs", epochs, "--precision", "fp32"
    done, _ = run(*fine_tune, *flags, fault=fault, check_gradients=False)
    assert f"fp32 on cuda:0 gives different {what}. Validating in fp32 on cpu." in done.stderr
    assert metrics(tmp_path)[-1]["AP"] == pytest.approx(ap_on_cpu(tmp_path / "last.pth", few_shapes), abs=1e-3)


def test_validation_and_its_check_do_not_use_tf32(run, fine_tune, few_shapes, tmp_path):
    flags = "--batch_size", 14, "--precision", "fp32"
    done, _ = run(*fine_tune, *flags, fault=scenarios.tf32_gives_nan, check_gradients=False)
    assert "Compared with fp32 on the CPU" not in done.stderr
    assert metrics(tmp_path)[-1]["AP"] == pytest.approx(ap_on_cpu(tmp_path / "last.pth", few_shapes), abs=1e-3)


def test_eval_and_predict_agree_with_the_cpu(run, trained_run, few_shapes, tmp_path):
    done, operations = run(
        "eval", "-w", trained_run.best, "--data", few_shapes, "--json", fault=scenarios.tf32_gives_nan
    )
    assert json.loads(done.stdout)["AP"] == pytest.approx(ap_on_cpu(trained_run.best, few_shapes), abs=1e-3)
    assert operations["nms"] == 5
    _, operations = run(
        "predict", "-w", trained_run.best, few_shapes / "val", "--precision", "auto", "--output", tmp_path
    )
    assert operations["nms"] > 0 and len(list(tmp_path.rglob("*.png"))) == 5


def test_a_machine_with_a_gpu_exports_a_model_that_runs_on_the_cpu(on_gpu, trained_run, tmp_path):
    path = tmp_path / "model.pt2"
    done = on_gpu(scenarios.export, "-w", trained_run.best, "--format", "pt2", "--output", path)
    assert done.returncode == 0 and "agrees" in done.stdout, done.stderr
    assert all(tensor.is_cpu for tensor in torch.export.load(path).state_dict.values())


def test_benchmark_measures_the_gpu(run):
    flags = "--backbone test_efficientnet --image_size 64 --batch_size 2 --steps 1 --only both -n 0 --json"
    results = json.loads(run("benchmark", *flags.split())[0].stdout)
    assert (results["device"], results["precision"], results["peak_memory_mb"]) == ("cuda:0", "bf16", 2048)


@pytest.mark.parametrize("command", ["eval", "predict"])
def test_running_out_of_memory_names_the_flags(run, trained_run, few_shapes, tmp_path, command):
    source = ["--data", few_shapes] if command == "eval" else [few_shapes / "val"]
    args = command, "-w", trained_run.best, *source, "--output", tmp_path, "--batch_size", 4
    done, _ = run(*args, status=1, fault=scenarios.out_of_memory)
    assert "cuda:0 ran out of memory. To continue, use --batch_size 2" in done.stderr and "--device cpu" in done.stderr


def test_cudnn_without_an_engine_is_explained(run, fine_tune, trained_run):
    for args in (fine_tune, ("eval", "-w", trained_run.best)):
        done, _ = run(*args, status=1, fault=scenarios.no_engine, check_gradients=False)
        assert "ran out of memory" in done.stderr and "If the GPU has free memory" in done.stderr


@pytest.fixture(scope="module")
def d0_step(on_gpu):
    return on_gpu(scenarios.d0_step)


def test_a_step_synchronizes_once(d0_step):
    assert (d0_step["synchronizations"], d0_step["images"], d0_step["skipped"]) == (1, 8, False)


def test_a_step_of_d0_stays_within_its_operations(d0_step):
    assert 1000 < d0_step["operations"] <= MAX_OPERATIONS


def test_a_rank_of_four_does_the_work_of_one_gpu_and_one_all_reduce(on_gpu, d0_step):
    assert on_gpu(scenarios.d0_step, 4) == d0_step | {"all_reduces": 1}


@pytest.mark.parametrize(("precision", "architecture"), [("bf16", (1, None)), ("fp16", ()), ("fp32", ())])
def test_rounding_is_far_from_an_alarm_and_the_check_changes_nothing(on_gpu, precision, architecture):
    errors, unchanged = on_gpu(scenarios.healthy_gradient_errors, precision, *architecture)
    assert unchanged and len(errors) > 300 and 0 < sorted(errors.values())[-3] < MAX_RELATIVE_ERROR / 2


def test_a_device_with_wrong_gradients_stops_before_a_run_is_created(run, fine_tune, tmp_path):
    done, _ = run(*fine_tune, "--precision", "fp32", status=1, fault=scenarios.scrambled_batch_norm_gradient)
    assert "computes wrong gradients in fp32" in done.stderr and "--device cpu" in done.stderr
    assert not (tmp_path / "last.pth").exists()


def test_the_gradient_check_names_the_layer_and_a_precision_that_works(on_gpu):
    message = on_gpu(scenarios.gradient_check_message, "bf16", scenarios.no_depthwise_weight_gradient_in_bf16, True)
    assert "conv_dw.weight" in message and "Use --precision fp32" in message
    assert "wrong gradients" in on_gpu(scenarios.gradient_check_message, "fp32", scenarios.nan_silu_gradient)


def crowded_outputs(num_images):
    """The last image has no score above 0.5."""
    generator = torch.Generator().manual_seed(0)
    logits, deltas = (torch.randn(num_images, 774, width, generator=generator) for width in (3, 4))
    logits[-1] -= 6
    return HeadOutputs(logits, 0.2 * deltas, STANDARD, SIZE, GRID_SIZES)


@pytest.mark.parametrize(
    ("threshold", "changes"),
    [(0.001, {}), (0.9, {}), (0.99999, {}), (0.001, {"nms_threshold": 0.05}), (0.5, {"max_detections": 3000})],
)
@pytest.mark.parametrize("has_nan", [False, True])
def test_post_processing_gives_the_detections_of_the_cpu(on_gpu, threshold, changes, has_nan):
    outputs = crowded_outputs(3)
    outputs.deltas[0, :50] *= torch.nan if has_nan else 1
    spec = replace(SPEC, box_voting=True, **changes)
    actual, _ = on_gpu(scenarios.detections, outputs, spec, threshold)
    actual = [{key: torch.from_numpy(values) for key, values in each.items()} for each in actual]
    torch.testing.assert_close(actual, postprocess(outputs, spec, threshold), rtol=0, atol=1e-4)


def test_post_processing_stays_on_the_device_and_votes_once_per_batch(on_gpu):
    _, operations = on_gpu(scenarios.detections, crowded_outputs(8), replace(SPEC, box_voting=True), 0.001)
    assert (operations["nms"], operations["bmm"]) == (8, 1)
