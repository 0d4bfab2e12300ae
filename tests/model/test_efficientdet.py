from dataclasses import replace

import pytest
import timm
import torch

from efficientdet.errors import InputError
from efficientdet.model.batch_norm import BatchNorm, batch_norms
from efficientdet.model.efficientdet import EfficientDet, ModelWithLoss
from efficientdet.model.fuse import FastMBConv, fuse_for_inference
from efficientdet.model.loss import CRITERIA
from efficientdet.model.spec import ModelSpec
from tests.model.samples import gradient_of, random_boxes, random_images, random_network, relative_error
from tests.weights.other_projects import effdet_meta_network

PUBLISHED_PARAMETER_COUNTS = [3880067, 6625898, 8097039, 12032296, 20723675, 33653315, 51871782, 51871782, 77147166]


@pytest.mark.parametrize(("coef", "count"), list(enumerate(PUBLISHED_PARAMETER_COUNTS)))
def test_parameter_counts_are_the_published_ones(coef, count):
    with torch.device("meta"):
        network = EfficientDet(ModelSpec.standard(coef, ["class"] * 90))
    assert sum(parameter.numel() for parameter in network.parameters()) == count


@pytest.mark.parametrize("model", ["lite0", "lite1", "lite2", "lite3", "lite3x", "lite4"])
def test_lite_parameter_counts_are_effdets(model):
    with torch.device("meta"):
        networks = (
            EfficientDet(ModelSpec.standard(model, ["class"] * 90)),
            effdet_meta_network(f"tf_efficientdet_{model}", 90),
        )
    ours, theirs = (sum(parameter.numel() for parameter in network.parameters()) for network in networks)
    assert ours == theirs


@pytest.mark.parametrize(
    ("size", "anchors"), [((512, 512), 49104), ((608, 608), 69354), ((480, 270), 24633), ((33, 32), 270)]
)
def test_any_image_size_has_one_anchor_for_each_prediction(size, anchors):
    with torch.no_grad():
        outputs = random_network(backbone=None).eval()(random_images(1, size))
    assert outputs.logits.shape == (1, anchors, 3)
    assert outputs.deltas.shape == (1, anchors, 4)
    assert outputs.anchors.boxes.shape == (anchors, 4)


@pytest.mark.parametrize("name", ["tf_efficientnet_b0", "resnet18", "mobilenetv3_small_050", "convnext_atto"])
def test_backbones_keep_timms_results_and_train(name):
    network = random_network(backbone=name, size=(100, 70))
    images = random_images(2, (100, 70))
    original = timm.create_model(name, features_only=True)
    original.load_state_dict(network.backbone.body.state_dict())
    for ours, theirs in zip(network.backbone(images), original(images)[-3:], strict=True):
        assert relative_error(ours, theirs) < 1e-3
    ModelWithLoss(network, CRITERIA["quality"]([30, 2, 9]))(images, *random_boxes([2, 1], (100, 70))).total.backward()
    assert gradient_of(network.backbone).abs().sum() > 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18x", "Did you mean"),
        ("resnet18.nothing", "unknown tag"),
        ("test_vit", "strides 8, 16 and 32"),
        ("hf-hub:someone/model", "not a timm model"),
    ],
)
def test_an_unsuitable_backbone_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        random_network(backbone=name)


@pytest.mark.parametrize("loss", CRITERIA)
def test_model_loss_and_backward_run_on_the_meta_device(loss):
    """Meta tensors have no values and cannot be mixed with others, so a stray CPU tensor or a host sync fails."""
    model = ModelWithLoss(random_network(1, None), CRITERIA[loss]([30, 2, 9])).to("meta")
    batch = [t.to("meta") for t in (random_images(2, (96, 64)), *random_boxes([3, 0], (96, 64)))]
    model(*batch).total.backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("loss", CRITERIA)
def test_network_and_loss_trace_without_a_graph_break(loss):
    network = random_network()
    criterion = CRITERIA[loss]([30, 2, 9])
    images = random_images(2, (96, 64))
    expected = network(images)
    targets = criterion.assign(expected, *random_boxes([3, 0], (96, 64)))
    actual = torch.compile(network, fullgraph=True, backend="eager")(images)
    losses = torch.compile(criterion, fullgraph=True, backend="eager")(actual.logits, actual.deltas, targets)
    assert relative_error(losses.total, criterion(expected.logits, expected.deltas, targets).total) < 1e-3


@pytest.mark.slow
def test_the_network_traces_under_autocast_without_a_graph_break():
    network = random_network()
    with torch.autocast("cpu", torch.bfloat16):
        outputs = torch.compile(network, fullgraph=True, backend="eager")(random_images(2, (96, 64)))
    outputs.logits.float().sum().backward()
    assert outputs.logits.dtype == torch.bfloat16 and gradient_of(network.backbone).any()


@pytest.mark.parametrize(("model", "backbone"), [("d0", None), ("lite0", None), ("d0", "resnet18")])
def test_folding_removes_batch_norms_and_keeps_the_result(model, backbone):
    network = random_network(model, backbone)
    images = random_images(4, (96, 64))
    for _ in range(3):
        network(images)
    folded = fuse_for_inference(network)
    assert not batch_norms(folded.backbone) + batch_norms(folded.bifpn)
    assert sum(isinstance(block, FastMBConv) for block in folded.modules()) == (0 if backbone == "resnet18" else 15)
    for gradients in (True, False):
        with torch.set_grad_enabled(gradients):
            assert relative_error(folded(images).deltas, network.eval()(images).deltas) < 1e-4


@pytest.mark.parametrize("kernels", ["1", "0"])
def test_a_single_value_is_normalized_by_the_running_statistics(kernels, monkeypatch):
    monkeypatch.setenv("EFFICIENTDET_KERNELS", kernels)
    norm = BatchNorm(2, eps=1e-12)
    norm.running_mean.fill_(1)
    norm.running_var.fill_(4)
    assert norm(torch.full((1, 2, 1, 1), 5.0)).flatten().tolist() == [2, 2]
    assert norm.running_mean.tolist() == [1, 1]


@pytest.mark.parametrize("model", [7, "lite3x"])
def test_spec_round_trips_through_a_dict(model):
    spec = replace(ModelSpec.standard(model, ["a", "b"], ["x", 4]), white_level=4095)
    assert ModelSpec.from_dict(spec.to_dict()) == spec


def test_a_spec_of_format_1_is_named_by_its_compound_coef():
    stored = ModelSpec.standard("d7x", ["a"]).to_dict()
    del stored["model"]
    assert ModelSpec.from_dict(stored).model == "d7x"
