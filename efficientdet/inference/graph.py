"""The whole detector as one graph with static shapes, which is what `export` writes."""

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from efficientdet.data.transforms import Normalizer
from efficientdet.model.anchors import decode_boxes
from efficientdet.model.assignment import take
from efficientdet.model.decoding import LOWEST_SCORE, candidates, voted
from efficientdet.model.network import EfficientDet, Predictions
from efficientdet.model.spec import ModelSpec

OUTPUTS = ("boxes", "scores", "labels", "count")
RAW_OUTPUTS = ("boxes", "scores")


class RawGraph(nn.Module):
    """uint8 canvases to every anchor's box (images x anchors x 4) and scores (images x anchors x classes)."""

    def __init__(self, network: EfficientDet) -> None:
        super().__init__()
        self.normalizer, self.network = Normalizer(network.spec.mean, network.spec.std), network

    def _predictions(self, images: Tensor) -> Predictions:
        """Detached, because torch 2.9 loads a saved program's weights as trainable."""
        found = self.network(self.normalizer(images))
        return found._replace(logits=found.logits.detach(), deltas=found.deltas.detach())

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        predictions = self._predictions(images)
        boxes = decode_boxes(predictions.deltas, predictions.anchors.boxes)
        named = boxes.new_tensor([bool(name) for name in self.network.spec.classes])
        corner = boxes.new_tensor(predictions.canvas * 2)
        return torch.minimum(boxes.clamp(min=0), corner), predictions.logits.sigmoid() * named


class Graph(RawGraph):
    """uint8 canvases to padded detections."""

    def __init__(self, network: EfficientDet, for_onnx: bool) -> None:
        super().__init__(network)
        self.for_onnx = for_onnx

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        spec = self.network.spec
        boxes, scores, labels = candidates(self._predictions(images), spec)
        return padded_detections(boxes, scores, labels, spec, self.for_onnx)


def padded_detections(
    boxes: Tensor, scores: Tensor, labels: Tensor, spec: ModelSpec, for_onnx: bool = False
) -> tuple[Tensor, ...]:
    """`OUTPUTS`, from candidates that come best first. Unused rows hold zeros and the label -1."""
    images, count = scores.shape
    survivors = (_onnx_survivors if for_onnx else _torch_survivors)(boxes, scores, labels, spec)
    alive = torch.zeros_like(scores).flatten().scatter(0, survivors, 1.0).view(images, count) * (scores >= LOWEST_SCORE)
    precedence, places = (alive * torch.arange(count, 0, -1, device=scores.device)).topk(
        min(spec.max_detections, count)
    )
    used, spare = precedence > 0, max(0, spec.max_detections - count)
    placed = voted(take(boxes, places), labels.gather(1, places), boxes, scores, labels, spec)
    return (
        nn.functional.pad(torch.where(used[..., None], placed, 0.0), (0, 0, 0, spare)),
        nn.functional.pad(torch.where(used, scores.gather(1, places), 0.0), (0, spare)),
        nn.functional.pad(torch.where(used, labels.gather(1, places), -1), (0, spare), value=-1),
        used.long().sum(1),
    )


def _onnx_survivors(boxes: Tensor, scores: Tensor, labels: Tensor, spec: ModelSpec) -> Tensor:
    """ONNX's NMS takes a batch, and a row of scores for each class. The result indexes the flattened candidates."""
    by_class = scores[:, None] * (labels[:, None] == torch.arange(len(spec.classes))[:, None])
    limits = [torch.tensor([value]) for value in (spec.max_detections, float(spec.nms_threshold), LOWEST_SCORE / 2)]
    # Its real length depends on the data; no later step reads it.
    chosen = torch.onnx.ops.symbolic(
        "NonMaxSuppression", [boxes, by_class, *limits], dtype=torch.int64, shape=(scores.shape[0], 3)
    )
    return chosen[:, 0] * scores.shape[1] + chosen[:, 2]


def _torch_survivors(boxes: Tensor, scores: Tensor, labels: Tensor, spec: ModelSpec) -> Tensor:
    """torchvision's NMS knows no groups, so each image's and class's boxes are moved to a place of their own."""
    groups = torch.arange(scores.shape[0], device=scores.device)[:, None] * len(spec.classes) + labels
    apart = boxes.double() + (groups * (max(spec.image_size) + 1))[..., None]
    eligible = (scores.flatten() >= LOWEST_SCORE).nonzero()[:, 0]
    return eligible[nms(apart.flatten(0, 1)[eligible], scores.flatten()[eligible].double(), spec.nms_threshold)]
