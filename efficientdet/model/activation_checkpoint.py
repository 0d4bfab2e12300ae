"""Activation checkpointing: to save memory, a block stores only its inputs and runs again in the backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from efficientdet.model.batch_norm import batch_norms
from efficientdet.model.efficientdet import EfficientDet


def apply_activation_checkpointing(network: EfficientDet) -> None:
    """Checkpoint each backbone block, each BiFPN layer and both heads of `network`, in place."""
    for block in (*_residual_blocks(network.backbone), *network.bifpn.cells, network.class_head, network.box_head):
        # Wrapping the block would change the keys of the state dict. Replacing `forward` does not.
        block.forward = partial(_checkpointed_forward, block)  # type: ignore[method-assign]


def _residual_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the blocks of a timm model, which are the members of its stages that have several layers."""
    for child in module.children():
        is_stage = isinstance(child, nn.Sequential) or hasattr(child, "blocks")
        if isinstance(module, nn.Sequential) and not is_stage and len(list(child.children())) > 1:
            yield child
        else:
            yield from _residual_blocks(child)


def _checkpointed_forward(block: nn.Module, *inputs: Any) -> Any:
    forward = partial(type(block).forward, block)
    if not (block.training and torch.is_grad_enabled()):
        return forward(*inputs)
    return checkpoint(
        forward, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), _pause_running_stats(block))
    )


@contextmanager
def _pause_running_stats(block: nn.Module) -> Iterator[None]:
    norms = batch_norms(block)
    for norm in norms:
        norm.update_running_stats = False
    try:
        yield
    finally:
        for norm in norms:
            norm.update_running_stats = True
