"""Work that the tests run in real gloo processes, and in one process for comparison."""

import os
from dataclasses import dataclass, replace
from unittest import mock

import torch
from efficientdet.training.step import Stepper
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from efficientdet import CustomDataParallel
from efficientdet.config.settings import Settings
from efficientdet.data.collate import Batch
from efficientdet.model.efficientdet import ModelWithLoss
from efficientdet.model.loss import QualityLoss
from efficientdet.training.model_setup import freeze
from efficientdet.training.parallel.data_parallel import shard_batch
from tests.model.samples import CPU, gradient_of, lively_network, random_boxes, random_images

SIZE = (160, 136)
SEVEN = [3, 0, 1, 12, 2, 5, 1]
PLAIN_SGD = Settings(optim="sgd", weight_decay=0, backbone_lr_factor=1, clip_norm=1e9, precision="fp32", batch_size=7)

CASES = {
    "frozen": (SEVEN, {"freeze_bn": True}),
    "synchronized": (SEVEN, {}),
    "synchronized without kernels": (SEVEN, {}),
    "D1 with stochastic depth": (SEVEN, {"compound_coef": 1}),
    "the paper's loss": (SEVEN, {"recipe": "paper"}),
    "a share with no boxes": ([4, 2, 1, 3, 0, 0, 0], {}),
    "fewer images than processes": ([2], {"freeze_bn": True}),
    "fewer images than processes, synchronized": ([2, 1], {}),
    "accumulated": (SEVEN, {"freeze_bn": True, "accumulate": 3, "compound_coef": 1}),
    "low memory": (SEVEN, {"low_memory": True}),
}


def prepared(world, counts, **changes):
    settings = replace(PLAIN_SGD, **changes)
    network = lively_network(1, None, SIZE) if settings.compound_coef else lively_network(size=SIZE)
    freeze(network, settings, 0.1)
    images = torch.randint(
        256, (len(counts), *SIZE[::-1], 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(1)
    )
    whole = images, *random_boxes(counts, SIZE)
    passes = [
        (share, Batch(*(t[share.start : share.stop] for t in whole), list(range(share.start, share.stop))))
        for share in shard_batch(len(counts), world, settings.accumulate)
    ]
    return Stepper(network, settings, CPU, world, [30, 2, 9]), passes


def one_step(world, name, step=3, **overrides):
    """After SGD's first step, its momentum is the gradient that was applied."""
    counts, changes = CASES[name]
    stepper, passes = prepared(world, counts, **changes | overrides)
    exchanges = []
    if world.size > 1:
        stepper.model._ddp[0].register_comm_hook(
            None, lambda _, bucket: exchanges.append(bucket.index()) or allreduce_hook(None, bucket)
        )
    with mock.patch.dict(os.environ, {"EFFICIENTDET_KERNELS": "0" if "without kernels" in name else "1"}):
        result = stepper(passes, step, 0.0)
    gradient = torch.cat(
        [stepper.optimizer.state[p]["momentum_buffer"].flatten() for p in stepper.network.parameters()]
    )
    statistics = torch.cat([b.flatten() for b in stepper.network.buffers() if b.is_floating_point()])
    return {"gradient": gradient, "statistics": statistics, "result": result, "exchanges": exchanges}


def poisoned_in_the_last_process(world):
    stepper, passes = prepared(world, SEVEN, sync_bn=False)
    before = {name: tensor.clone() for name, tensor in stepper.network.state_dict().items()}
    if world.rank == world.size - 1:
        stepper.normalizer.shift.fill_(torch.nan)
    skipped = stepper(passes, 0, 1.0).skipped
    return world.all_gather(
        (skipped, all(torch.equal(t, before[name]) for name, t in stepper.network.state_dict().items()))
    )


@dataclass(frozen=True)
class Extras:
    names: list
    weights: torch.Tensor
    note: str


class Echo(nn.Module):
    greeting = "hello"

    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(2.0))

    def forward(self, rows, *, more):
        extras = more["extras"]
        scaled = rows * self.factor * extras.weights[:, None]
        found = [{"name": name, "row": row.detach()} for name, row in zip(extras.names, scaled, strict=True)]
        return {"pair": (scaled, scaled.sum()), "found": found, "extras": replace(extras, weights=-extras.weights)}


def own_loops(world):
    results = {}
    for count in (7, 2):
        echo = CustomDataParallel(Echo(), "cpu")
        extras = Extras([f"image {n}" for n in range(count)], torch.arange(float(count)), "kept")
        out = echo(torch.arange(count * 2.0).view(count, 2), more={"extras": extras})
        (out["pair"][0].square().mean() + out["pair"][1]).backward()
        results[count] = out["pair"][0].tolist(), out["pair"][1].item(), echo.factor.grad.item(), echo.greeting
        results[count] += [(f["name"], f["row"].tolist()) for f in out["found"]], list(echo.state_dict())
        results[count] += out["extras"].names, out["extras"].weights.tolist(), out["extras"].note
    model = CustomDataParallel(ModelWithLoss(lively_network(size=SIZE), QualityLoss([30, 2, 9])), "cpu")
    model(random_images(7, SIZE), *random_boxes(SEVEN, SIZE)).total.backward()
    with torch.no_grad():
        scores = torch.stack([each["scores"][:5] for each in model.eval()(random_images(7, SIZE))])
    return {"echo": results, "gradient": gradient_of(model), "scores": scores}


def everything(world):
    steps = {name: one_step(world, name) for name in CASES}
    return steps | {"poisoned": poisoned_in_the_last_process(world), "own": own_loops(world)}


def fail_in_the_last_process(world):
    if world.rank == world.size - 1:
        raise ZeroDivisionError("the real cause")
    world.all_gather(None)
