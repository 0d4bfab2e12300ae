"""Small networks and random boxes."""

from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from efficientdet.model.anchors import get_anchors
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.spec import AnchorSpec, ModelSpec
from tests.support import TINY_BACKBONE

CPU = torch.device("cpu")
STANDARD = AnchorSpec()


def random_network(model=0, backbone=TINY_BACKBONE, size=(96, 64), classes="abc"):
    """Return a network with a random last box layer. Its default zeros would hide every gradient before it."""
    torch.manual_seed(0)
    spec = ModelSpec.standard(model, classes)
    network = EfficientDet(replace(spec, backbone=backbone or spec.backbone, image_size=size))
    torch.nn.init.normal_(network.box_head.predict.weight, std=0.02)
    return network


@torch.no_grad()
def saturate_gates(network, logit):
    """Set the input of every squeeze-and-excitation gate to about `logit`. From 6.3 on, the gate is 1 in bf16."""
    layers = [layer for name, layer in network.named_modules() if name.endswith("se.conv_expand")]
    for layer in layers:
        layer.weight.mul_(0.01)
        layer.bias.fill_(logit)
    return len(layers)


def grid_anchors(size, spec=STANDARD, levels=5):
    grid_sizes = tuple((-(-size[0] // 2**level), -(-size[1] // 2**level)) for level in range(3, 3 + levels))
    return get_anchors(spec, size, grid_sizes, CPU)


def random_boxes(counts, size, seed=0, classes=3):
    """Return padded boxes and labels, with `counts[i]` boxes in image i. They range from tiny to nearly the input."""
    generator = torch.Generator().manual_seed(seed)
    shape = (len(counts), max(1, *counts))
    sides = 0.02 * 45 ** torch.rand(*shape, 2, generator=generator)
    corners = torch.rand(*shape, 2, generator=generator) * (1 - sides)
    boxes = torch.cat([corners, corners + sides], -1) * torch.tensor(size * 2)
    valid = torch.arange(shape[1]) < torch.tensor(counts)[:, None]
    return boxes * valid[..., None], torch.where(valid, torch.randint(classes, shape, generator=generator), -1)


def random_images(count, size, seed=0):
    images = torch.randn(count, 3, size[1], size[0], generator=torch.Generator().manual_seed(seed))
    return images.contiguous(memory_format=torch.channels_last)


def gradient_of(module):
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters() if parameter.grad is not None])


def relative_error(actual, expected):
    return float((actual.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


class OperationLog(TorchDispatchMode):
    """Records the name and the arguments of each of torch's operations, in the forward and the backward pass."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.calls.append((operation.overloadpacket.__name__, args))
        return operation(*args, **kwargs or {})

    def count(self, name):
        return sum(called == name for called, _ in self.calls)


class LargestTensor(TorchDispatchMode):
    """Records the number of elements of the largest tensor that an operation returns."""

    numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.numel = max(self.numel, result.numel())
        return result
