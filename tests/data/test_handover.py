import time

import pytest
import torch

from efficientdet import Augmenter, CocoDataset, Resizer
from efficientdet.data.handover import Parcel
from efficientdet.data.loader import Loader, Request
from efficientdet.device import CPU


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_that_run_ahead_never_change_a_batch_that_was_sent(few_shapes, monkeypatch, workers):
    opened = Parcel.opened
    monkeypatch.setattr(Parcel, "opened", lambda parcel: time.sleep(0.02) or opened(parcel))
    dataset = CocoDataset(few_shapes, augmenter=Augmenter(64, mosaic=0.5), resizer=Resizer(64))
    sizes = [1, 2, 2, 0, 4, 4, 4, 1, 4, 0, 0, 3, 4, 4, 4, 4, 4, 4, 4, 4]
    requests = [Request(list(range(size)), epoch) for epoch, size in enumerate(sizes)]
    with Loader(dataset, CPU, workers) as loader:
        abandoned = next(loader.batches(requests))
        found = [abandoned, *loader.batches(requests)]
    for batch, expected in zip(found, Loader(dataset, CPU).batches(requests[:1] + requests), strict=True):
        assert batch.indices == expected.indices
        torch.testing.assert_close(batch.tensors(), expected.tensors(), rtol=0, atol=0)
