"""Comparing a device's gradients with the CPU's, before the first step. Some drivers compute wrong ones silently.

In a deep network, rounding errors grow from layer to layer, until healthy bf16 gradients hardly resemble fp32 ones. So
the CPU follows the device: after each layer, it continues from the device's output and the device's gradient. Each
comparison then covers only a few operations, whatever the depth.
"""

import copy
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from timm.layers import DropPath, Sigmoid
from torch import Tensor, nn

from efficientdet import kernels
from efficientdet.common import device as devices
from efficientdet.errors import TrainingError
from efficientdet.model.efficientdet import ModelWithLoss
from efficientdet.model.layers import StochasticDepth
from efficientdet.training.parallel.distributed import World
from efficientdet.training.parallel.scatter_gather import map_tensors

SKIP_VARIABLE = "EFFICIENTDET_GRADIENT_CHECK"
MAX_RELATIVE_ERROR = 0.4
_MIN_MISMATCHES = 3  # A faulty operation is used by many layers, while an unlucky sum that nearly cancels is alone.
_MIN_ELEMENTS = 16
# A sigmoid's derivative s * (1 - s) comes from its rounded output, so in a saturated gate it is 0 and wholly wrong.
# That error is under one epsilon of the gradient that reaches the gate, so this many are added to the denominator.
_GATE_EPSILONS = 8
_NUM_IMAGES = 4
_IMAGE_SIZE = (128, 128)
_BOXES = ((0.11, 0.07, 0.83, 0.94), (0.52, 0.21, 0.77, 0.58), (0.08, 0.44, 0.49, 0.91))  # as fractions of the image
_FP16_LOSS_SCALES = (64.0, 1.0)


def check_gradients(model: ModelWithLoss, device: torch.device, precision: str, world: World) -> None:
    """Raise a TrainingError on every rank if the device of any rank computes wrong gradients.

    Args:
        model: The model, before it is compiled or wrapped. Neither it nor the random state is changed.
        device: This rank's device. The CPU is the reference, so it is not checked.
        precision: The precision of training.
        world: This process's rank among all processes.
    """
    problem = None
    enabled = device.type != "cpu" and os.environ.get(SKIP_VARIABLE) != "0"
    names = _mismatches(model, device, precision) if enabled else []
    if names:
        fp32_works = precision != "fp32" and not _mismatches(model, device, "fp32")
        fix = "Use --precision fp32, which is correct" if fp32_works else "Use --device cpu"
        problem = (
            f"{devices.describe_device(device)} computes wrong gradients in {precision}: {len(names)} differ from the "
            f"CPU's, starting with {names[0]}. {fix}, or update torch and the GPU's driver. To train anyway, set "
            f"{SKIP_VARIABLE}=0."
        )
    for rank, message in enumerate(world.all_gather(problem)):
        if message:
            raise TrainingError(f"Rank {rank}: {message}" if world.size > 1 else message)


def gradient_errors(model: ModelWithLoss, device: torch.device, precision: str) -> dict[str, float]:
    """Return the relative error of each gradient of `model` on `device` in `precision`, for a small synthetic batch.

    The keys name the layers' outputs in the order of the backward pass, and then the parameters.
    """
    for loss_scale in _FP16_LOSS_SCALES if precision == "fp16" else (1.0,):
        actual = _Pass()
        actual.run(model, device, precision, loss_scale)
        if all(gradient.isfinite().all() for gradient in actual.gradients.values()):
            break
    expected = _Pass(leader=actual)
    with kernels.disabled():
        expected.run(model, devices.CPU, "fp32", loss_scale)

    limits = torch.finfo(devices.AUTOCAST_DTYPES[precision])
    # A bias before a normalization has a true gradient of 0, and only rounding errors are left of it. So the error
    # of a parameter is relative to the largest gradient of its layer.
    layer_norms: defaultdict[str, float] = defaultdict(float)
    for name, reference in expected.gradients.items():
        layer_norms[_layer_of(name)] = max(layer_norms[_layer_of(name)], float(reference.double().norm()))
    errors = {}
    for name, reference in expected.gradients.items():
        gradient = actual.gradients.get(name, torch.zeros_like(reference))
        overflowed = precision == "fp16" and not gradient.isfinite().all()  # That is the loss scaler's business.
        if reference.numel() >= _MIN_ELEMENTS and reference.isfinite().all() and not overflowed:
            underflow = max(limits.tiny, 1e-12) * reference.numel() ** 0.5
            floor = underflow + _GATE_EPSILONS * limits.eps * expected.gate_norms.get(name, 0.0)
            errors[name] = float((gradient - reference).double().norm() / (layer_norms[_layer_of(name)] + floor))
    return errors


def _layer_of(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias")


def _mismatches(model: ModelWithLoss, device: torch.device, precision: str) -> list[str]:
    errors = gradient_errors(model, device, precision)
    names = [name for name, error in errors.items() if not error <= MAX_RELATIVE_ERROR]
    return names if len(names) >= _MIN_MISMATCHES else []


@dataclass
class _Pass:
    """One forward and backward pass of a copy of the model. It records float32 tensors on the CPU."""

    leader: "_Pass | None" = None  # the pass whose outputs, gradients and targets this one continues from
    outputs: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    gate_norms: dict[str, float] = field(default_factory=dict)  # of the gradient of the sigmoid after a layer's output
    targets: Any = None
    _latest_output: str = ""
    _calls: Counter[str] = field(default_factory=Counter)

    @torch.enable_grad()
    def run(self, original: ModelWithLoss, device: torch.device, precision: str, loss_scale: float) -> None:
        model = copy.deepcopy(original).to(device).train()
        for name, module in model.network.named_modules():
            if isinstance(module, StochasticDepth | DropPath | nn.Dropout):
                module.eval()
            elif isinstance(module, nn.Conv2d | nn.Linear | nn.BatchNorm2d | nn.LayerNorm | nn.GroupNorm):
                module.register_forward_hook(partial(self._on_output, name))
            elif isinstance(module, nn.Sigmoid | Sigmoid) and self.leader is not None:
                module.register_forward_hook(self._on_gate)
        images, boxes, labels = (tensor.to(device) for tensor in _synthetic_batch(model))
        with devices.autocast(device, precision):
            outputs = model.network(images)
            # Many anchors tie for a box, and each device breaks ties differently.
            targets = self.leader.targets if self.leader else model.criterion.assign(outputs, boxes, labels)
            losses = model.criterion(outputs.logits, outputs.deltas, targets)
        (losses.sum() * loss_scale).backward()
        self.targets = map_tensors(Tensor.cpu, targets)
        for name, parameter in model.network.named_parameters():
            if parameter.grad is not None:
                self.gradients[name] = _snapshot(parameter.grad)

    def _on_output(self, layer: str, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        self._calls[layer] += 1  # The heads call each of their layers once per level.
        name = f"the output of {layer} (call {self._calls[layer]})"
        self._latest_output = name
        if self.leader is None:
            self.outputs[name] = _snapshot(output)
        elif name in self.leader.outputs:
            output = output - output.detach() + self.leader.outputs.pop(name)
        else:
            return output
        if output.requires_grad:
            output.register_hook(partial(self._on_gradient, name))
        return output

    def _on_gate(self, module: nn.Module, inputs: Any, output: Tensor) -> None:
        name = self._latest_output
        if output.requires_grad:
            output.register_hook(lambda gradient: self.gate_norms.update({name: float(gradient.double().norm())}))

    def _on_gradient(self, name: str, gradient: Tensor) -> Tensor | None:
        self.gradients[name] = _snapshot(gradient)
        return self.leader.gradients.get(name) if self.leader else None


def _snapshot(tensor: Tensor) -> Tensor:
    return tensor.detach().to(devices.CPU, copy=True).float()


def _synthetic_batch(model: ModelWithLoss) -> tuple[Tensor, Tensor, Tensor]:
    """Noise has no flat areas, where max pooling would choose between equal values."""
    network = model.network
    width, height = network.spec.image_size if network.backbone.fixed_size else _IMAGE_SIZE
    images = torch.randn(_NUM_IMAGES, height, width, 3, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2)
    boxes = torch.tensor(_BOXES) * torch.tensor([width, height, width, height])
    labels = torch.arange(len(_BOXES)) % len(network.spec.classes)
    return images, boxes.repeat(_NUM_IMAGES, 1, 1), labels.repeat(_NUM_IMAGES, 1)
