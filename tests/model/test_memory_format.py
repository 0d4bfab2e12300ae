"""The meta device stands in for MPS. It has no values, but it computes strides."""

import pytest
import torch

from efficientdet.model.efficientdet import ModelWithLoss
from efficientdet.model.loss import CRITERIA
from efficientdet.model.memory_format import memory_format_for
from tests.model.samples import OperationLog, random_boxes, random_images, random_network

BROKEN_IN_CHANNELS_LAST = ("native_batch_norm_backward", "max_pool2d_with_indices_backward")


def test_only_mps_is_contiguous():
    formats = [memory_format_for(torch.device(name)) for name in ("mps", "cpu", "cuda")]
    assert formats == [torch.contiguous_format, torch.channels_last, torch.channels_last]


def test_the_weights_follow_the_device(monkeypatch):
    monkeypatch.setattr("efficientdet.model.memory_format.CONTIGUOUS_DEVICE_TYPES", ("meta",))
    model = ModelWithLoss(random_network(), CRITERIA["focal"]())
    stem = model.network.backbone.body.conv_stem
    assert not stem.weight.is_contiguous()
    model.to("meta")
    assert stem.weight.is_contiguous()
    model.to_empty(device="cpu")
    assert stem.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("backbone", ["test_efficientnet", "test_resnet", "test_convnext"])
def test_no_broken_operation_gets_a_channels_last_input(backbone, monkeypatch):
    """Here the CPU stands in for MPS. ConvNeXt permutes its feature maps, so it makes channels-last ones by itself."""
    monkeypatch.setenv("EFFICIENTDET_KERNELS", "0")
    monkeypatch.setattr("efficientdet.model.memory_format.CONTIGUOUS_DEVICE_TYPES", ("cpu",))
    model = ModelWithLoss(random_network(backbone=backbone), CRITERIA["focal"]())
    with OperationLog() as log:
        model(random_images(2, (96, 64)), *random_boxes([2, 1], (96, 64))).total.backward()
    inputs = [args[1] for name, args in log.calls if name in BROKEN_IN_CHANNELS_LAST]
    assert len(inputs) > 50 and all(x.is_contiguous() for x in inputs)
