import copy

import pytest
import torch

from efficientdet.model.activation_checkpoint import apply_activation_checkpointing, backbone_blocks
from efficientdet.model.efficientdet import ModelWithLoss
from efficientdet.model.loss import CRITERIA
from tests.model.samples import gradient_of, random_boxes, random_images, random_network, relative_error
from tests.support import TINY_BACKBONE


def saved_values(function):
    """Return the result of `function`, and the number of activation values that it saves for the backward pass."""
    sizes = []

    def pack(tensor):
        sizes.append(0 if tensor.is_leaf else tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return function(), sum(sizes)


@pytest.mark.parametrize("kernels", ["1", "0"])
@pytest.mark.parametrize("backbone", [TINY_BACKBONE, "resnet18"])
def test_it_saves_less_and_changes_no_result(backbone, kernels, monkeypatch):
    monkeypatch.setenv("EFFICIENTDET_KERNELS", kernels)
    plain = random_network(backbone=backbone)
    apply_activation_checkpointing(checkpointed := copy.deepcopy(plain))
    batch = random_images(3, (96, 64)), *random_boxes([2, 1, 0], (96, 64))
    saved = []
    for network in (plain, checkpointed):
        model = ModelWithLoss(network, CRITERIA["quality"]([30, 2, 9]))
        losses, count = saved_values(lambda model=model: model(*batch))
        losses.total.backward()
        saved.append(count)
    assert saved[1] < saved[0] / 2
    assert relative_error(gradient_of(checkpointed), gradient_of(plain)) < 1e-5
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("backbone", "num_blocks"),
    [("regnetx_002", 14), ("densenet121", 61), ("swinv2_tiny_window8_256", 16), ("test_convnext", 12)],
)
def test_the_blocks_of_other_families_are_found(backbone, num_blocks, caplog):
    """The counts include stems and downsampling layers."""
    plain = random_network(backbone=backbone, size=(64, 64))
    checkpointed = copy.deepcopy(plain)
    assert len(backbone_blocks(checkpointed.backbone)[0]) == num_blocks
    apply_activation_checkpointing(checkpointed)
    saved = []
    for network in (plain, checkpointed):
        torch.manual_seed(0)
        features, count = saved_values(lambda network=network: network.backbone(random_images(2, (64, 64))))
        sum(x.square().mean() for x in features).backward()
        saved.append(count)
    assert saved[1] < saved[0] / 2 and "--low_memory" not in caplog.text
    assert relative_error(gradient_of(checkpointed), gradient_of(plain)) < 1e-5
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_block_that_overwrites_its_input_is_not_run_again():
    backbone = random_network(backbone="test_resnet").backbone
    block = backbone.body.layer2[0]
    assert block in backbone_blocks(backbone)[0]
    block.conv1 = torch.nn.Sequential(torch.nn.LeakyReLU(inplace=True), block.conv1)
    assert block not in backbone_blocks(backbone)[0]


def test_no_block_contains_a_hook_that_collects_a_feature_map():
    with torch.device("meta"):
        backbone = random_network(backbone="legacy_xception").backbone
    blocks, share = backbone_blocks(backbone)
    assert len(blocks) > 10 and share > 0.5
    assert not any(inner._forward_hooks for block in blocks for inner in list(block.modules())[1:])


def test_a_backbone_without_blocks_gets_a_warning_unless_it_is_frozen(caplog):
    with torch.device("meta"):
        network = random_network(backbone="vgg11")
    apply_activation_checkpointing(copy.deepcopy(network).requires_grad_(False))
    assert "--low_memory" not in caplog.text
    apply_activation_checkpointing(network)
    assert "--low_memory saves little with the backbone vgg11" in caplog.text
