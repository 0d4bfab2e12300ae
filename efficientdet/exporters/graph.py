"""The modules that torch.export traces: the whole detector, from uint8 images to boxes, with static shapes."""

import torch
from torch import Tensor, nn

from efficientdet.data.transforms import Normalizer
from efficientdet.errors import EfficientDetError
from efficientdet.exporters.options import ExportOptions
from efficientdet.model.anchors import GridSizes, decode_boxes
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.fuse import fuse_for_inference
from efficientdet.model.heads import HeadOutputs
from efficientdet.model.padded_postprocess import padded_detections, portable_topk
from efficientdet.model.postprocess import topk_candidates
from efficientdet.model.spec import ModelSpec


class Graph(nn.Module):
    """Normalization, `network` in its own dtype, and the post-processing of `options` in float32."""

    def __init__(self, network: EfficientDet, options: ExportOptions) -> None:
        super().__init__()
        self.normalizer = Normalizer(network.spec.mean, network.spec.std)
        self.network = network
        self.options = options
        self.dtype = next(network.parameters()).dtype

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Map `images` (N, H, W, 3) uint8 to the result of `graph_outputs`."""
        # TensorRT allows nothing but a cast on a uint8 tensor.
        outputs = self.network(self.normalizer(images.float()).to(self.dtype))
        # They are detached, because torch 2.9 loads the weights of a saved program as trainable.
        outputs = outputs._replace(logits=outputs.logits.detach().float(), deltas=outputs.deltas.detach().float())
        return graph_outputs(outputs, self.network.spec, self.options)


class PostprocessGraph(nn.Module):
    """Only the post-processing of `options`, for the model `spec` with feature maps of `grid_sizes`."""

    def __init__(self, spec: ModelSpec, grid_sizes: GridSizes, options: ExportOptions) -> None:
        super().__init__()
        self.spec = spec
        self.grid_sizes = grid_sizes
        self.options = options

    def forward(self, logits: Tensor, deltas: Tensor) -> tuple[Tensor, ...]:
        """Map float32 `logits` (N, A, C) and `deltas` (N, A, 4) to the result of `graph_outputs`."""
        outputs = HeadOutputs(logits, deltas, self.spec.anchors, self.spec.image_size, self.grid_sizes)
        return graph_outputs(outputs, self.spec, self.options)


def graph_outputs(outputs: HeadOutputs, spec: ModelSpec, options: ExportOptions) -> tuple[Tensor, ...]:
    """Decode the `outputs` of the model `spec`, and apply the NMS of `options`.

    Returns:
        With NMS, the result of `padded_detections`. Without, float32 boxes (N, A, 4) xyxy in input pixels and scores
        (N, A, C).
    """
    if options.graph_nms:
        candidates = topk_candidates(outputs, spec, portable_topk)
        return padded_detections(*candidates, spec, options.format == "onnx", options.agnostic_nms)
    boxes = decode_boxes(outputs.deltas, outputs.anchors.boxes)
    has_name = boxes.new_tensor([bool(name) for name in spec.classes])
    limits = boxes.new_tensor(outputs.input_size * 2)
    return torch.minimum(boxes.clamp(min=0), limits), outputs.logits.sigmoid() * has_name


def export_program(
    graph: nn.Module, spec: ModelSpec, inputs: list[Tensor], batch_size: int | None
) -> torch.export.ExportedProgram:
    """Trace a module.

    Args:
        graph: A `Graph` or a `PostprocessGraph`.
        spec: Its model.
        inputs: Its inputs for one image, without the batch dimension.
        batch_size: The fixed batch size, or None for a dynamic one.
    """
    # An example with a batch size of 1 would make it static.
    examples = tuple(x.new_zeros(batch_size or 2, *x.shape) for x in inputs)
    dynamic_shapes = None if batch_size else [{0: torch.export.Dim.DYNAMIC}] * len(inputs)
    try:
        return torch.export.export(graph.eval(), examples, dynamic_shapes=dynamic_shapes, strict=False)
    except RuntimeError as error:
        raise EfficientDetError(f"torch cannot trace this model (backbone {spec.backbone}): {error!s:.600}") from error


def export_detector(network: EfficientDet, options: ExportOptions) -> torch.export.ExportedProgram:
    """Trace the whole detector, with a fused copy of `network` in the float precision of `options`."""
    fused = fuse_for_inference(network)
    graph = Graph(fused.half() if options.precision == "fp16" else fused, options)
    image = torch.zeros(*network.spec.image_size[::-1], 3, dtype=torch.uint8)
    return export_program(graph, network.spec, [image], options.batch_size)
