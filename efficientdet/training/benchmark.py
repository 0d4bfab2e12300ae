"""Measuring the training step, the loader, and both together."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from efficientdet import device as devices
from efficientdet.config.settings import Settings
from efficientdet.console import log, table
from efficientdet.data.batches import Batch, collate, empty_batch
from efficientdet.data.dataset import CocoDataset
from efficientdet.data.loader import Loader
from efficientdet.data.loading import open_dataset
from efficientdet.data.presets import augmenter_for, mosaic_share
from efficientdet.data.shapes import draw_shapes
from efficientdet.data.transforms import Resizer, Sample
from efficientdet.model.network import EfficientDet
from efficientdet.model.spec import ModelSpec
from efficientdet.training import hardware, recipe
from efficientdet.training.launcher import launch
from efficientdet.training.parallel import Share, shares_of
from efficientdet.training.preparation import freeze
from efficientdet.training.schedule import Schedule
from efficientdet.training.step import Stepper
from efficientdet.training.world import World, current_world, launched_world

WARM_UP_STEPS = 2
PARTS = ("step", "loader", "both")
Passes = list[tuple[Share, Batch]]


@dataclass(frozen=True)
class Workload:
    steps: int = 6
    classes: int = 3
    boxes: int = 2  # an image, in the synthetic batch
    parts: tuple[str, ...] = PARTS


def benchmark(settings: Settings, workload: Workload) -> dict[str, Any] | None:
    """The first part's figures stand at the top. None in all processes but the main one."""
    name = hardware.device_name(settings)
    with ExitStack() as stack:
        if workload.parts != ("step",) and settings.data is None and settings.project_name is None:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            drawn = draw_shapes(scratch / "shapes", train=32, val=1, size=(640, 480))
            settings = replace(settings, data=drawn, cache_dir=scratch)
        if launched_world() is not None:
            world = current_world(name)
            with hardware.quiet_unless_main(world):
                figures = _measure(settings, workload, world)
            if not world.is_main:
                return None
        elif (count := hardware.process_count(settings)) == 1:
            figures = _measure(settings, workload, World())
        else:
            figures = launch(count, name, partial(_measure, settings, workload))
            if "step" in figures:
                one_share = replace(settings, batch_size=-(-settings.batch_size // count))
                alone = launch(1, name, partial(_measure, one_share, replace(workload, parts=("step",))), sharing=count)
                ideal = count * alone["step"]["images_per_second"]
                figures["scaling_efficiency"] = figures["step"]["images_per_second"] / ideal
    figures = {**figures[workload.parts[0]], **figures}
    if "step" in figures and "loader" in figures:
        figures["limited_by"] = min(("step", "loader"), key=lambda part: figures[part]["images_per_second"])
        figures["advice"] = _advice(figures, settings)
    return figures


def _measure(settings: Settings, workload: Workload, world: World) -> dict[str, Any]:
    device, settings = hardware.claim(settings, world)
    index = None if workload.parts == ("step",) else open_dataset(settings)
    classes = [str(label) for label in range(max(workload.classes, len(index.classes) if index else 0))]
    spec = ModelSpec.standard(settings.compound_coef or 0, classes).overridden_by(settings)
    split = index.splits["train"] if index else None
    images, mosaic = (len(split), mosaic_share(split, spec.image_size)) if split else (1, 0.0)
    settings = recipe.resolve(settings, images, "detector", mosaic=mosaic)
    settings = replace(settings, num_epochs=10**6)  # so that the loader never runs dry
    log.info("%s", hardware.describe(settings, device, world))
    figures: dict[str, Any] = {"device": str(device), "devices": world.size, "precision": settings.precision}
    with ExitStack() as stack:
        stack.enter_context(hardware.memory_faults_explained(settings))
        timed = partial(_timed, steps=workload.steps, images=settings.batch_size, device=device, world=world)
        if workload.parts != ("loader",):
            torch.manual_seed(settings.seed)
            network = EfficientDet(spec).to(device)
            freeze(network, settings, 0.1)
            step = partial(Stepper(network, settings, device, world), step=0, lr=1e-4)
        if "step" in workload.parts:
            shares = shares_of(settings.batch_size, world, settings.accumulate)
            synthetic = [(s, _synthetic_batch(s.stop - s.start, spec, workload.boxes).to(device)) for s in shares]
            figures["step"] = timed(lambda: step(synthetic))
        if index is not None:
            augmenter = augmenter_for(settings, index.splits["train"], spec.image_size, spec.mean)
            dataset = CocoDataset(index, augmenter=augmenter, resizer=Resizer(spec.image_size, spec.mean))
            figures["cache"] = dataset.pixels.keep(settings.cache, settings.cache_dir)
            figures["mosaic"] = settings.mosaic
            loaded = _endless(
                dataset, stack.enter_context(Loader(dataset, device, settings.num_workers or 0)), settings, world
            )
            if "loader" in workload.parts:
                # Enough batches that those which workers made in advance hardly count.
                figures["loader"] = timed(
                    lambda: next(loaded),
                    steps=max(workload.steps, 20 + 10 * (settings.num_workers or 0)),
                    typical=statistics.mean,
                )
            if "both" in workload.parts:
                figures["both"] = timed(lambda: step(next(loaded)), typical=statistics.mean)
    return figures


def _synthetic_batch(images: int, spec: ModelSpec, boxes: int) -> Batch:
    rng, (width, height) = np.random.default_rng(0), spec.image_size

    def sample() -> Sample:
        corners = rng.uniform(0, 0.75, (boxes, 2))
        placed = np.hstack([corners, corners + rng.uniform(0.05, 0.25, (boxes, 2))]) * (width, height, width, height)
        pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
        return Sample(pixels, placed, rng.integers(0, len(spec.classes), boxes))

    return collate([sample() for _ in range(images)]) if images else empty_batch(spec.image_size)


def _endless(dataset: CocoDataset, loader: Loader, settings: Settings, world: World) -> Iterator[Passes]:
    """Full batches only, whatever the size of the dataset."""
    schedule = Schedule(settings, len(dataset) * settings.batch_size, world)
    requests = (r._replace(indices=[i % len(dataset) for i in r.indices]) for r in schedule.requests(0, 0))
    batches, shares = loader.batches(requests), shares_of(settings.batch_size, world, settings.accumulate)
    return ([(share, next(batches)) for share in shares] for _ in itertools.count())


def _timed(
    work: Callable[[], object], steps: int, images: int, device: torch.device, world: World,
    typical: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:  # fmt: skip
    """`jitter` is the standard deviation of a step's time, as a share of the typical time."""
    seconds = []
    for _ in range(WARM_UP_STEPS + steps):
        began = time.perf_counter()
        work()
        devices.wait_for(device)
        seconds.append(time.perf_counter() - began)
    seconds = seconds[WARM_UP_STEPS:]
    usual, peak = map(max, zip(*world.collect((typical(seconds), devices.peak_memory_mb(device))), strict=True))
    return {"images_per_second": images / usual, "jitter": statistics.pstdev(seconds) / usual, "peak_memory_mb": peak}


def _advice(figures: dict[str, Any], settings: Settings) -> str:
    if figures["limited_by"] == "loader":
        flags = ["--cache auto"] * (figures["cache"] == "none") + ["more --num_workers"]
        flags += ["--mosaic 0"] * bool(figures["mosaic"])
        return f"The loader limits this machine. What helps: {', '.join(flags)}."
    flags = ["a smaller --image_size"]
    if figures["device"] != "cpu":
        flags[:0] = ["--compile"] * (not settings.compile) + ["a larger --batch_size"]
    if settings.precision == "fp32":
        flags.insert(0, "--precision auto")
    if settings.low_memory:
        flags.insert(0, "leaving out --low_memory")
    return f"The step limits this machine. What helps: {', '.join(flags)}."


def report(figures: dict[str, Any]) -> str:
    titles = {"step": "Step alone", "loader": "Loader alone", "both": "Both together"}
    rows = [
        (title, f"{each['images_per_second']:.1f}", f"{each['jitter']:.0%}", f"{each['peak_memory_mb']:.0f}")
        for part, title in titles.items()
        if (each := figures.get(part))
    ]
    lines = [table([("", "images/s", "jitter", "peak MB"), *rows])]
    if "scaling_efficiency" in figures:
        lines.append(f"Scaling efficiency over {figures['devices']} devices: {figures['scaling_efficiency']:.0%}")
    return "\n".join([*lines, *filter(None, [figures.get("advice")])])
