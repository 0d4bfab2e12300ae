"""The background term of the focal loss, in one forward and one backward pass and without temporary tensors."""

from typing import Any

import torch
from torch import Tensor

from efficientdet.kernels import call


def background_loss_and_gather(logits: Tensor, idx: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Return the scalar sum of the focal loss for targets of 0, and the (N, P) logits at `idx`. Both are float32.

    Args:
        logits: (N, A * K) float32 or bfloat16.
        idx: (N, P) int64 indices into each row of `logits`.
        gamma: The exponent of the focal loss, which must be 2 or 1.5.
    """
    return _BackgroundLoss.apply(logits.contiguous(), idx, gamma)


class _BackgroundLoss(torch.autograd.Function):
    """The gather is part of this function, so that its gradient is added in place and needs no second dense tensor."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, idx: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
        loss = logits.new_empty((), dtype=torch.float32)
        call("focal_forward", logits, logits, logits.numel(), gamma, loss)
        ctx.save_for_backward(logits, idx)
        ctx.gamma = gamma
        return loss, logits.gather(1, idx).float()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, grad_gathered: Tensor) -> tuple[Tensor, None, None]:
        logits, idx = ctx.saved_tensors
        grad = torch.empty_like(logits)
        call("focal_backward", logits, logits, logits.numel(), ctx.gamma, grad_loss, grad)
        # The two gradients of a gathered logit nearly cancel each other, so they are added in fp32.
        row_starts = torch.arange(len(logits))[:, None] * logits.shape[1]
        unique_idx, inverse = (row_starts + idx).flatten().unique(return_inverse=True)
        gathered = logits.view(-1)[unique_idx].float()
        grad_fp32 = torch.empty_like(gathered)
        call("focal_backward", gathered, gathered, len(gathered), ctx.gamma, grad_loss, grad_fp32)
        grad.view(-1)[unique_idx] = grad_fp32.index_add_(0, inverse, grad_gathered.flatten()).to(grad.dtype)
        return grad, None, None
