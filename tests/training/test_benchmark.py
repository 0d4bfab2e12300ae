import json

import pytest

from efficientdet.training import benchmark
from tests.release.snapshot import assert_released, key_paths
from tests.support import TINY_BACKBONE, cli

SMALL = "benchmark", "--backbone", TINY_BACKBONE, "--image_size", 64, "--batch_size", 3, "--steps", 2, "--device", "cpu"


def test_it_measures_three_parts_with_no_dataset_and_names_the_limit():
    done = cli(*SMALL, "--json")
    figures = json.loads(done.stdout)
    assert {"images_per_second", "jitter", "peak_memory_mb"} == figures["step"].keys() == figures["both"].keys()
    assert figures["step"].items() <= figures.items()
    slower = min(figures[part]["images_per_second"] for part in ("step", "loader"))
    assert figures[figures["limited_by"]]["images_per_second"] == slower > 0
    assert f"The {figures['limited_by']} limits this machine" in done.stderr and "--" in figures["advice"]


def test_it_measures_the_loader_on_a_users_data(few_shapes):
    figures = json.loads(cli(*SMALL, "--data", few_shapes, "--only", "loader", "--cache", "disk", "--json").stdout)
    assert figures["cache"] == "disk" and "step" not in figures


@pytest.mark.parametrize(("flags", "advised"), [((), True), (("--mosaic", 0), False)])
def test_a_slow_loader_gets_the_advice_that_is_left(few_shapes, monkeypatch, flags, advised):
    rates = iter([100, 1, 1])  # of the step, the loader and both
    monkeypatch.setattr(
        benchmark, "_timed", lambda *_, **__: {"images_per_second": next(rates), "jitter": 0, "peak_memory_mb": 0}
    )
    said = cli(*SMALL, "--data", few_shapes, "--cache", "none", *flags).stdout
    assert "The loader limits this machine. What helps: --cache auto" in said and ("--mosaic 0" in said) == advised


@pytest.mark.slow
def test_it_reports_scaling_over_devices():
    done = cli(*SMALL, "--devices", 2, "--only", "step", "--json")
    assert "Scaling efficiency over 2 devices" in done.stderr
    assert_released("benchmark --json on several devices", key_paths(json.loads(done.stdout)))
