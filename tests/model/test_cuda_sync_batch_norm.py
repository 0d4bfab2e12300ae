"""SyncBN on CUDA, with a thread for each rank and with formulas in place of torch's five CUDA kernels."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm as TorchSyncBatchNorm

from efficientdet.model.batch_norm import BatchNorm, SyncBatchInfo

PIXELS = (0, 2, 3)


def per_channel(*vectors):
    return [vector[:, None, None] for vector in vectors]


def batch_norm_stats(x, eps):
    return x.mean(PIXELS), (x.var(PIXELS, correction=0) + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    assert counts[0] > 0 and counts.dtype == running_mean.dtype  # The kernel divides by the count so far.
    shares = counts / counts.sum()
    mean = shares @ means
    variance = shares @ (inverse_stds**-2 - eps + (means - mean) ** 2)
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * counts.sum() / (counts.sum() - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, inverse_std, eps):
    weight, bias, mean, inverse_std = per_channel(weight, bias, mean, inverse_std)
    return (x - mean) * inverse_std * weight + bias


def batch_norm_backward_reduce(grad, x, mean, inverse_std, weight, *wanted):
    product = (grad * (x - mean[:, None, None])).sum(PIXELS)
    return grad.sum(PIXELS), product, product * inverse_std, grad.sum(PIXELS)


def batch_norm_backward_elemt(grad, x, mean, inverse_std, weight, grad_sum, product, counts):
    assert counts.dtype == torch.int32
    mean, inverse_std, weight, grad_sum, product = per_channel(mean, inverse_std, weight, grad_sum, product)
    return (grad - (grad_sum + (x - mean) * inverse_std**2 * product) / counts.sum()) * inverse_std * weight


@pytest.fixture(autouse=True)
def cuda_kernels(monkeypatch):
    monkeypatch.setenv("EFFICIENTDET_KERNELS", "0")
    monkeypatch.setattr(BatchNorm, "_has_cuda_sync_kernels", lambda self, x: True)
    for name, formula in list(globals().items()):
        if name.startswith("batch_norm_"):
            monkeypatch.setattr(torch, name, formula)


def run_ranks(function, size, monkeypatch):
    local = threading.local()
    barrier = threading.Barrier(size, timeout=60)
    tensors = [None] * size

    def all_reduce(tensor, *options, **named):
        tensors[local.rank] = tensor.clone()
        barrier.wait()
        tensor.copy_(sum(tensors))
        barrier.wait()

    def run(rank):
        local.rank = rank
        return function(rank)

    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    monkeypatch.setattr(dist, "get_rank", lambda: local.rank)
    monkeypatch.setattr(dist, "get_world_size", lambda: size)
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def results(layer, forward, x, grad):
    x = x.clone().requires_grad_()
    y = forward(x)
    return y, *torch.autograd.grad(y, [x, layer.weight, layer.bias], grad), layer.running_mean, layer.running_var


@pytest.fixture
def case():
    """A layer, a batch of 3 images, the gradient of the output, and the results of `nn.BatchNorm2d`."""
    torch.manual_seed(0)
    layer = BatchNorm(5)
    nn.init.normal_(layer.weight)
    nn.init.normal_(layer.bias)
    x = 2 * torch.randn(3, 5, 4, 6) + torch.randn(3, 5, 1, 1)
    grad = torch.randn_like(x)
    reference = nn.BatchNorm2d(5, layer.eps)
    reference.load_state_dict(layer.state_dict())
    return layer, x, grad, results(reference, reference, x, grad)


def test_the_formulas_work_in_torchs_own_layer(case, monkeypatch):
    """So they have the arguments and the results of the real kernels."""
    layer, x, grad, expected = case
    monkeypatch.setattr(dist, "all_gather", lambda outputs, tensor, *options, **named: outputs[0].copy_(tensor))
    group = SimpleNamespace(_get_backend_name=lambda: "gloo")
    arguments = layer.weight, layer.bias, layer.running_mean, layer.running_var, layer.eps, layer.momentum, group, 1

    def rank_results(rank):
        return results(layer, lambda x: TorchSyncBatchNorm.apply(x, *arguments), x, grad)

    torch.testing.assert_close(run_ranks(rank_results, 1, monkeypatch)[0], expected)


@pytest.mark.parametrize("sizes", [[2, 1], [1, 1, 1, 0], [3, 0, 0]])
def test_the_ranks_together_equal_batch_norm_on_the_whole_batch(sizes, case, monkeypatch):
    original, x, grad, expected = case
    dummy = torch.full_like(x[:1], 50)

    def rank_results(rank):
        layer = copy.deepcopy(original)
        layer.sync_info = SyncBatchInfo(len(x), is_dummy=not sizes[rank])
        shard = (x.split(sizes)[rank], grad.split(sizes)[rank]) if sizes[rank] else (dummy, 0 * dummy)
        return results(layer, layer, *shard)

    ys, grads, grad_weights, grad_biases, *running = zip(*run_ranks(rank_results, len(sizes), monkeypatch), strict=True)
    real = torch.cat(ys)[:3], torch.cat(grads)[:3], sum(grad_weights), sum(grad_biases)
    for means_and_variances in zip(*running, strict=True):
        torch.testing.assert_close((*real, *means_and_variances), expected)
    assert torch.cat(ys).isfinite().all() and not torch.cat(grads)[3:].any()
