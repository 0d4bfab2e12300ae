"""The network: backbone, BiFPN and heads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from efficientdet.model.backbone import Backbone
from efficientdet.model.bifpn import BiFPN, Node
from efficientdet.model.heads import CLASS_PRIOR_BIAS, Head, HeadOutputs, SharedLayer
from efficientdet.model.loss import Criterion, Losses
from efficientdet.model.postprocess import postprocess
from efficientdet.model.spec import ModelSpec


class EfficientDet(nn.Module):
    """Takes normalized images, N x 3 x H x W, of any size."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.backbone = Backbone(spec)
        self.bifpn = BiFPN(self.backbone.channels, spec.size, spec.zero_pool_padding)
        self.class_head = Head(spec.size, spec.anchors.per_cell, len(spec.classes), std=0.01, bias=CLASS_PRIOR_BIAS)
        self.box_head = Head(spec.size, spec.anchors.per_cell, 4, std=0.0, bias=0.0)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> HeadOutputs:
        levels = self.bifpn(self.backbone(images))
        return HeadOutputs(
            self.class_head(levels),
            self.box_head(levels),
            self.spec.anchors,
            (images.shape[3], images.shape[2]),
            tuple((x.shape[3], x.shape[2]) for x in levels),
        )


class ModelWithLoss(nn.Module):
    def __init__(self, network: EfficientDet, criterion: Criterion) -> None:
        super().__init__()
        self.network, self.criterion = network, criterion

    def forward(
        self, images: Tensor, boxes: Tensor | None = None, labels: Tensor | None = None
    ) -> Losses | list[dict[str, Tensor]]:
        """The losses of normalized images against their boxes; without boxes, each image's detections."""
        predictions = self.network(images)
        if boxes is None or labels is None:
            return postprocess(predictions, self.network.spec)
        return compute_losses(self.criterion, predictions, boxes, labels)


def compute_losses(criterion: Criterion, predictions: HeadOutputs, boxes: Tensor, labels: Tensor) -> Losses:
    if labels.shape[1] == 0:
        boxes, labels = F.pad(boxes, (0, 0, 0, 1)), F.pad(labels, (0, 1), value=-1)
    with torch.no_grad():
        targets = criterion.assign(predictions, boxes.float(), labels)
    return criterion(predictions.logits, predictions.deltas, targets)


NOISE = 0.1  # of a filter's norm
OTHER_INPUTS = 0.25  # a node's weight for them, beside 1 for its own level


@torch.no_grad()
def init_near_identity(network: EfficientDet) -> None:
    """Let the backbone's features reach the predictions from the first step.

    Dozens of convolutions lie between the two, with no residual connection, and random ones scramble what passes.
    """
    for module in network.modules():
        if isinstance(module, Node | SharedLayer | Head):
            _with_noise(module.depthwise)[:, 0, 1, 1] += 1
        if isinstance(module, Node | SharedLayer):
            _with_noise(module.pointwise)[:, :, 0, 0].diagonal().add_(1)
        if isinstance(module, Node) and module.fusion is not None:
            module.fusion[1:] = OTHER_INPUTS


def _with_noise(conv: nn.Conv2d) -> torch.Tensor:
    return conv.weight.normal_(0, NOISE * conv.weight[0].numel() ** -0.5)
