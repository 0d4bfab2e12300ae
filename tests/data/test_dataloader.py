import pytest
import torch

from efficientdet.data import dataloader


@pytest.mark.parametrize(
    ("start_method", "gigabytes", "processes", "expected"),
    [("fork", 1, 1, 8), ("spawn", 64, 1, 8), ("spawn", 5, 1, 3), ("forkserver", 5, 2, 1), ("spawn", 1, 1, 0)],
)
def test_spawned_workers_are_limited_by_the_memory(monkeypatch, start_method, gigabytes, processes, expected):
    monkeypatch.setattr(dataloader.multiprocessing, "get_start_method", lambda allow_none: start_method)
    monkeypatch.setattr(dataloader, "usable_cores", lambda: 32)
    monkeypatch.setattr(dataloader, "available_memory", lambda: gigabytes * 2**30)
    assert dataloader.default_num_workers(torch.device("cuda"), processes) == expected
