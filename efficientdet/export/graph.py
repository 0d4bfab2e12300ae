"""The whole detector as one graph with static shapes, which is what `export` writes."""

import torch
from torch import Tensor, nn

from efficientdet.data.transforms import Normalizer
from efficientdet.model.anchors import decode_boxes
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.heads import HeadOutputs
from efficientdet.model.postprocess import padded_detections, topk_candidates


class RawGraph(nn.Module):
    """uint8 canvases to every anchor's box (images x anchors x 4) and scores (images x anchors x classes)."""

    def __init__(self, network: EfficientDet) -> None:
        super().__init__()
        self.normalizer, self.network = Normalizer(network.spec.mean, network.spec.std), network

    def _predictions(self, images: Tensor) -> HeadOutputs:
        """Detached, because torch 2.9 loads a saved program's weights as trainable."""
        found = self.network(self.normalizer(images))
        return found._replace(logits=found.logits.detach(), deltas=found.deltas.detach())

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        predictions = self._predictions(images)
        boxes = decode_boxes(predictions.deltas, predictions.anchors.boxes)
        named = boxes.new_tensor([bool(name) for name in self.network.spec.classes])
        corner = boxes.new_tensor(predictions.input_size * 2)
        return torch.minimum(boxes.clamp(min=0), corner), predictions.logits.sigmoid() * named


class Graph(RawGraph):
    """uint8 canvases to padded detections."""

    def __init__(self, network: EfficientDet, for_onnx: bool) -> None:
        super().__init__(network)
        self.for_onnx = for_onnx

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        spec = self.network.spec
        boxes, scores, labels = topk_candidates(self._predictions(images), spec)
        return padded_detections(boxes, scores, labels, spec, self.for_onnx)
