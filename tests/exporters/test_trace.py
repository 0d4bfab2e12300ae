from collections import Counter

import pytest
import torch

from efficientdet import InputError, Normalizer
from efficientdet.exporters.conv_graph import per_anchor
from efficientdet.exporters.trace import trace
from tests.exporters.networks import random_network


@pytest.mark.parametrize(
    ("model", "backbone", "changes"),
    [
        ("lite0", "tf_efficientnet_lite0", {}),
        ("d0", "test_efficientnet", {}),
        ("d0", "test_efficientnet", {"zero_pool_padding": True}),
        ("d0", "resnet18", {}),
        ("lite0", "mobilenetv3_small_050", {}),
    ],
)
def test_the_graph_computes_what_the_network_does(model, backbone, changes):
    network = random_network(model, backbone, **changes)
    images = torch.randint(0, 256, (2, 72, 100, 3), dtype=torch.uint8)
    graph = trace(network)
    with torch.no_grad():
        expected = network(Normalizer(network.spec.mean, network.spec.std)(images))
        outputs = dict(graph.run(images))
    assert all(x.shape[1:] == node.shape for node, x in outputs.items())
    assert graph.grid_sizes == expected.grid_sizes
    for nodes, wanted in ((graph.logits, expected.logits), (graph.deltas, expected.deltas)):
        actual = per_anchor([outputs[node] for node in nodes], wanted.shape[2])
        torch.testing.assert_close(actual, wanted, rtol=0, atol=1e-3)


def test_a_lite_model_has_nothing_left_to_fuse():
    graph = trace(random_network("lite0", "tf_efficientnet_lite0"))
    assert set(Counter(node.op for node in graph.nodes)) == {"input", "shift", "conv", "add", "max_pool", "resize"}
    assert not any(node.is_depthwise and node.kernel_size == (1, 1) for node in graph.nodes)


def test_an_unsupported_backbone_is_named_with_its_operation():
    with pytest.raises(InputError, match="convnext_atto uses the operation `permute`"):
        trace(random_network("d0", "convnext_atto"))
