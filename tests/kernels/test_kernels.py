"""Each kernel compared with PyTorch's operations in float64, forward and backward."""

import copy
import os
import platform
import shutil

import pytest
import torch
from torch import nn

from efficientdet import kernels
from efficientdet.kernels.focal_loss import background_loss_and_gather
from efficientdet.model.batch_norm import BatchNorm
from efficientdet.model.bifpn import FusionNode, normalize_fusion_weights
from efficientdet.model.efficientdet import ModelWithLoss
from efficientdet.model.fuse import fuse_mbconv_blocks
from efficientdet.model.layers import FastConv2d, SqueezeExcite, convert_fast_layers
from efficientdet.model.loss import CRITERIA
from efficientdet.model.timm_internals import InvertedResidual, TimmSqueezeExcite
from tests.model.samples import gradient_of, random_boxes, random_images, random_network, relative_error

pytestmark = pytest.mark.skipif(
    platform.system() != "Linux" or not shutil.which("g++") or not kernels.has_supported_cpu(),
    reason="needs Linux, g++ and AVX2",
)

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1e-2}


@pytest.fixture(scope="module", params=["native", pytest.param("avx2", marks=pytest.mark.slow)], autouse=True)
def build(request):
    """A CPU with AVX-512 also tests the build that one with only AVX2 gets."""
    if request.param == "avx2" and torch.backends.cpu.get_cpu_capability() == "AVX2":
        pytest.skip("the native build is the AVX2 build")
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "avx2":
            patch.setenv("CXX", f"{os.environ.get('CXX') or 'g++'} -mno-avx512f")
        kernels._library.cache_clear()
        assert kernels.available()
        assert request.param == "native" or kernels._library().vector_lanes() == 8
        torch.set_num_threads(2 if request.param == "native" else 3)
        yield
    torch.set_num_threads(threads)
    kernels._library.cache_clear()


@pytest.fixture(params=TOLERANCE, ids=["fp32", "bf16"])
def dtype(request):
    torch.manual_seed(0)
    return request.param


def compare(module, shapes, dtype, offset=0.0):
    reference = copy.deepcopy(module).double()
    inputs = [(torch.randn(shape) + offset).to(dtype).requires_grad_() for shape in shapes]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    assert kernels.supports(inputs[0]) and not kernels.supports(exact[0])
    actual = module(*inputs)
    expected = reference(*exact)
    grad_output = torch.randn(actual.shape).to(dtype)
    actual.backward(grad_output)
    expected.backward(grad_output.double())
    pairs = [(actual, expected), *((a.grad, b.grad) for a, b in zip(inputs, exact, strict=True))]
    pairs += [(gradient_of(module), gradient_of(reference))] if list(module.parameters()) else []
    pairs += [(a, b) for a, b in zip(module.buffers(), reference.buffers(), strict=True) if b.any()]
    assert max(relative_error(*pair) for pair in pairs) < TOLERANCE[dtype]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("act", [None, nn.SiLU(), nn.ReLU(inplace=True), nn.ReLU6(), nn.GELU()], ids=str)
@pytest.mark.parametrize("shape", [(3, 40, 19, 23), (2, 5, 1, 3)])
def test_batch_norm(shape, act, training, dtype):
    norm = BatchNorm(shape[1], act).train(training)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 1.5)
    if isinstance(act, nn.ReLU6):
        norm.weight.data *= 4  # to reach the upper limit too
    compare(norm, [shape], dtype)


@pytest.mark.slow
def test_feature_maps_large_enough_for_non_temporal_stores(dtype):
    compare(nn.Sequential(BatchNorm(24, nn.SiLU()), SqueezeExcite(24)), [(2, 24, 420, 420)], dtype)


def test_batch_norm_far_from_zero():
    x = 1000 + torch.randn(4, 16, 32, 32)
    assert abs(float(BatchNorm(16, eps=1e-9)(x).detach().std()) - 1) < 1e-3


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2)])
@pytest.mark.parametrize(("shape", "same"), [((2, 24, 37, 130), True), ((3, 7, 1, 2), True), ((2, 32, 20, 9), False)])
def test_depthwise_convolution(kernel, stride, shape, same, dtype):
    conv = FastConv2d(shape[1], shape[1], kernel, stride, 0 if same else 1, groups=shape[1], bias=not same)
    conv.pad_same = same
    compare(conv, [shape], dtype)


@pytest.mark.parametrize(("in_channels", "out_channels"), [(16, 96), (144, 24), (64, 27), (7, 130), (1, 1)])
@pytest.mark.parametrize(("batch", "size", "bias"), [(3, (37, 31), True), (1, (5, 13), False)])
def test_pointwise_convolution(in_channels, out_channels, batch, size, bias):
    torch.manual_seed(0)
    conv = FastConv2d(in_channels, out_channels, 1, bias=bias)
    shape = (batch, in_channels, *size)
    assert "Pointwise" in conv(torch.randn(shape)).grad_fn.name()
    compare(conv, [shape], torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        assert conv(torch.randn(shape)).dtype == torch.bfloat16


@pytest.mark.parametrize("shape", [(3, 40, 21, 17), (1, 8, 1, 1)])
def test_squeeze_excite(shape, dtype):
    compare(SqueezeExcite(shape[1]), [shape], dtype, offset=0.5)


def folded_block(inputs, outputs, kernel=3, stride=1, **options):
    """Return a block as it is after BatchNorm folding, and a float64 copy that does not use the kernels."""
    block = InvertedResidual(
        inputs, outputs, kernel, stride, pad_type="same", exp_ratio=5, act_layer=nn.SiLU, se_layer=TimmSqueezeExcite
    )
    block.bn1, block.bn2, block.bn3 = nn.SiLU(), nn.SiLU(), nn.Identity()
    for conv in (block.conv_pw, block.conv_dw):
        conv.bias = nn.Parameter(torch.randn(conv.out_channels))
    for name, part in options.items():
        setattr(block, name, part)
    reference = copy.deepcopy(block).double()
    convert_fast_layers(block)
    fuse_mbconv_blocks(block.requires_grad_(False))
    return block, reference


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2)])
@pytest.mark.parametrize("shape", [(2, 8, 75, 131), (3, 7, 1, 2), (1, 16, 16, 16)])
@pytest.mark.parametrize("lite", [False, True])
@torch.no_grad()
def test_fused_block(kernel, stride, shape, lite):
    torch.manual_seed(0)
    options = {"bn1": nn.ReLU6(), "bn2": nn.ReLU6(), "se": nn.Identity()} if lite else {}
    block, reference = folded_block(shape[1], 8, kernel, stride, **options)
    x = torch.randn(shape) * (8 if lite else 1)
    block.conv_pw.forward = None  # so that falling back to the layers fails
    assert relative_error(block(x), reference(x.double())) < TOLERANCE[torch.float32]


@pytest.mark.parametrize(
    "options",
    [{"bn1": nn.ReLU6()}, {"bn1": nn.ReLU(), "bn2": nn.ReLU()}, {"se": nn.Tanh()}, {"aa": nn.AvgPool2d(3, 1, 1)}],
    ids=str,
)
@torch.no_grad()
def test_other_kinds_of_block_keep_their_layers(options):
    block, reference = folded_block(8, 8, **options)
    x = torch.randn(2, 8, 9, 9)
    assert relative_error(block(x), reference(x.double())) < TOLERANCE[torch.float32]


class SingleNode(nn.Module):
    def __init__(self, node):
        super().__init__()
        self.node = node

    def forward(self, *inputs):
        return self.node(inputs, *normalize_fusion_weights([self.node], inputs[0]))


@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("sizes", [[(34, 60), (17, 30)], [(9, 15), (5, 8)], [(3, 2)] * 3, [(9, 7), (4, 3)]])
def test_fusion(sizes, weighted, dtype):
    node = FusionNode(len(sizes), 24, weighted, nn.SiLU())
    node.depthwise = node.pointwise = node.norm = nn.Identity()
    if weighted:
        node.fusion.data.uniform_(0.2, 2)
    compare(SingleNode(node), [(2, 24, *size) for size in sizes], dtype)


@pytest.mark.parametrize("sizes", [[(9, 15), (5, 8)], [(3, 2)] * 3])
@pytest.mark.parametrize("limit", [0, 6])
def test_fusion_around_each_limit_of_relu6(sizes, limit, dtype):
    node = FusionNode(len(sizes), 24, False, nn.ReLU6())
    node.depthwise = node.pointwise = node.norm = nn.Identity()
    compare(SingleNode(node), [(2, 24, *size) for size in sizes], dtype, offset=limit / len(sizes))


@pytest.mark.slow
@pytest.mark.parametrize("loss", CRITERIA)
def test_the_whole_model_with_its_loss(loss, monkeypatch):
    results = []
    for switch in "10":
        monkeypatch.setenv("EFFICIENTDET_KERNELS", switch)
        model = ModelWithLoss(random_network(size=(200, 130)), CRITERIA[loss]([30, 2, 9]))
        total = model(random_images(4, (200, 130)), *random_boxes([3, 0, 9, 1], (200, 130))).total
        total.backward()
        results.append((total, gradient_of(model)))
    assert relative_error(results[0][0], results[1][0]) < 1e-5
    assert relative_error(results[0][1], results[1][1]) < 2e-3


@pytest.mark.parametrize("loss", CRITERIA)
def test_focal_loss_over_the_whole_range_of_logits(loss, dtype):
    criterion = CRITERIA[loss]([30, 2, 9])
    logits = torch.linspace(-90, 90, 20003).to(dtype)[None].requires_grad_()
    exact = logits.detach().double().requires_grad_()
    actual, _ = background_loss_and_gather(logits, torch.tensor([[0]]), criterion.gamma)
    expected = criterion._background_loss(exact).sum()
    actual.backward()
    expected.backward()
    assert relative_error(actual, expected) < TOLERANCE[dtype]
    torch.testing.assert_close(logits.grad.double(), exact.grad, rtol=TOLERANCE[dtype], atol=1e-9)


@pytest.mark.parametrize("act", [None, nn.SiLU(), nn.ReLU(), nn.ReLU6()], ids=str)
def test_nan_is_not_hidden(act, dtype):
    assert BatchNorm(16, act).eval()(torch.full((1, 16, 2, 2), torch.nan, dtype=dtype)).isnan().all()
