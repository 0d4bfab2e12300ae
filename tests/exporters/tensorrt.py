"""The limits of TensorRT 10.15's ONNX parser, from docs/operators.md in the repository onnx/onnx-tensorrt."""

import onnx
from onnx import TensorProto

FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16}
NUMBERS = FLOATS | {TensorProto.INT32, TensorProto.INT64}
# The documented types of the first input, for the supported operators that a detector may need.
OPERATOR_TYPES = [
    (
        FLOATS,
        "BatchNormalization Clip Conv Exp Floor GlobalAveragePool MatMul MaxPool NonMaxSuppression Resize Sigmoid",
    ),
    (NUMBERS, "Abs Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg Pad Pow Range Relu"),
    (FLOATS, "Reciprocal"),
    (NUMBERS, "ReduceMax ReduceMean ReduceSum ScatterElements Sign Sub TopK"),
    (NUMBERS | {TensorProto.BOOL}, "Concat ConstantOfShape Expand Flatten Gather GatherElements GatherND Identity"),
    (NUMBERS | {TensorProto.BOOL}, "Reshape Shape Slice Split Squeeze Tile Transpose Unsqueeze Where"),
    (NUMBERS | {TensorProto.BOOL, TensorProto.UINT8}, "Cast"),
    ({TensorProto.BOOL}, "And Not Or Xor"),
]
SUPPORTED = {name: types for types, names in OPERATOR_TYPES for name in names.split()}


def tensorrt_violations(model):
    """Return a description of everything in the ONNX `model` that TensorRT would refuse."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    violations = [f"opset {each.version}" for each in model.opset_import if each.domain or not 9 <= each.version <= 24]
    for node in graph.node:
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        rules = {"type": types[node.input[0]] in SUPPORTED.get(node.op_type, ())}
        if node.op_type == "TopK":
            rules["sorted"] = attributes.get("sorted", 1) == 1
            rules["K"] = node.input[1] in constants and constants[node.input[1]].item() < 3840
        elif node.op_type.startswith("Reduce"):
            rules["axes"] = node.input[1] in constants
        elif node.op_type == "MaxPool":
            rules["indices"] = len(node.output) == 1
            rules["dilations"] = set(attributes.get("dilations", [1])) == {1}
        elif node.op_type == "Resize":
            rules["mode"] = attributes["mode"] == b"nearest" and not attributes.get("antialias")
            rules["coordinates"] = attributes["coordinate_transformation_mode"] in (b"asymmetric", b"half_pixel")
            rules["aspect ratio"] = attributes.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
        violations += [f"{node.op_type}: {rule}" for rule, holds in rules.items() if not holds]
    return violations
