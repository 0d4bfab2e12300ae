"""Trading time for memory: blocks keep only their inputs, and are run again during the backward pass."""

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
    for block in (*_blocks(network.backbone), *network.bifpn.cells, network.class_head, network.box_head):
        # Replacing `forward` rather than wrapping the block leaves the state dict's names alone.
        block.forward = partial(_forward_without_keeping, block)  # type: ignore[method-assign]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The residual blocks of a timm model: the composite members of its stages."""
    for child in module.children():
        is_stage = isinstance(child, nn.Sequential) or hasattr(child, "blocks")
        if isinstance(module, nn.Sequential) and not is_stage and len(list(child.children())) > 1:
            yield child
        else:
            yield from _blocks(child)


def _forward_without_keeping(block: nn.Module, *inputs: Any) -> Any:
    forward = partial(type(block).forward, block)
    if not (block.training and torch.is_grad_enabled()):
        return forward(*inputs)
    return checkpoint(forward, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), _untracked(block)))


@contextmanager
def _untracked(block: nn.Module) -> Iterator[None]:
    norms = batch_norms(block)
    for norm in norms:
        norm.tracking = False
    try:
        yield
    finally:
        for norm in norms:
            norm.tracking = True
