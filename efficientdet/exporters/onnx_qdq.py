"""Writing a calibrated `ConvGraph` as int8 ONNX, in the QDQ form.

Each operator lies between DequantizeLinear nodes and a QuantizeLinear node. A runtime fuses them into one operator.
"""

import hashlib
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from efficientdet.exporters.conv_graph import NO_ACTIVATION, ConvGraph, Node
from efficientdet.exporters.quantize import Calibration

# On x86 CPUs without VNNI, the instruction for matrix products saturates if the weights use all 8 bits.
_MAX_DENSE_WEIGHT = 64


def network_graph(graph: ConvGraph, calibration: Calibration, batch_size: int | str) -> GraphProto:
    """Return the ONNX graph from `images` (N, H, W, 3) uint8 to float32 `logits` (N, A, C) and `deltas` (N, A, 4).

    Args:
        graph: The network.
        calibration: The ranges of its activations.
        batch_size: N, or its name if it is dynamic.
    """
    writer = _Writer(calibration)
    for node in graph.nodes:
        writer.add_node(node)
    outputs = []
    for name, levels, num_values in (("logits", graph.logits, graph.num_classes), ("deltas", graph.deltas, 4)):
        writer.add_output(name, levels, num_values)
        shape = [batch_size, graph.num_anchors, num_values]
        outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    images = helper.make_tensor_value_info("images", TensorProto.UINT8, [batch_size, *graph.nodes[0].shape[1:], 3])
    return helper.make_graph(writer.nodes, "efficientdet", [images], outputs, list(writer.constants.values()))


def resize_scales(input_shape: tuple[int, int, int], output_shape: tuple[int, int, int]) -> np.ndarray:
    """Return the four `scales` with which Resize turns one (C, H, W) shape into the other, at any batch size.

    Its other input, `sizes`, would need a Shape node for a dynamic batch. OpenVINO 2026.5 moves that node to the first
    convolution, and then adds the first channel's bias to all channels.
    """
    ratios = np.divide((1, *output_shape), (1, *input_shape))
    scales = ratios.astype(np.float32)
    # Runtimes round the output size down, so a scale must not be below its ratio.
    return np.where(scales < ratios, np.nextafter(scales, np.float32(np.inf)), scales)


class _Writer:
    """Collects the nodes and the initializers of a graph. A tensor is referred to by its name."""

    def __init__(self, calibration: Calibration) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[str, TensorProto] = {}
        self._calibration = calibration
        self._outputs: dict[Node, str] = {}

    def add_node(self, node: Node) -> None:
        """Add the operators that compute `node`."""
        inputs: list[str | np.ndarray] = [self._outputs[each] for each in node.inputs]
        top, bottom, left, right = node.padding
        window = {"kernel_shape": node.kernel_size, "strides": node.stride, "pads": [top, left, bottom, right]}
        match node.op:
            case "input":
                self._outputs[node] = self._operator("Cast", "images", to=TensorProto.FLOAT)
                return
            case "shift":  # With a whole row as the constant, the operator is vectorized.
                x = self._operator("Add", *inputs, np.tile(node.bias.numpy(), (node.shape[2], 1)))
                x = self._operator("Transpose", x, perm=[0, 3, 1, 2])
            case "conv":
                conv = self._calibration.quantize_conv(node, 127 if node.is_depthwise else _MAX_DENSE_WEIGHT)
                for values, scales in ((conv.weight, conv.weight_scale), (conv.bias, conv.bias_scale)):
                    zero_points = np.zeros(len(scales), values.numpy().dtype)
                    inputs.append(
                        self._operator("DequantizeLinear", values.numpy(), scales.numpy(), zero_points, axis=0)
                    )
                x = self._operator("Conv", *inputs, **window, dilations=node.dilation, group=node.groups)
            case "max_pool":
                x = self._operator("MaxPool", *inputs, **window)
            case "pad":
                x = self._operator("Pad", *inputs, np.array([0, 0, top, left, 0, 0, bottom, right], np.int64))
            case "resize":
                options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
                inputs += ["", resize_scales(node.inputs[0].shape, node.shape)]
                x = self._operator("Resize", *inputs, mode="nearest", **options)
            case _:
                operators = {"add": "Add", "mul": "Mul", "sigmoid": "Sigmoid", "mean": "GlobalAveragePool"}
                x = self._operator(operators[node.op], *inputs)
        if node.activation != NO_ACTIVATION:
            x = self._operator("Clip", x, *(np.array(bound, np.float32) for bound in node.activation))
        scale, zero_point = self._calibration.qparams[node]
        qparams = np.array(scale, np.float32), np.array(zero_point, np.uint8)
        self._outputs[node] = self._operator(
            "DequantizeLinear", self._operator("QuantizeLinear", x, *qparams), *qparams
        )

    def add_output(self, name: str, levels: list[Node], num_values: int) -> None:
        """Join a head's `levels` into the tensor `name`, of shape (N, A, `num_values`)."""
        channels_last = [self._operator("Transpose", self._outputs[node], perm=[0, 2, 3, 1]) for node in levels]
        parts = [self._operator("Reshape", x, np.array([0, -1, num_values], np.int64)) for x in channels_last]
        self.nodes.append(helper.make_node("Concat", parts, [name], axis=1))

    def _operator(self, op_type: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [output], **attributes))
        return output

    def _constant(self, values: np.ndarray) -> str:
        """The name comes from the content, so that equal constants, such as the heads' weights, are stored once."""
        tensor = numpy_helper.from_array(values)
        tensor.name = f"constant_{hashlib.sha256(tensor.SerializeToString()).hexdigest()[:16]}"
        return self.constants.setdefault(tensor.name, tensor).name
