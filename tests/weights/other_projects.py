"""Weights as YAED and effdet save them, made without the package's own tables."""

import math
import warnings

import torch

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # effdet's use of TorchScript
    import effdet

# EfficientNet's stages (kernel, expansion, channels, blocks), and each detector's backbone's width and depth factors.
STAGES = ((3, 1, 16, 1), (3, 6, 24, 2), (5, 6, 40, 2), (3, 6, 80, 3), (5, 6, 112, 3), (5, 6, 192, 4), (3, 6, 320, 1))
SCALING = ((1, 1), (1, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2), (1.8, 2.6), (1.8, 2.6), (2, 3.1))
FPN_CHANNELS = (64, 88, 112, 160, 224, 288, 384, 384, 384)
FPN_LAYERS = (3, 4, 5, 6, 7, 7, 8, 8, 8)
HEAD_LAYERS = (3, 3, 3, 4, 4, 4, 5, 5, 5)


def yaed_shapes(coef, num_classes, anchors=9):
    shapes = {}
    width = FPN_CHANNELS[coef]
    max_level = 8 if coef == 8 else 7

    def conv(name, outputs, inputs, kernel=1, bias=False):
        shapes[f"{name}.conv.weight"] = [outputs, inputs, kernel, kernel]
        shapes.update({f"{name}.conv.bias": [outputs]} if bias else {})

    def norm(name, channels):
        shapes.update({f"{name}.{part}": [channels] for part in ("weight", "bias", "running_mean", "running_var")})
        shapes[f"{name}.num_batches_tracked"] = []

    def separable(name, outputs):
        conv(f"{name}.depthwise_conv", width, 1, 3)
        conv(f"{name}.pointwise_conv", outputs, width, bias=True)

    def scale_channels(channels):
        scaled = channels * SCALING[coef][0]
        nearest = int(scaled + 4) // 8 * 8
        return nearest + 8 * (nearest < 0.9 * scaled)

    channels = scale_channels(32)
    blocks = 0
    stage_channels = []
    conv("backbone_net.model._conv_stem", channels, 3, 3)
    norm("backbone_net.model._bn0", channels)
    for kernel, expansion, outputs, repeats in STAGES:
        for _ in range(math.ceil(repeats * SCALING[coef][1])):
            block = f"backbone_net.model._blocks.{blocks}"
            inner = channels * expansion
            if expansion > 1:
                conv(f"{block}._expand_conv", inner, channels)
                norm(f"{block}._bn0", inner)
            conv(f"{block}._depthwise_conv", inner, 1, kernel)
            norm(f"{block}._bn1", inner)
            conv(f"{block}._se_reduce", channels // 4, inner, bias=True)
            conv(f"{block}._se_expand", inner, channels // 4, bias=True)
            channels = scale_channels(outputs)
            blocks += 1
            conv(f"{block}._project_conv", channels, inner)
            norm(f"{block}._bn2", channels)
        stage_channels.append(channels)

    laterals = {"p3_down_channel": 2, "p4_down_channel": 4, "p4_down_channel_2": 4}
    for name, stage in (laterals | dict.fromkeys(("p5_down_channel", "p5_down_channel_2", "p5_to_p6"), 6)).items():
        conv(f"bifpn.0.{name}.0", width, stage_channels[stage], bias=True)
        norm(f"bifpn.0.{name}.1", width)
    for cell in range(FPN_LAYERS[coef]):
        for level in range(3, 7):
            shapes[f"bifpn.{cell}.p{level}_w1"] = [2]
            shapes[f"bifpn.{cell}.p{level + 1}_w2"] = [3 if level < 6 else 2]
        for node in (name for level in range(3, max_level) for name in (f"conv{level}_up", f"conv{level + 1}_down")):
            separable(f"bifpn.{cell}.{node}", width)
            norm(f"bifpn.{cell}.{node}.bn", width)
    for head, outputs in (("regressor", 4), ("classifier", num_classes)):
        for depth in range(HEAD_LAYERS[coef]):
            separable(f"{head}.conv_list.{depth}", width)
            for level in range(max_level - 2):
                norm(f"{head}.bn_list.{level}.{depth}", width)
        separable(f"{head}.header", anchors * outputs)
    return shapes


def constant_weights(shapes):
    """Tensors of these shapes that all repeat one number, so that even D7x's file is small."""
    one = torch.ones(1)
    return {name: one[0].expand(list(shape)) for name, shape in shapes.items()}


def random_weights(shapes, seed=0):
    """Scaled so that activations neither die nor explode. Norms' statistics are random too."""
    generator = torch.Generator().manual_seed(seed)

    def random_tensor(name, shape):
        if name.endswith("num_batches_tracked"):
            return torch.tensor(7)
        if len(shape) == 4:
            return torch.randn(shape, generator=generator) / math.sqrt(math.prod(shape[1:]))
        if name.endswith(("bias", "running_mean")):
            return torch.randn(shape, generator=generator) * 0.2
        return torch.rand(shape, generator=generator) * 0.6 + 0.5

    return {name: random_tensor(name, tuple(shape)) for name, shape in shapes.items()}


def yaed_weights(coef, num_classes, anchors=9):
    return random_weights(yaed_shapes(coef, num_classes, anchors))


def effdet_meta_network(name, num_classes, side=128):
    config = effdet.get_efficientdet_config(name)
    config.update(num_classes=num_classes, image_size=(side, side))
    with torch.device("meta"):
        return effdet.EfficientDet(config, pretrained_backbone=False)


def shapes_of(network):
    return {name: tensor.shape for name, tensor in network.state_dict().items()}


def effdet_network(name, num_classes, images=None, seed=0):
    """With `images`, the BatchNorm statistics are close to theirs, so that every layer affects the outputs."""
    network = effdet_meta_network(name, num_classes, 128 if images is None else images.shape[2])
    network.load_state_dict(random_weights(shapes_of(network), seed), assign=True)
    if images is not None:
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 0.7
            elif hasattr(module, "drop_prob"):
                module.drop_prob = 0.0
        with torch.no_grad():
            network.train()(images)
    return network.eval()
