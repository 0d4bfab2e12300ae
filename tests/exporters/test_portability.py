"""What runtimes other than ONNX Runtime need from an ONNX file."""

import json

import numpy as np
import onnx
import pytest

import efficientdet
from tests.exporters.tensorrt import tensorrt_violations
from tests.inference.media import shape_images
from tests.support import cli


def test_the_default_graph_is_within_the_limits_of_tensorrt(exported_onnx):
    model = onnx.load(exported_onnx)
    assert tensorrt_violations(model) == []
    next(node for node in model.graph.node if node.op_type == "TopK").attribute.add(name="sorted", i=0, type="INT")
    model.graph.node.add(op_type="Identity", input=["images"], output=["copy"])
    assert tensorrt_violations(model) == ["TopK: sorted", "Identity: type"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fixed.onnx", "fixed.pt2"])
def test_a_fixed_batch_size_has_constant_shapes(name, trained_run, detector, shapes, tmp_path):
    path = tmp_path / name
    flags = ["--batch_size", 2, "--max_detections", 500, "--image_size", 224, "--agnostic_nms"]
    result = cli("export", "-w", trained_run.best, "--output", path, *flags)
    assert result.returncode == 0, result.stderr
    latency = json.loads(cli("benchmark", "-w", path, "--allow_pickle", "--steps", 1, "--json").stdout)
    assert latency["batch_size"] == 2
    if path.suffix == ".onnx":
        model = onnx.load(path)
        assert tensorrt_violations(model) == []
        assert not {"Shape", "ConstantOfShape", "Range"} & {node.op_type for node in model.graph.node}
        values = (*model.graph.input, *model.graph.output)
        assert {each.type.tensor_type.shape.dim[0].dim_value for each in values} == {2}

        # These need no padding. `predict` clips boxes to the image before its class-agnostic NMS, and a graph cannot.
        files = [image.resize((96, 96)) for image in shape_images(shapes, 3)]
        checkpoint = efficientdet.load(trained_run.best, image_size=224, max_detections=500, agnostic_nms=True)
        exported = efficientdet.load(path)
        for actual, expected in zip(
            *(each.predict(files, threshold=0.1) for each in (exported, checkpoint)), strict=True
        ):
            np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)


def test_an_older_graph_with_agnostic_nms_is_run_as_it_is(exported_onnx, detector, shapes, tmp_path):
    """Release 0.1.0 did not name the threshold of that NMS, so it cannot be turned off."""
    model = onnx.load(exported_onnx)
    (tensor,) = (each for each in model.graph.initializer if each.name == "agnostic_iou_threshold")
    (node,) = (each for each in model.graph.node if tensor.name in each.input)
    node.input[3] = tensor.name = "val_0_1_0"
    properties = {each.key: each.value for each in model.metadata_props if each.key != "agnostic_iou_tensor"}
    onnx.helper.set_model_props(model, properties)
    onnx.save(model, path := tmp_path / "old.onnx")
    image = shape_images(shapes, 1)[0].resize((96, 96))
    np.testing.assert_allclose(efficientdet.load(path).predict(image).boxes, detector.predict(image).boxes, atol=0.01)
    with pytest.raises(efficientdet.InputError, match="class-agnostic NMS in the graph"):
        efficientdet.load(path, agnostic_nms=False)
    assert "class-agnostic NMS in its graph" in cli("eval", "-w", path, "--data", shapes).stderr


def test_the_metadata_is_also_beside_the_model_and_foreign_keys_are_ignored(exported_onnx, detector, tmp_path):
    model = onnx.load(exported_onnx)
    inside = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert json.loads(exported_onnx.with_name("model.onnx.json").read_text()) == inside
    model.metadata_props.add(key="onnx.infer", value="onnxruntime.quant")
    onnx.save(model, tmp_path / "quantized.onnx")
    assert efficientdet.load(tmp_path / "quantized.onnx").classes == detector.classes
