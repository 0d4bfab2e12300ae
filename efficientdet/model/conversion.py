"""Swapping torch's and timm's layers for ours. Parameters, their names and the results stay the same."""

from timm.layers import BatchNormAct2d, Conv2dSame, DropPath
from timm.models._efficientnet_blocks import SqueezeExcite as TimmSqueezeExcite
from torch import nn

from efficientdet.model.layers import Conv, SqueezeExcite, StochasticDepth
from efficientdet.model.norm import BatchNorm


def adopt_batch_layers(model: nn.Module) -> None:
    """Take over the layers whose result depends on the rest of the batch: BatchNorm and stochastic depth."""
    for name, child in model.named_children():
        if isinstance(child, DropPath) and child.drop_prob and child.scale_by_keep:
            setattr(model, name, StochasticDepth(child.drop_prob).train(child.training))
        elif isinstance(child, nn.BatchNorm2d) and type(child) in (nn.BatchNorm2d, BatchNormAct2d):
            setattr(model, name, _batch_norm(child))
        else:
            adopt_batch_layers(child)


def _batch_norm(old: nn.BatchNorm2d) -> nn.BatchNorm2d:
    if not (old.affine and old.track_running_stats) or old.momentum is None:
        return old
    act = None
    if isinstance(old, BatchNormAct2d):
        act = old.act if isinstance(old.drop, nn.Identity) else nn.Sequential(old.drop, old.act)
    new = BatchNorm(old.num_features, act, old.eps, old.momentum).train(old.training)
    for name, tensor in (*old.named_parameters(recurse=False), *old.named_buffers(recurse=False)):
        setattr(new, name, tensor)
    return new


def adopt_fast_layers(model: nn.Module) -> None:
    """Give convolutions and squeeze-excite blocks the forward passes of their subclasses, which add no state."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and type(module) in (nn.Conv2d, Conv2dSame):
            if module.padding_mode == "zeros" and not isinstance(module.padding, str):
                module.same = isinstance(module, Conv2dSame)  # type: ignore[assignment]
                module.__class__ = Conv
        elif type(module) is TimmSqueezeExcite:
            module.__class__ = SqueezeExcite
