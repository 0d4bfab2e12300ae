import numpy as np
import onnxruntime
import openvino
import pytest

import efficientdet
from tests.inference.media import shape_images


@pytest.mark.parametrize("flags", [(), ("--raw",)], ids=["nms", "raw"])
def test_int8_with_a_dynamic_batch_gives_the_scores_of_onnx_runtime(flags, export, shapes):
    path = export("model.onnx", "--precision", "int8", *flags)
    resizer = efficientdet.Resizer((112, 96))
    images = np.stack([resizer.letterbox(np.asarray(image)) for image in shape_images(shapes, 8)])
    (expected,) = onnxruntime.InferenceSession(path).run(["scores"], {"images": images})
    actual = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(images)["scores"]
    # The runtimes round differently, which changes the order of some boxes, so the sorted scores are compared.
    expected, actual = (np.sort(scores.reshape(len(images), -1))[:, -10:] for scores in (expected, actual))
    # Rounding gives a difference of about 0.005, and a wrong bias in one convolution gives 0.05 or more.
    assert np.abs(actual - expected).mean() < 0.02
