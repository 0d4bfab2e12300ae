import json
import shutil
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from efficientdet import CocoDataset, TrainingError
from efficientdet.training import diagnostics, trainer
from efficientdet.training.run.train_state import RunningMetrics, StepResult, TrainState
from tests.training.in_processes import resolved
from tests.training.runs import stored, train


@pytest.fixture
def warnings_for(monkeypatch):
    """The warnings after validations with these mAPs and validation losses, while the training loss falls."""

    def check(maps, val_losses, running=None, num_detections=1):
        history = [
            {"epoch": epoch, "AP": ap, "AP50": ap, "train_loss": 1 / epoch, "val_loss": loss}
            for epoch, (ap, loss) in enumerate(zip(maps, val_losses, strict=True), 1)
        ]
        messages = []
        monkeypatch.setattr(diagnostics.log, "warning", lambda template, *values: messages.append(template % values))
        state = TrainState(history=history, tally=running or RunningMetrics())
        diagnostics.Diagnostics(resolved(), state, None).after_validation(0.5, num_detections)
        return dict(zip(state.hints_given, messages, strict=True))

    return check


def test_each_problem_gets_a_next_step_and_a_healthy_run_gets_no_warning(warnings_for):
    assert warnings_for([0.0, 0.2, 0.4, 0.39, 0.41], [5, 4, 3, 3.1, 3]) == {}
    assert "efficientdet check" in warnings_for([0.0, 0.001, 0.0], [3, 2, 1])["no_ap"]
    assert "--augment strong" in warnings_for([0.2, 0.5, 0.44, 0.43, 0.4], [3, 2, 2.2, 2.4, 2.6])["overfitting"]
    assert "--image_size" in warnings_for([], [], RunningMetrics(boxes=100, unmatched=30))["unmatched"]
    assert "--lr" in warnings_for([], [], num_detections=0)["nothing"]


@pytest.mark.parametrize(("step_seconds", "num_warnings"), [(10, 1), (100, 0)])
def test_waiting_for_data_is_reported_once_and_before_the_epoch_ends(
    few_shapes, tmp_path, monkeypatch, step_seconds, num_warnings
):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now, monotonic=time.monotonic, time=time.time)

    def taking(seconds, function):
        def slow(*args):
            clock.now += seconds
            return function(*args)

        return slow

    monkeypatch.setattr(trainer, "time", clock)
    monkeypatch.setattr(CocoDataset, "sample", taking(5, CocoDataset.sample))
    monkeypatch.setattr(trainer.TrainStep, "run", taking(step_seconds, trainer.TrainStep.run))
    output = train(few_shapes, tmp_path, num_epochs=1, num_workers=0, json=True).stderr
    before_validation = output.partition("Epoch 1/1")[0]
    assert output.count("Training waits for data") == before_validation.count("--num_workers (now 0)") == num_warnings


@pytest.mark.parametrize(
    ("sync_seconds", "memory", "num_images", "changes", "advice"),
    [
        (0.001, 0.1, 1000, {}, "start a run with --batch_size 32, or add --compile."),
        (0.001, 0.3, 1000, {"compile": True}, "start a run with --batch_size 16."),
        (0.001, 0.7, 1000, {}, "add --compile."),
        (0.001, 0.1, 100, {"accumulate": 2, "low_memory": True}, "use --accumulate 1, or use --low_memory False."),
        (0.001, 0.7, 1000, {"compile": True}, None),
        (0.1, 0.1, 1000, {}, None),
        (0.001, 0.1, 1000, {"device": "cpu"}, None),
    ],
)
def test_an_idle_gpu_gets_the_advice_that_fits(monkeypatch, sync_seconds, memory, num_images, changes, advice):
    messages = []
    monkeypatch.setattr(diagnostics.log, "warning", lambda template, *values: messages.append(template % values))
    peak = {"fraction": 1.0}  # cuDNN's trials in the first step take all that is free.
    monkeypatch.setattr(diagnostics.devices, "peak_memory_fraction", lambda device: peak["fraction"])
    monkeypatch.setattr(diagnostics.devices, "reset_peak_memory", lambda device: peak.update(fraction=memory))
    settings = replace(resolved(precision="fp32"), **{"device": "cuda:0"} | changes)
    watcher = diagnostics.Diagnostics(settings, TrainState(), range(num_images))
    result = StepResult({"class": 1.0}, 1.0, 8, 0, skipped=False, overflowed=False, stop_reason=0)
    watcher.after_step(result, [], 0.0, 0.0, 100.0)  # Tuning or compiling makes the first step slow on any GPU.
    for _ in range(200):
        watcher.after_step(result, [], 0.0, sync_seconds, 0.5)
    assert [message.partition("per second, ")[2] for message in messages] == ([advice] if advice else [])


def test_a_run_warns_of_many_tiny_boxes_and_does_not_flip_left_and_right_classes(few_shapes, tmp_path):
    data = shutil.copytree(few_shapes, tmp_path / "data")
    for file in (data / "annotations").iterdir():
        coco = json.loads(file.read_text().replace("circle", "left hand").replace("square", "right hand"))
        tiny = [{"image_id": 1, "category_id": 1, "bbox": [n % 20, n // 20, 1, 1]} for n in range(150)]
        file.write_text(json.dumps(coco | {"annotations": coco["annotations"] + tiny}))
    done = train(data, tmp_path / "run")
    assert done.stderr.count("get no anchor") == 1 and "too small" in done.stderr
    assert "Plan: flip 0: some classes are mirror images of each other (left hand, right hand)" in done.stdout
    spec = stored(tmp_path / "run")["spec"]
    assert "Plan: anchors" in done.stdout and spec["anchors"]["scale"] < 4 and spec["max_detections"] == 300


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("unable to write to file </torch_7_1_0>: No space left on device (28)", "--shm-size"),
        (
            "unable to allocate shared memory(shm) for file </torch_7_1_0>: Resource temporarily unavailable",
            "--shm-size",
        ),
        ("DataLoader worker (pid 7) is killed by signal: Bus error.", "--shm-size 8g"),
        (
            "OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376.",
            "--compile False",
        ),
        ("unable to open shared memory object </torch_7_1_0> in read-write mode: Too many open files (24)", None),
        ("CUDA error: too much shared memory required", None),
        ("Error building /home/me/.cache/torch_extensions/ops.so", None),
    ],
)
def test_only_the_hosts_shared_memory_gets_the_advice_about_docker(message, advice):
    with (
        pytest.raises(TrainingError if advice else RuntimeError, match=advice) as error,
        diagnostics.explain_out_of_memory(replace(resolved(), compile=True)),
    ):
        raise RuntimeError(message)
    assert ("docker" in str(error.value)) == ("shm" in str(advice))
