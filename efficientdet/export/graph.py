"""The modules that are exported: the whole detector, from uint8 images to boxes, with static shapes."""

import torch
from torch import Tensor, nn

from efficientdet.data.transforms import Normalizer
from efficientdet.model.anchors import decode_boxes
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.heads import HeadOutputs
from efficientdet.model.postprocess import padded_detections, topk_candidates


class RawGraph(nn.Module):
    """Normalization, `network` and box decoding, without NMS."""

    def __init__(self, network: EfficientDet) -> None:
        super().__init__()
        self.normalizer = Normalizer(network.spec.mean, network.spec.std)
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Map `images` (N, H, W, 3) uint8 to float32 boxes (N, A, 4) xyxy in input pixels and scores (N, A, C)."""
        outputs = self._head_outputs(images)
        boxes = decode_boxes(outputs.deltas, outputs.anchors.boxes)
        has_name = boxes.new_tensor([bool(name) for name in self.network.spec.classes])
        limits = boxes.new_tensor(outputs.input_size * 2)
        return torch.minimum(boxes.clamp(min=0), limits), outputs.logits.sigmoid() * has_name

    def _head_outputs(self, images: Tensor) -> HeadOutputs:
        """The outputs are detached, because torch 2.9 loads the weights of a saved program as trainable."""
        outputs = self.network(self.normalizer(images))
        return outputs._replace(logits=outputs.logits.detach(), deltas=outputs.deltas.detach())


class Graph(RawGraph):
    """Normalization, `network`, box decoding and NMS. `for_onnx` selects the NMS operator of ONNX."""

    def __init__(self, network: EfficientDet, for_onnx: bool) -> None:
        super().__init__(network)
        self.for_onnx = for_onnx

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Map `images` (N, H, W, 3) uint8 to detections, padded to K = `max_detections`.

        Returns:
            boxes (N, K, 4) float32 xyxy in input pixels, scores (N, K) float32, labels (N, K) int64 and the number of
            detections (N,) int64. The padding is 0, and -1 for the labels.
        """
        spec = self.network.spec
        return padded_detections(*topk_candidates(self._head_outputs(images), spec), spec, self.for_onnx)
