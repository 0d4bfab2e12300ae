import pickle
import subprocess
import sys
import time
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils.data._utils.pin_memory import pin_memory

from efficientdet import Augmenter, CocoDataset, Resizer
from efficientdet.common.device import CPU
from efficientdet.data.collate import collate
from efficientdet.data.dataloader import BatchLoader, BatchRequest
from efficientdet.data.shared_memory import PREFETCH_FACTOR, SharedBatch, SharedBatchPool
from efficientdet.data.transforms import Sample
from tests.support import environment


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_that_run_ahead_never_change_a_batch_that_was_sent(few_shapes, monkeypatch, workers):
    unpack = SharedBatch.unpack
    monkeypatch.setattr(SharedBatch, "unpack", lambda shared: time.sleep(0.02) or unpack(shared))
    dataset = CocoDataset(few_shapes, augmenter=Augmenter(64, mosaic=0.5), resizer=Resizer(64))
    sizes = [1, 2, 2, 0, 4, 4, 4, 1, 4, 0, 0, 3, 4, 4, 4, 4, 4, 4, 4, 4]
    requests = [BatchRequest(list(range(size)), epoch) for epoch, size in enumerate(sizes)]
    with BatchLoader(dataset, CPU, workers) as loader:
        abandoned = next(loader.batches(requests))
        received = [abandoned, *loader.batches(requests)]
    for batch, expected in zip(received, BatchLoader(dataset, CPU).batches(requests[:1] + requests), strict=True):
        assert batch.indices == expected.indices
        torch.testing.assert_close(batch.tensors(), expected.tensors(), rtol=0, atol=0)


def batch_with_boxes(boxes, fill):
    image = np.full((33, 33, 3), fill, np.uint8)
    return collate([Sample(np.full((n, 4), fill, np.float32), np.full(n, fill), image=image) for n in (boxes, 0, 1)])


def test_a_pinned_batch_outlasts_its_buffer(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    pool = SharedBatchPool()
    batches = [batch_with_boxes(7, fill) for fill in range(2 * PREFETCH_FACTOR + 2)]
    pinned = [pin_memory(pool.pack(batch)) for batch in batches]
    torch.testing.assert_close([each.tensors() for each in pinned], [each.tensors() for each in batches])


def test_the_message_is_too_short_to_be_cut_by_a_kill_however_many_boxes():
    message = ForkingPickler.dumps(SharedBatchPool().pack(batch_with_boxes(5000, 3)))
    assert len(message) < 4096  # what a pipe writes in one piece
    torch.testing.assert_close(pickle.loads(message).unpack().tensors(), batch_with_boxes(5000, 3).tensors())


BUFFERS_AS_FILES = """
import glob, multiprocessing, sys, torch
from efficientdet import CocoDataset, Resizer
from efficientdet.data.dataloader import BatchLoader, sequential_requests
torch.multiprocessing.set_sharing_strategy("file_system")
multiprocessing.set_start_method("fork")
with BatchLoader(CocoDataset(sys.argv[1], resizer=Resizer(64)), torch.device("cpu"), 1) as loader:
    list(loader.batches(sequential_requests(range(8), 2)))
    buffers = f"/dev/shm/torch_{multiprocessing.active_children()[0].pid}_*"
    print(len(glob.glob(buffers)))
print(len(glob.glob(buffers)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="looks in /dev/shm")
def test_buffers_that_are_files_as_on_macos_are_removed_with_the_loader(few_shapes):
    output = subprocess.check_output([sys.executable, "-c", BUFFERS_AS_FILES, few_shapes], env=environment(), text=True)
    assert output.split() == [str(PREFETCH_FACTOR + 1), "0"]
