"""The dense part of focal loss, in one pass each way and with no temporary."""

from typing import Any

import torch
from torch import Tensor

from efficientdet.kernels import call


def background_loss_and_picks(logits: Tensor, places: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """The summed loss of images x logits as background, and the fp32 logits at `places`. `gamma` is 2 or 1.5."""
    return _Background.apply(logits.contiguous(), places, gamma)


class _Background(torch.autograd.Function):
    """Picking here lets the picks' gradient be added in place, not through a second dense tensor."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, places: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
        loss = logits.new_empty((), dtype=torch.float32)
        call("focal_forward", logits, logits, logits.numel(), gamma, loss)
        ctx.save_for_backward(logits, places)
        ctx.gamma = gamma
        return loss, logits.gather(1, places).float()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, grad_picks: Tensor) -> tuple[Tensor, None, None]:
        logits, places = ctx.saved_tensors
        grad = torch.empty_like(logits)
        call("focal_backward", logits, logits, logits.numel(), ctx.gamma, grad_loss, grad)
        # A pick's gradient nearly cancels its gradient as background, so the two are added in fp32.
        rows = torch.arange(len(logits))[:, None] * logits.shape[1]
        distinct, which = (rows + places).flatten().unique(return_inverse=True)
        picked = logits.view(-1)[distinct].float()
        call("focal_backward", picked, picked, len(picked), ctx.gamma, grad_loss, exact := torch.empty_like(picked))
        grad.view(-1)[distinct] = exact.index_add_(0, which, grad_picks.flatten()).to(grad.dtype)
        return grad, None, None
