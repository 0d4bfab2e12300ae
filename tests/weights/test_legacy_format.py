import argparse
import random

import numpy as np
import pytest
import torch

from efficientdet import InputError
from efficientdet.weights.safe_load import safe_load


@pytest.fixture
def saved(tmp_path):
    base = torch.arange(24.0).view(2, 3, 4)
    dtypes = torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool
    tensors = {str(dtype): base.to(dtype) for dtype in dtypes}
    tensors |= {"view": base[1, :, 1:].T, "base": base, "scalar": torch.tensor(7), "empty": torch.zeros(0, 3)}
    tensors["parameter"] = torch.nn.Parameter(base * 2)
    contents = {"tensors": tensors, "args": argparse.Namespace(mean=[0.5]), "metric": np.float64(0.3), "epoch": 4}
    torch.save(contents, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    return tmp_path / "old.pth", tensors


def test_it_reads_what_torch_saved(saved):
    path, tensors = saved
    contents = safe_load(path)
    torch.testing.assert_close(contents["tensors"], tensors, rtol=0, atol=0)
    assert (contents["args"].state, contents["epoch"]) == ({"mean": [0.5]}, 4)


def test_a_file_that_is_cut_anywhere_is_refused(saved):
    path, _ = saved
    data = path.read_bytes()
    for length in [len(data) - 1, *random.Random(0).sample(range(20, len(data)), 100)]:
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match="damaged"):
            safe_load(path)
