import argparse
import copy

import numpy as np
import pytest
import torch
from timm.utils import CheckpointSaver, ModelEmaV2

from efficientdet.config.settings import Settings
from efficientdet.config.sizes import IMAGENET_MEAN, SIZES
from efficientdet.errors import InputError
from efficientdet.weights.checkpoint import load_checkpoint
from efficientdet.weights.model_zoo import COCO_FILES, RELEASE_URL
from tests.weights.other_projects import constant_weights, effdet, effdet_meta_network, effdet_network, shapes_of

NAMES = {model: f"tf_efficientdet_{model}" for model in SIZES}


def save_as_training_does(network, path, name, **flags):
    """Through timm's saver, as effdet's train.py. The EMA weights are `network`'s, and the others differ."""
    bench = effdet.DetBenchTrain(network)
    ema = ModelEmaV2(torch.nn.Identity())
    ema.module = bench
    raw = copy.deepcopy(bench, {id(tensor): tensor for tensor in bench.parameters()})  # shares what it keeps
    raw.model.box_net.predict.conv_pw.bias = torch.nn.Parameter(network.box_net.predict.conv_pw.bias + 1)
    saver = CheckpointSaver(
        raw,
        torch.optim.SGD(raw.parameters()),
        argparse.Namespace(model=name, lr=0.08, **flags),
        ema,
        checkpoint_dir=str(path.parent),
        unwrap_fn=effdet.unwrap_bench,
    )
    saver.save_checkpoint(3, metric=np.float64(0.25))  # its score is pycocotools' NumPy number
    (path.parent / "model_best.pth.tar").replace(path)
    for other in path.parent.glob("*.pth.tar"):
        other.unlink()


def prefixed(module, prefix):
    return {prefix + name: tensor for name, tensor in module.state_dict().items()}


def save_for_torchscript(network, path, name):
    network.toggle_head_bn_level_first()
    torch.save(network.state_dict(), path)
    network.toggle_head_bn_level_first()


WRAPPINGS = {
    "bare": lambda network, path, _: torch.save(network.state_dict(), path),
    "old format": lambda network, path, _: torch.save(network.state_dict(), path, _use_new_zipfile_serialization=False),
    "training": save_as_training_does,
    "no average": lambda network, path, name: torch.save(
        {"state_dict": prefixed(network, "module."), "args": argparse.Namespace(model=name)}, path
    ),
    "bench": lambda network, path, _: torch.save(effdet.DetBenchPredict(network).state_dict(), path),
    "parallel bench": lambda network, path, _: torch.save(prefixed(effdet.DetBenchTrain(network), "module."), path),
    "torchscript order": save_for_torchscript,
}


@pytest.mark.slow
@pytest.mark.parametrize(("model", "side"), [("d0", 128), ("d1", 128), ("d7x", 256), ("lite0", 320), ("lite3x", 160)])
def test_outputs_are_effdets_own_in_every_wrapping(tmp_path, model, side):
    images = torch.randn(2, 3, side, side, generator=torch.Generator().manual_seed(0))
    network = effdet_network(NAMES[model], 3, images)
    path = tmp_path / "model.pth"
    with torch.no_grad():
        logits, deltas = (torch.cat([x.permute(0, 2, 3, 1).flatten(1) for x in xs], 1) for xs in network(images[:1]))

    first = None
    for wrapping, save in WRAPPINGS.items():
        save(network, path, NAMES[model])
        checkpoint = load_checkpoint(path)
        path.unlink()
        first = first or checkpoint
        assert checkpoint.spec == first.spec, wrapping
        assert all(torch.equal(tensor, first.model[name]) for name, tensor in checkpoint.model.items()), wrapping

    with torch.no_grad():
        actual = first.network().eval()(images[:1])
    torch.testing.assert_close(actual.logits.flatten(1), logits, atol=2e-4, rtol=0)
    torch.testing.assert_close(actual.deltas.flatten(1), deltas, atol=2e-4, rtol=0)
    torch.testing.assert_close(actual.anchors.boxes[:, [1, 0, 3, 2]], effdet.DetBenchPredict(network).anchors.boxes)


@pytest.mark.parametrize("model", SIZES)
def test_the_published_layouts_load_under_their_published_names(tmp_path, model):
    config = effdet.get_efficientdet_config(NAMES[model])
    assert config.url == f"{RELEASE_URL}/{COCO_FILES[model]}"
    torch.save(constant_weights(shapes_of(effdet_meta_network(NAMES[model], 90, 256))), tmp_path / COCO_FILES[model])
    spec = load_checkpoint(tmp_path / COCO_FILES[model]).spec
    assert (spec.model, spec.classes[0], spec.zero_pool_padding) == (model, "person", False)
    assert (spec.image_size, spec.anchors.scale) == (tuple(config.image_size), config.anchor_scale)
    inputs = effdet.data.resolve_input_config({}, config)
    assert (spec.mean, spec.std, "mean") == (tuple(inputs["mean"]), tuple(inputs["std"]), inputs["fill_color"])
    assert (spec.backbone, spec.size.is_lite) == (config.backbone_name, config.act_type == "relu6")
    assert not spec.size.is_lite or spec.size.drop_path_rate == config.backbone_args.drop_path_rate


def test_the_recorded_model_distinguishes_d7_from_d6(tmp_path):
    weights = constant_weights(shapes_of(effdet_meta_network(NAMES["d7"], 1)))
    torch.save({"arch": NAMES["d7"], "state_dict": weights}, tmp_path / "better_than_d6.pth")
    assert load_checkpoint(tmp_path / "better_than_d6.pth").spec.compound_coef == 7


def test_preprocessing_follows_the_model_then_its_flags_then_the_user(coco_network, tmp_path):
    def mean_and_std(name, settings=None, **flags):
        save_as_training_does(coco_network, tmp_path / "model.pth", name, **flags)
        spec = load_checkpoint(tmp_path / "model.pth", settings).spec
        return spec.mean, spec.std

    advprop = effdet.get_efficientdet_config("tf_efficientdet_d0_ap")
    assert mean_and_std(NAMES["d0"], mean=None)[0] == IMAGENET_MEAN
    assert mean_and_std(advprop.name) == (tuple(advprop.mean), tuple(advprop.std))
    assert mean_and_std(advprop.name, Settings(std=(0.1, 0.2, 0.3)), mean=[0.4]) == ((0.4, 0.4, 0.4), (0.1, 0.2, 0.3))


def test_half_precision_without_counters_loads(coco_network, tmp_path):
    weights = {name: x.half() for name, x in coco_network.state_dict().items() if x.is_floating_point()}
    torch.save(weights, tmp_path / "half.pth")
    loaded = load_checkpoint(tmp_path / "half.pth").model["backbone.body.conv_stem.weight"]
    torch.testing.assert_close(loaded, weights["backbone.conv_stem.weight"].float(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["efficientdet_d0", "mobiledetv2_110d", "resdet50", "efficientdetv2_dt"])
def test_effdets_other_models_are_refused(tmp_path, name):
    torch.save(constant_weights(shapes_of(effdet_meta_network(name, 90))), tmp_path / "model.pth")
    with pytest.raises(InputError, match="effdet's tf_efficientdet_d0 to d7x and lite0 to lite4 can be loaded"):
        load_checkpoint(tmp_path / "model.pth")
