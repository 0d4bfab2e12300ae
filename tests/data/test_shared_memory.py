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
    opened = SharedBatch.opened
    monkeypatch.setattr(SharedBatch, "opened", lambda parcel: time.sleep(0.02) or opened(parcel))
    dataset = CocoDataset(few_shapes, augmenter=Augmenter(64, mosaic=0.5), resizer=Resizer(64))
    sizes = [1, 2, 2, 0, 4, 4, 4, 1, 4, 0, 0, 3, 4, 4, 4, 4, 4, 4, 4, 4]
    requests = [BatchRequest(list(range(size)), epoch) for epoch, size in enumerate(sizes)]
    with BatchLoader(dataset, CPU, workers) as loader:
        abandoned = next(loader.batches(requests))
        found = [abandoned, *loader.batches(requests)]
    for batch, expected in zip(found, BatchLoader(dataset, CPU).batches(requests[:1] + requests), strict=True):
        assert batch.indices == expected.indices
        torch.testing.assert_close(batch.tensors(), expected.tensors(), rtol=0, atol=0)


def crowded(boxes, fill):
    image = np.full((33, 33, 3), fill, np.uint8)
    return collate([Sample(image, np.full((n, 4), fill, np.float32), np.full(n, fill)) for n in (boxes, 0, 1)])


def test_a_pinned_batch_outlasts_its_block(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    packer, batches = SharedBatchPool(), [crowded(7, fill) for fill in range(2 * PREFETCH_FACTOR + 2)]
    pinned = [pin_memory(packer.packed(batch)) for batch in batches]
    torch.testing.assert_close([each.tensors() for each in pinned], [each.tensors() for each in batches])


def test_the_message_is_too_short_to_be_cut_by_a_kill_however_many_boxes():
    message = ForkingPickler.dumps(SharedBatchPool().packed(crowded(5000, 3)))
    assert len(message) < 4096  # what a pipe writes in one piece
    torch.testing.assert_close(pickle.loads(message).opened().tensors(), crowded(5000, 3).tensors())


BLOCKS_AS_FILES = """
import glob, multiprocessing, sys, torch
from efficientdet import CocoDataset, Resizer
from efficientdet.data.loader import Loader, in_order
torch.multiprocessing.set_sharing_strategy("file_system")
multiprocessing.set_start_method("fork")
with Loader(CocoDataset(sys.argv[1], resizer=Resizer(64)), torch.device("cpu"), 1) as loader:
    list(loader.batches(in_order(range(8), 2)))
    blocks = f"/dev/shm/torch_{multiprocessing.active_children()[0].pid}_*"
    print(len(glob.glob(blocks)))
print(len(glob.glob(blocks)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="looks in /dev/shm")
def test_blocks_that_are_files_as_on_macos_go_with_the_loader(few_shapes):
    said = subprocess.check_output([sys.executable, "-c", BLOCKS_AS_FILES, few_shapes], env=environment(), text=True)
    assert said.split() == [str(PREFETCH_FACTOR + 1), "0"]
