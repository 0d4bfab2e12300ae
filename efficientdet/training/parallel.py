"""One model over any number of devices, with the gradient of the whole batch."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from efficientdet import device as devices
from efficientdet.model.conversion import adopt_batch_layers
from efficientdet.model.layers import StochasticDepth
from efficientdet.model.norm import Synchronised, batch_norms, running_statistics
from efficientdet.training import nested
from efficientdet.training.world import World, current_world

SMALL_SHARE = 8  # images: with fewer on a device, BatchNorm is synchronised
_DEPTH_STREAM = 2  # keeps these random numbers apart from the data's


@dataclass(frozen=True)
class Share:
    """The places `start:stop` of a batch that fall to this process, in a pass of `total` images over all processes."""

    start: int
    stop: int
    total: int


def even_part(places: range, part: int, parts: int) -> range:
    """Sizes differ by one at most, and the larger come first."""
    size, extra = divmod(len(places), parts)
    return places[part * size + min(part, extra) : (part + 1) * size + min(part + 1, extra)]


def shares_of(batch_size: int, world: World, passes: int = 1) -> list[Share]:
    """This process's share of each pass over a batch."""
    cuts = (even_part(range(batch_size), number, passes) for number in range(min(passes, batch_size)))
    return [Share((own := even_part(cut, world.rank, world.size)).start, own.stop, len(cut)) for cut in cuts]


class CustomDataParallel(nn.Module):
    """Runs `module` on this process's share of each batch, and gives every process the whole batch's result.

    Start a process for each device with torchrun or srun, or just one. Call the wrapper with the same batch in each.
    Tensors are split by row and lists by item, also inside tuples, dicts and dataclasses. Results are joined in order,
    and tensors of no dimensions, such as summed losses, are added up. `backward` then gives the whole batch's gradient.

    A `device` with an index is taken as it is; one without gets this process's own.
    `sync_bn` of None synchronises BatchNorm when a device has fewer than 8 images. `seed` fixes stochastic depth.
    """

    def __init__(
        self, module: nn.Module, device: str | torch.device = "auto", *, sync_bn: bool | None = None, seed: int = 0
    ) -> None:
        super().__init__()
        if isinstance(device, str) and ":" in device:
            device = torch.device(device)
        if isinstance(device, torch.device) and device.index is None and device.type != "meta":
            device = device.type
        self._world = current_world(device)
        self.rank, self.world_size = self._world.rank, self._world.size
        self.device = device if isinstance(device, torch.device) else self._world.device(device)
        if self.world_size > 1:
            devices.activate(self.device)
        adopt_batch_layers(module)
        self.module = module.to(self.device)
        self._sync_bn, self._seed = sync_bn, seed
        self._training_calls, self._buffers_differ = 0, False
        self._draws: Tensor | None = None
        self._norms = batch_norms(module)
        self._depths = [each for each in module.modules() if isinstance(each, StochasticDepth)]
        # In a list, or its parameters would be counted twice.
        self._ddp = (
            [self._distributed()] if self.world_size > 1 and any(p.requires_grad for p in self.parameters()) else []
        )

    def _distributed(self) -> DistributedDataParallel:
        self._world.copy_from_main(running_statistics(self.module))
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # in later torch
        options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        if self.device.type != "cpu":
            return DistributedDataParallel(self.module, **options)
        # Looking for unused parameters stops DDP from regrouping its buckets after the first step, which would change
        # the order of additions, and so the last bits, after a resume. The spare one stops it from warning of that.
        return DistributedDataParallel(_WithSpareParameter(self.module), find_unused_parameters=True, **options)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        length = nested.batch_length((inputs, named))
        if not length:
            raise ValueError("CustomDataParallel needs a batch: a tensor or a list with at least one image.")
        (share,) = shares_of(length, self._world)
        idle = share.start == share.stop
        own = nested.take_rows((inputs, named), length, slice(0, 1) if idle else slice(share.start, share.stop))
        inputs, named = nested.map_tensors(lambda tensor: tensor.to(self.device), own)
        if self._buffers_differ and not self.module.training:
            self._world.copy_from_main(running_statistics(self.module))
        self._buffers_differ = self.module.training
        result = self._run_share(share, self._training_calls, *inputs, **named)
        self._training_calls += self.module.training
        return result if self.world_size == 1 else self._gathered(result)

    def _run_share(self, share: Share, step: int, /, *inputs: Any, **named: Any) -> Any:
        """This process's own result. With an empty share, `inputs` are one stand-in image, which counts for nothing."""
        idle = share.start == share.stop
        wanted = share.total < SMALL_SHARE * self.world_size if self._sync_bn is None else self._sync_bn
        # A lone image may give BatchNorm one value, and so use running statistics that only the main process saves.
        lone = share.total < 2 * self.world_size
        together = Synchronised(share.total, idle) if (wanted or lone) and self.world_size > 1 else None
        if self._norms and self._norms[0].synchronised != together:
            for norm in self._norms:
                norm.synchronised = together
        if self._depths and self.module.training:
            # A row for each place in the whole batch, so that an image's fate does not depend on who runs it.
            rng = np.random.default_rng([self._seed, _DEPTH_STREAM, step])
            rows = rng.random((share.stop + idle, len(self._depths)), np.float32)[share.start :]
            self._hand_out(torch.from_numpy(rows.T.copy()))
        runner = self._ddp[0] if self._ddp and torch.is_grad_enabled() else self.module
        result = runner(*inputs, **named)
        return nested.emptied(result) if idle else result

    def _hand_out(self, draws: Tensor) -> None:
        """Into the same memory at each step, which a CUDA graph needs, and with no wait for the device."""
        if self._draws is None or self._draws.shape != draws.shape:
            self._draws = torch.empty_like(draws, device=self.device)
            for layer, row in zip(self._depths, self._draws, strict=True):
                layer.draws = row
        self._draws.copy_(draws, non_blocking=devices.pins_memory(self.device))

    def _gathered(self, own: Any) -> Any:
        places: list[torch.device] = []

        def sendable(tensor: Tensor) -> Tensor:
            places.append(tensor.device)
            return tensor.detach().to("cpu", copy=True)

        def scaled(tensor: Tensor) -> Tensor:  # DDP averages the processes' gradients, and their sum is wanted
            return _ScaledGradient.apply(tensor, self.world_size) if tensor.requires_grad else tensor

        parts = self._world.collect(nested.map_tensors(sendable, own))
        place = self.device if self.device in places else torch.device("cpu")
        parts[self.rank] = nested.map_tensors(scaled, own)
        return nested.join(nested.map_tensors(lambda tensor: tensor.to(place), parts))

    def no_sync(self) -> AbstractContextManager[None]:
        """Gradients made inside this block wait, and travel with the next backward pass outside it."""
        return self._ddp[0].no_sync() if self._ddp else nullcontext()

    def state_dict(self, *args: Any, **named: Any) -> Any:
        """The module's own, with no prefix."""
        return self.module.state_dict(*args, **named)

    def load_state_dict(self, *args: Any, **named: Any) -> Any:
        return self.module.load_state_dict(*args, **named)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


class _WithSpareParameter(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.spare = module, nn.Parameter(torch.zeros(1))

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.module(*inputs, **named)


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: int) -> Tensor:
        ctx.factor = factor
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None
