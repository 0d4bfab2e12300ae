import pytest
import torch
from torch import nn

from efficientdet.training.ema import ModelEMA


def tiny_model_with_ema(decay):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))
    return model, ModelEMA(model, decay)


def floats(model):
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


def test_the_ema_soon_forgets_the_initial_weights_and_statistics_whatever_its_decay():
    model, ema = tiny_model_with_ema(0.9998)
    for tensor in floats(model):
        tensor.fill_(5.0)
    for _ in range(10):
        ema.update()
    assert all((tensor - 5).abs().max() < 1e-3 for tensor in floats(ema.network))


@pytest.mark.parametrize(("decay", "lowest", "highest"), [(0.0, 0.9, 1.1), (0.99, 0.02, 0.15)])
def test_the_ema_smooths_noise_unless_its_decay_is_zero(decay, lowest, highest):
    torch.manual_seed(0)
    model, ema = tiny_model_with_ema(decay)
    for _ in range(1000):
        model[0].weight.data.normal_()
        ema.update()
    assert lowest < ema.network[0].weight.std() < highest
