"""The layers without the CPU kernels, compared with those of PyTorch and timm."""

import math

import pytest
import torch
import torch.nn.functional as F
from timm.layers import conv2d_same
from timm.layers.pool2d_same import max_pool2d_same

from efficientdet import kernels
from efficientdet.model.bifpn import MaxPoolSame
from efficientdet.model.layers import FastConv2d, SqueezeExcite
from efficientdet.model.timm_internals import TimmSqueezeExcite
from tests.model.samples import OperationLog, random_images, random_network


@pytest.fixture(autouse=True)
def without_kernels():
    torch.manual_seed(0)
    with kernels.disabled():
        yield


def feature_map(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()


def assert_same_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    grad = torch.randn_like(actual)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (actual, expected)), rtol=0, atol=1e-4)


def test_squeeze_excite_is_timms_with_channels_last_gradients():
    layer = SqueezeExcite(8)
    x = feature_map(2, 8, 5, 6)
    assert_same_with_gradients(layer(x), TimmSqueezeExcite.forward(layer, x), [x, *layer.parameters()])
    (grad_x,) = torch.autograd.grad(layer(x), x, feature_map(2, 8, 5, 6))
    assert grad_x.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("padding", ["same", 0, 2])
@pytest.mark.parametrize("size", [(12, 12), (9, 14), (8, 5)])
def test_depthwise_5x5_convolution(size, padding, stride):
    conv = FastConv2d(24, 24, 5, stride, 0 if padding == "same" else padding, groups=24, bias=False)
    conv.pad_same = padding == "same"
    x = feature_map(2, 24, *size)
    actual = conv(x)
    assert ("Depthwise5x5" in actual.grad_fn.name()) == kernels.has_supported_cpu()
    reference = conv2d_same if conv.pad_same else F.conv2d
    expected = reference(x, conv.weight, None, conv.stride, conv.padding, groups=24)
    assert_same_with_gradients(actual, expected, [x, conv.weight])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("size", [(8, 8), (7, 4), (2, 5), (1, 1), (1, 2)])
def test_max_pooling_pads_as_tensorflow_does(size, training):
    x = feature_map(2, 3, *size)
    expected = max_pool2d_same(x, (3, 3), (2, 2))
    assert expected.shape[2:] == tuple(math.ceil(side / 2) for side in size)
    assert_same_with_gradients(MaxPoolSame(zero_padding=False).train(training)(x), expected, [x])


@pytest.mark.parametrize("backbone", ["tf_efficientnet_b0", "tf_efficientnet_lite0", "mobilenetv3_small_050"])
def test_autograd_copies_no_activation(backbone):
    network = random_network(backbone=backbone)
    images = random_images(2, (96, 64))
    with OperationLog() as log:
        network.backbone(images)
    assert log.count("convolution") > 30 and log.count("clone") == 0
