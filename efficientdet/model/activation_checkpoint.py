"""Activation checkpointing: to save memory, a block stores only its inputs and runs again in the backward pass."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from efficientdet import kernels
from efficientdet.common.console import log
from efficientdet.model.backbone import Backbone
from efficientdet.model.efficientdet import EfficientDet

_CONTAINERS = nn.Sequential | nn.ModuleList | nn.ModuleDict
_BATCH_NORMS = nn.BatchNorm1d | nn.BatchNorm2d
_MIN_CHECKPOINTED_SHARE = 0.5  # of the backbone's activations. Below it, the user gets a warning.


def apply_activation_checkpointing(network: EfficientDet) -> None:
    """Checkpoint each backbone block, each BiFPN layer and both heads of `network`, in place.

    It warns if most of the backbone cannot be checkpointed.
    """
    blocks, share = backbone_blocks(network.backbone)
    if share < _MIN_CHECKPOINTED_SHARE and any(p.requires_grad for p in network.backbone.parameters()):
        log.warning(
            "--low_memory saves little with the backbone %s, because only %.0f%% of its activations are in blocks that "
            "can be recomputed. Use --accumulate or another backbone to save more.",
            network.spec.backbone,
            100 * share,
        )
    for block in (*blocks, *network.bifpn.cells, network.class_head, network.box_head):
        # Wrapping the block would change the keys of the state dict. Replacing `forward` does not.
        block.forward = partial(_checkpointed_forward, block)  # type: ignore[method-assign]


def backbone_blocks(backbone: Backbone) -> tuple[list[nn.Module], float]:
    """Return the blocks of `backbone` that can be checkpointed, and the share of its activations that they hold."""
    output_sizes, repeatable = _trace(backbone)

    def find_blocks(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            if child in repeatable and _num_layers(child) > 1 and not _is_stage(child) and not _has_inner_hook(child):
                yield child
            else:
                yield from find_blocks(child)

    def activations(module: nn.Module) -> int:
        return sum(output_sizes[layer] for layer in module.modules() if _is_layer(layer))

    blocks = list(find_blocks(backbone.body))
    return blocks, sum(map(activations, blocks)) / activations(backbone)


def _is_layer(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None


def _num_layers(module: nn.Module) -> int:
    return sum(map(_is_layer, module.modules()))


def _is_stage(module: nn.Module) -> bool:
    """Return whether `module` holds a series of blocks. A convolution with its normalization is too small to count."""
    members = [child for child in module.children() if _num_layers(child)]
    blocks = [child for child in members if _num_layers(child) > 2]
    if isinstance(module, _CONTAINERS):
        return bool(blocks)
    is_series = blocks == members and len(set(map(type, blocks))) == 1  # as in RegNet, which uses no container
    return is_series or any(isinstance(child, _CONTAINERS) and _is_stage(child) for child in blocks)


def _has_inner_hook(module: nn.Module) -> bool:
    """timm collects some feature maps with hooks. If they ran again, the next features would be in the wrong order."""
    return any(inner._forward_hooks or inner._forward_pre_hooks for inner in module.modules() if inner is not module)


def _trace(backbone: Backbone) -> tuple[Counter[nn.Module], set[nn.Module]]:
    """Run `backbone` once. Return each module's number of output values, and the modules that can run again.

    A module can run again if it was called, and if no in-place operation has changed its inputs since.
    """
    output_sizes: Counter[nn.Module] = Counter()
    input_versions: list[tuple[nn.Module, Tensor, int]] = []

    def before(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        for value in inputs:
            tensors = value if isinstance(value, list | tuple) else [value]
            input_versions.extend((module, x, x._version) for x in tensors if isinstance(x, Tensor))

    def after(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        output_sizes[module] += output.numel() if isinstance(output, Tensor) else 0

    modes = {module: module.training for module in backbone.modules()}
    hooks = [hook for m in modes for hook in (m.register_forward_pre_hook(before), m.register_forward_hook(after))]
    with torch.no_grad(), kernels.disabled():
        backbone.eval()(backbone.example_input())
    for hook in hooks:
        hook.remove()
    backbone.train()  # Some timm layers clear a cache here.
    for module, training in modes.items():
        module.training = training
    return output_sizes, set(output_sizes) - {module for module, x, version in input_versions if x._version != version}


def _checkpointed_forward(block: nn.Module, *inputs: Any, **named: Any) -> Any:
    forward = partial(type(block).forward, block, **named)
    if not (block.training and torch.is_grad_enabled()):
        return forward(*inputs)
    # DenseNet appends to a list of feature maps after it has passed that list to a block.
    snapshot = [list(value) if isinstance(value, list) else value for value in inputs]
    return checkpoint(
        forward, *snapshot, use_reentrant=False, context_fn=lambda: (nullcontext(), _pause_running_stats(block))
    )


@contextmanager
def _pause_running_stats(block: nn.Module) -> Iterator[None]:
    """A batch must count only once in the running statistics."""
    momenta = {norm: norm.momentum for norm in block.modules() if isinstance(norm, _BATCH_NORMS)}
    for norm in momenta:
        norm.momentum = 0.0
    try:
        yield
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
