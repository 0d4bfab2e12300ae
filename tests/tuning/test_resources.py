"""The CPUs and GPUs that each trial gets. Ray is not started."""

import pytest

from efficientdet.config.settings import Settings
from efficientdet.errors import InputError
from efficientdet.tuning.resources import SearchOptions, trial_resources

GPU_NODES = [{"CPU": 0}, {"CPU": 32, "GPU": 4}, {"CPU": 16, "GPU": 1}]


@pytest.mark.parametrize(
    ("nodes", "options", "settings", "expected"),
    [
        ([{"CPU": 2}], {}, {}, (2, 0, 1, "auto", 1)),
        ([{"CPU": 32}], {}, {"num_gpus": 4}, (8, 0, 4, "auto", 1)),
        ([{"CPU": 32}], {"cpus_per_trial": 1, "max_concurrent": 3}, {"devices": 2}, (1, 0, 3, "auto", 2)),
        (GPU_NODES, {}, {}, (8, 1, 5, "auto", 1)),
        (GPU_NODES, {"gpus_per_trial": 0.4}, {}, (3, 0.4, 10, "auto", 1)),
        (GPU_NODES, {"gpus_per_trial": 2}, {}, (16, 2, 2, "auto", 2)),
        (GPU_NODES, {}, {"devices": 4}, (32, 4, 1, "auto", 4)),
        (GPU_NODES, {"gpus_per_trial": 0}, {}, (8, 0, 6, "cpu", 1)),
        (GPU_NODES, {}, {"num_gpus": 0}, (8, 0, 6, "cpu", 1)),
    ],
)
def test_the_resources_of_a_trial(nodes, options, settings, expected):
    resources = trial_resources(nodes, SearchOptions(**options), Settings(**settings))
    assert (resources.cpus, resources.gpus, resources.max_concurrent, *resources.device_settings.values()) == expected


@pytest.mark.parametrize(
    ("options", "settings"), [({"cpus_per_trial": 3}, {}), ({"gpus_per_trial": 1}, {}), ({}, {"device": "cuda"})]
)
def test_a_trial_that_fits_on_no_node_is_refused(options, settings):
    with pytest.raises(InputError, match="the nodes have 2 CPUs and 0 GPUs"):
        trial_resources([{"CPU": 2}, {"CPU": 2}], SearchOptions(**options), Settings(**settings))
