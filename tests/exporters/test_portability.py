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
        with pytest.raises(efficientdet.InputError, match="class-agnostic NMS in its graph"):
            efficientdet.load(path, agnostic_nms=False)
        assert "class-agnostic NMS in its graph" in cli("eval", "-w", path, "--data", shapes).stderr


def test_the_metadata_is_also_beside_the_model_and_foreign_keys_are_ignored(exported_onnx, detector, tmp_path):
    model = onnx.load(exported_onnx)
    inside = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert json.loads(exported_onnx.with_name("model.onnx.json").read_text()) == inside
    model.metadata_props.add(key="onnx.infer", value="onnxruntime.quant")
    onnx.save(model, tmp_path / "quantized.onnx")
    assert efficientdet.load(tmp_path / "quantized.onnx").classes == detector.classes
