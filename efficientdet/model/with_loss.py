"""The network together with its loss, so that each device reduces its own share to a few numbers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from efficientdet.model.decoding import postprocess
from efficientdet.model.loss import Criterion, Losses
from efficientdet.model.network import EfficientDet, Predictions


class ModelWithLoss(nn.Module):
    def __init__(self, network: EfficientDet, criterion: Criterion) -> None:
        super().__init__()
        self.network, self.criterion = network, criterion

    def forward(
        self, images: Tensor, boxes: Tensor | None = None, labels: Tensor | None = None
    ) -> Losses | list[dict[str, Tensor]]:
        """The losses of normalised images against their boxes; without boxes, each image's detections."""
        predictions = self.network(images)
        if boxes is None or labels is None:
            return postprocess(predictions, self.network.spec)
        return measure(self.criterion, predictions, boxes, labels)


def measure(criterion: Criterion, predictions: Predictions, boxes: Tensor, labels: Tensor) -> Losses:
    if labels.shape[1] == 0:
        boxes, labels = F.pad(boxes, (0, 0, 0, 1)), F.pad(labels, (0, 1), value=-1)
    with torch.no_grad():
        targets = criterion.assign(predictions, boxes.float(), labels)
    return criterion(predictions.logits, predictions.deltas, targets)
