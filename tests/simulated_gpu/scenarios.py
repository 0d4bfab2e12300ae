"""What the tests run in the process with the simulated GPU. Each function returns plain values."""

from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes

from efficientdet import TrainingError, kernels
from efficientdet.benchmark import throughput as benchmark
from efficientdet.model.efficientdet import ModelWithLoss
from efficientdet.model.loss import QualityLoss
from efficientdet.model.postprocess import postprocess
from efficientdet.training import gradient_check
from efficientdet.training.parallel import data_parallel
from efficientdet.training.parallel.distributed import World
from efficientdet.training.trainer import TrainStep
from tests.model.samples import random_network, saturate_gates
from tests.simulated_gpu.device import AMPERE, GPU, activity, simulate
from tests.support import TINY_BACKBONE, cli


def wrong_inference(name, result):
    return result * 0.5 if name == "convolution" and not torch.is_grad_enabled() else result


def nms_keeps_one_box(name, result):
    return result[:1] if name == "nms" else result


def scrambled_batch_norm_gradient(name, result):
    """The input gradient is written in the wrong memory format."""
    if name != "native_batch_norm_backward":
        return result
    gradient, *others = result
    return gradient.permute(0, 2, 3, 1).reshape(gradient.shape), *others


def no_depthwise_weight_gradient_in_bf16(name, result):
    if name == "convolution_backward" and result[1].dtype == torch.bfloat16 and result[1].shape[1] == 1:
        result[1].zero_()
    return result


def other_order_of_addition(name, result):
    """No fault: a real GPU rounds a sum differently, which changes a sum that cancels completely."""
    if name == "convolution_backward" and result[2] is not None:
        result[2].add_(1e-6 * result[1].abs().max())
    return result


def nan_silu_gradient(name, result):
    return result * torch.nan if name == "silu_backward" else result


def out_of_memory(name, result):
    if name == "convolution" and len(result) > 1:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    return result


def no_engine(name, result):
    if name == "convolution" and len(result) > 1:
        raise RuntimeError("FIND was unable to find an engine to execute this computation")
    return result


def tf32_gives_nan(name, result):
    """A GPU would only lose 13 bits, which a test could not tell from rounding."""
    operator = {"convolution": torch.backends.cudnn.conv, "bmm": torch.backends.cuda.matmul}.get(name)
    uses_tf32 = operator is not None and operator.fp32_precision == "tf32" and result.dtype == torch.float32
    return result * torch.nan if uses_tf32 and not torch.is_grad_enabled() else result


def command(*args, capability=AMPERE, fault=None, check_gradients=True):
    """Run a command, and return its result and the count of each operation. It must not try to build the kernels."""
    with (
        simulate(capability, fault),
        mock.patch.object(kernels, "_library", side_effect=AssertionError("A GPU run asked for the CPU kernels.")),
        mock.patch.dict("os.environ", {gradient_check.SKIP_VARIABLE: str(int(check_gradients))}),
    ):
        return cli(*args), activity.operations.copy()


def export(*args):
    """Exporting runs on the CPU, and traces with dispatch modes of its own."""
    with simulate(), _disable_current_modes():
        return cli("export", *args)


def d0_step(num_devices=1):
    """Return what rank 0 of `num_devices` does in one step of D0, with its batch size and its number of all-reduces."""
    counts = {}
    train_step = TrainStep.run

    def counted_step(step, micro_batches, lr):
        activity.clear()
        all_reduce.reset_mock()
        result = train_step(step, micro_batches, lr)
        counts.update(
            operations=activity.operations.total(),
            synchronizations=activity.synchronizations.total(),
            all_reduces=all_reduce.call_count,
            images=len(micro_batches[0][1]),
            skipped=result.skipped,
        )
        return result

    with ExitStack() as stack:
        stack.enter_context(simulate())
        all_reduce = stack.enter_context(mock.patch.object(dist, "all_reduce"))
        stack.enter_context(mock.patch.object(TrainStep, "run", counted_step))
        stack.enter_context(mock.patch.object(benchmark, "WARMUP_STEPS", 1))
        if num_devices > 1:
            _become_rank_zero(stack, num_devices)
        done = cli("benchmark", "-c", 0, "--image_size", 128, "--only", "step", "--steps", 1, "-n", 0)
    assert done.returncode == 0, done.stderr
    return counts


def _become_rank_zero(stack, size):
    """The other ranks are imaginary. DDP's reducer needs CUDA events, so it is left out, with its bucket copies."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    stack.callback(dist.destroy_process_group)
    stack.enter_context(mock.patch.dict("os.environ", RANK="0", WORLD_SIZE=str(size)))
    stack.enter_context(mock.patch.object(World, "all_gather", lambda world, value: [value] * size))
    stack.enter_context(mock.patch.object(dist, "broadcast"))
    stack.enter_context(mock.patch.object(data_parallel.CustomDataParallel, "_build_ddp", lambda self: self.module))


def _model(compound_coef=0, backbone=TINY_BACKBONE):
    return ModelWithLoss(random_network(compound_coef, backbone), QualityLoss([5, 1, 2])).to(GPU)


def healthy_gradient_errors(precision, *architecture):
    """Return the errors, and whether the model and the random state are as they were."""
    with simulate(fault=other_order_of_addition):
        model = _model(*architecture)
        before = [tensor.cpu() for tensor in model.state_dict().values()] + [torch.get_rng_state()]
        errors = gradient_check.gradient_errors(model, GPU, precision)
        after = [tensor.cpu() for tensor in model.state_dict().values()] + [torch.get_rng_state()]
    return errors, all(map(torch.equal, before, after)) and all(p.grad is None for p in model.parameters())


def gradient_check_message(precision, fault, saturated=False):
    with simulate(fault=fault):
        model = _model()
        if saturated:
            saturate_gates(model.network, 6.3)
        try:
            gradient_check.check_gradients(model, GPU, precision, World())
        except TrainingError as error:
            return str(error)
    return None


def detections(outputs, spec, threshold):
    """Return the detections for CPU `outputs` that were moved to the GPU, and the count of each operation."""
    with simulate():
        outputs = outputs._replace(logits=outputs.logits.to(GPU), deltas=outputs.deltas.to(GPU))
        found = postprocess(outputs, spec, threshold)
    return [{key: values.numpy() for key, values in each.items()} for each in found], activity.operations.copy()
